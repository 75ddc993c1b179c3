"""Streams for POST /v1/messages: reads chat chunks from the backend, and writes Anthropic's events."""

from dataclasses import dataclass, field

from ...engine.delivery import Delivery
from ..errors import ApiError
from . import anthropic, codec
from .anthropic import Messages
from .base import VERDICT_KEY
from .choices import ChoicesStream, choices_of
from .codec import Json
from .messages import calls_in, read_call
from .stream import Event


@dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    """The fragments of the call's arguments."""


class MessagesStream(ChoicesStream):
    """Writes a chat stream as Anthropic's content blocks.

    Blocks come one after another, while a chat stream may interleave its calls. So the first tool call is
    streamed, and everything else after its start waits for the end.
    """

    def __init__(self, dialect: Messages) -> None:
        super().__init__(dialect)
        self._frames: list[bytes] = []
        self._started = False
        self._index = -1
        self._open_block: str | None = None
        """The type of the block at `_index`, until it is stopped."""
        self._calls: dict[int, _Call] = {}
        self._streaming_call: _Call | None = None
        self._waiting: list[tuple[str, str]] = []
        """The thinking and the text that came after the first call began, each with its block's type."""
        self._finish: Json = {}
        self._refused = False
        self._verdict: object = None

    def write(self, head: bytes, payload: Json) -> bytes:
        for choice in choices_of(payload):
            self._start_message()
            if isinstance(delta := choice.get("delta"), dict):
                self._add_delta(delta)
            if choice.get("finish_reason"):
                self._finish = choice
        return self._take_frames()

    def close(self, last: Event | None, delivery: Delivery) -> list[Event]:
        self._verdict = delivery.shown
        return super().close(last, delivery)

    def ending(self) -> bytes:
        """Ends the message. The verdict goes in `message_delta`, which needs the last chunk's usage."""
        self._start_message()
        for call in self._calls.values():
            if call is not self._streaming_call:
                self._start_call(call)
        self._streaming_call = None
        for kind, text in self._waiting:
            self._add_text(kind, text)
        if self._index < 0:
            self._start_block({"type": "text", "text": ""})
        self._stop_block()
        arguments = ["".join(call.pieces) for call in self._calls.values()]
        stop = anthropic.stop_of(self._finish, arguments, self._refused)
        usage = anthropic.usage_of(self._swapped_usage or self.usage)
        verdict = {} if self._verdict is None else {VERDICT_KEY: self._verdict}
        self._emit("message_delta", delta=stop, usage=usage, **verdict)
        self._emit("message_stop")
        return self._take_frames()

    def error_frame(self, error: ApiError) -> bytes:
        return _frame(anthropic.error_body(error))

    def _start_message(self) -> None:
        if not self._started:
            self._started = True
            message = anthropic.empty_message(self.new_id or self.id, self.model, None)
            self._emit("message_start", message=message)

    def _add_delta(self, delta: Json) -> None:
        self._refused |= bool(delta.get("refusal"))
        if thinking := anthropic.thinking_in(delta):
            self._add_text("thinking", thinking)
        if text := anthropic.text_in(delta):
            self._add_text("text", text)
        for position, piece in enumerate(calls_in(delta)):
            index = piece.get("index")
            self._add_to_call(index if isinstance(index, int) else position, piece)

    def _add_text(self, kind: str, text: str) -> None:
        """Adds to a `text` or `thinking` block. `kind` names the block, its delta type and its field."""
        if self._streaming_call:
            self._waiting.append((kind, text))
            return
        if self._open_block != kind:
            signature = {"signature": ""} if kind == "thinking" else {}
            self._start_block({"type": kind, kind: "", **signature})
        self._add_to_block({"type": f"{kind}_delta", kind: text})

    def _add_to_call(self, index: int, piece: Json) -> None:
        given = read_call(piece)
        call = self._calls.setdefault(index, _Call())
        call.id = call.id or given.id
        call.name = call.name or given.name
        call.pieces.append(given.arguments)
        if call is self._streaming_call:
            self._add_arguments(given.arguments)
        elif call.name and not self._streaming_call:
            self._streaming_call = call
            self._start_call(call)

    def _start_call(self, call: _Call) -> None:
        self._start_block(anthropic.tool_use(call.id, call.name, {}))
        self._add_arguments("".join(call.pieces))

    def _add_arguments(self, arguments: str) -> None:
        if arguments:
            self._add_to_block({"type": "input_json_delta", "partial_json": arguments})

    def _start_block(self, block: Json) -> None:
        self._stop_block()
        self._index += 1
        self._open_block = block["type"]
        self._emit("content_block_start", index=self._index, content_block=block)

    def _add_to_block(self, delta: Json) -> None:
        self._emit("content_block_delta", index=self._index, delta=delta)

    def _stop_block(self) -> None:
        if self._open_block == "thinking":
            self._add_to_block({"type": "signature_delta", "signature": anthropic.new_id("sig")})
        if self._open_block:
            self._emit("content_block_stop", index=self._index)
        self._open_block = None

    def _emit(self, kind: str, **fields: object) -> None:
        self._frames.append(_frame({"type": kind, **fields}))

    def _take_frames(self) -> bytes:
        data = b"".join(self._frames)
        self._frames.clear()
        return data


def _frame(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), codec.encode(event))
