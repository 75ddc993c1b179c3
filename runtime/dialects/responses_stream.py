"""The event stream of POST /v1/responses. Clients accept only its own event types, in their proper order."""

from collections.abc import Iterator, Sequence

from ...engine.delivery import Delivery
from ...engine.draft import Draft
from ...engine.stages import Segment
from ..errors import ApiError, ReportedError, bad_response
from . import codec
from .base import show_verdict, with_answer_of
from .codec import Json
from .logprobs import read_entries
from .messages import objects
from .responses import Responses, message_item, text_part, text_parts
from .stream import ChoiceState, Event, Stream, write_frame

TEXT_DELTA = "response.output_text.delta"
_LONG_EVENT = 2000
_OPENING = frozenset({"response.created", "response.queued", "response.in_progress"})
_TERMINAL = frozenset({"response.completed", "response.incomplete"})
_CLOSING = frozenset({"response.output_text.done", "response.content_part.done", "response.output_item.done"})


class ResponsesStream(Stream):
    ends_with_done = False

    def __init__(self, dialect: Responses) -> None:
        super().__init__()
        self._dialect = dialect
        self._lane = ChoiceState(Segment(0, Draft(), False), dialect.text_filter and dialect.text_filter())
        self._in_reasoning = False
        self._last_delta: Json = {}
        self._closing: list[Event] = []
        """The events that close a text part. They are held, in case a notice must go before them."""
        self._sent = SentOutput()
        self._sequence = 0

    def decode(self, data: bytes) -> Json:
        # The events that close a text each repeat all of its logprobs.
        return self._dialect.decode(data) if len(data) > _LONG_EVENT else codec.decode_reply(data)

    def read(self, head: bytes, payload: Json) -> Sequence[Event]:
        kind = str(payload.get("type"))
        if kind in _TERMINAL and not self._lane.finished:
            return (*self._held_by_filter(), self._read_terminal(head, payload))
        if kind in _OPENING and isinstance(response := payload.get("response"), dict):
            self._dialect.tidy_response(response)
            return (Event(head, payload, self._lane if response.get("output") else None),)
        event = (
            self._read_delta(head, payload) if kind == TEXT_DELTA else self._read_other(head, payload, kind)
        )
        if kind in _CLOSING and event.kind == "other" and self._last_delta:
            remainder = self._held_by_filter()
            self._closing.append(event)
            return remainder
        if not self._closing:
            return (event,)
        closing, self._closing = self._closing, []
        return (*closing, event)

    def _read_delta(self, head: bytes, payload: Json) -> Event:
        lane, text = self._lane, payload.get("delta")
        if not isinstance(text, str):
            raise bad_response("a text event without text")
        if lane.text_filter:
            text = payload["delta"] = lane.text_filter.feed(text)
        lane.draft.add_text(text)
        read_entries(lane.draft, payload.get("logprobs") or [])
        self._dialect.tidy_part(payload)
        self._last_delta = payload
        return Event(head, payload, lane, "text")

    def _read_other(self, head: bytes, payload: Json, kind: str) -> Event:
        item, part = payload.get("item"), payload.get("part")
        if isinstance(item, dict):
            self._in_reasoning = item.get("type") == "reasoning"
            self._dialect.tidy_item(item)
        self._dialect.tidy_part(part if isinstance(part, dict) else payload)
        if not (self._in_reasoning or kind.startswith("response.reasoning")):
            return Event(head, payload, self._lane)
        thought = payload.get("delta") if kind == "response.reasoning_text.delta" else ""
        self._lane.draft.reasoning.append(thought if isinstance(thought, str) else "")
        return Event(head, payload, self._lane, "reasoning")

    def _read_terminal(self, head: bytes, payload: Json) -> Event:
        """Reads the terminal event, which repeats the whole answer. Clients trust it over the deltas."""
        if not isinstance(response := payload.get("response"), dict):
            raise bad_response("a terminal event without a response")
        lane, (whole,) = self._lane, self._dialect.read(response)
        streamed = lane.draft
        if whole.length > streamed.length and whole.text.startswith(streamed.text):
            streamed.add_text(whole.text[streamed.length :])
        elif whole.length > streamed.length:
            streamed.parts, streamed.length = whole.parts, whole.length
        # Only this event lists the end token, in vLLM.
        if len(whole.tokens) > len(streamed.tokens):
            streamed.tokens = whole.tokens
        streamed.calls_tool, streamed.refused = whole.calls_tool, whole.refused
        streamed.calls, streamed.truncated = whole.calls, whole.truncated
        lane.finished = True
        return Event(head, payload, lane, "last")

    def _held_by_filter(self) -> Sequence[Event]:
        text = self._lane.text_filter.feed("", last=True) if self._lane.text_filter else ""
        if not text:
            return ()
        self._lane.draft.add_text(text)
        return (self._event(self._last_delta | {"delta": text, "logprobs": []}),)

    def write(self, head: bytes, payload: Json) -> bytes:
        if self.new_id and isinstance(payload.get("response"), dict):
            payload["response"]["id"] = self.new_id
        self._sent.note(payload)
        if "sequence_number" in payload:
            # Events that we add or withhold must leave neither repeats nor gaps.
            payload["sequence_number"] = self._sequence
            self._sequence += 1
        return write_frame(head, codec.encode(payload))

    def close(self, last: Event | None, delivery: Delivery) -> list[Event]:
        assert last and last.payload, "This stream is never stopped early."
        response = last.payload["response"]
        if swapped := delivery.swapped and delivery.swapped.response:
            response = with_answer_of(response, swapped) | {"id": response.get("id")}
        show_verdict(response, delivery)
        if delivery.kind == "block":
            events = list(map(self._event, self._sent.finish_with(delivery.addition)))
            self._dialect.mark_blocked(response, self._sent.items)
        elif swapped:
            text = "".join(part["text"] for item in objects(swapped["output"]) for part in text_parts(item))
            events = list(map(self._event, self._sent.finish_with(text + delivery.addition)))
            response["output"] = self._sent.items
        else:
            self._dialect.write(response, [delivery])
            return [*self._lane.held, *self._closing_with(delivery.addition), last]
        kind = "response.incomplete" if response.get("status") == "incomplete" else "response.completed"
        return [*events, self._event({"type": kind, "response": response})]

    def _closing_with(self, notice: str) -> list[Event]:
        if not (notice and self._closing):
            return self._closing
        for event in self._closing:
            payload = event.payload or {}
            parts = [payload, payload.get("part") or {}, *list(text_parts(payload.get("item") or {}))[-1:]]
            for part in parts:
                part.update({"text": part["text"] + notice} if "text" in part else {})
        return [self._event(self._last_delta | {"delta": notice, "logprobs": []}), *self._closing]

    def _event(self, payload: Json) -> Event:
        head = b"event: %b\n" % payload["type"].encode()
        return Event(head, payload | {"sequence_number": 0}, self._lane, "text")

    def failure(self, payload: Json) -> ApiError | None:
        if payload.get("type") == "response.failed":
            response = payload.get("response")
            return ReportedError(
                (isinstance(response, dict) and response.get("error")) or "The response failed."
            )
        if payload.get("type") == "error" or payload.get("error"):
            return ReportedError(
                payload.get("error") or {key: payload.get(key) for key in ("message", "code")}
            )
        return None

    def error_frame(self, error: ApiError) -> bytes:
        # The API documents the fields at the top level, and the SDKs raise only if they are under `error`.
        payload = error.body()["error"] | error.body() | {"type": "error", "sequence_number": 0}
        return self.write(b"event: error\n", payload)

    def is_complete(self, declared: bool) -> bool:
        return self._lane.finished


