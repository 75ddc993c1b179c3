"""The queries behind review, results and export: lists, searches, samples and counts. None of them writes."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

from msgspec import structs

from ...engine.record import Record
from .database import Lease
from .queries import MAX_GROUPS, PAGE_BYTES, LabelledRecord, Page, Query, Route, Totals
from .rows import plain
from .sql_records import OWN_METADATA, READ, WHOLE, read_records
from .sql_statements import Execute, marks

_TOTALLED = ("TRUE", "flagged", "NOT flagged", "blocked", "unchecked", "NOT hallucinated", "hallucinated")
"""The condition behind each field of `Totals`."""
_LIKE = "LIKE ? ESCAPE '\\'"

Condition = tuple[str, list[Any]]
"""SQL and its parameters."""


class SqlQueries(ABC):
    @abstractmethod
    def _reading(self) -> AbstractContextManager[Execute]: ...

    def _select(self, statement: str, *parameters: Any) -> list[Any]:
        with self._reading() as execute:
            return execute(statement, parameters).fetchall()

    def page(self, query: Query, limit: int, after: Record | None = None) -> Page:
        where, parameters = filters(query)
        if after:
            # The bound on the time alone is what lets the index start there.
            tie = "seq < coalesce((SELECT seq FROM comeagain_records WHERE id = ?), 0)"
            where += f" AND time <= ? AND (time < ? OR {tie})"
            parameters += [after.time, after.time, after.id]
        found = set()
        for search, patterns in _searches(query):
            newest = f"WHERE {where} AND {search} ORDER BY time DESC, seq DESC LIMIT {limit + 1}"
            found.update(
                self._select(f"SELECT time, seq FROM comeagain_records r {newest}", *parameters, *patterns)
            )
        return self._page([seq for _, seq in sorted(found, reverse=True)], limit)

    def _drawn(self, query: Query, limit: int, lease: Lease | None) -> list[int]:
        """Returns a sample's `seq` numbers: the lease holder's records, then unleased ones, by `draw`."""
        where, parameters = filters(query)
        lots: list[Condition] = [("TRUE", [])]
        if lease:
            held = "SELECT record FROM comeagain_leases WHERE pool = ? AND expires > ?"
            live = [lease.pool, time.time()]
            lots = [
                (f"seq IN ({held} AND holder = ?)", [*live, lease.holder]),
                (f"seq NOT IN ({held})", live),
            ]
        numbers: list[int] = []
        for lot, values in lots:
            lowest = f"WHERE {where} AND {lot} ORDER BY draw LIMIT {limit - len(numbers)}"
            numbers += chain(
                *self._select(f"SELECT seq FROM comeagain_records {lowest}", *parameters, *values)
            )
        return numbers

    def _page(self, numbers: list[int], limit: int) -> Page:
        """Reads the records with these numbers, ending the page early once it reaches `PAGE_BYTES`."""
        sizing = f"SELECT seq, coalesce(length(r.body), length(t.body)) FROM {WHOLE} WHERE seq IN"
        sizes = dict(self._select(f"{sizing} {marks(len(numbers))}", *numbers))
        taken, room = [], PAGE_BYTES
        for seq in numbers[:limit]:
            if room > 0:
                taken.append(seq)
                room -= sizes.get(seq, 0)
        with self._reading() as execute:
            rows = execute(f"{READ} WHERE seq IN {marks(len(taken))}", taken).fetchall()
            records = dict(zip((row[0] for row in rows), read_records(execute, rows), strict=True))
        return Page([records[seq] for seq in taken if seq in records], len(taken) < len(numbers))

    def scan(self, query: Query) -> Iterator[Record]:
        page, last = Page([], True), None
        while page.has_more:
            page = self.page(query, 900, last)
            yield from page.records
            last = page.records[-1] if page.records else last

    def labels(self, query: Query) -> list[LabelledRecord]:
        where, parameters = filters(structs.replace(query, labelled=True))
        columns = "score, flagged, hallucinated, blocked, unchecked, team, model, requested"
        rows = self._select(f"SELECT {columns} FROM comeagain_records WHERE {where}", *parameters)
        return [
            LabelledRecord(row[0], _truth(row[1]), bool(row[2]), bool(row[3]), bool(row[4]), row[5:])
            for row in rows
        ]

    def totals(self, query: Query, by: str | None = None) -> dict[str | None, Totals]:
        where, parameters = filters(query)
        counts = ", ".join(f"count(*) FILTER (WHERE {condition})" for condition in _TOTALLED)
        group = "NULL"
        if by in ("model", "team"):
            group = by
        elif by:
            # As a join, SQLite would index the names, and read every record's pairs for each record.
            group = f"(SELECT min(value) FROM comeagain_metadata m WHERE {OWN_METADATA} AND name || '' = ?)"
            parameters = [plain(by.removeprefix("metadata.")), *parameters]
        grouping = f"GROUP BY 1 ORDER BY 2 DESC LIMIT {MAX_GROUPS}" if by else ""
        statement = f"SELECT {group}, {counts} FROM comeagain_records r WHERE {where} {grouping}"
        rows = self._select(statement, *parameters)
        return {name: Totals(*cells) for name, *cells in rows}

    def counts(self, query: Query, first_minute: int) -> list[tuple[int, str, str, str, int]]:
        where, parameters = filters(Query(owners=query.owners, team=query.team, model=query.model))
        cells = "minute, model, requested, outcome"
        statement = f"SELECT {cells}, sum(count) FROM comeagain_counts WHERE minute >= ? AND {where}"
        return self._select(f"{statement} GROUP BY {cells}", first_minute, *parameters)

    def origins(self, owners: tuple[str, ...] | None) -> list[tuple[str, str, str]]:
        where, parameters = filters(Query(owners=owners))
        statement = f"SELECT DISTINCT team, model, requested FROM comeagain_origins WHERE {where}"
        return self._select(statement, *parameters)


def filters(query: Query) -> Condition:
    """Builds the WHERE condition of a query, apart from its text search.

    Booleans are literals, so that the planner can choose the partial index of labelled records.
    """
    parts: list[Condition] = [(f"{name} = {value}", []) for name, value in query.truths.items()]
    if query.owners is not None:
        parts.append((f"owner IN {marks(len(query.owners))}", [*query.owners]))
    if query.routes is not None:
        parts.append(_among(query.routes))
    names = {"model = ?": query.model, "team = ?": query.team}
    parts += [(test, [plain(name)]) for test, name in names.items() if name is not None]
    bounds = {"time >= ?": query.since, "time < ?": query.until}
    parts += [(test, [bound]) for test, bound in bounds.items() if bound is not None]
    if query.labelled is False:
        parts.append(("hallucinated IS NULL", []))
    if query.labelled or query.sampled:
        parts.append(("hallucinated IS NOT NULL", []))
    return _all(parts)


def _searches(query: Query) -> list[Condition]:
    """Returns the text search as alternative conditions. Each is run alone, since OR reads every record."""
    patterns = ["%" + re.sub(r"[\\%_]", r"\\\g<0>", term) + "%" for term in query.terms]
    if not patterns:
        return [_all([])]

    words = "comeagain_words w WHERE w.seq = r.seq"
    comments = "comeagain_labels l JOIN comeagain_label_comments USING (seq) WHERE l.record = r.seq"

    def within(rows: str, tests: list[Condition]) -> Condition:
        test, values = _all(tests)
        return f"EXISTS (SELECT 1 FROM {rows} AND {test})", values

    if query.answers_of is not None:
        shown, routes = _among(query.answers_of)
        test = f"(asked {_LIKE} OR answered {_LIKE} AND {shown})"
        return [within(words, [(test, [each, each, *routes]) for each in patterns])]
    anywhere = f"(asked {_LIKE} OR answered {_LIKE} OR withheld {_LIKE})"
    in_comment = within(comments, [(f"words {_LIKE}", [each]) for each in patterns])
    in_text = within(words, [(anywhere, [each] * 3) for each in patterns])
    return [in_text, _all([("hallucinated IS NOT NULL", []), in_comment])]


def _all(parts: list[Condition]) -> Condition:
    return " AND ".join(test for test, _ in parts) or "TRUE", [
        value for _, values in parts for value in values
    ]


def _among(routes: Sequence[Route]) -> Condition:
    test = f"(model, requested) IN (VALUES {marks(2, len(routes))})"
    return test if routes else "FALSE", [*chain(*routes)]


def _truth(cell: int | None) -> bool | None:
    return None if cell is None else bool(cell)
