"""The filters that the store's readers give it, and the pages and counts that they get back."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec import Struct

from ...engine.record import Record
from .rows import RecordRow, Words, folded, plain, words_of

MAX_PAGE = 200
MAX_GROUPS = 50
PAGE_BYTES = 16 * 1024 * 1024


def seconds(moment: datetime | None) -> float | None:
    """Converts a time to seconds since the epoch. A time without a zone is UTC."""
    return moment and moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


Route = tuple[str, str]
"""A record's `model` and `requested`, which together choose its policy."""


class Query(Struct, frozen=True, kw_only=True):
    """A filter on records. A field that is None sets no condition."""

    owners: tuple[str, ...] | None = None
    routes: tuple[Route, ...] | None = None
    model: str | None = None
    team: str | None = None
    since: float | None = None
    until: float | None = None
    flagged: bool | None = None
    blocked: bool | None = None
    unchecked: bool | None = None
    has_text: bool | None = None
    labelled: bool | None = None
    hallucinated: bool | None = None
    sampled: bool | None = None
    text: str | None = None
    answers_of: tuple[Route, ...] | None = None
    """Limits a client's search to its questions, and to delivered answers on these routes.

    None searches all text.
    """

    @property
    def truths(self) -> dict[str, bool]:
        """The conditions on a row's boolean fields."""
        names = "flagged", "blocked", "unchecked", "has_text", "hallucinated", "sampled"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def terms(self) -> list[str]:
        """The search terms, which must all occur. Quotation marks keep a phrase together."""
        return [phrase or word for phrase, word in re.findall(r'"([^"]+)"|(\S+)', folded(self.text))]

    def admits(self, row: RecordRow) -> bool:
        """Whether a row meets every condition but the search, for a database that cannot filter."""
        return (
            (self.owners is None or row.owner in self.owners)
            and (self.routes is None or (row.model, row.requested) in self.routes)
            and (self.model is None or plain(self.model) == row.model)
            and self.team in (None, row.team)
            and (self.since is None or row.time >= self.since)
            and (self.until is None or row.time < self.until)
            and self.labelled in (None, row.hallucinated is not None)
            and all(getattr(row, name) is value for name, value in self.truths.items())
        )

    def finds(self, record: Record) -> bool:
        """Whether a record meets the search."""
        if not (terms := self.terms):
            return True
        words = words_of(record) if record.has_text else Words("", "", "")
        if self.answers_of is None:
            places = ["\0".join(words), *(folded(label.comment) for label in record.labels)]
        elif (plain(record.model), plain(record.requested)) in self.answers_of:
            places = [f"{words.asked}\0{words.answered}"]
        else:
            places = [words.asked]
        return any(all(term in place for term in terms) for place in places)


class Page(NamedTuple):
    records: list[Record]
    has_more: bool


class LabelledRecord(NamedTuple):
    """The fields of a labelled record that error counts need."""

    score: float | None
    flagged: bool | None
    hallucinated: bool
    blocked: bool
    unchecked: bool
    origin: tuple[str, str, str]
    """The record's team, model and requested model."""


class Totals(NamedTuple):
    """Counts of records. `right` and `wrong` use each record's effective label."""

    answers: int = 0
    flagged: int = 0
    clear: int = 0
    blocked: int = 0
    unchecked: int = 0
    right: int = 0
    wrong: int = 0


def summed(parts: Iterable[Totals]) -> Totals:
    return Totals(*map(sum, zip(*parts, strict=True)))
