"""Points at the doubtful words of a statement."""

import math
import re

from ..verdict import Span
from .categories import categorise
from .claims import Claim

_DOUBTFUL = math.log(0.5)
_REST_OF_NUMBER = re.compile(r"(?:[.,:/]\d+)*")
_WITHIN_NAME = re.compile(r"[ '’.,:/–-]|\. | (?:de|del|da|di|van|von|of|la|le) ")


def doubtful_spans(text: str, claims: list[Claim], score: float, asked: set[str]) -> list[Span]:
    """The least likely name or number carries `score`, and other unlikely ones their share of it.

    Ordinary words are pointed at only where they are more doubtful than any name or number is.
    """
    phrases = _names_and_numbers(text, claims)
    if not any(logprob < _DOUBTFUL for _, _, logprob in phrases):
        phrases += [(claim.start, claim.end, claim.logprob) for claim in claims if not claim.specific]
        phrases = [min(phrases, key=lambda phrase: phrase[2])] if phrases else []
    least = min((logprob for _, _, logprob in phrases), default=0.0)
    return [
        Span(start, end, text[start:end], round(score * share, 4), categorise(text, start, end, asked))
        for start, end, logprob in phrases
        if logprob == least or logprob < _DOUBTFUL
        for share in [1.0 if logprob == least else math.expm1(logprob) / math.expm1(least)]
    ]


def _names_and_numbers(text: str, claims: list[Claim]) -> list[tuple[int, int, float]]:
    """Neighbours join into one phrase, as "Rio de Janeiro" and "4 July 1776" do."""
    phrases: list[tuple[int, int, float]] = []
    for claim in claims:
        if not claim.specific:
            continue
        if phrases and (
            phrases[-1][1] >= claim.start or _WITHIN_NAME.fullmatch(text, phrases[-1][1], claim.start)
        ):
            start, _, logprob = phrases[-1]
            phrases[-1] = (start, _whole(text, claim), logprob + claim.logprob)
        else:
            phrases.append((claim.start, _whole(text, claim), claim.logprob))
    return phrases


def _whole(text: str, claim: Claim) -> int:
    """Where a claim ends, with any groups of digits that were no claims because they came before."""
    rest = claim.word.isdigit() and _REST_OF_NUMBER.match(text, claim.end)
    return rest.end() if rest else claim.end
