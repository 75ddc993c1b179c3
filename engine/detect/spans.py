"""Points at the doubtful words of an answer."""

import math
from collections.abc import Set
from heapq import nlargest
from operator import attrgetter, itemgetter

from ..text import Range
from ..verdict import Kind, Span, in_order
from .categories import categorise
from .statements import Phrase, Statement

_DOUBTFUL = math.log(0.5)
_MOST_SPANS = 50


def doubtful_spans(blamed: list[tuple[list[Statement], float]], asked: set[str]) -> list[Span]:
    """Spans for the unlikely phrases in each group of statements.

    The least likely phrase gets the group's score, and the others a share of it.
    """
    found: list[tuple[float, Phrase, Statement]] = []
    for statements, score in blamed:
        phrases = _suspects(statements)
        least = min((phrase.logprob for phrase, _ in phrases), default=0.0)
        for phrase, statement in phrases:
            if phrase.logprob == least:
                found.append((score, phrase, statement))
            elif phrase.logprob < _DOUBTFUL:
                found.append((score * math.expm1(phrase.logprob) / math.expm1(least), phrase, statement))
    return in_order(
        span_of(statement.source.text, (phrase.start, phrase.end), score, statement.path, "improbable", asked)
        for score, phrase, statement in nlargest(_MOST_SPANS, found, key=itemgetter(0))
    )


def span_of(
    text: str, place: Range, score: float, path: str | None, kind: Kind, asked: Set[str] = frozenset()
) -> Span:
    """The span of a range of `text`, with its category. `asked` holds the words of the question."""
    start, end = place
    return Span(start, end, text[start:end], round(score, 4), categorise(text, start, end, asked), path, kind)


def _suspects(statements: list[Statement]) -> list[tuple[Phrase, Statement]]:
    """The phrases that may get a span. An ordinary word is one only if no name or number is doubtful."""
    phrases = [(phrase, statement) for statement in statements for phrase in statement.phrases()]
    if not any(phrase.logprob < _DOUBTFUL for phrase, _ in phrases):
        for statement in statements:
            if plain := [word for word in statement.words if not word.specific]:
                word = min(plain, key=attrgetter("logprob"))
                phrases.append((Phrase(word.start, word.end, word.logprob), statement))
        return [min(phrases, key=lambda each: each[0].logprob)] if phrases else []
    return phrases
