"""Parses server-sent events, and defines the base class of each dialect's stream."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from msgspec import Struct

from ...engine.delivery import Delivery
from ...engine.draft import Draft
from ...engine.stages import Segment, TextFilter
from ..errors import ApiError, BackendFault
from . import codec
from .codec import Json

Frame = tuple[bytes, bytes | None]
"""One event: its non-data lines (name, comments) with their line ends, and its data if it has any."""

KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"[DONE]"
_BOM = b"\xef\xbb\xbf"


def write_frame(head: bytes, data: bytes | None) -> bytes:
    if data is None:
        return head + b"\n"
    return b"%bdata: %b\n\n" % (head, data.replace(b"\n", b"\ndata: "))


class FrameParser:
    """Splits incoming bytes into server-sent events, wherever the chunks are cut."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._head = b""
        self._data: list[bytes] = []
        self._after_carriage_return = False

    def feed(self, data: bytes) -> list[Frame]:
        *lines, rest = self._with_plain_line_ends(data).split(b"\n")
        if lines and self._unfinished:
            lines[0] = b"".join((*self._unfinished, lines[0]))
            self._unfinished.clear()
        if rest:
            self._unfinished.append(rest)
        frames: list[Frame] = []
        for line in lines:
            if line.startswith(b"data: "):
                self._data.append(line[6:])
            elif line:
                self._read_other(line.removeprefix(_BOM))
            elif self._data or self._head:
                frames.append((self._head, b"\n".join(self._data) if self._data else None))
                self._head, self._data = b"", []
        return frames

    def _read_other(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        if name == b"data":
            self._data.append(value.removeprefix(b" "))
        elif name != b"id":
            # After an id, the OpenAI SDK takes a keep-alive comment for an empty event.
            self._head += line + b"\n"

    def _with_plain_line_ends(self, data: bytes) -> bytes:
        if not data:
            return data
        split_pair = self._after_carriage_return and data.startswith(b"\n")
        self._after_carriage_return = data.endswith(b"\r")
        data = data[1:] if split_pair else data
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


@dataclass(slots=True)
class ChoiceState:
    """The state of one choice while a response is read: its draft, and its events that are held back."""

    segment: Segment
    text_filter: TextFilter | None = None
    finished: bool = False
    begun: bool = False
    introduced: bool = False
    """True once the client has been sent the choice's role."""
    calls: dict[int, tuple[list[str], list[str]]] = field(default_factory=dict)
    """The pieces of each tool call's name and arguments."""
    held: deque["Event"] = field(default_factory=deque)
    draft: Draft = field(init=False)
    cuts: list[tuple[int, int]] = field(init=False)

    def __post_init__(self) -> None:
        self.draft = self.segment.draft
        self.segment.cuts = self.cuts = []


class Event(Struct):
    """One event of a stream, and the choice that it belongs to."""

    head: bytes
    payload: Json | None
    """None for a comment."""
    lane: ChoiceState | None = None
    """None for an event that belongs to no choice's answer."""
    kind: Literal["text", "reasoning", "other", "last"] = "other"
    cut: tuple[int, int] = (0, 0)
    """How many characters and tokens the lane's draft has, up to and including this event."""


class Stream(ABC):
    """Reads a backend's event stream into drafts, and writes events in the client's format."""

    ends_with_done: ClassVar[bool]

    def __init__(self) -> None:
        self.fresh: deque[Event] = deque()
        """Events read from the backend that are neither sent nor held yet."""
        self.id: object = None
        self.new_id: str | None = None
        """The id to send in place of the backend's, if any."""
        self.is_identified = False
        self.model = ""
        self.usage: object = None
        self.over = False
        self.error: ApiError | None = None
        self._parser = FrameParser()

    def feed(self, data: bytes) -> list[Segment]:
        """Parses new bytes, and returns the segments that grew.

        Empty `data` means the end of the stream. An error is saved in `error` and not raised, so that earlier
        events are still sent.
        """
        grown: dict[int, Segment] = {}
        declared = False
        try:
            # A backend may end its last event with the stream instead of a blank line.
            for head, body in self._parser.feed(data or b"\n\n"):
                if not body:
                    self.fresh += [Event(head, None)] if head else []
                elif declared := body.startswith(DONE):
                    break
                elif self._take(head, self.decode(body), grown):
                    declared = True
                    break
            self.over = declared or not data
            if self.over and not self.is_complete(declared):
                raise BackendFault(
                    "disconnected", "The backend ended the stream before the answer was finished."
                )
        except ApiError as error:
            self.over, self.error = True, error
        return list(grown.values())

    def _take(self, head: bytes, payload: Json, grown: dict[int, Segment]) -> bool:
        """Reads one event, and returns True if it ends the stream."""
        if error := self.failure(payload):
            raise error
        # Azure opens with a chunk that names nothing.
        if not self.id and isinstance(envelope := payload.get("response") or payload, dict):
            self.id, self.model = envelope.get("id"), codec.model_named_in(envelope) or self.model
        ended = False
        for event in self.read(head, payload):
            self.fresh.append(event)
            if (lane := event.lane) is None or lane.segment.last:
                self._note_usage(payload)
                continue
            draft = lane.draft
            draft.model, lane.begun = self.model, True
            event.cut = draft.length, len(draft.tokens)
            grown[lane.segment.choice] = lane.segment
            if event.kind == "text":
                lane.cuts.append(event.cut)
            elif event.kind == "last":
                ended = lane.segment.last = True
                self._note_usage(payload)
        return ended and not self.ends_with_done

    def _note_usage(self, payload: Json) -> None:
        envelope = payload.get("response") or payload
        if isinstance(envelope, dict):
            self.usage = envelope.get("usage") or self.usage

    def decode(self, data: bytes) -> Json:
        return codec.decode_reply(data)

    @abstractmethod
    def read(self, head: bytes, payload: Json) -> Sequence[Event]:
        """Add an event to its draft, and take out the logprobs that the client did not ask for."""

    @abstractmethod
    def write(self, head: bytes, payload: Json) -> bytes: ...

    @abstractmethod
    def close(self, last: Event | None, delivery: Delivery) -> list[Event]:
        """Returns the events that end a lane, with held ones. `last` is None if generation was stopped."""

    @abstractmethod
    def failure(self, payload: Json) -> ApiError | None:
        """Returns the error that an event reports, or None."""

    @abstractmethod
    def error_frame(self, error: ApiError) -> bytes: ...

    @abstractmethod
    def is_complete(self, declared: bool) -> bool:
        """Whether every answer is finished. `declared` means that the backend said the stream is over."""

    def ending(self) -> bytes:
        """Returns the bytes that end a successful stream."""
        return write_frame(b"", DONE) if self.ends_with_done else b""

    def after_the_end(self, payload: Json) -> Json | None:
        """Returns the part of an event that may be sent after its lane's verdict, under `block`."""
        return None
