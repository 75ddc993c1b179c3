"""What every database promises, and what the store does when one fails."""

import asyncio
import random
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psycopg
import pytest
import redis
from msgspec import structs

from comeagain.engine.errors import ComeAgainError
from comeagain.engine.prompt import Prompt
from comeagain.engine.record import Erasure, Label
from comeagain.proxy.store import (
    Query,
    StoreUnavailable,
    open_store,
    read,
    read_labelled,
    threads,
    write_queue,
)
from comeagain.proxy.store import store as store_module
from comeagain.proxy.store.database import DAY, PENDING_SECONDS, Undo
from comeagain.proxy.store.rows import RecordRow
from comeagain.runtime.settings import Settings
from support.proxy import free_port, wait_until
from support.servers import redis_server
from support.stores import DATABASES, SECRET, fill, postgres_server, record

pytestmark = pytest.mark.anyio
everywhere = pytest.mark.parametrize("location", DATABASES, indirect=True)

ANN = Query(owners=("ann",))
LABEL_ERASE_AND_DIE = """
import asyncio, os, sys
from comeagain.engine.record import Label
from comeagain.proxy.store import open_store
from comeagain.runtime.settings import Settings
async def main():
    store = open_store(Settings(store=sys.argv[1]))
    await store.start()
    await store.label("ann", "a", Label(hallucinated=True))
    await store.erase("ann", "b")
    os.kill(os.getpid(), 9)
asyncio.run(main())
"""


def ids(location, **conditions):
    return [one.id for one in read(str(location), Query(**conditions))]


def on_disk(folder):
    """Read by another process, since closing a file would drop this one's SQLite locks on it."""
    files = [file for file in folder.rglob("*") if file.is_file()]
    return subprocess.run(["cat", *files], capture_output=True).stdout if files else b""


async def prune(store, days_on=0):
    await store.flush()
    while store.database.prune(time.time() + days_on * DAY):
        pass


@everywhere
async def test_another_worker_finds_a_verdict_at_once(started, location):
    writer, reader = await started(location), await started(location)
    writer.add(added := record("a"))
    assert await writer.holds("ann", "a")
    assert await reader.get("ann", "a") == added
    assert [await reader.holds(owner, "a") for owner in ("ann", "bob")] == [True, False]


@everywhere
async def test_one_owner_can_neither_read_nor_change_anothers_verdicts(started, location):
    store = await started(location)
    store.add(record("a"))
    tries = store.get("bob", "a"), store.label("", "a", Label(hallucinated=True)), store.erase("bob", "a")
    assert await asyncio.gather(*tries) == [None] * 3
    bob = Query(owners=("bob",))
    assert await store.query(store.database.page, bob, 10) == ([], False)
    assert await store.query(store.database.counts, bob, int(time.time() // 60) - 5) == []
    assert (await store.get("ann", "a")).hallucinated is None


@pytest.mark.parametrize("keep_text", [False, True])
@everywhere
async def test_text_is_stored_only_when_the_operator_asks(started, location, tmp_path, keep_text):
    store = await started(location, store_text=keep_text)
    store.add(record("a"))
    labelled = await store.label("ann", "a", Label(hallucinated=False))
    assert (SECRET in repr(read_labelled(location))) == keep_text
    assert keep_text or SECRET.encode() not in on_disk(tmp_path)
    assert (labelled.findings.detection.inputs, labelled.verdict.spans[0].end) == ([[0.5, 0.25]], 8)


@everywhere
async def test_odd_text_and_odd_names_lose_no_verdict(started, location):
    store, long = await started(location), random.Random(0).randbytes(5000).hex()
    store.add(record("a", text="cut \ud83d\0", model="m\0\ud83d"))
    store.add(record(long))
    store.add(record("b\0"))
    assert await store.flush()
    assert (await store.get("ann", "a")).answer == "cut ?\0"
    for name in (long, "b\0"):
        assert (await store.label("ann", name, Label(hallucinated=True))).hallucinated


@everywhere
async def test_an_acknowledged_label_or_erasure_survives_kill_9(location):
    fill(location, [record("a"), erased := record("b")])
    child = await asyncio.to_thread(subprocess.run, [sys.executable, "-c", LABEL_ERASE_AND_DIE, location])
    assert child.returncode == -9
    fill(location, [erased])
    assert [(one.id, one.hallucinated) for one in read(location, Query())] == [("a", True)]


async def test_records_are_written_and_announced_while_the_event_loop_is_busy(started, location):
    store = await started(location)
    store.add(record("a"))
    store.add(pending(record("b")))
    wait_until(lambda: all(store.database.find(None, name) for name in "ab"))


async def test_a_busy_event_loop_does_not_use_up_the_time_limit(monkeypatch):
    now = 0
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now))
    limit = threads.TimeLimit(4)
    with ThreadPoolExecutor(1) as thread:
        for _ in range(3):
            call = asyncio.create_task(limit.run(thread, str, 7))
            await asyncio.sleep(0)
            # The call ends at once, and the loop gets to its result a minute later.
            thread.submit(str).result()
            now += 60
            assert await call == "7"
    assert limit.seconds == 4


