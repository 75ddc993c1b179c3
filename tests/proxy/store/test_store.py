import asyncio
import sqlite3
import subprocess
import sys
import time
from contextlib import AsyncExitStack, closing

import pytest
from msgspec import structs

from comeagain.engine.errors import ComeAgainError
from comeagain.engine.reprompt.report import Candidate, RepromptReport
from comeagain.engine.verdict import Span, Verdict
from comeagain.engine.verify.report import EvidenceReport, Passage, SentenceCheck
from comeagain.proxy.store import Record, open_store, read_labelled
from comeagain.proxy.store.database import StoreUnavailable
from support.proxy import free_port
from support.servers import redis_server

pytestmark = pytest.mark.anyio

SECRET = "zanzibar"
LABEL_AND_DIE = """
import asyncio, os, sys
from comeagain.proxy.store import open_store
async def main():
    store = open_store(sys.argv[1])
    await store.start()
    await store.set_feedback("ann", "a", True)
    os.kill(os.getpid(), 9)
asyncio.run(main())
"""


def record(name, owner="ann", flagged=True, age=0.0, text=SECRET):
    check = SentenceCheck(start=0, end=8, text=text, label="refute", support=0.1, quote=text, source=text)
    verdict = Verdict(
        flagged=flagged,
        score=None if flagged is None else 0.9,
        threshold=0.8,
        detector="default",
        spans=[Span(0, 8, text, 0.9, "location")],
        reprompt=RepromptReport(applied=True, prompt=text, candidates=[Candidate(text=text)]),
        evidence=EvidenceReport(sentences=[check], citations=[Passage(text, text)]),
    )
    return Record(name, owner, "model", time.time() - age, verdict, [[0.5, 0.25]], text, text)


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.server)])
def location(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "new folder" / "store.db")
    else:
        with redis_server(tmp_path) as url:
            yield url


@pytest.fixture
async def started():
    async with AsyncExitStack() as stack:

        async def start(location, **options):
            store = open_store(location, **options)
            stack.push_async_callback(store.close)
            await store.start()
            return store

        yield start


async def test_another_worker_finds_a_verdict_at_once(started, location):
    writer, reader = await started(location, keep_text=True), await started(location)
    writer.add(added := record("a"))
    assert await reader.get("ann", "a") == added


async def test_one_owner_can_neither_read_nor_label_anothers_verdicts(started, location):
    store = await started(location)
    store.add(record("a"))
    assert await asyncio.gather(store.get("bob", "a"), store.set_feedback("", "a", True)) == [None, None]
    assert await store.recent("bob", 10) == []
    assert not any(bucket.flagged for bucket in await store.rate("bob", 5))
    assert (await store.get("ann", "a")).hallucinated is None


@pytest.mark.parametrize("keep_text", [False, True])
async def test_text_reaches_the_disk_only_when_the_operator_asks(started, location, tmp_path, keep_text):
    store = await started(location, keep_text=keep_text)
    store.add(record("a"))
    labelled = await store.set_feedback("ann", "a", False)
    on_disk = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert (SECRET.encode() in on_disk) == keep_text
    assert (labelled.inputs, labelled.verdict.spans[0].end) == ([[0.5, 0.25]], 8)


async def test_half_an_emoji_loses_no_verdict(started, location):
    store = await started(location, keep_text=True)
    store.add(record("a", text="cut \ud83d"))
    assert (await store.get("ann", "a")).answer == "cut ?"


async def test_acknowledged_feedback_survives_kill_9(started, location):
    store = await started(location)
    store.add(record("a"))
    await store.flush()
    child = await asyncio.to_thread(subprocess.run, [sys.executable, "-c", LABEL_AND_DIE, location])
    assert child.returncode == -9
    assert [(one.id, one.hallucinated) for one in read_labelled(location)] == [("a", True)]


async def test_the_last_feedback_counts_but_not_for_a_new_answer_with_the_same_id(started, location):
    store = await started(location)
    store.add(record("a", age=5))
    for label in (True, False):
        await store.set_feedback("ann", "a", label)
        assert [one.hallucinated for one in await store.recent("ann", 10)] == [label]
    store.add(record("a"))
    assert (await store.get("ann", "a")).hallucinated is None
    assert [one.hallucinated for one in read_labelled(location)] == [False]


