"""Decides which paraphrases may replace a question: they must keep its details and its meaning."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import msgspec

from ..entailment import LinearProbe, Pair, PairScores
from ..text import language_of, words
from .details import keeps_details
from .report import Candidate, Rejection

MIN_EDITS = 3
"""The fewest words in which a paraphrase must differ from the question."""
MIN_ENTAILMENT = 0.5
BARE_ENTAILMENT = 0.95
"""The least entailment for a model without a `LinearProbe`.

Such a model finds most changed questions entailed too, only less surely.
"""
HEADS = Path(__file__).with_name("heads.json")

Reader = Callable[[Sequence[Pair], bool], list[PairScores]]
"""Reads pairs with the model for English, or else with the one for other languages."""


@cache
def shipped_heads() -> dict[str, LinearProbe]:
    """The classifiers that we fitted on each entailment model's hidden layers, by model name.

    Each gives a `doubt` for one direction of a pair. The meaning has changed if the two sum to over zero.
    """
    return msgspec.json.decode(HEADS.read_bytes(), type=dict[str, LinearProbe])


def gate(question: str, paraphrases: Sequence[str], read: Reader) -> list[Candidate]:
    """A candidate for each distinct paraphrase, with the reason if it is rejected.

    The entailment model reads only those that pass the exact rules.
    """
    language = language_of(question)
    candidates = [
        Candidate(text=text, rejected=_screen(question, text, language))
        for text in dict.fromkeys(paraphrases)
    ]
    screened = [candidate for candidate in candidates if not candidate.rejected]
    pairs = [(question, candidate.text or "") for candidate in screened]
    both_ways = [*pairs, *((second, first) for first, second in pairs)]
    readings = read(both_ways, language in ("en", None)) if pairs else []
    for index, candidate in enumerate(screened):
        ways = readings[index :: len(pairs)]
        candidate.entailment = round(min(way.entailment for way in ways), 4)
        candidate.rejected = None if keeps_meaning(ways) else "not_entailed"
    return candidates


def keeps_meaning(ways: Sequence[PairScores]) -> bool:
    """Whether a paraphrase means the same as the question, given the entailment in both directions."""
    doubt, least = sum(way.doubt for way in ways), min(way.entailment for way in ways)
    # A model without a classifier gives a doubt of exactly zero.
    return doubt <= 0 and least >= (MIN_ENTAILMENT if doubt else BARE_ENTAILMENT)


def _screen(question: str, paraphrase: str, language: str | None) -> Rejection | None:
    """The exact rule that rejects a paraphrase, if any does."""
    if not paraphrase or len(paraphrase) > 2 * len(question) + 40:
        return "not_a_rewording"
    if word_edits(question, paraphrase) < MIN_EDITS:
        return "too_close"
    return None if keeps_details(question, paraphrase, language) else "changed_detail"


def word_edits(first: str, second: str) -> int:
    """The edit distance in words."""
    others = words(second)
    row = list(range(len(others) + 1))
    for word in words(first):
        above, row = row, [row[0] + 1]
        for i, other in enumerate(others):
            row.append(min(row[i] + 1, above[i + 1] + 1, above[i] + (word != other)))
    return row[-1]
