"""An erasure holds against a batch that is being written at that very moment."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from comeagain.engine.record import Erasure
from comeagain.proxy.store import Query, open_store, read, sql
from comeagain.proxy.store.rows import RecordRow
from comeagain.runtime.settings import Settings
from support.proxy import wait_until
from support.stores import fill, record


@pytest.mark.server
def test_a_record_that_postgres_has_not_committed_yet_is_erased_too(postgres, monkeypatch):
    """SQLite and Redis run one write at a time."""
    fill(url := postgres.new_database(), [])
    inserted, may_commit, erased = threading.Event(), threading.Event(), record("a")
    monkeypatch.setattr(sql, "add_counts", lambda *_: inserted.set() or may_commit.wait(60))
    with (
        closing(open_store(Settings(store=url)).database) as database,
        psycopg.connect(url, autocommit=True) as admin,
        ThreadPoolExecutor(2) as threads,
    ):
        writing = threads.submit(database.write, [RecordRow.of(erased), RecordRow.of(record("b"))])
        assert inserted.wait(60)
        erasing = threads.submit(database.erase, erased, Erasure(None, time.time()), False)
        wait_until(
            lambda: erasing.done() or admin.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall()
        )
        may_commit.set()
        writing.result()
        erasing.result()
    assert [each.id for each in read(url, Query())] == ["b"]
