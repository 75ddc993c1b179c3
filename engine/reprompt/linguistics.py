"""Readability, formality and concreteness of a prompt."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from msgspec import Struct

from ..text import WORD, sentences

Band = Literal["low", "mid", "high"]
PartOfSpeech = Literal[
    "noun",
    "adjective",
    "preposition",
    "article",
    "pronoun",
    "verb",
    "adverb",
    "interjection",
    "conjunction",
    "other",
]

FORMAL: tuple[PartOfSpeech, ...] = ("noun", "adjective", "preposition", "article")
INFORMAL: tuple[PartOfSpeech, ...] = ("pronoun", "verb", "adverb", "interjection")

NEUTRAL_CONCRETENESS = 3.0

_VOWELS = re.compile(r"[aeiouyà-æè-ïò-öø-ü]+")
_SILENT_ENDING = re.compile(r"(?:[^aeiouyl]|[aeiouyl]l)e$|[^aeiouytd]ed$|(?:[^aeiouyszxcghl]|[aeiou]l)es$")
_VOWELS_IN_TWO_SYLLABLES = re.compile(r"[^cst]i[ao]|[^qg]ua|[aeiouy]ing$")


class Word(NamedTuple):
    start: int
    end: int
    part: PartOfSpeech
    rating: float | None = None
    """Concreteness from 1 to 5, if the word has been rated."""


Tagger = Callable[[str], list[Word]]


class Cuts(NamedTuple):
    low: float
    high: float

    def band(self, value: float) -> Band:
        return "low" if value <= self.low else "high" if value > self.high else "mid"


BANDS = {"readability": Cuts(13.68, 52.42), "formality": Cuts(45.65, 70.0), "concreteness": Cuts(3.03, 3.47)}


class Linguistics(Struct, frozen=True):
    readability: float
    formality: float
    concreteness: float

    def bands(self) -> dict[str, Band]:
        return {name: cuts.band(getattr(self, name)) for name, cuts in BANDS.items()}


def measure(text: str, words: Sequence[Word]) -> Linguistics:
    return Linguistics(readability(text), formality(words), concreteness(words))


def readability(text: str) -> float:
    """Flesch reading ease. Higher is easier, and it can leave the range 0 to 100."""
    words = WORD.findall(text)
    if not words:
        return 100.0
    return 206.835 - 1.015 * len(words) / len(sentences(text)) - 84.6 * fmean(map(syllables, words))


def syllables(word: str) -> int:
    """Estimated from English spelling."""
    word = word.lower()
    silent = _SILENT_ENDING.search(word) is not None
    return max(1, len(_VOWELS.findall(word)) + len(_VOWELS_IN_TWO_SYLLABLES.findall(word)) - silent)


def formality(words: Sequence[Word]) -> float:
    """The F-score of Heylighen and Dewaele, from 0 to 100."""
    counts = Counter(word.part for word in words)
    balance = sum(counts[part] for part in FORMAL) - sum(counts[part] for part in INFORMAL)
    return (100 * balance / max(1, len(words)) + 100) / 2


def concreteness(words: Sequence[Word]) -> float:
    """The mean rating of the words that have one, from 1 to 5."""
    ratings = [word.rating for word in words if word.rating is not None]
    return fmean(ratings) if ratings else NEUTRAL_CONCRETENESS
