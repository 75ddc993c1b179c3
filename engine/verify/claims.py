"""Groups the checker's token risks into claims, one for each sentence or JSON field.

The grouping only shapes the report: the checker reads every word.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..claims import is_json, json_parts
from ..odds import logit
from ..text import Range, sentences
from .reading import Risk, Threshold
from .windows import Piece, Window

ClaimStanding = Literal["supported", "open", "no_claim"]
"""The status of a claim that is not flagged. `open` means that the evidence says nothing about it."""

SURE = 4.0
"""The log-odds above the threshold that an error found by an exact check gets."""

_FENCE = re.compile(r"^[ \t]*```\w*\n", re.MULTILINE)


class Strictness(NamedTuple):
    """Which claims count against an answer, beside those that the evidence contradicts."""

    unsupported: bool
    outside: bool

    def log_odds(self, risk: Risk) -> float:
        return logit(risk.contradicted + self.unsupported * risk.unsupported + self.outside * risk.outside)


class Place(NamedTuple):
    """The range of a sentence or a JSON field in an answer."""

    start: int
    end: int
    path: str | None = None
    """The JSON path, as in `Span.path`."""


class Miscitation(NamedTuple):
    """A citation of a chunk that does not exist, or that does not support the words before it."""

    start: int
    end: int
    text: str
    margin: float = SURE
    """The log-odds above the threshold."""
    source: str | None = None
    """The chunk that should have been cited."""


@dataclass(frozen=True, slots=True)
class CheckedClaim:
    """A sentence, a line or a JSON field, with what the checks found."""

    place: Place
    text: str
    standing: ClaimStanding
    log_odds: float
    """The log-odds of its riskiest token."""
    threshold: Threshold
    is_contradicted: bool = False
    """Whether the riskiest token is likelier to be contradicted than unsupported."""
    tokens: Sequence[tuple[int, int, float]] = ()
    """The start, end and log-odds of each token."""
    invented: Sequence[Range] = ()
    """Its links and identifiers that the request lacks."""
    slips: Sequence[Range] = ()
    """Its figures that are a factor of 1,000 off."""
    miscited: Sequence[Miscitation] = ()
    windows: Sequence[Window] = ()
    """The windows of evidence that the checker read it against."""
    quote: Piece | None = None

    def margin(self, length: float) -> float:
        """The log-odds above the threshold, in an answer of this length. Zero or more flags the claim."""
        return max([self.own_margin(length), *(each.margin for each in self.miscited)])

    def is_risky(self, length: float) -> bool:
        """Whether the checker flags it, whatever the exact checks found."""
        return self.log_odds >= self.threshold.at(length)

    def own_margin(self, length: float) -> float:
        """The margin of the claim's content alone, without its citations."""
        margin = self.log_odds - self.threshold.at(length)
        return max(margin, SURE) if self.invented or self.slips else margin


def places_in(text: str, start: int, root: str = "") -> list[Place]:
    """The sentences of `text[start:]`. JSON, bare or in a code fence, is split into fields instead."""
    places: list[Place] = []
    position = start
    for opening in (start, *(fence.end() for fence in _FENCE.finditer(text, start))):
        if opening >= position and is_json(text, opening):
            fields, end = json_parts(text, opening, len(text), root)
            places += _sentences(text, position, opening, root)
            places += [Place(field.start, field.end, field.path) for field in fields]
            position = end if fields else opening
    return [*places, *_sentences(text, position, len(text), root)]


def _sentences(text: str, start: int, end: int, root: str) -> Iterator[Place]:
    for first, last in sentences(text[start:end]):
        if any(map(str.isalnum, text[start + first : start + last])):
            yield Place(start + first, start + last, root or None)


def risks_by_place(places: Sequence[Place], risks: Sequence[Risk]) -> list[list[Risk]]:
    """Group the token risks by place. A token between two places, such as a JSON key, goes with the next."""
    ends = [place.end for place in places]
    grouped: list[list[Risk]] = [[] for _ in places]
    for risk in risks if places else ():
        grouped[min(bisect_right(ends, risk.start), len(places) - 1)].append(risk)
    return grouped


def claim_of(
    text: str, place: Place, risks: Sequence[Risk], strictness: Strictness, threshold: Threshold
) -> CheckedClaim:
    """Build the claim for one place from the risks of its tokens."""
    own = text[place.start : place.end]
    if not risks:
        return CheckedClaim(place, own, "no_claim", logit(0), threshold)
    worst = max(risks, key=strictness.log_odds)
    tokens = [(risk.start, risk.end, strictness.log_odds(risk)) for risk in risks]
    is_contradicted = worst.contradicted >= (
        strictness.unsupported * worst.unsupported + strictness.outside * worst.outside
    )
    return CheckedClaim(
        place,
        own,
        _standing(risks, strictness),
        strictness.log_odds(worst),
        threshold,
        is_contradicted,
        tokens,
    )


def _standing(risks: Sequence[Risk], strictness: Strictness) -> ClaimStanding:
    def left_open(risk: Risk) -> float:
        return (not strictness.outside) * risk.outside + (not strictness.unsupported) * risk.unsupported

    if max(map(left_open, risks)) > 0.5:
        return "open"
    if min(risk.no_claim for risk in risks) > 0.5:
        return "no_claim"
    return "supported" if sum(risk.supported for risk in risks) >= sum(map(left_open, risks)) else "open"
