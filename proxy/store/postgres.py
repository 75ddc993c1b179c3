"""The store in PostgreSQL, which replicas share."""

import itertools
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ...engine.errors import ComeAgainError
from .database import FORMAT_VERSION, Retention, StoreUnavailable, check_version
from .sql import SCHEMA, Execute, SqlDatabase

DEFAULTS = {"connect_timeout": 2, "tcp_user_timeout": 10_000, "application_name": "comeagain"}
COUNTED_A_SECOND = 20_000
"""Records, on average, by one worker. A store of a million is counted about once a minute."""
SCHEMA_LOCK = int.from_bytes(b"CmAg")


class PostgresDatabase(SqlDatabase):
    is_shared = True
    _locking = "FOR UPDATE"

    def __init__(self, url: str, retention: Retention) -> None:
        super().__init__(retention)
        try:
            self._options: dict[str, Any] = DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:
            # The library's message may quote the password.
            raise ComeAgainError(
                "--store is not a valid URL. Write it as postgresql://user:password@host:5432/database."
            ) from None
        host, port, name = (self._options.get(part, "") for part in ("host", "port", "dbname"))
        self.description = f"postgresql://{host.rpartition('@')[2]}{port and ':'}{port}/{name}"
        self._idle: list[psycopg.Connection] = []
        self._read_only = False
        self._excess, self._next_count = (0, 0.0), 0.0

    def open(self, read_only: bool = False) -> None:
        self._read_only = read_only
        with self._connected():
            pass

    def _connect(self) -> psycopg.Connection:
        """The tables are seen to here, since the server may be down when the proxy starts."""
        connection = psycopg.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **self._options
        )
        try:
            with connection.transaction():
                self._prepare(_executor(connection))
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, execute: Execute) -> None:
        execute(f"SELECT pg_advisory_xact_lock({SCHEMA_LOCK})")
        made = (
            "SELECT 1 FROM pg_tables WHERE tablename = 'comeagain_format' AND schemaname = current_schema()"
        )
        if execute(made).fetchall():
            check_version(execute("SELECT version FROM comeagain_format").fetchall()[0][0], self.description)
        elif not self._read_only:
            serial = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
            execute(SCHEMA.format(temp="", serial=serial, integer="BIGINT", bytes="BYTEA"))
            execute(f"CREATE TABLE comeagain_format AS SELECT {FORMAT_VERSION} AS version")

    def probe(self) -> None:
        self.open(read_only=True)
        self.close()

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    @contextmanager
    def _connected(self) -> Iterator[psycopg.Connection]:
        try:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect()
            try:
                yield connection
            finally:
                self._idle.append(connection)
                if connection.closed:
                    # The server went away, so the other connections are dead too.
                    self.close()
        except psycopg.errors.UndefinedTable:
            self.close()
            raise StoreUnavailable(f"There is no store at {self.description}. `serve` makes it.") from None
        except psycopg.Error as error:
            cause = str(error).partition("\n")[0]  # Further lines may quote a row.
            raise StoreUnavailable(f"The store at {self.description} failed: {cause}") from None

    @contextmanager
    def _reading(self) -> Iterator[Execute]:
        with self._connected() as connection, connection.transaction():
            # Settings last for one transaction, so that they work through PgBouncer.
            connection.execute("SET LOCAL statement_timeout = '30s'; SET LOCAL jit = off")
            yield _executor(connection)

    @contextmanager
    def _writing(self, durable: bool = False) -> Iterator[Execute]:
        """Every commit is durable: a crash of the server would lose the others, and batches make them few."""
        with self._connected() as connection, connection.transaction():
            connection.execute("SET LOCAL statement_timeout = '30s'; SET LOCAL lock_timeout = '2s'")
            yield _executor(connection)

    def _last_in_excess(self) -> tuple[int, float]:
        """A transaction that fails uses up its numbers here, so records must be counted after all."""
        began = time.monotonic()
        if began >= self._next_count and super()._last_in_excess()[0]:
            found = self._select(
                "SELECT seq, time FROM comeagain_records "
                "WHERE seq = (SELECT seq FROM comeagain_records ORDER BY seq DESC LIMIT 1 OFFSET ?)",
                self._retention.max_records,
            )
            self._excess = found[0] if found else (0, 0.0)
            self._next_count = began + self._retention.max_records / COUNTED_A_SECOND
        return self._excess

    def _scrub(self) -> None:
        """Dead rows are the server's to vacuum."""


def _executor(connection: psycopg.Connection) -> Execute:
    def execute(statement: str, parameters: Sequence[Any] = ()) -> Any:
        return connection.execute(_numbered(statement), parameters or None)

    return execute


@lru_cache(64)
def _numbered(statement: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement).encode()
