"""A bag of words and word pairs with one hidden layer, which reads a sentence in microseconds.

Each word's vector is distilled from a multilingual encoder, so a word that was never trained on counts as its
translations and synonyms do. `python -m benchmarks.claims.train` makes the weights.
"""

import gzip
import math
import re
import struct
from collections.abc import Container, Iterable
from functools import cache, lru_cache
from itertools import pairwise
from operator import mul
from pathlib import Path

import msgspec

from ..text import WORD

WEIGHTS = Path(__file__).with_name("network.msgpack.gz")

_TOKEN = re.compile(rf"{WORD.pattern}|[^\w\s]")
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


class _Lanes:
    """Packs a vector into one big integer, which Python adds and scales many times faster than a list."""

    def __init__(self, size: int) -> None:
        self._layout = struct.Struct(f"<{size}i")
        self._signs = int.from_bytes(b"\0\0\0\x80" * size, "little")

    def pack(self, values: Iterable[int]) -> int:
        return (int.from_bytes(self._layout.pack(*values), "little") ^ self._signs) - self._signs

    def unpack(self, packed: int) -> tuple[int, ...]:
        return self._layout.unpack(
            ((packed + self._signs) ^ self._signs).to_bytes(self._layout.size, "little")
        )


class ClaimClassifier:
    """The classifier of sentences, requests and JSON keys. Each of these tasks has its own `Head`."""

    def __init__(self, weights: Weights) -> None:
        features = weights.features.split("\n")
        self._width = len(weights.vectors) // len(features)
        self._offsets = dict(zip(features, range(0, len(weights.vectors), self._width), strict=True))
        self._vectors = memoryview(weights.vectors).cast("b")
        self._hidden = _Lanes(self._width)
        self._heads = {
            name: (head, lanes := _Lanes(len(head.labels)), list(map(lanes.pack, head.weights)))
            for name, head in weights.heads.items()
        }
        self._vector = lru_cache(maxsize=1 << 14)(self._vector_at)
        self._word = lru_cache(maxsize=1 << 14)(self._read_word)

    def __call__(self, task: str, text: str) -> dict[str, float]:
        """The probability of each of the task's labels."""
        head, lanes, rows = self._heads[task]
        found = tokens(text)
        words, vectors = zip(*map(self._word, found), strict=True) if found else ((), ())
        pairs = filter(None, map(self._offsets.get, pair_features([*words])))
        hidden = self._hidden.unpack(sum(vectors) + sum(map(self._vector, pairs)))
        sums = lanes.unpack(sum(map(mul, [unit if unit > 0 else 0 for unit in hidden], rows)))
        scale = head.scale / math.sqrt(len(found) + 1)
        logits = [total * scale + bias for total, bias in zip(sums, head.biases, strict=True)]
        top = max(logits)
        odds = [math.exp(logit - top) for logit in logits]
        total = sum(odds)
        return {label: each / total for label, each in zip(head.labels, odds, strict=True)}

    def _read_word(self, token: str) -> tuple[str, int]:
        offsets = map(self._offsets.get, word_features(token, self._offsets))
        return plain(token), sum(self._vector_at(offset) for offset in offsets if offset is not None)

    def _vector_at(self, offset: int) -> int:
        return self._hidden.pack(self._vectors[offset : offset + self._width])


@cache
def network() -> ClaimClassifier:
    return ClaimClassifier(msgspec.msgpack.decode(gzip.decompress(WEIGHTS.read_bytes()), type=Weights))
