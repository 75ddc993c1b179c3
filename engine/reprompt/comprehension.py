"""The comprehension score, by which one wording of a question is chosen."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..text import WORD
from .report import WordWeight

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
