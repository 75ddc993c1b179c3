"""The base class of dialects, and helpers that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any, ClassVar, Self

from ...engine.delivery import Delivery
from ...engine.draft import Draft
from ...engine.prompt import Passage, Prompt
from ...engine.reprompt.report import Reason
from ...engine.stages import TextFilter
from ...engine.verdict import Action
from .codec import Json, decode_reply

VERDICT_KEY = "hallucination"

# Top-level fields in which backends repeat the answer.
_ECHOING_FIELDS = ("__verbose", "output_messages", "output_text")
_ANSWER_FIELDS = ("id", "model", "choices", "output", "status", "incomplete_details", "usage")
_UNGUARDABLE = ("return_tokens_as_token_ids", "logprob_token_ids", "use_beam_search", "post_sampling_probs")


class Dialect(ABC):
    """One request in one API's format. It reads the prompt and the answer, and writes the delivery."""

    path: ClassVar[str]
    conversation_key: ClassVar[str]
    unguardable_options: ClassVar[tuple[str, ...]] = _UNGUARDABLE
    """Options that suppress or distort logprobs, or deliver the answer some other way."""

    def __init__(self, body: Json) -> None:
        self.body = body
        self.streamed = bool(body.get("stream"))
        self.wanted = self._alternatives_wanted()
        """How many alternatives the client asked for. None if it asked for no logprobs, and -1 for all."""
        self.asked = 0
        """How many alternatives we asked the backend for. 0 if we left the request's logprobs alone."""
        self.text_filter: type[TextFilter] | None = None
        """What the text of each answer passes through, if anything."""

    def unstreamed(self) -> Self:
        """Returns a copy of the request that asks for one whole answer."""
        twin = copy(self)
        twin.body = {
            name: value
            for name, value in self.body.items()
            if name not in ("stream", "stream_options", "n", "request_id")
        }
        twin.streamed, twin.asked = False, 0
        return twin

    def unguardable_option(self, action: Action) -> str | None:
        """Returns the name of a request option that would prevent `action`, if there is one."""
        if action != "block":
            return None
        return next((name for name in self.unguardable_options if self.body.get(name)), None)

    def with_logprobs(self, body: Json, alternatives: int) -> Json:
        """Returns `body` with options for this many alternatives, or unchanged if it asks for enough."""
        if self.wanted is not None and not 0 <= self.wanted < alternatives:
            return body
        self.asked = alternatives
        return body | self._logprob_options(alternatives)

    @property
    def trims_logprobs(self) -> bool:
        """Whether the client wants logprobs, but with fewer alternatives than the backend was asked for."""
        return self.wanted is not None and self.asked > 0

    @property
    def single_choice(self) -> bool:
        return self.body.get("n") in (None, 1)

    @property
    def is_stored(self) -> bool:
        """Whether the backend may keep the request, so that a later one can continue it by its id."""
        return False

    def obstacle(self) -> Reason | None:
        """Returns why a second answer could not replace the first, or None if it could."""
        return None if self.single_choice else "several_choices"

    @property
    def can_stop_early(self) -> bool:
        """Whether a stream is still valid if generation stops when an answer is blocked."""
        return False

    @property
    def temperature(self) -> float | None:
        value = self.body.get("temperature")
        return float(value) if isinstance(value, int | float) and 0 <= value <= 100 else None

    @abstractmethod
    def _alternatives_wanted(self) -> int | None: ...

    @abstractmethod
    def _logprob_options(self, alternatives: int) -> Json: ...

    @abstractmethod
    def clean_history(self, notices: Sequence[str]) -> None:
        """Remove the verdicts and notices that we added to earlier answers."""

    @abstractmethod
    def prompt(self, context: tuple[Passage, ...]) -> Prompt: ...

    def prompt_of(self, choice: int, first: Prompt) -> Prompt | None:
        """Returns a choice's own prompt in a batch request, or None if it shares the first prompt."""
        return None

    @abstractmethod
    def ends_with_question(self) -> bool:
        """Whether the request ends in a message from the user, which may be rewritten."""

    @abstractmethod
    def with_question(self, question: str) -> Json: ...

    def continued(self, answer: str, message: str) -> Json:
        """Returns the body with two more turns: the model's `answer`, and a `message` from the user."""
        given = self.body[self.conversation_key]
        earlier = given if isinstance(given, list) else [{"role": "user", "content": given}]
        turns = [{"role": "assistant", "content": answer}, {"role": "user", "content": message}]
        return self.body | {self.conversation_key: [*earlier, *turns]}

    def decode(self, data: bytes) -> Json:
        """Decodes a whole response for `read`."""
        return decode_reply(data)

    @abstractmethod
    def read(self, reply: Json) -> list[Draft]:
        """Returns a draft for each choice, and removes unrequested logprobs from `reply`."""

    @abstractmethod
    def write(self, reply: Json, deliveries: Sequence[Delivery]) -> None:
        """Apply each choice's delivery to `reply`."""

    def for_client(self, reply: Json) -> Json:
        """Translates a finished reply to the client's API, if the backend was called through another."""
        return reply


def drop_echoes(reply: Json) -> None:
    """Removes the top-level fields in which some backends repeat the answer."""
    for name in _ECHOING_FIELDS:
        reply.pop(name, None)


def with_answer_of(first: Json, second: Json) -> Json:
    """Returns the first response with the second's answer.

    The second's other fields are left out, since they can repeat a prompt that quotes the operator's
    documents.
    """
    drop_echoes(first)
    return first | {name: second[name] for name in _ANSWER_FIELDS if name in second}


def count_or_zero(value: Any) -> int:
    return value if isinstance(value, int) else 0


def text_or_empty(value: Any) -> str:
    return value if isinstance(value, str) else ""


def show_verdict(target: Json, delivery: Delivery) -> None:
    if delivery.shown is not None:
        target[VERDICT_KEY] = delivery.shown