@everywhere
async def test_a_record_that_its_worker_could_not_write_yet_stays_erased(started, location, monkeypatch):
    monkeypatch.setattr(store_module, "SETTLE_SECONDS", 0)
    waiting, anothers = record("a"), record("a", "bob")
    await (await started(location)).erase(("ann", "ann's digest"), "a")
    fill(location, [waiting, anothers])
    assert [each.owner for each in read(location, Query())] == ["bob"]


@everywhere
async def test_a_reviewers_erasure_holds_for_a_record_that_is_not_written(started, location, monkeypatch):
    monkeypatch.setattr(store_module, "SETTLE_SECONDS", 0)
    waiting, store = [record("a"), pending(record("a", "bob")), record("b")], await started(location)
    assert await store.erase(None, "a") is None
    fill(location, waiting)
    assert (ids(location), await store.get(None, "a")) == (["b"], None)
    assert [await store.has_erased("ann", name) for name in "ab"] == [True, False]


async def test_a_reviewers_erasure_takes_a_record_that_is_written_meanwhile(started, location, monkeypatch):
    monkeypatch.setattr(store_module, "SETTLE_SECONDS", 0)
    waiting, store = record("a"), await started(location)
    erase = store.database.erase
    store.database.erase = lambda *given: (fill(location, [waiting]), erase(*given))
    assert (await store.erase(None, "a"), ids(location)) == (waiting, [])


async def test_a_new_worker_clears_the_log_that_a_killed_one_left(started, tmp_path):
    fill(path := str(tmp_path / "store.db"), [record("a")])
    killed = open_store(Settings(store=path)).database
    killed._scrub = lambda: None
    with closing(killed):
        killed.erase(killed.find(None, "a"), Erasure(None, time.time()), keep_reviews=False)
        assert SECRET.encode() in on_disk(tmp_path)
        await prune(await started(path))
        assert SECRET.encode() not in on_disk(tmp_path)


@everywhere
async def test_every_label_is_kept_and_a_reviewers_counts_before_a_clients(started, location):
    store = await started(location)
    store.add(record("a"))
    labels = [
        Label(False, "support", "Thumbs up", 1.0),
        Label(False, "quality", "Seems fine", 2.0, reviewer=True, sampled=True),
        Label(True, "audit", "Wrong price", 3.0, reviewer=True),
        Label(False, "support", None, 4.0),
    ]
    # The last one is sent twice, as by a client that retries.
    for label in (*labels, structs.replace(labels[-1], time=5.0)):
        await store.label("ann", "a", label)
    [found] = read(location, Query(hallucinated=True, sampled=True))
    assert (found.labels, found.comment, found.by) == (labels, "Wrong price", "audit")
    assert ids(location, text="wrong PRICE") == ids(location, text="thumbs") == ["a"]


