"""What a verdict costs the store, and how long queries take. Give it a store to discard."""

import argparse
import asyncio
import os
import random
import statistics
import string
import time
import uuid
from collections.abc import Callable
from functools import partial
from itertools import accumulate

from msgspec import structs

from comeagain.engine.prompt import Prompt
from comeagain.engine.record import Label, Record
from comeagain.engine.verdict import Features, Span, Verdict
from comeagain.proxy.store import Query, Store, open_store
from comeagain.proxy.store.database import DAY
from comeagain.proxy.store.rows import RecordRow
from comeagain.proxy.store.sql import SqlDatabase
from comeagain.runtime.settings import Settings

TIMED = 10_000
COPIED = 10_000
BATCH = 100
"""What 1,000 requests a second give between two writes."""
TEAMS = [f"team-{number}" for number in range(10)]


def sentences(words: int) -> list[str]:
    """Made-up words, with the frequencies of real ones."""
    vocabulary = [
        "".join(random.choices(string.ascii_lowercase, k=random.randint(2, 8))) for _ in range(20_000)
    ]
    weights = list(accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))
    return [" ".join(random.choices(vocabulary, cum_weights=weights, k=words)) for _ in range(2000)]


QUESTIONS, ANSWERS = sentences(15), sentences(60)
INPUTS = [[random.random() for _ in range(26)] for _ in range(2)]


def record(text: bool, when: float) -> Record:
    score, team = random.random(), random.choice(TEAMS)
    features, spans = Features(0.1, 0.2, 0.3, 0.4), [Span(0, 4, "1912", 0.9, "time")]
    verdict = Verdict(
        flagged=score > 0.9, score=score, threshold=0.9, detector="default", features=features, spans=spans
    )
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    made = Record(f"chatcmpl-{uuid.uuid4().hex}", f"team:{team}", model, when, verdict, INPUTS, team=team)
    if text:
        made.prompt, made.answer = random.choice(QUESTIONS), random.choice(ANSWERS)
        made.conversation = Prompt.of(made.prompt)
    return made


async def time_writes(store: Store, text: bool) -> None:
    records = [record(text, time.time()) for _ in range(TIMED)]
    began = time.process_time()
    for count, each in enumerate(records, start=1):
        store.add(each)
        if count % BATCH == 0:
            await store.flush()
    print(f"CPU of the proxy for a verdict: {(time.process_time() - began) / TIMED * 1e6:.0f} µs")


def fill(store: Store, text: bool, count: int) -> None:
    """Over 20 days, with a label on one in 200. The database copies the first batch, which is quicker."""
    database, start, step = store.database, time.time() - 20 * DAY, 20 * DAY / count
    assert isinstance(database, SqlDatabase), "Only SQLite and PostgreSQL take --records."
    records = [record(text, start + step * number) for number in range(COPIED)]
    records[::200] = [each.with_labels([Label(bool(each.verdict.flagged))]) for each in records[::200]]
    database.write(list(map(RecordRow.of, records)))
    same = "owner, team, model, requested, score, flagged, blocked, unchecked, has_text, hallucinated, body"
    with database._writing() as execute:
        for first in range(COPIED, count, COPIED):
            for into, cells in [
                (
                    f"records (id, time, draw, {same})",
                    f"id || '-{first}', time + {first * step}, draw, {same}",
                ),
                ("texts", f"seq + {first}, body"),
                ("words", f"seq + {first}, asked, answered, withheld"),
            ]:
                source = f"comeagain_{into.split()[0]} WHERE seq <= {COPIED} ORDER BY seq"
                execute(f"INSERT INTO comeagain_{into} SELECT {cells} FROM {source}")
    if database.is_shared:
        with database._connect() as connection:
            # As the server does by itself, in time.
            connection.execute("VACUUM ANALYZE")


def time_queries(store: Store) -> None:
    database, day = store.database, time.time() - 10 * DAY
    middle = structs.replace(database.page(Query(until=day), 1).records[0], time=day)
    rare = min(set(ANSWERS[0].split()), key=" ".join(ANSWERS).count)
    lists = {
        "The newest": Query(),
        "One team's flagged, without a label": Query(team=TEAMS[0], flagged=True, labelled=False),
        "Labelled wrong": Query(hallucinated=True),
        "A filter that nothing meets": Query(owners=("nobody",)),
        "A word in one answer of 2,000": Query(text=rare),
        "A word that is nowhere, in one team": Query(text="zanzibar", team=TEAMS[0]),
        "A word that is nowhere": Query(text="zanzibar"),
    }
    queries: dict[str, Callable[[], object]] = {
        "A look-up": partial(database.find, None, middle.id),
        "A page from the middle": partial(database.page, Query(), 50, middle),
        **{name: partial(database.page, query, 50) for name, query in lists.items()},
        "The random sample": partial(database.sample, Query(sampled=False), 50),
        "The labels": partial(database.labels, Query()),
        "Pruning, with nothing due": partial(database.prune, time.time()),
    }
    for name, run in queries.items():
        times = []
        for _ in range(3):
            wall, cpu = time.perf_counter(), time.process_time()
            run()
            times.append((time.perf_counter() - wall, time.process_time() - cpu))
        wall, cpu = (1000 * statistics.median(column) for column in zip(*times, strict=True))
        print(f"{name}: {wall:.1f} ms, {cpu:.1f} ms of this process's CPU", flush=True)


async def main(location: str, text: bool, count: int) -> None:
    store = open_store(Settings(store=location, store_text=text, store_max_records=10**9))
    assert store
    await store.start()
    if count:
        fill(store, text, count)
    await time_writes(store, text)
    if count:
        time_queries(store)
    await store.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a new file, or the URL of an empty database")
    parser.add_argument("--text", action="store_true", help="with a question of 15 words and an answer of 60")
    parser.add_argument("--records", type=int, default=0, help="add this many first, and time the queries")
    given = parser.parse_args()
    asyncio.run(main(given.store, given.text, given.records))
    if "://" not in given.store:
        print(f"File: {os.path.getsize(given.store) / (TIMED + given.records):.0f} bytes a record")
