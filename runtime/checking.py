"""Checks a given text that the proxy did not generate, for the check route and `Guard.check`."""

from dataclasses import replace
from typing import Any, Literal

import msgspec

from ..engine.answer import Call
from ..engine.errors import BackendError
from ..engine.policy import Context, RequestOptions, passages_of
from ..engine.prompt import Message, Prompt
from ..engine.verdict import Verdict
from .dialects import Chat
from .dialects.codec import Json
from .dialects.messages import conversation, read_message
from .errors import ApiError
from .exchange import Exchange, Exchanges, with_options
from .launch import Plan
from .policies import Caller
from .settings import Settings
from .upstream import ClientHeaders


class CheckRequest(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str | list[dict[str, Any]]
    answer: str | dict[str, Any]
    """A text, or a chat message with `content` and `tool_calls`."""
    context: Context = None
    model: str | None = None
    store: bool = False


class _TextPart(msgspec.Struct):
    type: Literal["text", "output_text"]
    text: str


class _AnswerMessage(msgspec.Struct):
    role: Literal["assistant"] = "assistant"
    content: str | list[_TextPart] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None


def read_check(body: Json) -> CheckRequest:
    try:
        return msgspec.convert(body, CheckRequest)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise ApiError(400, f"Bad check request: {error}", code="invalid_request") from None


async def check(
    exchanges: Exchanges, plan: Plan, caller: Caller, request: CheckRequest
) -> tuple[Verdict, Exchange]:
    """Returns the verdict on a given answer, and the exchange that produced the verdict."""
    text, calls = _read_answer(request.answer)
    asked, passages = request.prompt, passages_of(request.context)
    messages = (
        (Message("user", asked),) if isinstance(asked, str) else tuple(map(read_message, conversation(asked)))
    )
    model = request.model or await _usual_model(exchanges, plan, caller)
    policy = with_options(caller.policies.of(model, caller.team), RequestOptions(context=request.context))
    # Nothing is withheld here, so a context is trusted whatever the action on chat routes.
    evidence = "always" if passages and policy.evidence in ("off", "doubtful") else policy.evidence
    grounding = policy.grounding
    if policy.evidence == "off":
        grounding = msgspec.structs.replace(grounding, trusted=grounding.trusted - {"index", "web"})
    policy = replace(
        policy, action="flag", sample=1.0, evidence=evidence, grounding=grounding, self_check="off"
    )
    exchange = exchanges.assemble(Chat({"model": model}), Prompt(messages, passages), policy, caller)
    await authenticate(exchange, plan.given, caller)
    attempt = await exchange.pipeline.check_text(text, request.model is not None, calls)
    for refusal in exchange.backend.refusals:
        if refusal.status in (401, 403):
            raise refusal
    return attempt.verdict, exchange


def _read_answer(answer: str | Json) -> tuple[str, list[Call]]:
    """Returns an answer's text and tool calls. Unreadable parts raise, or they would pass unchecked."""
    if isinstance(answer, str):
        return answer, []
    try:
        msgspec.convert(answer, _AnswerMessage)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise _bad_answer(f"it is not a chat message from the assistant ({error})") from None
    if not answer.keys() & {"content", "tool_calls", "function_call"}:
        raise _bad_answer("a message needs content or tool_calls")
    message = read_message({"role": "assistant"} | answer)
    if not all(call.name for call in message.calls):
        raise _bad_answer("each tool call needs a function's name")
    return message.text, [Call(call.arguments, name=call.name) for call in message.calls]


def _bad_answer(problem: str) -> ApiError:
    return ApiError(400, f"Bad answer: {problem}.", code="invalid_request", param="answer")


async def _usual_model(exchanges: Exchanges, plan: Plan, caller: Caller) -> str:
    """Returns the model for a check that names none.

    It is empty if the backend is down, since a local evaluator and the evidence check can work without one.
    """
    if plan.given.model or not plan.given.upstream:
        return exchanges.connections.settings.model or ""
    upstreams = exchanges.connections.upstreams
    general = upstreams.general
    try:
        listed = await general.model_names(ClientHeaders(caller.headers, general.url))
    except BackendError:
        return ""
    # The client named no model, so its key is for the general backend.
    return next((name for name in listed if upstreams.of(name).url == general.url), "")


async def authenticate(exchange: Exchange, settings: Settings, caller: Caller) -> None:
    """Verifies the client's key with a one-token call, before the operator's sources are searched.

    This is needed only if the backend, and not the proxy, checks keys.
    """
    policy = exchange.pipeline.policy
    has_sources = policy.evidence != "off" and (
        policy.grounding.index or settings.searxng_url or settings.brave_key
    )
    passed_through = caller.headers and not (caller.policies.has_keys or exchange.backend.upstream.has_key)
    if has_sources and passed_through and settings.upstream:
        await exchange.pipeline.turn.model.sample(Prompt.of("Hi"), max_tokens=1)