@everywhere
async def test_labels_from_two_workers_at_once_are_all_kept(started, location):
    fill(location, [record("a")])
    workers = [await started(location), await started(location)]
    labels = [Label(True, f"reviewer-{number}", str(number)) for number in range(10)]
    await asyncio.gather(*(workers[n % 2].label("ann", "a", label) for n, label in enumerate(labels)))
    assert set((await workers[0].get("ann", "a")).labels) == set(labels)


async def test_metadata_is_counted_without_reading_it_all_for_each_record(location):
    fill(location, [record(str(number)) for number in range(500)])
    steps = []
    with closing(open_store(Settings(store=location)).database) as database:
        database.open()
        database._idle[0].set_progress_handler(lambda: steps.append(1), 500)
        assert database.totals(Query(), "metadata.note")[SECRET].answers == 500
    assert 0 < len(steps) < 300, "That many of SQLite's steps for each record."


async def test_one_key_cannot_grow_a_history_without_end(started, location, monkeypatch):
    monkeypatch.setattr("comeagain.proxy.store.database.MAX_LABELS", 2)
    store = await started(location)
    store.add(record("a"))
    for wrong in (True, False):
        await store.label("ann", "a", Label(wrong))
    with pytest.raises(ComeAgainError, match="2 labels"):
        await store.label("ann", "a", Label(True))
    assert len((await store.label("ann", "a", Label(True, "quality"))).labels) == 3


def pending(finished):
    return structs.replace(finished.without_text(), unfinished="pending")


