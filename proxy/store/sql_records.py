"""Puts records and their counts into the tables, and reads records back."""

import operator
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from ...engine.record import Record
from .bodies import read_body
from .database import ANY_OWNER
from .rows import MAX_METADATA, RecordRow, metadata_of
from .sql_labels import add_label, labels_of, repeat_label
from .sql_statements import ROWS_PER_INSERT, Execute, insert, marks

WHOLE = "comeagain_records r LEFT JOIN comeagain_texts t USING (seq)"
READ = f"SELECT seq, id, owner, time, coalesce(r.body, t.body) FROM {WHOLE}"
READ_PENDING = "SELECT seq, id, owner, time, body FROM comeagain_pending"
OWN_METADATA = f"m.seq >= r.seq * {MAX_METADATA} AND m.seq < (r.seq + 1) * {MAX_METADATA}"
_WRITTEN = (
    "id, response_id, owner, team, model, requested, time, score, flagged, blocked, unchecked, has_text, draw"
)
_cells = operator.attrgetter(*_WRITTEN.split(", "))


def add_rows(execute: Execute, rows: Sequence[RecordRow], locking: str = "") -> list[RecordRow]:
    """Inserts rows, and returns those that were new.

    If another replica takes an id meanwhile, the insert fails, and the retry sees the conflict.
    """
    free, namesakes = _with_free_ids(execute, rows, locking)
    # Read tombstones after locking rows with the same id, so that a concurrent erasure is either seen here or
    # sees our rows.
    rows = not_erased(execute, free)
    rows += _with_free_ids(execute, [row.renamed() for row in not_erased(execute, namesakes)])[0]
    cells = [(*_cells(row), None if row.has_text else row.body) for row in rows]
    insert(execute, f"comeagain_records ({_WRITTEN}, body)", cells)
    if rest := [row for row in rows if row.has_text or row.labels]:
        numbers = dict(_by_id(execute, "seq", rest))
        insert(execute, "comeagain_texts", [(numbers[row.id], row.body) for row in rest if row.has_text])
        insert(execute, "comeagain_words", [(numbers[row.id], *row.words) for row in rest if row.words])
        _add_metadata(execute, {numbers[row.id]: row.metadata for row in rest})
        for row in rest:
            for label in row.labels:
                add_label(execute, "record", numbers[row.id], label)
                repeat_label(execute, numbers[row.id])
    return rows


def _add_metadata(execute: Execute, by_record: dict[int, dict[str, str]]) -> None:
    cells = [
        (seq * MAX_METADATA + position, name, value)
        for seq, pairs in sorted(by_record.items())
        for position, (name, value) in enumerate(pairs.items())
    ]
    insert(execute, "comeagain_metadata", cells)


def add_old_metadata(execute: Execute) -> None:
    """Fills the metadata table from the records' bodies, the only place where format 2 kept it."""
    step = f"SELECT seq, body FROM comeagain_texts WHERE seq > ? ORDER BY seq LIMIT {ROWS_PER_INSERT}"
    last = 0
    while rows := execute(step, [last]).fetchall():
        _add_metadata(execute, {seq: metadata_of(read_body(body, str(seq), "", 0)) for seq, body in rows})
        last = rows[-1][0]


def metadata_numbers(execute: Execute, records: list[int]) -> list[int]:
    pairs = f"comeagain_records r JOIN comeagain_metadata m ON {OWN_METADATA}"
    statement = f"SELECT m.seq FROM {pairs} WHERE r.seq IN {marks(len(records))}"
    return [seq for (seq,) in execute(statement, records).fetchall()] if records else []


def not_erased(execute: Execute, rows: list[RecordRow]) -> list[RecordRow]:
    """Returns the rows that no tombstone covers."""
    erased = {(name, owner): when for name, owner, when in _by_id(execute, "owner, time", rows, "tombstones")}
    return [
        row for row in rows if all(row.time > erased.get((row.id, own), -1) for own in (row.owner, ANY_OWNER))
    ]


def _with_free_ids(
    execute: Execute, rows: Sequence[RecordRow], locking: str = ""
) -> tuple[list[RecordRow], list[RecordRow]]:
    """Splits rows into those with a free id and those with a taken id. Rows already stored are dropped."""
    found = _by_id(execute, "owner, time", rows, locking=locking)
    holders = {name: (owner, time) for name, owner, time in found}
    free, namesakes = [], []
    for row in rows:
        if row.id not in holders:
            holders[row.id] = row.owner, row.time
            free.append(row)
        elif holders[row.id] != (row.owner, row.time):
            namesakes.append(row)
    return free, namesakes


def _by_id(
    execute: Execute, columns: str, rows: Sequence[RecordRow], table: str = "records", locking: str = ""
) -> list[Any]:
    statement = f"SELECT id, {columns} FROM comeagain_{table} WHERE id IN {marks(len(rows))} {locking}"
    return execute(statement, [row.id for row in rows]).fetchall() if rows else []


def add_counts(execute: Execute, counts: list[tuple[Any, ...]]) -> None:
    """Adds to the per-minute counts, in sorted order so that replicas do not deadlock."""
    counts.sort()
    key = "minute, owner, team, model, requested, outcome"
    add = f"ON CONFLICT ({key}) DO UPDATE SET count = held.count + excluded.count"
    insert(execute, "comeagain_counts AS held", counts, add)
    add_origins(execute, {count[1:5]: count[0] for count in counts})


def add_origins(execute: Execute, minutes: dict[tuple[str, ...], int]) -> None:
    renew = "DO UPDATE SET minute = excluded.minute WHERE held.minute < excluded.minute"
    origins = [(*origin, minute) for origin, minute in sorted(minutes.items())]
    insert(
        execute, "comeagain_origins AS held", origins, f"ON CONFLICT (owner, team, model, requested) {renew}"
    )


def read_records(execute: Execute, rows: list[Any], column: str = "record") -> list[Record]:
    """Decodes rows of `READ` or `READ_PENDING` into records with their labels."""
    labels = labels_of(execute, column, [row[0] for row in rows])
    return [
        structs.replace(read_body(body, name, owner, when), id=name).with_labels(labels[seq])
        for seq, name, owner, when, body in rows
    ]


def read_stored(execute: Execute, seq: int) -> Record:
    """Reads one record's body, without its labels."""
    [(_, name, owner, when, body)] = execute(f"{READ} WHERE seq = ?", [seq]).fetchall()
    return read_body(body, name, owner, when).with_labels(())
