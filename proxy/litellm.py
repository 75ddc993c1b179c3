"""LiteLLM's generic guardrail API. LiteLLM calls it with each request, and again with the answer."""

import logging
import os
import re
from typing import Any, Literal

import msgspec

from ..engine.delivery import Delivery
from ..engine.draft import Draft
from ..engine.policy import RequestOptions
from ..engine.prompt import Message
from ..runtime.dialects import codec, messages
from ..runtime.dialects.base import show_verdict, text_or_empty
from ..runtime.dialects.codec import Json
from ..runtime.errors import JSON_TYPE, ApiError
from ..runtime.exchange import with_options
from ..runtime.gateway import Handover, open_handover
from ..runtime.memory import footprint
from ..runtime.policies import Caller
from .anthropic import with_bearer
from .client import Client
from .conversations import SavedRequest
from .guarded import Guarded
from .services import Services

GUARDRAIL_PATH = "/beta/litellm_basic_guardrail_api"
MAX_ANSWERS = 128

_CALL_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_RECORDED = ("user_api_key_alias", "user_api_key_team_alias", "user_api_key_team_id")
_BYTES_A_CHECK = 8000
_UNKNOWN_REQUEST = (
    "LiteLLM sent an answer whose request is not known, so it is unchecked. The guardrail needs "
    "`mode: [pre_call, post_call]`, and several workers or replicas need a PostgreSQL or Redis store."
)
_BARE_PROMPT = (
    "Answers of this model are checked before they are sent, which a legacy completion would prevent. "
    "Use /v1/chat/completions. If the model writes no answers, the operator sets fail_closed = false for it."
)

log = logging.getLogger("comeagain")


class GuardrailRequest(msgspec.Struct):
    """The fields that we read. LiteLLM sends null for those that it has no value for."""

    input_type: Literal["request", "response"]
    litellm_call_id: str | None = None
    litellm_trace_id: str | None = None
    model: str | None = None
    texts: list[str] | None = None
    structured_messages: list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    request_data: dict[str, Any] = {}
    additional_provider_specific_params: RequestOptions | None = None

    def key(self, caller: Caller) -> str:
        """Returns the cache key that pairs an answer with its request.

        LiteLLM's client can choose the ids, so the key includes the hash of its API key, which it cannot
        choose.
        """
        sender = self.request_data.get("user_api_key_hash")
        return repr(("litellm", caller.digest, sender, self.litellm_call_id, self.litellm_trace_id))


async def guardrail(services: Services, client: Client, data: bytes) -> None:
    """Handles one guardrail call, which carries either a request or its answer."""
    client.caller.require_client()
    body = codec.decode_request(data)
    client.share.hold(max(0, footprint(body) - len(data)))
    try:
        request = msgspec.convert(body, GuardrailRequest)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise ApiError(400, f"Bad guardrail request: {error}", code="invalid_request") from None
    if request.input_type == "request":
        reply = await _admit_request(services, client.caller, request)
    else:
        reply = await _judge_response(services, client, request)
    await client.respond(200, [JSON_TYPE], codec.encode(reply))


async def _admit_request(services: Services, caller: Caller, request: GuardrailRequest) -> Json:
    """Validates a request before the model runs, and saves its messages for the answer's check."""
    model, policies = request.model or "", caller.policies
    # A forbidden option is refused now, before the model has written an answer for nothing.
    policy = with_options(policies.of(model, caller.team), request.additional_provider_specific_params)
    # LiteLLM never hands over a streamed legacy completion, and its request looks like a whole one's, or
    # like one for embeddings.
    if policy.withholds and policy.fail_closed is not False and not request.structured_messages:
        return {"action": "BLOCKED", "blocked_reason": _BARE_PROMPT}
    if request.litellm_call_id:
        await _keep_request(services, caller, request)
    return {"action": "NONE"}


