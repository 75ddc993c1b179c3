"""The store's tables and queries, in SQL that SQLite and PostgreSQL both read."""

import operator
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, Protocol

from msgspec import structs

from ...engine.record import Record, decode, encode
from .database import (
    CACHE_SECONDS,
    PRUNE_ROWS,
    RATE_MINUTES,
    Labelled,
    Page,
    Query,
    Retention,
    Route,
    Row,
    folded,
    plain,
    tally,
)

ROWS_PER_INSERT = 200
PAGE_BYTES = 16 * 1024 * 1024

# An index that holds every filter's column answers a list without reading any record. Rows come in order of
# time, so it only grows at its end, which is cheap.
#
# Text has tables of its own, whose rows no label changes. A record with text has its body in `texts`. Search
# reads `words`, which is narrow, and not a full-text index, which would keep the words of an erased record.
SCHEMA = """
CREATE {temp} TABLE comeagain_records (
    seq {serial}, id TEXT NOT NULL UNIQUE, response_id TEXT, owner TEXT NOT NULL, team TEXT NOT NULL,
    model TEXT NOT NULL, requested TEXT NOT NULL, time FLOAT NOT NULL, score FLOAT, flagged BOOLEAN,
    blocked BOOLEAN, unchecked BOOLEAN, has_text BOOLEAN, hallucinated BOOLEAN, sampled BOOLEAN DEFAULT FALSE,
    labeller TEXT, draw INTEGER, body {bytes}
);
CREATE INDEX comeagain_by_time ON comeagain_records (
    time, seq, flagged, blocked, unchecked, has_text, hallucinated, sampled, draw,
    team, owner, model, requested
);
CREATE INDEX comeagain_labelled ON comeagain_records (
    time, seq, flagged, blocked, unchecked, has_text, hallucinated, sampled, score,
    team, owner, model, requested
) WHERE hallucinated IS NOT NULL;
CREATE INDEX comeagain_renamed ON comeagain_records (response_id) WHERE response_id IS NOT NULL;
CREATE {temp} TABLE comeagain_texts (seq {integer} PRIMARY KEY, body {bytes});
CREATE {temp} TABLE comeagain_words (seq {integer} PRIMARY KEY, asked TEXT, answered TEXT, withheld TEXT);
CREATE {temp} TABLE comeagain_comments (seq {integer} PRIMARY KEY, comment TEXT, words TEXT);
CREATE {temp} TABLE comeagain_erased (seq {integer} PRIMARY KEY, time FLOAT);
CREATE {temp} TABLE comeagain_counts (
    minute INTEGER, owner TEXT, team TEXT, model TEXT, requested TEXT, outcome TEXT, count INTEGER,
    PRIMARY KEY (minute, owner, team, model, requested, outcome)
);
CREATE {temp} TABLE comeagain_origins (
    owner TEXT, team TEXT, model TEXT, requested TEXT, minute INTEGER,
    PRIMARY KEY (owner, team, model, requested)
);
CREATE {temp} TABLE comeagain_cache (name TEXT PRIMARY KEY, expires FLOAT, value {bytes})
"""
_WRITTEN = (
    "id, response_id, owner, team, model, requested, time, score, flagged, blocked, unchecked, has_text, draw"
)
_cells = operator.attrgetter(*_WRITTEN.split(", "))
_WHOLE = "comeagain_records r LEFT JOIN comeagain_texts t USING (seq)"
_READ = (
    "SELECT seq, id, hallucinated, sampled, labeller, comment, coalesce(r.body, t.body) "
    f"FROM {_WHOLE} LEFT JOIN comeagain_comments USING (seq)"
)
_LIKE = "LIKE ? ESCAPE '\\'"

Condition = tuple[str, list[Any]]
"""SQL and its parameters."""


class Cursor(Protocol):
    def fetchall(self) -> list[Any]: ...


class Execute(Protocol):
    """Runs a statement whose parameters are written `?`."""

    def __call__(self, statement: str, parameters: Sequence[Any] = (), /) -> Cursor: ...


