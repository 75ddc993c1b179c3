"""The embedded backend's request schemas. Unsupported features are refused; unknown fields are ignored."""

import json
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

MAX_SEQUENCES = 128

Alternatives = Annotated[int, Meta(ge=0, le=20)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TokenLimit = Annotated[int, Meta(ge=1)]


class Refusal(Exception):
    """An invalid or unsupported request, answered with status 400. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


def unsupported(what: str, param: str) -> Refusal:
    return Refusal(f"The embedded backend does not support {what}. Use vLLM with --upstream for that.", param)


class StreamOptions(Struct):
    include_usage: bool | None = None


class Generation(Struct, kw_only=True):
    """The sampling and streaming options that all APIs share."""

    n: Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)] = 1
    max_tokens: TokenLimit | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: str | Annotated[list[str], Meta(max_length=64)] = []
    ignore_eos: bool = False
    prompt_logprobs: Alternatives | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    @property
    def alternatives(self) -> int | None:
        """The number of top logprobs to return for each token, or None for no logprobs."""
        return None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens


class ContentPart(Struct):
    type: str
    text: str = ""


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content or ""
        if isinstance(content, list):
            if other := [
                part.type for part in content if part.type not in ("text", "input_text", "output_text")
            ]:
                raise unsupported(f"content of type {other[0]!r}", "messages")
            content = "\n".join(part.text for part in content)
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class ChatGeneration(Generation, kw_only=True):
    """A request whose prompt is built from messages with the chat template."""

    messages: list[ChatMessage] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class ChatRequest(ChatGeneration, kw_only=True):
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class CompletionRequest(Generation, kw_only=True):
    prompt: str | list[Any]
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens or 16


class ResponsesRequest(ChatGeneration, kw_only=True):
    input: str | list[ChatMessage]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    include: list[str] = []
    top_logprobs: Alternatives = 0
    text: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.text.get("format") not in (None, {"type": "text"}):
            raise unsupported("structured output", "text")
        turns = [ChatMessage("user", self.input)] if isinstance(self.input, str) else self.input
        self.messages = [ChatMessage("system", self.instructions), *turns] if self.instructions else turns
        self.n = 1

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if "message.output_text.logprobs" in self.include else None

    @property
    def token_limit(self) -> int | None:
        return self.max_output_tokens


class TokenizeRequest(ChatGeneration, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


Parsed = TypeVar("Parsed")


def parse(body: bytes, kind: type[Parsed]) -> Parsed:
    try:
        # The round trip replaces lone surrogates, which no tokenizer takes.
        fields = json.loads(json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal("The body must be a JSON object.")
    _refuse_unsupported(fields)
    try:
        return msgspec.convert({k: v for k, v in fields.items() if v is not None}, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise Refusal(str(error)) from None


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    if (fields.get("tools") or fields.get("functions")) and fields.get("tool_choice") != "none":
        raise unsupported("tool calls", "tools")
    if fields.get("response_format") not in (None, {"type": "text"}):
        raise unsupported("structured output", "response_format")
    for name in ("echo", "suffix", "structured_outputs", "use_beam_search", "previous_response_id"):
        if fields.get(name):
            raise unsupported(f"`{name}`", name)