class SentOutput:
    """Tracks the output that was sent, so that the stream can be ended validly at any point."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self._open_item: Json | None = None
        self._closed_parts: list[Json] = []
        self._open_text: list[str] | None = None

    def note(self, payload: Json) -> None:
        kind = payload.get("type")
        if kind == TEXT_DELTA and self._open_text is not None:
            self._open_text.append(payload["delta"])
        elif kind == "response.output_item.added":
            self._open_item, self._closed_parts = payload.get("item"), []
        elif kind == "response.content_part.added":
            self._open_text = []
        elif kind == "response.content_part.done":
            self._open_text, self._closed_parts = None, [*self._closed_parts, payload.get("part") or {}]
        elif kind == "response.output_item.done":
            self._open_item, self._open_text = None, None
            self.items.append(payload.get("item") or {})

    def finish_with(self, text: str) -> Iterator[Json]:
        """Yields events that add `text` and close all open items. Writing them completes `items`."""
        index, item = len(self.items), self._open_item
        if item is not None and item.get("type") != "message":
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
            index, item = index + 1, None
        parts, sent = (self._closed_parts, self._open_text) if item else ([], None)
        if item is None:
            item = message_item()
            yield {
                "type": "response.output_item.added",
                "output_index": index,
                "item": item | {"status": "in_progress"},
            }
        place = {"item_id": item.get("id"), "output_index": index, "content_index": len(parts)}
        if sent is None:
            yield {"type": "response.content_part.added", **place, "part": text_part("")}
        part = text_part("".join(sent or ()) + text)
        yield {"type": TEXT_DELTA, **place, "delta": text, "logprobs": []}
        yield {"type": "response.output_text.done", **place, "text": part["text"], "logprobs": []}
        yield {"type": "response.content_part.done", **place, "part": part}
        done = item | {"status": "completed", "content": [*parts, part]}
        yield {"type": "response.output_item.done", "output_index": index, "item": done}
