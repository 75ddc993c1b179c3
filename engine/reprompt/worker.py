"""The part of reprompting that needs models: its jobs, and the paper's comprehension score."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec import Struct, structs

from ..stages import Job
from ..text import WORD
from .gates import Reader, gate
from .message import protected_ranges
from .pauses import Linguistics, Paused, Pauser, formality, measure
from .report import Candidate, Method, WordWeight


class Attribution(NamedTuple):
    words: list[list[WordWeight]]
    methods: list[Method]


class Attribute(Protocol):
    """Weighs each word of each text by its effect on the model's answer, within `seconds`."""

    def __call__(self, texts: Sequence[str], seconds: float) -> Attribution: ...


class ScoredWordings(Struct):
    candidates: list[Candidate]
    methods: list[Method]


class Gate(Job[list[Candidate]], frozen=True):
    """A job that decides which paraphrases keep the question's details and meaning."""

    question: str
    paraphrases: tuple[str, ...]


class Score(Job[ScoredWordings], frozen=True):
    """A job that gives each candidate its comprehension score, with `seconds` for attribution."""

    candidates: tuple[Candidate, ...]
    seconds: float


class Formality(Job[float], frozen=True):
    """A job that gives a message's formality score."""

    message: str


class Measure(Job[Linguistics], frozen=True):
    """A job that gives a message's three linguistic scores."""

    message: str


class Pause(Job[Paused], frozen=True):
    """A job that inserts pauses into a message, no more than `room` of them."""

    message: str
    room: int | None = None


@dataclass(frozen=True)
class Worker:
    """Runs the reprompting jobs in the model process."""

    read: Reader
    attribute: Attribute
    topics: "Topics"
    pauser: Pauser

    def __call__(
        self, job: Gate | Score | Formality | Measure | Pause
    ) -> list[Candidate] | ScoredWordings | float | Linguistics | Paused:
        match job:
            case Gate(question, paraphrases):
                return gate(question, paraphrases, self.read)
            case Score(candidates, seconds):
                return self._score(candidates, seconds)
            case Formality(message):
                return formality(self.pauser.tag(message))
            case Measure(message):
                return measure(message, self.pauser.tag(message))
            case Pause(message, room):
                return self.pauser(message, protected_ranges(message), room)

    def _score(self, candidates: Sequence[Candidate], seconds: float) -> ScoredWordings:
        texts = [candidate.text or "" for candidate in candidates]
        attribution = self.attribute(texts, seconds)
        scores = comprehend(texts, attribution.words, self.topics)
        scored = [
            structs.replace(candidate, words=words, distance=distance, topic=topic, comprehension=score)
            for candidate, words, (distance, topic, score) in zip(
                candidates, attribution.words, scores, strict=True
            )
        ]
        return ScoredWordings(scored, attribution.methods)


Vector = dict[str, float]
"""A value for each word. Absent words are 0."""

Topics = Callable[[Sequence[Sequence[str]]], list[Vector]]
"""For each document, the sum over topics of P(topic | document) * P(word | topic)."""

PLACES = 4
"""Scores that agree to this many places are a tie."""


class Comprehension(NamedTuple):
    distance: float
    topic: float
    score: float


def comprehend(
    texts: Sequence[str], attributions: Sequence[Sequence[WordWeight]], topics: Topics
) -> list[Comprehension]:
    """The paper's comprehension score of each wording.

    It is the mean of two cosines with the wordings' average: one of the word attributions, and one of those
    weighted by topic.
    """
    vectors = [_vector(text, words) for text, words in zip(texts, attributions, strict=True)]
    topical = [
        {word: value * weights.get(word, 0.0) for word, value in vector.items()}
        for vector, weights in zip(
            vectors, topics([WORD.findall(text.lower()) for text in texts]), strict=True
        )
    ]
    return [
        Comprehension(*(round(value, PLACES) for value in (distance, topic, (distance + topic) / 2)))
        for distance, topic in zip(_nearness_to_mean(vectors), _nearness_to_mean(topical), strict=True)
    ]


def _vector(text: str, words: Sequence[WordWeight]) -> Vector:
    vector: Vector = defaultdict(float)
    for word in words:
        vector[text[word.start : word.end].lower()] += word.weight
    return vector


def _nearness_to_mean(vectors: Sequence[Vector]) -> list[float]:
    # A cosine ignores length, so the sum serves as the mean.
    total = {word: sum(vector.get(word, 0.0) for vector in vectors) for word in sorted(set().union(*vectors))}
    return [_cosine(vector, total) for vector in vectors]


def _cosine(vector: Vector, other: Vector) -> float:
    lengths = math.hypot(*vector.values()) * math.hypot(*other.values())
    return sum(value * other[word] for word, value in vector.items()) / lengths if lengths else 0.0
