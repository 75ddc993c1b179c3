"""Creates an SQLite store's tables, or upgrades them from an older format."""

import sqlite3

from ...engine.record import encode
from .bodies import read_body
from .rows import RecordRow, tally
from .sql_records import add_counts, add_old_metadata, add_origins, add_rows
from .sql_schema import COPY_FORMAT_2_LABELS, SCHEMA, SINCE_FORMAT_3
from .sql_statements import ROWS_PER_INSERT

_TYPES = {"serial": "INTEGER PRIMARY KEY AUTOINCREMENT", "integer": "INTEGER", "bytes": "BLOB"}
_OLD_TABLES = ("feedback", "verdicts", "counts", "comeagain_comments", "comeagain_erased")


def upgrade(connection: sqlite3.Connection, version: int) -> None:
    """Upgrades from `version`, inside the caller's transaction. Version 0 is an empty file."""
    if version < 2:
        _run(connection, SCHEMA)
    _run(connection, SINCE_FORMAT_3)
    if version == 1:
        _copy_format_1(connection)
    if version == 2:
        _run(connection, COPY_FORMAT_2_LABELS)
        # Format 2 kept rows of zeros where it had erased text.
        for table in ("texts", "words"):
            connection.execute(
                f"DELETE FROM comeagain_{table} WHERE seq IN (SELECT seq FROM comeagain_erased)"
            )
        for table in ("records", "texts"):
            _convert_bodies(connection, f"comeagain_{table}")
        add_old_metadata(connection.execute)
    for table in _OLD_TABLES:
        connection.execute(f"DROP TABLE IF EXISTS {table}")


def _run(connection: sqlite3.Connection, script: str) -> None:
    """Runs a script one statement at a time, since `executescript` would commit the transaction."""
    for statement in script.format(temp="", **_TYPES).split(";"):
        connection.execute(statement)


def _copy_format_1(connection: sqlite3.Connection) -> None:
    """Copies format 1's records. Labelled ones had a second copy, which goes first and keeps the id."""
    execute, origins = connection.execute, {}
    unlabelled = "NOT EXISTS (SELECT 1 FROM feedback f WHERE f.key = verdicts.key AND f.time = verdicts.time)"
    for source in ("feedback ORDER BY time", f"verdicts WHERE {unlabelled} ORDER BY rowid"):
        cursor = execute(f"SELECT record, key, time FROM {source}")
        while found := cursor.fetchmany(ROWS_PER_INSERT):
            records = (read_body(body, str(key), "", when).upgraded() for body, key, when in found)
            rows = add_rows(execute, list(map(RecordRow.of, records)))
            origins |= {key[1:5]: key[0] for key in sorted(tally(rows))}
    add_counts(execute, execute("SELECT minute, owner, '', '', '', outcome, count FROM counts").fetchall())
    add_origins(execute, origins)


def _convert_bodies(connection: sqlite3.Connection, table: str) -> None:
    """Adds findings to records from format 1, which format 2 had copied unchanged."""
    step = (
        f"SELECT seq, b.body, r.id, r.owner, r.time FROM {table} b JOIN comeagain_records r USING (seq) "
        f"WHERE seq > ? AND b.body IS NOT NULL ORDER BY seq LIMIT {ROWS_PER_INSERT}"
    )
    last = 0
    while rows := connection.execute(step, [last]).fetchall():
        for last, body, name, owner, when in rows:
            record = read_body(body, name, owner, when)
            if record.findings is None:
                converted = encode(record.with_labels(()).upgraded())
                connection.execute(f"UPDATE {table} SET body = ? WHERE seq = ?", [converted, last])
