"""Keeps verdicts and their labels, in SQLite, PostgreSQL or Redis."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from ...engine.errors import ComeAgainError, require_extra
from ...engine.record import Record
from ...runtime.settings import Settings
from .database import DAY, Database, Retention, StoreUnavailable
from .failures import Operation
from .queries import Query
from .sqlite import IN_MEMORY, SqliteDatabase
from .store import Store

__all__ = ["DEFAULT_LOCATION", "Query", "Store", "StoreUnavailable", "open_store", "read", "read_labelled"]

_PASSWORD = re.compile(r":[^:/]*@|password=[^&]*")


def _state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "comeagain")


DEFAULT_LOCATION = str(_state_folder() / "verdicts.db")


def open_store(settings: Settings, on_error: Callable[[Operation], None] = lambda _: None) -> Store | None:
    """Builds the store, or returns None if it is off. Nothing is read or written until `start`."""
    if settings.store == "off":
        return None
    labelled = settings.store_labelled_days and settings.store_labelled_days * DAY
    retention = Retention(settings.store_days * DAY, labelled, settings.store_max_records)
    database = _locate(settings.store, retention)
    return Store(database, _spool_folder(database, settings.store or ""), settings.store_text, on_error)


def _spool_folder(database: Database, location: str) -> Path | None:
    """Returns the folder in which the workers of one store and machine keep their unwritten records."""
    if isinstance(database, SqliteDatabase):
        # The leading dot keeps the folder out of `verdicts.db*`, the pattern for copying SQLite's files.
        file = Path(database.description).absolute()
        return None if database.description == IN_MEMORY else file.with_name(f".{file.name}-spool")
    # The folder must stay the same when the password is changed.
    name = hashlib.sha256(os.fsencode(_PASSWORD.sub("", location))).hexdigest()[:16]
    return Path(os.path.expanduser(_state_folder() / "spool" / name))


def read(location: str | None, query: Query) -> Iterator[Record]:
    """Yields all owners' matching records, newest first. It only reads, so a proxy may be running."""
    if location == "off":
        raise ComeAgainError("The store is off. Name the one that holds the records with --store.")
    database = _locate(location, Retention())
    if isinstance(database, SqliteDatabase) and not os.path.exists(database.description):
        raise ComeAgainError(
            f"There is no store at {database.description}. Give the --store that `serve` uses."
        )
    with closing(database):
        database.open(read_only=True)
        yield from database.scan(query)


def read_labelled(location: str | None) -> list[Record]:
    """Returns all labelled records, oldest first."""
    return list(read(location, Query(labelled=True)))[::-1]


def _locate(location: str | None, retention: Retention) -> Database:
    location = (location or DEFAULT_LOCATION).removeprefix("sqlite:///")
    scheme, is_url, rest = location.partition("://")
    if not is_url:
        return SqliteDatabase(os.path.expanduser(location), retention)
    if scheme.lower() in ("postgresql", "postgres"):
        require_extra("A PostgreSQL store", "postgres", "psycopg", "cryptography")
        from .postgres import PostgresDatabase

        return PostgresDatabase(f"postgresql://{rest}", retention)
    if scheme.lower() in ("redis", "rediss", "valkey", "valkeys"):
        require_extra("A Redis or Valkey store", "redis", "redis", "cryptography")
        from .redis import RedisDatabase

        return RedisDatabase(location, retention)
    raise ComeAgainError(
        f"--store takes a file path, or a postgresql://, redis:// or valkey:// URL, but not {scheme}://."
    )
