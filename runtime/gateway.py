"""Checks answers that a gateway fetched itself and handed to us. They come without logprobs."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..engine.draft import Draft
from ..engine.errors import BackendError
from ..engine.findings import Detection, Findings
from ..engine.pipeline import Pipeline
from ..engine.policy import RequestOptions, passages_of
from ..engine.prompt import Message, Prompt
from ..engine.stages import Attempt, Segment
from ..engine.text import bare_name
from .checking import authenticate
from .dialects import Chat
from .dialects.codec import Json
from .errors import Refused
from .exchange import Exchange, require_threshold, with_options
from .guard import Guard
from .policies import Caller
from .upstream import ClientHeaders

_LIST_SECONDS = 2


@dataclass(slots=True)
class Handover:
    """A gateway's account of one model call: the request and its answers."""

    requested: str
    """The model as the gateway's client named it, which is often an alias."""
    writer: str
    """The model that wrote the answers, as the gateway names it."""
    messages: tuple[Message, ...] | None
    """None if the conversation is not known."""
    drafts: Sequence[Draft]
    options: RequestOptions | None = None
    fields: Json = field(default_factory=dict)
    """Chat request fields to keep in the record, such as `user` and `metadata`."""


@dataclass(slots=True)
class GatewayPipeline(Pipeline):
    """A pipeline that generates nothing. Its answers start in `deferred`, and an evaluator scores them."""

    by_served_model: bool = False
    failure: str | None = None
    """Why the answers cannot be checked."""

    @property
    def takes_time(self) -> bool:
        return self.failure is None

    async def _check(self, segment: Segment) -> Attempt:
        answer, start = segment.draft.answer()
        if self.failure or self.checks.skipping:
            note = self.failure or "There was no room to wait for the check."
            return Attempt(answer, Findings(Detection(reason="error", note=note)), self.policy, segment.draft)
        attempt = await self.checks.check_text(answer.text, self.by_served_model, answer.calls)
        return replace(attempt, findings=attempt.findings.shifted(start), draft=segment.draft)


async def open_handover(guard: Guard, caller: Caller, handover: Handover) -> Exchange:
    """Builds the exchange for a gateway's answers. Its pipeline's `check_deferred` gives the verdicts."""
    listed = await _listed_models(guard, caller)
    with_backend = guard.connections.upstreams.by_model
    served = _served_name([*listed, *with_backend], handover.writer, handover.requested)
    writer = served or handover.writer or handover.requested
    operators = caller.policies.of(handover.requested, caller.team, writer)
    # Both stages ask the model again, with a request that only the gateway has.
    policy = replace(with_options(operators, handover.options), reprompt="off", self_check="off")
    require_threshold(policy, operators, writer)

    context = passages_of(handover.options.context) if handover.options else ()
    said = handover.messages or ()
    prompt = Prompt(said, context, continues=_lacks_a_call(said))
    dialect = Chat({"model": handover.requested, **handover.fields})
    exchange = guard.exchanges.assemble(dialect, prompt, policy, caller)
    exchange.backend.drafts = list(handover.drafts)
    model = exchange.backend.named(served or guard.settings.model or next(iter(listed), ""))
    turn = replace(exchange.pipeline.turn, model=model)
    pipeline = GatewayPipeline(guard.stages, policy, turn, model=writer, by_served_model=bool(served))
    exchange.pipeline = pipeline
    pipeline.deferred = [Segment(choice, draft, True) for choice, draft in enumerate(handover.drafts)]
    if handover.messages is None:
        pipeline.failure = "The request for this answer is not known."
        return exchange
    try:
        await authenticate(exchange, guard.plan.given, caller)
    except BackendError as error:
        if _refuses_key(error):
            raise
        pipeline.failure = error.without_text()
    return exchange


def _lacks_a_call(messages: Sequence[Message]) -> bool:
    """Whether a tool result lacks its call, which shows that the gateway left out earlier turns."""
    made = {call.id for message in messages for call in message.calls}
    return any(message.call_id and message.call_id not in made for message in messages)


async def _listed_models(guard: Guard, caller: Caller) -> list[str]:
    """Returns the general backend's model names. If it is down the list is empty, and the check says so."""
    general = guard.connections.upstreams.general
    try:
        async with asyncio.timeout(_LIST_SECONDS):
            return await general.model_names(ClientHeaders(caller.headers, general.url))
    except (BackendError, TimeoutError) as error:
        # If the backend is the one that checks keys, the client gets its refusal.
        if _refuses_key(error) and not (caller.policies.has_keys or general.has_key):
            raise
        return []


def _served_name(served: Sequence[str], *names: str) -> str | None:
    """The first of `names` that a backend serves. LiteLLM may put its provider first: `hosted_vllm/NAME`."""
    known = {bare_name(name): name for name in served}
    spellings = (bare_name(each) for name in names for each in (name, name.partition("/")[2]))
    return next((known[each] for each in spellings if each in known), None)


def _refuses_key(error: Exception) -> bool:
    return isinstance(error, Refused) and error.status in (401, 403)
