"""The SCA paper's linguistic scores, which decide where [PAUSE] tokens go in a prompt, and how many."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Literal, NamedTuple

from msgspec import Struct

from ..claims import find_question
from ..stages import Model
from ..text import WORD, Range
from .pause_token import PAUSE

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


class TaggedWord(NamedTuple):
    start: int
    end: int
    part: PartOfSpeech
    rating: float | None = None
    """Concreteness from 1 to 5, if the word has been rated."""


Tagger = Callable[[str], list[TaggedWord]]


class Cuts(NamedTuple):
    """The two boundaries that divide a score into low, mid and high."""

    low: float
    high: float

    def band(self, value: float) -> Band:
        return "low" if value <= self.low else "high" if value > self.high else "mid"


BANDS = {"readability": Cuts(13.68, 52.42), "formality": Cuts(45.65, 70.0), "concreteness": Cuts(3.03, 3.47)}


class Linguistics(Struct, frozen=True):
    """A text's three linguistic scores."""

    readability: float
    formality: float
    concreteness: float

    def bands(self) -> dict[str, Band]:
        return {name: cuts.band(getattr(self, name)) for name, cuts in BANDS.items()}


def measure(text: str, words: Sequence[TaggedWord]) -> Linguistics:
    return Linguistics(readability(text), formality(words), concreteness(words))


def readability(text: str) -> float:
    """Flesch reading ease. Higher is easier, and it can leave the range 0 to 100."""
    from textstat import textstat

    return textstat.flesch_reading_ease(text) if WORD.search(text) else 100.0


def formality(words: Sequence[TaggedWord]) -> float:
    """The F-score of Heylighen and Dewaele, from 0 to 100."""
    counts = Counter(word.part for word in words)
    balance = sum(counts[part] for part in FORMAL) - sum(counts[part] for part in INFORMAL)
    return (100 * balance / max(1, len(words)) + 100) / 2


def concreteness(words: Sequence[TaggedWord]) -> float:
    """The mean rating of the words that have one, from 1 to 5."""
    ratings = [word.rating for word in words if word.rating is not None]
    return fmean(ratings) if ratings else NEUTRAL_CONCRETENESS


COUNTS: dict[Band, int] = {"high": 2, "mid": 5, "low": 10}
"""How many pauses follow a chunk of words, by the band of its abstractness."""

DEFAULT_CUTS = Cuts(0.0176, 0.2898)
"""The bands of abstractness, as the quick preset of `comeagain tune` fits them on SQuAD and CommonsenseQA."""
DEFAULT_CAP = 32

Placement = Literal["throughout", "question", "end"]
"""Where pauses go.

`throughout` is after any preposition or conjunction, as in the paper. `question` is after those of the
question alone. `end` is all at the end of the message.
"""


class Site(NamedTuple):
    """A place where pauses may go."""

    offset: int
    """The end of a conjunction or preposition."""
    abstractness: float
    """The abstractness of the chunk of words that ends there."""


class Paused(NamedTuple):
    text: str
    pauses: int


@dataclass(frozen=True)
class Pauser:
    """Inserts [PAUSE] tokens into a prompt, at most `cap` of them."""

    tag: Tagger
    cuts: Cuts = DEFAULT_CUTS
    cap: int = DEFAULT_CAP
    placement: Placement = "throughout"

    def __call__(self, text: str, protected: Sequence[Range] = (), room: int | None = None) -> Paused:
        """`text` with pauses, none strictly inside a protected range and no more than `room` in all."""
        if PAUSE in text or (0, len(text)) in protected:
            # Its author has placed them already, or all of it must stay as it is.
            return Paused(text, 0)
        budget = self.cap if room is None else min(self.cap, room)
        if self.placement == "end":
            return Paused(text + f" {PAUSE}" * budget, budget)
        start, end = (0, len(text)) if self.placement == "throughout" else find_question(text) or (0, 0)
        words = [
            TaggedWord(start + each.start, start + each.end, each.part, each.rating)
            for each in self.tag(text[start:end])
        ]
        counts = self._share_out(find_sites(text, words, protected), budget)
        return Paused(_insert(text, counts), sum(counts.values()))

    def _share_out(self, sites: Iterable[Site], budget: int) -> dict[int, int]:
        """Divide the budget of pauses among the sites.

        The chunks that need them most go first, and each gets its full count or none.
        """
        counts = {}
        for site in sorted(sites, key=lambda site: site.abstractness):
            count = COUNTS[self.cuts.band(site.abstractness)]
            if count <= budget:
                counts[site.offset] = count
                budget -= count
        return counts


def find_sites(text: str, words: Sequence[TaggedWord], protected: Sequence[Range] = ()) -> Iterator[Site]:
    """The places for pauses: after each preposition or conjunction that is outside the protected ranges."""
    chunk_start = 0
    for index, word in enumerate(words[:-1]):
        if word.part not in ("preposition", "conjunction") or not _stands_alone(text, word):
            continue
        if not any(start < word.end < end for start, end in protected):
            yield Site(word.end, abstractness(words[chunk_start : index + 1]))
            chunk_start = index + 1


def abstractness(chunk: Sequence[TaggedWord]) -> float:
    """The mean of a chunk's formality and concreteness, each scaled to 0-1, divided by its length.

    The name is the paper's, although the value rises with concreteness.
    """
    return (formality(chunk) / 100 + (concreteness(chunk) - 1) / 4) / 2 / len(chunk)


def fit_cuts(prompts: Iterable[str], tag: Tagger) -> Cuts:
    """One standard deviation either side of the mean abstractness of the prompts' chunks."""
    values = [site.abstractness for prompt in prompts for site in find_sites(prompt, tag(prompt))]
    if len(values) < 2:
        return DEFAULT_CUTS
    mean, deviation = fmean(values), pstdev(values)
    return Cuts(round(mean - deviation, 4), round(mean + deviation, 4))


async def reads_pause(model: Model) -> bool:
    """Whether the backend reads [PAUSE] as one token, as only a tuned model does."""
    tokenized = await model.tokenize(PAUSE)
    return tokenized is not None and tokenized.count == 1


def _stands_alone(text: str, word: TaggedWord) -> bool:
    """Whether a word has spaces around it, unlike those in "state-of-the-art", "and/or" or "known for?"."""
    before = text[word.start - 1 : word.start] if word.start else " "
    return (before.isspace() or before == "(") and text.startswith(" ", word.end)


def _insert(text: str, counts: dict[int, int]) -> str:
    for offset in sorted(counts, reverse=True):
        text = text[:offset] + f" {PAUSE}" * counts[offset] + text[offset:]
    return text