class SqlDatabase(ABC):
    has_queries = True
    _locking = ""
    """What makes a SELECT in a transaction keep other writers off its rows."""

    def __init__(self, retention: Retention) -> None:
        self._retention = retention

    @abstractmethod
    def _reading(self) -> AbstractContextManager[Execute]: ...

    @abstractmethod
    def _writing(self, durable: bool = False) -> AbstractContextManager[Execute]:
        """A transaction."""

    @abstractmethod
    def _scrub(self) -> None:
        """Leave no copy of deleted text in the files, as far as the database lets a client do so."""

    def _erase_text(self, execute: Execute, seq: int, time: float) -> None:
        _delete(execute, [seq], "texts", "words")

    def _select(self, statement: str, *parameters: Any) -> list[Any]:
        with self._reading() as execute:
            return execute(statement, parameters).fetchall()

    def _numbers(self, execute: Execute, condition: str, *parameters: Any) -> list[int]:
        some = f"SELECT seq FROM comeagain_records WHERE {condition} LIMIT {PRUNE_ROWS} {self._locking}"
        return [*chain(*execute(some, parameters).fetchall())]

    def write(self, rows: Sequence[Row]) -> None:
        with self._writing() as execute:
            counts = tally(add_rows(execute, rows))
            add_counts(execute, [(*key, count) for key, count in counts.items()])

    def find(self, owners: tuple[str, ...] | None, response_id: str) -> Record | None:
        where, parameters = _where(Query(owners=owners))
        # With `+ 0`, no planner walks the whole table in the order of `seq`.
        first = f"SELECT min(seq + 0) FROM comeagain_records WHERE (id = ? OR response_id = ?) AND {where}"
        found = self._select(f"{_READ} WHERE seq = ({first})", *[plain(response_id)] * 2, *parameters)
        return _record(found[0]) if found else None

    def label(self, record: Record) -> bool:
        with self._writing(durable=True) as execute:
            if numbers := self._numbers(execute, "id = ?", record.id):
                _set_label(execute, numbers[0], record)
            return bool(numbers)

    def erase(self, record: Record) -> None:
        with self._writing(durable=True) as execute:
            for seq in self._numbers(execute, "id = ?", record.id):
                self._erase_text(execute, seq, record.time)
                _delete(execute, [seq], "records", "comments")
        self._scrub()

    def page(self, query: Query, limit: int, after: Record | None = None) -> Page:
        where, parameters = _where(query)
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

    def sample(self, query: Query, limit: int) -> Page:
        where, parameters = _where(query)
        lowest = f"SELECT seq FROM comeagain_records WHERE {where} ORDER BY draw LIMIT {limit + 1}"
        return self._page([*chain(*self._select(lowest, *parameters))], limit)

    def _page(self, numbers: list[int], limit: int) -> Page:
        """Ends early where long conversations would make it large."""
        sizing = f"SELECT seq, coalesce(length(r.body), length(t.body)) FROM {_WHOLE} WHERE seq IN"
        sizes = dict(self._select(f"{sizing} {_marks(len(numbers))}", *numbers))
        taken, room = [], PAGE_BYTES
        for seq in numbers[:limit]:
            if room > 0:
                taken.append(seq)
                room -= sizes.get(seq, 0)
        rows = {row[0]: row for row in self._select(f"{_READ} WHERE seq IN {_marks(len(taken))}", *taken)}
        return Page([_record(rows[seq]) for seq in taken if seq in rows], len(taken) < len(numbers))

    def scan(self, query: Query) -> Iterator[Record]:
        page, last = Page([], True), None
        while page.has_more:
            page = self.page(query, 900, last)
            yield from page.records
            last = page.records[-1] if page.records else last

    def labels(self, query: Query) -> list[Labelled]:
        where, parameters = _where(structs.replace(query, labelled=True))
        rows = self._select(
            f"SELECT score, flagged, hallucinated FROM comeagain_records WHERE {where}", *parameters
        )
        return [Labelled(score, _truth(flagged), bool(wrong)) for score, flagged, wrong in rows]

    def counts(self, query: Query, first_minute: int) -> list[tuple[int, str, str, str, int]]:
        where, parameters = _where(Query(owners=query.owners, team=query.team, model=query.model))
        cells = "minute, model, requested, outcome"
        statement = f"SELECT {cells}, sum(count) FROM comeagain_counts WHERE minute >= ? AND {where}"
        return self._select(f"{statement} GROUP BY {cells}", first_minute, *parameters)

    def origins(self, owners: tuple[str, ...] | None) -> list[tuple[str, str, str]]:
        where, parameters = _where(Query(owners=owners))
        statement = f"SELECT DISTINCT team, model, requested FROM comeagain_origins WHERE {where}"
        return self._select(statement, *parameters)

    def _last_in_excess(self) -> tuple[int, float]:
        """The record that came `max_records` before the newest, which is found far sooner than a count."""
        excess = self._select(
            "SELECT seq, time FROM comeagain_records "
            "WHERE seq <= (SELECT max(seq) FROM comeagain_records) - ? ORDER BY seq DESC LIMIT 1",
            self._retention.max_records,
        )
        return excess[0] if excess else (0, 0.0)

    def prune(self, now: float) -> bool:
        kept, oldest = self._retention, now - self._retention.seconds
        last_seq, last_time = self._last_in_excess()
        due = [
            ("time < ? AND hallucinated IS NULL", oldest),
            ("time <= ? AND hallucinated IS NULL AND seq + 0 <= ?", last_time, last_seq),
            ("time < ? AND hallucinated IS NOT NULL", now - (kept.labelled_seconds or now)),
        ]
        with self._writing() as execute:
            gone = [self._numbers(execute, *condition) for condition in due]
            for numbers in gone:
                _delete(execute, numbers, "records", "texts", "words", "comments")
            aged = self._numbers(execute, "time < ? AND hallucinated IS NOT NULL AND has_text = TRUE", oldest)
            for seq in aged:
                bare = encode(
                    decode(execute(f"{_READ} WHERE seq = ?", [seq]).fetchall()[0][-1]).without_text()
                )
                execute("UPDATE comeagain_records SET has_text = FALSE, body = ? WHERE seq = ?", [bare, seq])
            _delete(execute, aged, "texts", "words")
            blanks = f"SELECT seq FROM comeagain_erased WHERE time < ? OR seq <= ? LIMIT {PRUNE_ROWS}"
            _delete(
                execute, [*chain(*execute(blanks, [oldest, last_seq]).fetchall())], "erased", "texts", "words"
            )
            execute("DELETE FROM comeagain_counts WHERE minute < ?", [int(now // 60) - RATE_MINUTES])
            execute("DELETE FROM comeagain_cache WHERE expires < ?", [now])
            execute(
                "DELETE FROM comeagain_origins WHERE (minute + 1) * 60.0 < ? "
                "AND (owner, team, model) NOT IN (SELECT owner, team, model FROM comeagain_records "
                "WHERE hallucinated IS NOT NULL AND time < ?)",
                [oldest, oldest],
            )
        most = max(map(len, (*gone, aged)))
        if 0 < most < PRUNE_ROWS:
            self._scrub()
        return most == PRUNE_ROWS

    def cached(self, key: str) -> bytes | None:
        found = self._select("SELECT value FROM comeagain_cache WHERE name = ?", key)
        return found[0][0] if found else None

    def cache(self, key: str, value: bytes) -> None:
        with self._writing() as execute:
            entry = key, time.time() + CACHE_SECONDS, value
            _insert(execute, "comeagain_cache", [entry], "ON CONFLICT DO NOTHING")


def add_rows(execute: Execute, rows: Sequence[Row]) -> list[Row]:
    """Those that were new. If another replica takes an id meanwhile, this fails, and the next try sees it."""
    rows, namesakes = _with_free_ids(execute, rows)
    rows += _with_free_ids(execute, [row.renamed() for row in namesakes])[0]
    cells = [(*_cells(row), None if row.has_text else row.body) for row in rows]
    _insert(execute, f"comeagain_records ({_WRITTEN}, body)", cells)
    if rest := [row for row in rows if row.has_text or row.hallucinated is not None]:
        numbers = dict(_by_id(execute, "seq", rest))
        _insert(execute, "comeagain_texts", [(numbers[row.id], row.body) for row in rest if row.has_text])
        _insert(execute, "comeagain_words", [(numbers[row.id], *row.words) for row in rest if row.words])
        for row in rest:
            if row.hallucinated is not None:
                _set_label(execute, numbers[row.id], decode(row.body))
    return rows


def _with_free_ids(execute: Execute, rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """And those whose id is another answer's. A row that an earlier try wrote is in neither."""
    holders = {name: (owner, time) for name, owner, time in _by_id(execute, "owner, time", rows)}
    free, namesakes = [], []
    for row in rows:
        if row.id not in holders:
            holders[row.id] = row.owner, row.time
            free.append(row)
        elif holders[row.id] != (row.owner, row.time):
            namesakes.append(row)
    return free, namesakes


def _by_id(execute: Execute, columns: str, rows: Sequence[Row]) -> list[Any]:
    statement = f"SELECT id, {columns} FROM comeagain_records WHERE id IN {_marks(len(rows))}"
    return execute(statement, [row.id for row in rows]).fetchall() if rows else []


def add_counts(execute: Execute, counts: list[tuple[Any, ...]]) -> None:
    """In order, so that replicas do not deadlock."""
    counts.sort()
    key = "minute, owner, team, model, requested, outcome"
    add = f"ON CONFLICT ({key}) DO UPDATE SET count = held.count + excluded.count"
    _insert(execute, "comeagain_counts AS held", counts, add)
    add_origins(execute, {count[1:5]: count[0] for count in counts})


def add_origins(execute: Execute, minutes: dict[tuple[str, ...], int]) -> None:
    renew = "DO UPDATE SET minute = excluded.minute WHERE held.minute < excluded.minute"
    origins = [(*origin, minute) for origin, minute in sorted(minutes.items())]
    _insert(
        execute, "comeagain_origins AS held", origins, f"ON CONFLICT (owner, team, model, requested) {renew}"
    )


def _set_label(execute: Execute, seq: int, record: Record) -> None:
    """It has columns of its own, so that giving one never races with the expiry of the text."""
    statement = "UPDATE comeagain_records SET hallucinated = ?, sampled = ?, labeller = ? WHERE seq = ?"
    execute(statement, [record.hallucinated, record.sampled, record.by, seq])
    _delete(execute, [seq], "comments")
    if record.comment is not None:
        _insert(execute, "comeagain_comments", [(seq, record.comment, folded(record.comment))])


def _insert(execute: Execute, table: str, rows: list[Any], on_conflict: str = "") -> None:
    """Many rows in one statement: `executemany` would queue for the GIL behind the event loop at each."""
    for start in range(0, len(rows), ROWS_PER_INSERT):
        batch = rows[start : start + ROWS_PER_INSERT]
        execute(
            f"INSERT INTO {table} VALUES {_marks(len(batch[0]), len(batch))} {on_conflict}", [*chain(*batch)]
        )


def _delete(execute: Execute, numbers: list[int], *tables: str) -> None:
    for table in tables if numbers else ():
        execute(f"DELETE FROM comeagain_{table} WHERE seq IN {_marks(len(numbers))}", numbers)


def _where(query: Query) -> Condition:
    """Booleans are written out, so that the planner can tell when the index of labelled records will do."""
    parts: list[Condition] = [(f"{name} = {value}", []) for name, value in query.truths.items()]
    if query.owners is not None:
        parts.append((f"owner IN {_marks(len(query.owners))}", [*query.owners]))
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
    """A record is found if it meets any. They are run apart, since an OR would read every record."""
    patterns = ["%" + re.sub(r"[\\%_]", r"\\\g<0>", term) + "%" for term in query.terms]
    if not patterns:
        return [_all([])]

    def within(table: str, tests: list[Condition]) -> Condition:
        test, values = _all(tests)
        return f"EXISTS (SELECT 1 FROM comeagain_{table} w WHERE w.seq = r.seq AND {test})", values

    if query.answers_of is not None:
        shown, routes = _among(query.answers_of)
        test = f"(asked {_LIKE} OR answered {_LIKE} AND {shown})"
        return [within("words", [(test, [each, each, *routes]) for each in patterns])]
    anywhere = f"(asked {_LIKE} OR answered {_LIKE} OR withheld {_LIKE})"
    in_comment = within("comments", [(f"words {_LIKE}", [each]) for each in patterns])
    in_text = within("words", [(anywhere, [each] * 3) for each in patterns])
    return [in_text, _all([("hallucinated IS NOT NULL", []), in_comment])]


def _all(parts: list[Condition]) -> Condition:
    return " AND ".join(test for test, _ in parts) or "TRUE", [
        value for _, values in parts for value in values
    ]


def _among(routes: Sequence[Route]) -> Condition:
    test = f"(model, requested) IN (VALUES {_marks(2, len(routes))})"
    return test if routes else "FALSE", [*chain(*routes)]


def _marks(columns: int, rows: int = 1) -> str:
    """An empty list is written as NULL, which nothing equals."""
    return ",".join([f"({','.join('?' * columns) or 'NULL'})"] * rows)


def _truth(cell: int | None) -> bool | None:
    return None if cell is None else bool(cell)


def _record(row: tuple[Any, ...]) -> Record:
    _, name, label, sampled, by, comment, body = row
    return structs.replace(
        decode(body), id=name, hallucinated=_truth(label), sampled=bool(sampled), by=by, comment=comment
    )
