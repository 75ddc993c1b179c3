"""CPU time and space for each verdict. It adds 20,000 verdicts, so give it a store to discard."""

import argparse
import asyncio
import os
import random
import time
import uuid

import redis

from comeagain.engine.verdict import Features, Span, Verdict
from comeagain.proxy.store import Record, open_store

VERDICTS = 20_000
BATCH = 100
"""What 1,000 requests a second give between two writes."""


def record() -> Record:
    features, spans = Features(0.1, 0.2, 0.3, 0.4), [Span(0, 4, "1912", 0.9, "time")]
    verdict = Verdict(
        flagged=True, score=0.9, threshold=0.8, detector="default", features=features, spans=spans
    )
    two_sentences = [[random.random() for _ in range(26)] for _ in range(2)]
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    return Record(f"chatcmpl-{uuid.uuid4().hex}", "0" * 32, model, time.time(), verdict, two_sentences)


async def measure(location: str) -> None:
    store, records = open_store(location), [record() for _ in range(VERDICTS)]
    await store.start()
    began = time.process_time()
    for count, each in enumerate(records, start=1):
        store.add(each)
        if count % BATCH == 0:
            await store.flush()
    print(f"Proxy: {(time.process_time() - began) / VERDICTS * 1e6:.0f} µs")
    await store.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a new file, or the redis:// URL of a newly started server")
    location = parser.parse_args().store
    asyncio.run(measure(location))
    if "://" in location:
        info = redis.from_url(location).info()
        seconds = info["used_cpu_user"] + info["used_cpu_sys"]
        print(f"Redis: {seconds / VERDICTS * 1e6:.0f} µs, {info['used_memory'] / VERDICTS:.0f} bytes")
    else:
        print(f"File: {os.path.getsize(location) / VERDICTS:.0f} bytes")
