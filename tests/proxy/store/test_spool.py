"""A record outlives the worker that gave out its id."""

import asyncio
import os
import resource
import subprocess
import sys
import time
from contextlib import closing

import pytest
from msgspec import structs

from comeagain.engine.record import Erasure, Label, encode
from comeagain.proxy.store import Query, StoreUnavailable, open_store, read
from comeagain.proxy.store.failures import Failures
from comeagain.proxy.store.spool import Spool
from comeagain.runtime.settings import Settings
from support.proxy import free_port, wait_until
from support.servers import redis_server
from support.stores import DATABASES, SECRET, record

pytestmark = pytest.mark.anyio

ADD_AND_DIE = """
import asyncio, os, sys, time
from msgspec import structs
from comeagain.engine.record import decode
from comeagain.proxy.store import open_store
from comeagain.runtime.settings import Settings
async def main():
    store = open_store(Settings(store=sys.argv[1], store_text=True))
    await store.start()
    def add(name, **fields):
        store.add(structs.replace(model, id=name, **fields))
    add("streaming", unfinished="pending")
    add("written")
    await store.flush()
    store.database.write = lambda rows: time.sleep(60)
    for name in ("finished", "erased"):
        add(name, unfinished="pending")
        add(name)
    os.kill(os.getpid(), 9)
model = decode(sys.stdin.buffer.read())
asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def spooled(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*.spool"))


def refuse(rows):
    raise StoreUnavailable("Down.")


@pytest.mark.parametrize("location", DATABASES, indirect=True)
async def test_a_killed_workers_records_are_stored_but_for_erased_ones(started, location, tmp_path):
    model = record("model")
    command = [sys.executable, "-c", ADD_AND_DIE, location]
    killed = await asyncio.to_thread(subprocess.run, command, input=encode(model))
    assert killed.returncode == -9
    assert b"finished" in spooled(tmp_path) and SECRET.encode() not in spooled(tmp_path)
    with closing(open_store(Settings(store=location)).database) as database:
        database.erase(structs.replace(model, id="erased"), Erasure(None, time.time()), keep_reviews=False)

    store = await started(location)
    assert (await store.label("ann", "streaming", Label(True))).unfinished == "pending"
    wait_until(lambda: not spooled(tmp_path))
    assert {each.id: each for each in read(location, Query())} == {
        "written": structs.replace(model, id="written"),
        "finished": structs.replace(model.without_text(), id="finished"),
    }
    assert sum(row[-1] for row in store.database.counts(Query(), int(time.time() // 60) - 5)) == 2


async def test_a_running_worker_takes_over_only_once_the_other_is_gone(started, location, tmp_path):
    failing, other = await started(location), await started(location)
    failing.database.write = refuse
    failing.add(record("a"))
    assert await other.get("ann", "a") is None
    await failing.close()
    assert (await other.label("ann", "a", Label(True))).verdict.flagged
    await other.close()
    assert not list(tmp_path.rglob("*.spool"))


async def test_a_record_that_was_cut_short_costs_no_other(started, location, tmp_path):
    failing = await started(location)
    failing.database.write = refuse
    failing._queue._spool.seal = lambda unsettled: None
    for name in "abc":
        failing.add(record(name))
    await failing.close()
    path = max(tmp_path.rglob("*.spool"), key=os.path.getsize)
    path.write_bytes(path.read_bytes()[:-5])
    await started(location)
    wait_until(lambda: not spooled(tmp_path))
    assert [each.id for each in read(location, Query())] == ["b", "a"]


def test_a_record_that_a_full_disk_cut_short_costs_no_later_one(tmp_path):
    failed = []
    dead, heir = (Spool(tmp_path, Failures("store", failed.append)) for _ in range(2))
    dead.open()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        dead.append(encode(record("cut")))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dead.append(encode(record("later")))
    dead.close(keep=True)
    heir.open()
    assert [each.id for records in heir.orphans() for each in records] == ["later"] and failed == ["spool"]
    heir.close(keep=False)


async def test_the_spool_holds_only_what_is_not_written(started, location, tmp_path):
    store = await started(location)
    for number in range(20):
        store.add(record(str(number)))
        assert await store.flush()
    wait_until(lambda: not spooled(tmp_path))


async def test_records_are_stored_though_the_spool_cannot_be_used(started, tmp_path, caplog):
    (tmp_path / ".store.db-spool").touch()
    store = await started(tmp_path / "store.db", (errors := []).append)
    store.add(record("a"))
    assert (await store.label("ann", "a", Label(True))).answer == SECRET
    assert errors == ["spool"] and "store.db-spool" in caplog.text


@pytest.mark.server
async def test_records_wait_for_their_own_server_through_a_restart_and_a_new_password(started, tmp_path):
    port = free_port()
    stopped = await started(f"redis://default:old@127.0.0.1:{port}/0")
    stopped.add(record("a"))
    await stopped.close()
    with redis_server(tmp_path, port):
        assert await (await started(f"redis://default:new@127.0.0.1:{port}/1")).get("ann", "a") is None
        assert await (await started(f"redis://default:new@127.0.0.1:{port}/0")).get("ann", "a")
