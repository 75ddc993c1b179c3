"""A bag of words and word pairs with one hidden layer, which reads a sentence in microseconds.

Each word's vector is distilled from a multilingual encoder, so a word that was never trained on counts as its
translations and synonyms do. `python -m benchmarks.claims.train` makes the weights.
"""

import gzip
import math
import re
from collections.abc import Container, Iterable
from functools import cache, lru_cache
from itertools import count, pairwise
from pathlib import Path

import msgspec
import numpy as np

from ..text import WORD

WEIGHTS = Path(__file__).with_name("network.msgpack.gz")

_TOKEN = re.compile(rf"(?=\S)(?:{WORD.pattern}|[^\w\s])")
_LONGEST_WORD = 24
_MOST_CHARACTERS = 1000
_ALIKE = str.maketrans("’？！：，。؟،।、", "'?!:,.?,.,")


class Head(msgspec.Struct):
    """The output layer for one task."""

    labels: list[str]
    weights: list[list[int]]
    """For each hidden unit, its weight on each label."""
    biases: list[float]
    scale: float


class Weights(msgspec.Struct):
    features: str
    """The names of the features, one on each line."""
    vectors: bytes
    """A signed byte for each feature and hidden unit."""
    heads: dict[str, Head]


def tokens(text: str) -> list[str]:
    """Words and punctuation, as they are written."""
    text = text[:_MOST_CHARACTERS]
    return _TOKEN.findall(text if text.isascii() else text.translate(_ALIKE))


def plain(token: str) -> str:
    """A token in lower case and of bounded length. Every number becomes "0"."""
    return "0" if token[0].isdigit() else token[:_LONGEST_WORD].lower()


def word_features(token: str, known: Container[str]) -> list[str]:
    """The word or the longest known start of it, its endings, and whether it has a capital."""
    word = plain(token)
    shortest = min(len(word), 4 if word.isascii() else 2)
    starts = (word[:size] for size in range(len(word), shortest - 1, -1))
    found = [next((start for start in starts if start in known), "<unknown>")]
    found += [f"-{word[-size:]}" for size in (2, 3, 5) if len(word) > size]
    return [*found, "<capital>"] if token[0].isupper() else found


def pair_features(words: list[str]) -> Iterable[str]:
    return map(" ".join, pairwise(["<start>", *words, "<end>"]))


class ClaimClassifier:
    """The classifier of sentences, requests and JSON keys. Each of these tasks has its own `Head`."""

    def __init__(self, weights: Weights) -> None:
        self._rows = dict(zip(weights.features.split("\n"), count()))
        self._vectors = weights.vectors
        self._width = len(weights.vectors) // len(self._rows)
        # Every pair of a text is looked up, so pairs get a small table that stays in the CPU's cache.
        self._pairs = {feature: self._vector(feature) for feature in self._rows if " " in feature}
        self._heads = {
            name: (head, np.array(head.weights, np.float32)) for name, head in weights.heads.items()
        }
        self._word = lru_cache(maxsize=1 << 14)(self._read_word)

    def __call__(self, task: str, text: str) -> dict[str, float]:
        """The probability of each of the task's labels."""
        head, weights = self._heads[task]
        read = list(map(self._word, tokens(text)))
        words = [word for word, _ in read]
        vectors = [own for _, own in read]
        vectors += filter(None, map(self._pairs.get, pair_features(words)))
        matrix = np.frombuffer(b"".join(vectors), np.int8).reshape(-1, self._width)
        hidden = np.add.reduce(matrix, dtype=np.float32)
        sums = np.maximum(hidden, 0.0).dot(weights).tolist()
        scale = head.scale / math.sqrt(len(words) + 1)
        logits = [total * scale + bias for total, bias in zip(sums, head.biases, strict=True)]
        top = max(logits)
        odds = [math.exp(logit - top) for logit in logits]
        total = sum(odds)
        return {label: each / total for label, each in zip(head.labels, odds, strict=True)}

    def _read_word(self, token: str) -> tuple[str, bytes]:
        """A token's plain form, and its features' vectors, end to end."""
        known = (feature for feature in word_features(token, self._rows) if feature in self._rows)
        return plain(token), b"".join(map(self._vector, known))

    def _vector(self, feature: str) -> bytes:
        start = self._rows[feature] * self._width
        return self._vectors[start : start + self._width]


@cache
def network() -> ClaimClassifier:
    return ClaimClassifier(msgspec.msgpack.decode(gzip.decompress(WEIGHTS.read_bytes()), type=Weights))
