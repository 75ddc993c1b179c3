"""Writes, finds, labels, erases and prunes records, in SQL that SQLite and PostgreSQL share."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

from msgspec import structs

from ...engine.record import Erasure, Label, Record, encode
from .bodies import read_body
from .database import (
    ANY_OWNER,
    CACHE_SECONDS,
    LEASE_SECONDS,
    PENDING_SECONDS,
    PRUNE_ROWS,
    RATE_MINUTES,
    Lease,
    Retention,
    Undo,
    is_new,
)
from .queries import Page, Query
from .rows import RecordRow, given_id, plain, tally
from .sql_labels import add_label, label_numbers, labels_of, repeat_label
from .sql_queries import SqlQueries, filters
from .sql_records import (
    READ,
    READ_PENDING,
    add_counts,
    add_rows,
    metadata_numbers,
    not_erased,
    read_records,
    read_stored,
)
from .sql_statements import Execute, delete, insert, marks

_KNOWN_AS = "owner = ? AND (id = ? OR response_id = ?)"
_KEEP = "ON CONFLICT DO NOTHING"
_DRAWS = 3
"""How many times a sample is drawn if other readers lease its records at the same moment."""


class SqlDatabase(SqlQueries):
    _locking = ""
    """The clause that makes a SELECT lock its rows against other writers."""

    def __init__(self, retention: Retention) -> None:
        self._retention = retention

    @abstractmethod
    def _writing(self, durable: bool = False) -> AbstractContextManager[Execute]:
        """Opens a write transaction. A `durable` one is on disk when it commits."""

    @abstractmethod
    def _scrub(self) -> None:
        """Leave no copy of deleted text in the files, as far as the database lets a client do so."""

    def _delete_text(self, execute: Execute, table: str, numbers: list[int]) -> None:
        """Deletes rows from one of the tables that hold people's words."""
        delete(execute, numbers, table)

    def _numbers(self, execute: Execute, condition: str, *parameters: Any) -> list[int]:
        """Locks up to `PRUNE_ROWS` matching records, and returns their `seq` numbers."""
        some = f"SELECT seq FROM comeagain_records WHERE {condition} LIMIT {PRUNE_ROWS} {self._locking}"
        return [*chain(*execute(some, parameters).fetchall())]

    def _locked(self, execute: Execute, condition: str, *parameters: Any) -> list[int]:
        """Like `_numbers`, but also sees rows that were committed while it waited for its locks."""
        self._numbers(execute, condition, *parameters)
        return self._numbers(execute, condition, *parameters)

    def _pending(self, execute: Execute, condition: str, *parameters: Any) -> list[Any]:
        """Locks and returns matching pending rows.

        Every transaction locks these before records, so it always sees a record in one of the two tables.
        """
        statement = f"{READ_PENDING} WHERE {condition} ORDER BY seq {self._locking}"
        return execute(statement, parameters).fetchall()

    def write(self, rows: Sequence[RecordRow]) -> None:
        with self._writing() as execute:
            pending = not_erased(execute, [row for row in rows if row.is_pending])
            cells = [(row.id, row.owner, row.time, row.body) for row in pending]
            insert(execute, "comeagain_pending (id, owner, time, body)", cells, _KEEP)
            finished = [row for row in rows if not row.is_pending]
            names = {(row.id, row.owner, row.time) for row in finished if row.was_pending}
            ids = [name for name, _, _ in names]
            earlier = self._pending(execute, f"id IN {marks(len(ids))}", *ids) if ids else []
            earlier += self._reopen(execute, [row for row in finished if row.was_pending])
            counts = tally(add_rows(execute, finished, self._locking))
            self._hand_over(execute, [row for row in earlier if row[1:4] in names])
            add_counts(execute, [(*key, count) for key, count in counts.items()])

    def _hand_over(self, execute: Execute, pending: list[Any]) -> None:
        """Moves the labels of pending rows to their finished records, and deletes the pending rows."""
        labels = labels_of(execute, "pending", [row[0] for row in pending])
        for number, name, owner, when, _ in pending:
            if number in labels:
                for seq in self._numbers(execute, f"{_KNOWN_AS} AND time = ?", owner, name, name, when):
                    execute(
                        "UPDATE comeagain_labels SET record = ?, pending = NULL WHERE pending = ?",
                        [seq, number],
                    )
                    repeat_label(execute, seq)
        delete(execute, [row[0] for row in pending], "pending")

    def _give_up(self, execute: Execute, pending: list[Any]) -> None:
        """Turns pending rows into `interrupted` records, which have no verdict."""
        records = (read_body(body, name, owner, when) for _, name, owner, when, body in pending)
        add_rows(execute, [RecordRow.of(structs.replace(each, unfinished="interrupted")) for each in records])
        self._hand_over(execute, pending)

    def _reopen(self, execute: Execute, rows: list[RecordRow]) -> list[Any]:
        """Undoes `_give_up` for rows whose verdict has come after all, and returns their new pending rows."""
        unscored = f"(id IN {marks(len(rows))} OR response_id IN {marks(len(rows))}) AND score IS NULL"
        ids = [row.id for row in rows]
        bodies = {(row.id, row.owner, row.time): row.body for row in rows}
        reopened = []
        for seq in self._numbers(execute, unscored, *ids, *ids) if rows else ():
            record = read_stored(execute, seq)
            key = plain(record.id), record.owner, record.time
            # A row that has no verdict itself may be written twice, and must count once.
            if record.verdict.reason != "unfinished" or bodies.get(key) in (None, encode(record)):
                continue
            insert(execute, "comeagain_pending (id, owner, time, body)", [(*key, bodies[key])], _KEEP)
            reopened += self._pending(execute, "id = ? AND owner = ? AND time = ?", *key)
            moved = "UPDATE comeagain_labels SET pending = ?, record = NULL WHERE record = ?"
            execute(moved, [reopened[-1][0], seq])
            self._delete_records(execute, [seq])
        return reopened

    def find(self, owners: tuple[str, ...] | None, response_id: str) -> Record | None:
        where, parameters = filters(Query(owners=owners))
        name = plain(response_id)
        # With `+ 0`, no planner walks the whole table in the order of `seq`.
        first = f"SELECT min(seq + 0) FROM comeagain_records WHERE (id = ? OR response_id = ?) AND {where}"
        with self._reading() as execute:
            # Read pending rows first, so that a record that finishes meanwhile is not missed.
            rows = execute(f"{READ_PENDING} WHERE id = ? AND {where} ORDER BY seq", [name, *parameters])
            pending = read_records(execute, rows.fetchall(), "pending")
            rows = execute(f"{READ} WHERE seq = ({first})", [name, name, *parameters])
            return next(chain(read_records(execute, rows.fetchall()), pending), None)

    def erased_at(self, owner: str, response_id: str) -> float | None:
        statement = "SELECT max(time) FROM comeagain_tombstones WHERE id = ? AND owner IN (?, ?)"
        return self._select(statement, plain(response_id), owner, ANY_OWNER)[0][0]

    def _holder_of_labels(self, execute: Execute, record: Record) -> tuple[str, int] | None:
        """Locks a record, and returns the column (`record` or `pending`) and `seq` that its labels use."""
        name, owner, when = given_id(record), record.owner, record.time
        pending = self._pending(execute, "id = ? AND owner = ? AND time = ?", name, owner, when)
        if written := self._numbers(execute, f"{_KNOWN_AS} AND time = ?", owner, name, name, when):
            return "record", written[0]
        return ("pending", pending[0][0]) if pending else None

    def label(self, record: Record, label: Label) -> list[Label] | None:
        with self._writing(durable=True) as execute:
            if not (holder := self._holder_of_labels(execute, record)):
                return None
            column, seq = holder
            history = labels_of(execute, column, [seq])[seq]
            if not is_new(label, history):
                return history
            add_label(execute, column, seq, label)
            if column == "record":
                repeat_label(execute, seq)
            return [*history, label]

    def unlabel(self, record: Record, undo: Undo) -> list[Label] | None:
        with self._writing(durable=True) as execute:
            if not (holder := self._holder_of_labels(execute, record)):
                return None
            column, seq = holder
            history = labels_of(execute, column, [seq])[seq]
            position = undo.position_in(history)
            numbers = execute(f"SELECT seq FROM comeagain_labels WHERE {column} = ? ORDER BY seq", [seq])
            doomed = [numbers.fetchall()[position][0]]
            self._delete_text(execute, "label_comments", doomed)
            delete(execute, doomed, "labels")
            if column == "record":
                repeat_label(execute, seq)
        if history.pop(position).comment is not None:
            self._scrub()
        return history

    def sample(self, query: Query, limit: int, lease: Lease | None = None) -> Page:
        numbers: list[int] = []
        for _ in range(_DRAWS):
            numbers = self._drawn(query, limit + 1, lease)
            if not (lease and (lost := self._take(numbers[:limit], lease))):
                break
            numbers = [seq for seq in numbers[:limit] if seq not in lost]
        return self._page(numbers, limit)

    def _take(self, numbers: list[int], lease: Lease) -> set[int]:
        """Takes or renews the leases on these records. Returns those that another reader leased first."""
        now = time.time()
        # In order, so that replicas do not deadlock.
        cells = [(lease.pool, seq, lease.holder, now + LEASE_SECONDS) for seq in sorted(numbers)]
        renew = (
            "ON CONFLICT (pool, record) DO UPDATE SET holder = excluded.holder, expires = excluded.expires "
            f"WHERE held.holder = excluded.holder OR held.expires <= {now!r}"
        )
        others = f"pool = ? AND holder <> ? AND record IN {marks(len(numbers))}"
        with self._writing() as execute:
            insert(execute, "comeagain_leases AS held", cells, renew)
            lost = execute(f"SELECT record FROM comeagain_leases WHERE {others}", [*lease, *numbers])
            return set(chain(*lost.fetchall()))

    def erase(self, record: Record, erasure: Erasure, keep_reviews: bool) -> None:
        name, owner = given_id(record), record.owner
        with self._writing(durable=True) as execute:
            self._give_up(execute, self._pending(execute, "id = ? AND owner = ?", name, owner))
            while numbers := self._locked(execute, _KNOWN_AS, owner, name, name):
                labels = labels_of(execute, "record", numbers) if keep_reviews else {}
                reviewed = [seq for seq, own in labels.items() if any(label.reviewer for label in own)]
                for seq in reviewed:
                    self._leave_to_reviewers(execute, seq, erasure)
                self._delete_records(execute, [seq for seq in numbers if seq not in reviewed])
            renew = "ON CONFLICT (id, owner) DO UPDATE SET time = excluded.time"
            insert(execute, "comeagain_tombstones", [(name, owner, max(erasure.time, record.time))], renew)
        self._scrub()

    def _leave_to_reviewers(self, execute: Execute, seq: int, erasure: Erasure) -> None:
        """Strips an erased record down to its scores and reviewer labels.

        It moves to an owner that no API key has, so that the client no longer finds it.
        """
        record = read_stored(execute, seq)
        owner = f"erased:{record.owner}"
        left = structs.replace(record, owner=owner, request_id=None, erased=erasure)
        self._drop_text(execute, {seq: left})
        self._delete_text(execute, "label_comments", label_numbers(execute, [seq]))
        execute("DELETE FROM comeagain_labels WHERE record = ? AND NOT reviewer", [seq])
        execute("UPDATE comeagain_records SET owner = ?, response_id = NULL WHERE seq = ?", [owner, seq])
        repeat_label(execute, seq)

    def _drop_text(self, execute: Execute, records: dict[int, Record]) -> None:
        for seq, record in records.items():
            bare = encode(record.without_text())
            execute("UPDATE comeagain_records SET has_text = FALSE, body = ? WHERE seq = ?", [bare, seq])
        self._delete_texts(execute, list(records))

    def _delete_texts(self, execute: Execute, records: list[int]) -> None:
        self._delete_text(execute, "metadata", metadata_numbers(execute, records))
        for table in ("texts", "words"):
            self._delete_text(execute, table, records)

    def _delete_records(self, execute: Execute, numbers: list[int]) -> None:
        labels = label_numbers(execute, numbers)
        for start in range(0, len(labels), PRUNE_ROWS):
            self._delete_text(execute, "label_comments", labels[start : start + PRUNE_ROWS])
            delete(execute, labels[start : start + PRUNE_ROWS], "labels")
        self._delete_texts(execute, numbers)
        delete(execute, numbers, "records")

    def _last_in_excess(self) -> tuple[int, float]:
        """Returns `seq` and time of the newest record beyond `max_records`.

        Using `seq` avoids a slow count.
        """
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
            abandoned = f"seq IN (SELECT seq FROM comeagain_pending WHERE time < ? LIMIT {PRUNE_ROWS})"
            self._give_up(execute, self._pending(execute, abandoned, now - PENDING_SECONDS))
            gone = [self._numbers(execute, *condition) for condition in due]
            for numbers in gone:
                self._delete_records(execute, numbers)
            aged = self._numbers(execute, "time < ? AND hallucinated IS NOT NULL AND has_text = TRUE", oldest)
            self._drop_text(execute, {seq: read_stored(execute, seq).without_text() for seq in aged})
            execute("DELETE FROM comeagain_tombstones WHERE time < ?", [oldest])
            execute("DELETE FROM comeagain_counts WHERE minute < ?", [int(now // 60) - RATE_MINUTES])
            for table in ("cache", "leases"):
                execute(f"DELETE FROM comeagain_{table} WHERE expires < ?", [now])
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
            renew = "ON CONFLICT (name) DO UPDATE SET expires = excluded.expires, value = excluded.value"
            insert(execute, "comeagain_cache", [entry], renew)
