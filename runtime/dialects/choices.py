"""What chat completions and legacy completions share: a list of choices, whole or in chunks."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from ...engine.delivery import Delivery
from ...engine.draft import Draft
from ...engine.stages import Segment
from ..errors import ApiError, ReportedError, bad_response
from . import codec
from .base import Dialect, count_or_zero, drop_echoes, show_verdict
from .codec import Json
from .stream import ChoiceState, Event, Stream, write_frame

_CONTENT_FILTER = ("index", "finish_reason", "content_filter_results", "content_filter_offsets")


class ChoicesDialect(Dialect):
    """The base of the APIs whose response is a list of `choices`."""

    @property
    def choice_count(self) -> int:
        return count_or_zero(self.body.get("n")) or 1

    @property
    def single_choice(self) -> bool:
        return self.choice_count == 1

    @property
    def can_stop_early(self) -> bool:
        return self.single_choice and not self.body.get("stream_options")

    def new_lane(self, index: int) -> ChoiceState:
        return ChoiceState(Segment(index, Draft(), False), self.text_filter and self.text_filter())

    @abstractmethod
    def read_choice(self, choice: Json, lane: ChoiceState, key: str) -> None:
        """Add a choice, or a chunk of one, to its draft. `key` is `message` or `delta`."""

    @abstractmethod
    def append_text(self, choice: Json, key: str, text: str) -> None: ...

    @abstractmethod
    def as_chunk(self, choice: Json) -> Json:
        """Converts a whole choice into the last chunk of a stream."""

    def read(self, reply: Json) -> list[Draft]:
        drafts = []
        if reply.get("prompt_logprobs") and self.wanted is None and self.body.get("prompt_logprobs") is None:
            reply["prompt_logprobs"] = None
        for position, choice in enumerate(choices_of(reply, required=True)):
            lane = self.new_lane(position)
            lane.finished = True
            self.read_choice(choice, lane, "message")
            drafts.append(lane.draft)
        return drafts

    def write(self, reply: Json, deliveries: Sequence[Delivery]) -> None:
        choices = reply["choices"]
        for position, delivery in enumerate(deliveries):
            choices[position] = self.deliver(reply, choices[position], "message", delivery)

    def deliver(self, envelope: Json, choice: Json, key: str, delivery: Delivery) -> Json:
        """Returns the choice with its delivery applied: unchanged, with a warning added, or replaced."""
        if delivery.kind == "block":
            # Built afresh, so that no field unknown to us can carry what is withheld.
            choice = {"index": choice.get("index", 0), "logprobs": None, "finish_reason": "content_filter"}
            drop_echoes(envelope)
        if delivery.kind != "pass":
            self.append_text(choice, key, delivery.addition)
        if not self.single_choice:
            show_verdict(choice, delivery)
        return choice


class ChoicesStream(Stream):
    """The stream of a chat completion or a legacy completion."""

    ends_with_done = True

    def __init__(self, dialect: ChoicesDialect) -> None:
        super().__init__()
        self._dialect = dialect
        self._lanes: dict[int, ChoiceState] = {}
        self._riskiest: Delivery | None = None
        self._latest: Json = {}
        self._swapped_usage: Json | None = None

    def read(self, head: bytes, payload: Json) -> Sequence[Event]:
        choices = choices_of(payload)
        if not choices:
            return (Event(head, payload),)
        self._latest = payload
        if len(choices) == 1:
            return (self._read_choice(head, payload, choices[0]),)
        return [self._read_choice(head, payload | {"choices": [choice]}, choice) for choice in choices]

    def _read_choice(self, head: bytes, payload: Json, choice: Json) -> Event:
        index = count_or_zero(choice.get("index"))
        lane = self._lanes.get(index) or self._lanes.setdefault(index, self._dialect.new_lane(index))
        draft = lane.draft
        length, thoughts = draft.length, len(draft.reasoning)
        last = bool(choice.get("finish_reason")) and not lane.finished
        lane.finished = lane.finished or last
        self._dialect.read_choice(choice, lane, "delta")
        if last:
            return Event(head, payload, lane, "last")
        if draft.length > length:
            return Event(head, payload, lane, "text")
        if len(draft.reasoning) > thoughts:
            return Event(head, payload, lane, "reasoning")
        if _only_opens(choice) and not lane.begun:
            lane.introduced = True
            return Event(head, payload)
        return Event(head, payload, lane)

    def write(self, head: bytes, payload: Json) -> bytes:
        if self.new_id and payload.get("id"):
            payload["id"] = self.new_id
        if self._swapped_usage and payload.get("usage"):
            payload["usage"] = self._swapped_usage
        return write_frame(head, codec.encode(payload))

    def close(self, last: Event | None, delivery: Delivery) -> list[Event]:
        lane = self._lanes[delivery.choice]
        payload = (last and last.payload) or self._latest | {"choices": [{"index": delivery.choice}]}
        choice, lane.finished = payload["choices"][0], True
        if swapped := delivery.swapped and delivery.swapped.response:
            choice = self._dialect.as_chunk(swapped["choices"][0])
            self._swapped_usage = swapped.get("usage")
            drop_echoes(payload)
        choice = self._dialect.deliver(payload, choice, "delta", delivery)
        replaced = bool(swapped) or delivery.kind == "block"
        if isinstance(choice.get("delta"), dict):
            if replaced and not lane.introduced:
                choice["delta"]["role"] = "assistant"
            # The one place where openai-python's stream helper keeps an unknown field.
            show_verdict(choice["delta"], delivery)
            # LangChain drops unknown fields, but keeps this id, with which the verdict can be looked up.
            if delivery.shown is not None and isinstance(payload.get("id"), str):
                choice["delta"].setdefault("id", self.new_id or payload["id"])
        if self._riskiest is None or delivery.risk > self._riskiest.risk:
            self._riskiest = delivery
        payload["choices"] = [choice]
        show_verdict(payload, self._riskiest)
        ending = Event(last.head if last else b"", payload)
        return [ending] if replaced else [*lane.held, ending]

    def failure(self, payload: Json) -> ApiError | None:
        error = payload.get("error")
        return ReportedError(error) if error else None

    def error_frame(self, error: ApiError) -> bytes:
        return self.write(b"", error.body())

    def is_complete(self, declared: bool) -> bool:
        # A backend may ignore `n`, so once it declares the stream over, any number of choices will do.
        expected = 1 if declared else self._dialect.choice_count
        return len(self._lanes) >= expected and all(lane.finished for lane in self._lanes.values())

    def after_the_end(self, payload: Json) -> Json | None:
        """Lets the usage through, and the results of Azure's content filter, which arrive late."""
        (choice,) = payload["choices"]
        if choice.get("finish_reason") == "content_filter" or choice.get("content_filter_results"):
            kept = {name: choice[name] for name in _CONTENT_FILTER if name in choice}
            return payload | {"choices": [kept | ({"delta": {}} if "delta" in choice else {"text": ""})]}
        return payload | {"choices": []} if payload.get("usage") else None


def choices_of(payload: Json, required: bool = False) -> list[Json]:
    choices: Any = payload.get("choices")
    if not choices and not required:
        return []
    listed = isinstance(choices, list) and choices and isinstance(choices[0], dict)
    if listed and (len(choices) == 1 or all(isinstance(choice, dict) for choice in choices)):
        return choices
    raise bad_response("a response without a list of choices")


def _only_opens(choice: Json) -> bool:
    """Whether a chunk holds nothing but the role."""
    delta = choice.get("delta")
    if not isinstance(delta, dict) or not delta.get("role"):
        return False
    return all(name in ("index", "delta", "role") or not value for name, value in (choice | delta).items())
