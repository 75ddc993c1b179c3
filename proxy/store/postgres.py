"""The store in PostgreSQL, which replicas share."""

import itertools
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ...engine.errors import ComeAgainError
from ...engine.record import Erasure, Record
from .database import FORMAT_VERSION, Retention, RowRefused, StoreUnavailable, check_version
from .rows import given_id
from .sql import SqlDatabase
from .sql_records import add_old_metadata
from .sql_schema import COPY_FORMAT_2_LABELS, SCHEMA, SINCE_FORMAT_3
from .sql_statements import Execute

DEFAULTS = {"connect_timeout": 2, "tcp_user_timeout": 10_000, "application_name": "comeagain"}
OF_OTHER_CLIENTS = ("pgbouncer", "connection_limit", "pool_timeout", "supa")
"""Options that hosts put in their URLs for Prisma and the like. They mean nothing to the server."""
TYPES = {"serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "integer": "BIGINT", "bytes": "BYTEA"}
COUNTED_A_SECOND = 20_000
"""The most records per second, on average, that a worker counts.

A million are counted about once a minute.
"""
SCHEMA_LOCK = int.from_bytes(b"CmAg")
BATCH_LOCK = SCHEMA_LOCK + 1
"""An advisory lock that each write batch holds shared. Taking it exclusively waits for running batches."""
VACUUM_SECONDS = 60
"""The least time between two vacuums of a table, by all replicas together."""

# The server's own statistics say what is due, so no vacuum is forgotten when a worker is killed.
_DUE_FOR_VACUUM = """
SELECT relname FROM pg_stat_user_tables WHERE schemaname = current_schema() AND n_dead_tup > 0
AND relname IN ('comeagain_texts', 'comeagain_words', 'comeagain_metadata', 'comeagain_label_comments')
AND coalesce(extract(epoch FROM now() - greatest(last_vacuum, last_autovacuum)) >= ?, TRUE)
"""
_STORED = """
SELECT 1 FROM comeagain_records WHERE owner = ? AND (id = ? OR response_id = ?)
UNION ALL SELECT 1 FROM comeagain_pending WHERE owner = ? AND id = ?
"""
_WAIT_FOR_DISK = (
    "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"
)


class PostgresDatabase(SqlDatabase):
    is_shared = True
    _locking = "FOR UPDATE"

    def __init__(self, url: str, retention: Retention) -> None:
        super().__init__(retention)
        self._options = DEFAULTS | _options_in(url) | {"client_encoding": "UTF8"}
        host, port, name = (self._options.get(part, "") for part in ("host", "port", "dbname"))
        self.description = f"postgresql://{host.rpartition('@')[2]}{port and ':'}{port}/{name}"
        self._idle: list[psycopg.Connection] = []
        self._read_only = False
        self._excess, self._next_count = (0, 0.0), 0.0

    def open(self, read_only: bool = False) -> None:
        self._read_only = read_only
        with self._reading():
            pass

    def _connect(self) -> psycopg.Connection:
        """Connects and prepares the tables. This happens here since the server may be down at start-up."""
        # Of several hosts, or of one name's addresses, only the primary will do for a proxy.
        options: dict[str, Any] = {"target_session_attrs": "any" if self._read_only else "read-write"}
        options |= self._options
        connection = psycopg.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **options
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
        version = None
        if execute(made).fetchall():
            [(version,)] = execute("SELECT version FROM comeagain_format").fetchall()
            check_version(version, self.description)
        if version is None or not self._read_only:
            self._check_encoding(execute)
        if version == 2:
            self._upgrade(execute)
        elif version is None and not self._read_only:
            execute(f"{SCHEMA}; {SINCE_FORMAT_3}".format(temp="", **TYPES))
            execute(f"CREATE TABLE comeagain_format AS SELECT {FORMAT_VERSION} AS version")

    def _check_encoding(self, execute: Execute) -> None:
        """Refuses an encoding that cannot hold all text.

        SQL_ASCII is fine, since it stores bytes as given.
        """
        [(encoding,)] = execute("SHOW server_encoding").fetchall()
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise ComeAgainError(
                f"The database at {self.description} has the encoding {encoding}, which cannot hold every "
                "text. Give --store one that was made with `createdb --encoding UTF8 --template template0`."
            )

    def _upgrade(self, execute: Execute) -> None:
        """Upgrades format 2. A read-only client uses temporary tables, as an older proxy may be running."""
        if not self._read_only:
            execute("LOCK TABLE comeagain_records, comeagain_comments")
        execute(SINCE_FORMAT_3.format(temp="TEMP" if self._read_only else "", **TYPES))
        execute(COPY_FORMAT_2_LABELS)
        if not self._read_only:
            add_old_metadata(execute)
            execute("DROP TABLE comeagain_comments, comeagain_erased")
            execute("ALTER TABLE comeagain_records DROP COLUMN labeller")
            execute(f"UPDATE comeagain_format SET version = {FORMAT_VERSION}")

    def probe(self) -> None:
        self.open(read_only=True)
        self.close()

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _begin(self, transaction: ExitStack, settings: dict[str, str]) -> psycopg.Connection:
        """Returns a connection in a new transaction, replacing idle ones that closed or became read-only."""
        # Settings last for one transaction, so that they work through PgBouncer.
        setting = ", ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())
        opening = f"SELECT current_setting('transaction_read_only') = 'on', {setting}".encode()
        while True:
            try:
                connection, is_new = self._idle.pop(), False
            except IndexError:
                connection, is_new = self._connect(), True
            try:
                with ExitStack() as attempt:
                    attempt.callback(self._give_back, connection)
                    attempt.enter_context(connection.transaction())
                    if connection.execute(opening).fetchall()[0][0] and not self._read_only:
                        raise psycopg.OperationalError("the server is read-only")
                    transaction.push(attempt.pop_all())
                    return connection
            except psycopg.OperationalError:
                # What happened to this connection happened to the others too.
                self.close()
                if is_new:
                    raise

    def _give_back(self, connection: psycopg.Connection) -> None:
        if not connection.closed:
            self._idle.append(connection)

    @contextmanager
    def _transaction(self, **settings: str) -> Iterator[Execute]:
        with self._explaining(), ExitStack() as transaction:
            yield _executor(self._begin(transaction, settings))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Translates psycopg's errors into the store's, without quoting any row."""
        try:
            yield
        except psycopg.errors.UndefinedTable:
            self.close()
            raise StoreUnavailable(f"There is no store at {self.description}. `serve` makes it.") from None
        except (psycopg.DataError, psycopg.errors.ProgramLimitExceeded, UnicodeEncodeError) as error:
            raise RowRefused(
                f"The store at {self.description} refused a value: {type(error).__name__}"
            ) from None
        except psycopg.Error as error:
            cause = str(error).partition("\n")[0]  # Further lines may quote a row.
            raise StoreUnavailable(f"The store at {self.description} failed: {cause}") from None

    def _reading(self) -> AbstractContextManager[Execute]:
        return self._transaction(statement_timeout="30s", jit="off")

    @contextmanager
    def _writing(self, durable: bool = False) -> Iterator[Execute]:
        """Opens a write transaction. A `durable` commit waits for the disk, whatever the server's setting."""
        with self._transaction(statement_timeout="30s", lock_timeout="2s") as execute:
            execute(_WAIT_FOR_DISK if durable else f"SELECT pg_advisory_xact_lock_shared({BATCH_LOCK})")
            yield execute

    def erase(self, record: Record, erasure: Erasure, keep_reviews: bool) -> None:
        """Erases a record, even if another worker is writing it at this moment.

        An unwritten record has no row to lock, and a running batch can miss its tombstone. So this waits for
        running batches, and erases again if one of them wrote the record.
        """
        name = given_id(record)
        key = record.owner, name, name, record.owner, name
        was_stored = self._select(_STORED, *key)
        super().erase(record, erasure, keep_reviews)
        if was_stored:
            return
        with self._transaction(lock_timeout="2s") as execute:
            execute(f"SELECT pg_advisory_xact_lock({BATCH_LOCK})")
        if self._select(_STORED, *key):
            super().erase(record, erasure, keep_reviews)

    def _last_in_excess(self) -> tuple[int, float]:
        """Finds the newest record beyond `max_records` by counting, as failed writes leave gaps in `seq`."""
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
        """Does nothing. A vacuum takes too long for a client to wait for, so `prune` runs it."""

    def prune(self, now: float) -> bool:
        has_more = super().prune(now)
        if not has_more and (due := self._select(_DUE_FOR_VACUUM, VACUUM_SECONDS)):
            self._vacuum([name for (name,) in due])
        return has_more

    def _vacuum(self, tables: list[str]) -> None:
        """Removes deleted text, which the server itself would keep until a fifth of a table is deleted.

        The server skips a table that another replica is vacuuming, or that our role does not own.
        """
        with self._explaining(), self._connect() as connection:
            _executor(connection)(f"VACUUM (SKIP_LOCKED) {', '.join(tables)}")


def _options_in(url: str) -> dict[str, Any]:
    address, _, query = url.partition("?")
    options = {unquote(option.partition("=")[0]): option for option in query.split("&") if option}
    kept = [option for name, option in options.items() if name not in OF_OTHER_CLIENTS]
    try:
        return conninfo_to_dict(f"{address}?{'&'.join(kept)}" if kept else address)
    except psycopg.Error as error:
        # The library's message may quote the password.
        unknown = re.search(r'invalid URI query parameter: "(\w+)"', str(error))
        cure = "Write it as postgresql://user:password@host:5432/database."
        if unknown:
            cure = f"PostgreSQL has no option {unknown[1]!r}, so leave that out."
        raise ComeAgainError(f"--store is not a valid URL. {cure}") from None


def _executor(connection: psycopg.Connection) -> Execute:
    def execute(statement: str, parameters: Sequence[Any] = ()) -> Any:
        return connection.execute(_numbered(statement), parameters or None)

    return execute


@lru_cache(64)
def _numbered(statement: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement).encode()
