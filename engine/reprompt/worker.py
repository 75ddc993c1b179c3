"""The part of reprompting that needs models. It runs apart from the event loop, one job at a time."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, structs

from ..entailment import Entailment
from .comprehension import Topics, comprehend
from .gates import gate
from .pauses import Paused, Pauser
from .protect import protected_ranges
from .report import Candidate, Method, WordWeight


class Attribution(NamedTuple):
    words: list[list[WordWeight]]
    methods: list[Method]


class Attribute(Protocol):
    def __call__(self, texts: Sequence[str], seconds: float) -> Attribution: ...


class Gate(Struct, frozen=True):
    """Gives a `Candidate` for each distinct paraphrase."""

    question: str
    paraphrases: tuple[str, ...]


class Score(Struct, frozen=True):
    """Gives `Scored`."""

    candidates: tuple[Candidate, ...]
    seconds: float


class Pause(Struct, frozen=True):
    """Gives `Paused`."""

    message: str
    room: int | None


class Scored(Struct):
    candidates: list[Candidate]
    methods: list[Method]


class Job(NamedTuple):
    task: Gate | Score | Pause
    expires: float
    """By the wall clock, which processes share."""


Work = Callable[[Job], Awaitable[Any]]
"""Gives the task's result, or None if the job expired while it waited."""


@dataclass(frozen=True)
class Worker:
    entail: Entailment
    attribute: Attribute
    topics: Topics
    pauser: Pauser

    def __call__(self, job: Job) -> list[Candidate] | Scored | Paused | None:
        left = job.expires - time.time()
        if left <= 0:
            return None
        match job.task:
            case Gate(question, paraphrases):
                return gate(question, paraphrases, self.entail)
            case Score(candidates, seconds):
                # Half of what is left keeps a slow pass, and the pauses after it, inside the deadline.
                return self._score(candidates, min(seconds, left / 2))
            case Pause(message, room):
                return self.pauser(message, protected_ranges(message), room)

    def _score(self, candidates: Sequence[Candidate], seconds: float) -> Scored:
        texts = [candidate.text or "" for candidate in candidates]
        attribution = self.attribute(texts, seconds)
        scores = comprehend(texts, attribution.words, self.topics)
        scored = [
            structs.replace(candidate, words=words, distance=distance, topic=topic, comprehension=score)
            for candidate, words, (distance, topic, score) in zip(
                candidates, attribution.words, scores, strict=True
            )
        ]
        return Scored(scored, attribution.methods)