async def test_retention_drops_the_old_and_the_excess_but_traffic_spares_feedback(started, location):
    store = await started(location)
    for name, age in [("ancient", 2 * 86400), ("labelled", 9), ("b", 3), ("c", 2), ("d", 1)]:
        store.add(record(name, age=age))
    for name in ("ancient", "labelled"):
        await store.set_feedback("ann", name, True)
    pruning = await started(location, retention_days=1, max_records=2)
    while await pruning.get("ann", "b"):
        pass
    assert [one.id for one in read_labelled(location)] == ["labelled"]
    assert [one.id for one in await store.recent("ann", 2)] == ["d", "c"]


async def test_the_rate_counts_every_verdict_of_a_large_batch(started, location):
    store = await started(location)
    for number in range(900):
        store.add(record(str(number), flagged=[True, False, None][number % 3], age=600 * (number < 300)))
    used = [structs.astuple(bucket)[1:] for bucket in await store.rate("ann", 60, 2) if bucket.clear]
    assert [sum(column) for column in zip(*used, strict=True)] == [300, 300, 300]
    assert used[0] == (100, 100, 100)
    assert len(await store.recent("ann", 200)) == 200


async def test_closing_writes_what_is_pending(started, location):
    store = open_store(location)
    await store.start()
    store.add(record("a"))
    await store.close()
    assert await (await started(location)).get("ann", "a")


async def test_a_full_disk_is_counted_and_writing_resumes_after_it(started, tmp_path):
    errors = []
    store = await started(str(tmp_path / "store.db"), keep_text=True, on_error=errors.append)
    limit_pages = store._database._connection.execute
    limit_pages("PRAGMA max_page_count = 1")
    for name in "ab":
        store.add(record(name, text="x" * 10_000))
    await store.flush()
    limit_pages("PRAGMA max_page_count = 10000")
    store.add(record("c"))
    assert [one.id for one in await store.recent("ann", 10)] == ["c"]
    assert errors == ["write", "write"]


@pytest.mark.server
async def test_a_dead_redis_is_counted_and_used_again_when_it_returns(started, tmp_path, caplog):
    errors, port = [], free_port()
    store = await started(f"valkey://127.0.0.1:{port}", on_error=errors.append)
    store.add(record("lost"))
    assert await store.cache.get("key") is None
    with pytest.raises(StoreUnavailable):
        await store.get("ann", "lost")
    assert (errors.count("write"), errors.count("cache"), len(caplog.records)) == (1, 1, 1)
    with redis_server(tmp_path, port) as url:
        store.add(record("a"))
        await store.set_feedback("ann", "a", True)
        await store.cache.put("key", SECRET.encode())
    with redis_server(tmp_path, port):
        assert (await store.get("ann", "a")).hallucinated
        assert await (await started(url)).cache.get("key") == SECRET.encode()
    assert not any(SECRET.encode() in file.read_bytes() for file in tmp_path.rglob("*.aof"))


def test_the_description_hides_the_password():
    store = open_store(f"redis://user:{SECRET}@127.0.0.1:1/2?password={SECRET}")
    assert store.description == "redis://127.0.0.1:1/2, without text"


@pytest.mark.parametrize(
    ("statement", "message"),
    [("PRAGMA user_version = 7", "has format 7"), ("PRAGMA application_id = 0", "another program's")],
)
async def test_a_database_that_is_not_ours_is_refused(started, tmp_path, statement, message):
    await started(path := str(tmp_path / "store.db"))
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(statement)
    with pytest.raises(ComeAgainError, match=message):
        await started(path)


async def test_a_bad_location_is_named_and_left_as_it_was(started, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("not a database, but long enough to be read as one")
    for location, message in [
        (notes, "not a database"),
        (notes / "store.db", "Cannot open the store"),
        ("postgres://127.0.0.1/db", "not postgres://"),
        ("redis://127.0.0.1:port", "not a valid URL"),
    ]:
        with pytest.raises(ComeAgainError, match=message):
            await started(str(location))
    assert notes.read_text().startswith("not a database")
    with pytest.raises(ComeAgainError, match="There is no store at"):
        read_labelled(str(tmp_path / "missing.db"))