async def _keep_request(services: Services, caller: Caller, request: GuardrailRequest) -> None:
    if request.structured_messages:
        messages.clean_assistant_messages(request.structured_messages, caller.policies.notices)
        said = tuple(map(messages.read_message, request.structured_messages))
    else:
        said = (Message("user", "\n\n".join(request.texts or ())),)
    conversation = SavedRequest(request.model or "", said)
    await services.conversations.put(caller.owner, request.key(caller), conversation)


async def _judge_response(services: Services, client: Client, request: GuardrailRequest) -> Json:
    caller = client.caller
    if services.traces:
        client.trace, caller.headers = services.traces.begin(
            client.path, client.request_id, caller.headers, generates=False
        )
    caller.headers = with_bearer(caller.headers)
    exchange = await open_handover(services.guard, caller, await _handover(services, caller, request))
    pipeline = exchange.pipeline
    client.facts["model"] = pipeline.model[:200]
    if pipeline.checks.skipping:
        return {"action": "NONE"}

    guarded = Guarded(services, client, exchange)
    await guarded.identify(_record_id(request))
    if client.trace:
        client.trace.hold()
    try:
        # LiteLLM shows its client no verdict, so only an answer that may be changed has to wait for one.
        if pipeline.policy.action != "flag" and not pipeline.policy.shadow:
            await pipeline.check_deferred()
    finally:
        if pipeline.deferred:
            asked = sum(len(message.text) for message in pipeline.turn.prompt.messages)
            services.shadow.add(pipeline, _BYTES_A_CHECK + client.share.held + asked, guarded.report)
        else:
            guarded.report()
    deliveries = [delivery for _, delivery in pipeline.concluded]
    return _reply(request.texts or [], deliveries) | {"id": guarded.response_id}


async def _handover(services: Services, caller: Caller, request: GuardrailRequest) -> Handover:
    """Pairs the answer with its saved request."""
    drafts = _drafts(request)
    asked = await services.conversations.get(caller.owner, request.key(caller))
    if asked is None:
        log.warning(_UNKNOWN_REQUEST)
    sender = request.request_data
    fields = {
        "request_id": request.litellm_call_id,
        "user": text_or_empty(sender.get("user_api_key_end_user_id")),
        "metadata": {name: sender[name] for name in _RECORDED if sender.get(name)},
    }
    return Handover(
        requested=asked.model if asked else request.model or "",
        writer=request.model or "",
        messages=asked.messages if asked else None,
        drafts=drafts,
        options=request.additional_provider_specific_params,
        fields=fields,
    )


def _drafts(request: GuardrailRequest) -> list[Draft]:
    """Returns one draft for each text, since each may be a separate choice. The last gets the tool calls."""
    texts = request.texts or [""]
    if len(texts) > MAX_ANSWERS:
        raise ApiError(400, f"A response may have {MAX_ANSWERS} texts at most.", code="too_many_values")
    drafts = [Draft([text], length=len(text), response={}) for text in texts]
    drafts[-1].calls = dict(enumerate(map(messages.read_call, request.tool_calls or ())))
    return drafts


def _record_id(request: GuardrailRequest) -> str:
    """Returns the record's id. Its prefix stops a client from claiming the id of a backend's response."""
    is_usable = _CALL_ID.fullmatch(request.litellm_call_id or "")
    return f"litellm-{request.litellm_call_id if is_usable else os.urandom(16).hex()}"


def _reply(texts: list[str], deliveries: list[Delivery]) -> Json:
    """Builds LiteLLM's reply from the deliveries.

    A block uses `BLOCKED`, because with replaced `texts` LiteLLM would still deliver the tool calls, the
    reasoning and a stream.
    """
    reply: Json = {"action": "NONE"}
    blocked = [delivery for delivery in deliveries if delivery.kind == "block"]
    if blocked:
        reply = {"action": "BLOCKED", "blocked_reason": blocked[0].addition}
    elif any(delivery.kind == "warn" for delivery in deliveries):
        warned = [text + delivery.addition for text, delivery in zip(texts, deliveries, strict=False)]
        reply = {"action": "GUARDRAIL_INTERVENED", "texts": warned}
    if deliveries:
        show_verdict(reply, max(deliveries, key=lambda delivery: delivery.risk))
    return reply