@everywhere
async def test_a_pending_record_is_labelled_and_erased_through_another_worker(started, location):
    serving, other = await started(location), await started(location)
    kept, erased = record("kept"), record("erased")
    for each in (kept, erased):
        serving.add(pending(each))
    assert (await other.label("ann", "kept", Label(True, comment="Early"))).unfinished == "pending"
    assert await other.erase("ann", "erased")
    for each in (kept, erased):
        serving.add(each)
    assert await serving.get("ann", "erased") is None
    assert await serving.flush()
    assert list(read(location, Query())) == [kept.with_labels([Label(True, comment="Early")])]
    assert sum(row[-1] for row in other.database.counts(ANN, int(time.time() // 60) - 5)) == 1


@everywhere
async def test_the_label_of_a_record_whose_worker_died_is_kept(started, location):
    fill(location, [pending(record("a", age=PENDING_SECONDS - 60)), pending(record("b"))])
    store = await started(location)
    await store.label("ann", "a", Label(True))
    assert ids(location) == []
    fill(location, [pending(record("c", age=PENDING_SECONDS + 60))])
    await prune(store)
    assert ids(location) == ["c"]
    await prune(store, days_on=31)
    assert (await store.get("ann", "a")).hallucinated


@everywhere
async def test_a_verdict_that_comes_after_its_worker_was_presumed_dead_is_kept(started, location):
    first, late = record("a", age=2 * PENDING_SECONDS), record("a", "bob", age=PENDING_SECONDS + 60)
    unscored = structs.replace(late.verdict, score=None, flagged=None, reason="unfinished")
    fill(location, [first, pending(structs.replace(late, verdict=unscored))])
    store = await started(location)
    await prune(store)
    assert (await store.label("bob", "a", label := Label(True, comment="Early"))).unfinished == "interrupted"
    for _ in range(2):
        store.add(late)
        assert await store.flush()
    [found] = read(location, Query(flagged=True, hallucinated=True, text=SECRET))
    assert structs.replace(found, id="a") == late.with_labels([label])
    assert len(ids(location)) == 2
    assert sum(row[-1] for row in store.database.counts(Query(), int(time.time() // 60) - 600)) == 2


@pytest.mark.parametrize("through", ["the client's id", "the twin's id"])
@everywhere
async def test_erasure_takes_every_copy_that_a_key_got_under_one_id(started, location, through):
    store = await started(location)
    late = record("a", age=1)
    fill(location, [record("a", age=3), record("a", age=2), record("a", "bob")])
    twin, _ = (await store.query(store.database.page, ANN, 10)).records
    await store.erase("ann", "a" if through == "the client's id" else twin.id)
    fill(location, [late])
    assert [each.owner for each in read(location, Query())] == ["bob"]
    store.add(record("a", text="asked again"))
    assert (await store.get("ann", "a")).answer == "asked again"


@everywhere
async def test_a_damaged_record_fails_no_list_and_can_be_erased(started, location):
    store = await started(location)
    odd = record("odd", age=1, conversation=structs.replace(Prompt.of("Hi"), temperature=True))
    broken = structs.replace(RecordRow.of(record("broken", age=2)), body=b"\xc1")
    store.database.write([RecordRow.of(record("good")), RecordRow.of(odd), broken])
    found = list(read(location, Query()))
    assert [(each.id, each.answer) for each in found] == [("good", SECRET), ("odd", SECRET), ("broken", None)]
    assert found[1].conversation == Prompt.of("Hi") and found[2].verdict.unchecked
    await store.erase("ann", "broken")
    assert ids(location) == ["good", "odd"]


@pytest.mark.parametrize("location", DATABASES[:2], indirect=True)
async def test_a_row_that_the_database_refuses_holds_up_no_other(started, location):
    store = await started(location, (errors := []).append)
    for number in range(9):
        store.add(record(str(number), team="\ud83d" if number == 4 else ""))
    assert await store.flush()
    assert (sorted(ids(location)), errors.count("write")) == (list("01235678"), 1)


@pytest.mark.parametrize("apart", [False, True])
@everywhere
async def test_a_second_answer_with_the_same_id_is_kept_beside_the_first(started, location, apart):
    store = await started(location)
    for each in (
        record("a", age=9, text="first"),
        record("a", text="second"),
        record("a", "bob", text="third"),
    ):
        store.add(each)
        if apart:
            await store.label("ann", "a", Label(hallucinated=False))
    assert (await store.label("ann", "a", Label(hallucinated=True))).answer == "first"
    assert (await store.label("bob", "a", Label(hallucinated=False))).answer == "third"
    second, first = (await store.query(store.database.page, ANN, 10)).records
    assert (first.id, first.hallucinated, second.answer, second.hallucinated) == ("a", True, "second", None)
    assert (await store.get("ann", second.id)).answer == "second"


@everywhere
async def test_a_batch_that_is_written_twice_counts_once(started, location):
    database = (await started(location)).database
    rows = [RecordRow.of(each) for each in (record("a", age=1), record("a"), record("b"))]
    database.write(rows)
    database.write(rows)
    assert len(ids(location)) == 3
    assert sum(row[-1] for row in database.counts(ANN, int(time.time() // 60) - 5)) == 3


@everywhere
async def test_traffic_pushes_out_old_verdicts_but_no_label(started, location):
    store = await started(location, store_max_records=2)
    for name, age in [("labelled", 9), ("b", 3), ("c", 2), ("d", 1)]:
        store.add(record(name, age=age))
        if name == "labelled":
            await store.label("ann", name, Label(hallucinated=True))
    await prune(store)
    assert ids(location) == ["d", "c", "labelled"]


@everywhere
async def test_a_label_outlives_its_text_until_its_own_limit(started, location):
    store = await started(location, store_days=30, store_labelled_days=90)
    store.add(labelled := record("labelled"))
    store.add(record("plain"))
    await store.label("ann", "labelled", Label(hallucinated=True, comment="No such plan"))
    await prune(store, days_on=29)
    assert len(ids(location, text=SECRET)) == 2
    await prune(store, days_on=31)
    kept = labelled.without_text().with_labels([Label(True, comment="No such plan")])
    assert (list(read(location, Query())), ids(location, text=SECRET)) == ([kept], [])
    await prune(await started(location), days_on=9000)
    assert ids(location) == ["labelled"]
    await prune(store, days_on=91)
    assert ids(location) == []


@everywhere
async def test_erasure_takes_the_record_and_its_label(started, location):
    store = await started(location)
    for name in "abc":
        store.add(record(name))
    await store.erase("ann", "a")
    await store.label("ann", "b", Label(hallucinated=True))
    assert (await store.erase("ann", "b")).id == "b"
    assert await store.flush()
    assert ids(location) == ids(location, text=SECRET) == ["c"]
    assert not store.database.label(record("b"), Label(True))


@pytest.mark.parametrize("seed", range(2))
async def test_erased_and_expired_text_is_nowhere_in_the_files(started, tmp_path, seed):
    """Labels, erasures and pruning make SQLite move rows among pages, which could leave copies behind."""
    store, chance = await started(tmp_path / "store.db"), random.Random(seed)
    marks = {str(number): f"{SECRET}{number:04}" for number in range(300)}
    for name, mark in marks.items():
        store.add(record(name, text=f"{mark} " * chance.choice([1, 1, 2, 5, 40])))
    for name in chance.sample(sorted(marks), 200):
        comment = f"{marks[name]} " + "no " * chance.choice([1, 10, 30, 60, 300])
        await store.label("ann", name, Label(True, comment=comment, reviewer=chance.random() < 0.5))
    await prune(await started(tmp_path / "store.db", store_max_records=150))
    for name in chance.sample(ids(tmp_path / "store.db"), 180):
        await store.erase("ann", name, keep_reviews=True)
    kept = {each.id: each for each in read(str(tmp_path / "store.db"), Query()) if not each.erased}
    assert all(marks[name] in each.answer for name, each in kept.items())
    files = on_disk(tmp_path)
    assert {name for name, mark in marks.items() if mark.encode() in files} == kept.keys()
    await prune(await started(tmp_path / "store.db", store_labelled_days=30), days_on=31)
    assert SECRET.encode() not in on_disk(tmp_path)


@everywhere
async def test_every_verdict_of_a_large_batch_is_counted_and_exported_once(started, location):
    store, now = await started(location), time.time()
    for number in range(1500):
        store.add(
            record(str(number), flagged=[True, False, None][number % 3], time=now - 600 * (number < 300))
        )
    counts = await store.query(store.database.counts, ANN, int(now // 60) - 60) if await store.flush() else []
    assert sorted(row[-1] for row in counts) == [100] * 3 + [400] * 3
    assert sorted(ids(location), key=int) == list(map(str, range(1500)))


@everywhere
async def test_closing_writes_what_is_pending(location):
    store = open_store(Settings(store=location))
    await store.start()
    store.add(record("a"))
    await store.close()
    assert ids(location) == ["a"]


async def test_a_locked_file_holds_up_no_look_up_and_loses_no_verdict(started, tmp_path, monkeypatch):
    monkeypatch.setattr("comeagain.proxy.store.sqlite.LOCK_SECONDS", 0.6)
    monkeypatch.setattr(store_module, "REPLY_SECONDS", 0.5)
    fill(path := str(tmp_path / "store.db"), [record("old")])
    store = await started(path, (errors := []).append)
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        store.add(record("new"))
        labels = asyncio.gather(
            *(store.label("ann", "old", Label(hallucinated=True)) for _ in range(20)), return_exceptions=True
        )
        assert [(await store.get("ann", name)).id for name in ("old", "new")] == ["old", "new"]
        assert not labels.done()
        assert len((await store.query(store.database.page, ANN, 10)).records) == 1
        assert {type(result) for result in await labels} == {StoreUnavailable}
        assert not await store.flush()
    assert await store.flush()
    assert (ids(path), ids(path, labelled=True)) == (["new", "old"], [])
    assert "retry" in errors and "write" not in errors


async def test_on_a_full_disk_verdicts_wait_up_to_a_bound_and_the_rest_are_counted(started, monkeypatch):
    monkeypatch.setattr(write_queue, "MAX_QUEUE_BYTES", 2.5 * RecordRow.of(record("a", text="x" * 9000)).size)
    store = await started(":memory:", (errors := []).append)
    await store.query(store.database._select, "PRAGMA max_page_count = 1")
    for name in "abcd":
        store.add(record(name, text="x" * 9000))
    assert not await store.flush()
    store.database._select("PRAGMA max_page_count = 10000")
    assert await store.flush()
    store.add(record("e", text="x" * 9000))
    assert [one.id for one in (await store.query(store.database.page, ANN, 9)).records] == ["e", "b", "a"]
    assert errors.count("write") == 2


@pytest.mark.server
async def test_verdicts_wait_for_a_postgres_that_is_down(started, postgres):
    url = postgres.new_database()
    postgres.stop()
    try:
        store = await started(url)
        store.add(pending(finished := record("a")))
        store.add(finished)
        assert await store.get("ann", "a") == finished
        with pytest.raises(StoreUnavailable):
            await store.get("ann", "other")
    finally:
        postgres.start()
    await store.flush()
    await store.label("ann", "a", Label(hallucinated=True))
    postgres.stop()
    postgres.start()
    store.add(record("b"))
    assert await store.flush()
    assert (ids(url), ids(url, labelled=True)) == (["b", "a"], ["a"])


@pytest.mark.server
async def test_verdicts_wait_for_a_redis_that_is_down(started, tmp_path, caplog):
    errors, port = [], free_port()
    store = await started(f"valkey://127.0.0.1:{port}", errors.append)
    store.add(record("a"))
    assert await store.cache.get("key") is None
    with pytest.raises(StoreUnavailable):
        await store.label("ann", "a", Label(hallucinated=True))
    assert (errors.count("write"), errors.count("cache"), len(caplog.records)) == (0, 1, 1)
    with redis_server(tmp_path, port):
        await store.label("ann", "a", Label(hallucinated=True))
    with redis_server(tmp_path, port):
        assert (await store.get("ann", "a")).hallucinated


@pytest.mark.server
async def test_eviction_by_redis_takes_verdicts_one_by_one_and_spares_feedback(started, tmp_path):
    with redis_server(tmp_path) as url, redis.from_url(url) as client:
        store = await started(url)
        for number in range(400):
            store.add(record(str(number), text="x" * 1000))
        assert await store.flush()
        await store.label("ann", "0", Label(True))
        limit = client.info("memory")["used_memory"] - 1_000_000
        client.config_set("maxmemory-policy", "volatile-lru", "maxmemory", limit)
        store.add(record("new"))
        assert await store.flush()
        assert 100 < len(ids(url)) < 400
        client.config_set("maxmemory", "1")
        wait_until(lambda: ids(url) == ["0"])


@pytest.mark.server
async def test_a_full_redis_still_finds_labels_erases_and_prunes(started, tmp_path):
    with redis_server(tmp_path) as url, redis.from_url(url) as client:
        fill(url, [record(name, age=age * DAY) for age, name in enumerate("abcd")])
        client.config_set("maxmemory", "1")
        store = await started(url)
        for name in ("waits", "erased while waiting"):
            store.add(record(name))
        assert not await store.flush()
        assert (await store.label("ann", "a", Label(True))).answer == SECRET
        assert await store.erase("ann", "b") and await store.erase("ann", "erased while waiting")
        assert await store.query(store.database.counts, ANN, int(time.time() // 60) - 5)
        await prune(store, days_on=27.5)
        assert [each.id for each in (await store.query(store.database.page, ANN, 9)).records] == ["a", "c"]
        client.config_set("maxmemory", "0")
        assert await store.flush()
        assert ids(url) == ["waits", "a", "c"]


@pytest.mark.server
async def test_writes_and_labels_follow_a_postgres_switchover(started):
    with postgres_server() as first, first.standby() as second:
        store = await started(f"{first.url},{second.url.partition('@')[2]}/postgres")
        store.add(record("a"))
        await store.label("ann", "a", Label(True))
        first.hand_over_to(second)
        store.add(record("b"))
        assert (await store.label("ann", "b", Label(False))).hallucinated is False
        assert ids(f"{second.url}/postgres", labelled=True) == ["b", "a"]


@pytest.mark.server
async def test_a_connection_that_postgres_closed_or_made_read_only_is_not_kept(started, postgres):
    store = await started(url := postgres.new_database())
    fill(url, [record("a")])
    with psycopg.connect(url, autocommit=True) as admin:
        ours = "pg_stat_activity WHERE application_name = 'comeagain'"
        admin.execute(f"SELECT pg_terminate_backend(pid, 5000) FROM {ours}")
    assert await store.get("ann", "a")
    for connection in store.database._idle:
        connection.execute("SET default_transaction_read_only = on")
    assert await store.label("ann", "a", Label(True))


@pytest.mark.server
async def test_postgres_holds_any_text_or_is_refused_at_the_start(started, postgres):
    with psycopg.connect(f"{postgres.url}/postgres", autocommit=True) as admin:
        for encoding in ("latin1", "sql_ascii"):
            admin.execute(f"CREATE DATABASE {encoding} ENCODING {encoding} TEMPLATE template0")
    with pytest.raises(ComeAgainError, match="encoding LATIN1"):
        await started(f"{postgres.url}/latin1")
    store = await started(url := f"{postgres.url}/sql_ascii")
    store.add(record("a", text="What’s 北京?"))
    assert (await store.label("ann", "a", Label(True, comment="Größe"))).comment == "Größe"
    assert ids(url, text="北京") == ["a"]


@pytest.mark.server
@pytest.mark.parametrize("location", ["postgres", "redis"], indirect=True)
async def test_replicas_share_a_cache_that_the_database_cannot_read(started, location):
    one, other = await asyncio.gather(started(location), started(location))
    written = []
    write = one.database.cache
    one.database.cache = lambda *entry: (written.append(entry), write(*entry))
    await one.cache.put("question", SECRET.encode())
    [(name, value)] = written
    assert "question" not in name and SECRET.encode() not in value
    await other.query(other.database.cached, name)
    assert [await other.cache.get(key) for key in ("question", "another")] == [SECRET.encode(), None]
    await other.cache.put("question", b"newer")
    await one.query(one.database.cached, name)
    assert await one.cache.get("question") == b"newer"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (f"redis://user:{SECRET}@127.0.0.1:1/2?password={SECRET}", "redis://127.0.0.1:1/2"),
        (f"redis://:{SECRET}@127.0.0.1:1?ssl=True&ssl_cert_reqs=none", "rediss://127.0.0.1:1"),
        ("valkey://127.0.0.1:1?ssl=false", "valkey://127.0.0.1:1"),
        (
            f"postgres://user:{SECRET}@127.0.0.1:1/app?sslmode=require&pgbouncer=true",
            "postgresql://127.0.0.1:1/app",
        ),
    ],
)
async def test_a_server_that_is_down_is_named_without_its_password(url, shown):
    store = open_store(Settings(store=url))
    assert store.description == f"{shown}, without text"
    with pytest.raises(StoreUnavailable, match=shown) as raised:
        await store.probe()
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("statement", "message"),
    [("PRAGMA user_version = 7", "has format 7"), ("PRAGMA application_id = 0", "another program's")],
)
async def test_a_database_that_is_not_ours_is_refused(started, tmp_path, statement, message):
    fill(path := tmp_path / "store.db", [])
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(statement)
    with pytest.raises(ComeAgainError, match=message):
        await started(path)


async def test_a_bad_location_is_named_and_left_as_it_was(started, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("not a database, but long enough to be read as one")
    for location, message in [
        (notes, "not a database"),
        (notes / "store.db", "Cannot open the store"),
        ("mysql://127.0.0.1/db", "not mysql://"),
        ("redis://127.0.0.1:port", "not a valid URL"),
        ("redis://127.0.0.1:1?colour=red", "option .* 'colour'"),
        ("postgresql://127.0.0.1:1?colour=red", "no option 'colour'"),
    ]:
        with pytest.raises(ComeAgainError, match=message):
            await started(location)
    assert notes.read_text().startswith("not a database")
    with pytest.raises(ComeAgainError, match="There is no store at"):
        read_labelled(str(tmp_path / "missing.db"))


@pytest.mark.server
async def test_numbers_that_failed_writes_used_up_do_not_count_as_records(started, postgres):
    store = await started(url := postgres.new_database(), store_max_records=10)
    for name in "ab":
        store.add(record(name))
        await store.flush()
        with psycopg.connect(url) as database:
            database.execute("SELECT setval(pg_get_serial_sequence('comeagain_records', 'seq'), 1000)")
    store.database.prune(time.time())
    assert await store.get("ann", "a")


async def test_pruning_goes_on_after_any_error(started, location, monkeypatch):
    monkeypatch.setattr(store_module, "PRUNE_SECONDS", 0.01)
    errors, again = [], asyncio.Event()
    store = await started(
        location, lambda operation: errors.append(operation) or (errors[1:] and again.set())
    )
    monkeypatch.setattr(store.database, "prune", lambda now: 1 / 0)
    await asyncio.wait_for(again.wait(), 30)
    assert set(errors) == {"prune"}


@pytest.mark.server
async def test_postgres_is_vacuumed_after_an_erasure(started, postgres):
    fill(url := postgres.new_database(), [record("a"), *(record(name, text="kept") for name in "bc")])
    store = await started(url)
    await store.erase("ann", "a")
    # A connection reports its deletions to the server's statistics when it ends, or else within 10 s.
    await store.close()
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE EXTENSION pageinspect")
        rows = "SELECT t_data FROM heap_page_items(get_raw_page('comeagain_texts', 0)) WHERE lp_len > 0"
        store = await started(url)
        wait_until(lambda: store.database.prune(time.time()) or len(admin.execute(rows).fetchall()) == 2)
        vacuumed = "SELECT 1 FROM pg_stat_user_tables WHERE relid = 'comeagain_words'::regclass"
        wait_until(lambda: admin.execute(f"{vacuumed} AND vacuum_count > 0").fetchall())
        admin.execute("DROP EXTENSION pageinspect")


@pytest.mark.server
@pytest.mark.parametrize("snapshots", ["", "86400 1"])
async def test_redis_rewrites_its_files_after_an_erasure(started, tmp_path, snapshots):
    with redis_server(tmp_path) as url, redis.from_url(url) as client:
        client.config_set("save", snapshots, "rdbcompression", "no")
        fill(url, [record("a"), record("b", text="kept")])
        if snapshots:
            client.save()
        store = await started(url)
        assert SECRET.encode() in on_disk(tmp_path)
        await store.erase("ann", "a")
        await prune(store)
        wait_until(lambda: SECRET.encode() not in on_disk(tmp_path))
        assert (ids(url), (tmp_path / "dump.rdb").exists()) == (["b"], bool(snapshots))


@pytest.mark.server
async def test_redis_rewrites_its_files_after_a_comment_is_undone(started, tmp_path):
    with redis_server(tmp_path) as url:
        fill(url, [record("a", text="kept")])
        store = await started(url)
        await store.label("ann", "a", Label(True, comment=SECRET))
        assert SECRET.encode() in on_disk(tmp_path)
        await store.unlabel("ann", "a", Undo(None, reviewer=False))
        await prune(store)
        wait_until(lambda: SECRET.encode() not in on_disk(tmp_path))


@pytest.mark.server
async def test_a_redis_that_forbids_a_rewrite_is_still_pruned(started, tmp_path):
    with redis_server(tmp_path) as url, redis.from_url(url) as client:
        fill(url, [record("a"), record("old", age=40 * DAY)])
        client.execute_command("ACL", "SETUSER", "default", "-@admin")
        store = await started(url)
        await store.erase("ann", "a")
        await prune(store)
        assert ids(url) == []
