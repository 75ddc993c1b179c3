"""What plain requests feel while more prompts arrive than can be rewritten.

The gate and the attribution are real. The backend is scripted and instant, so only the proxy's side shows.
"""

import asyncio
import statistics
import sys
import time
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import Any

import aiohttp
import servers

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.backend import MODEL, chat, scripted_backend
from support.reprompting import QUESTION, paraphrase_for

SECONDS = 20
PLAIN_RATE, REWRITE_RATE = 50, 10
"""Requests a second."""

Timed = tuple[float, dict[str, Any] | None]
_years = count(1000)


def script(body: dict[str, Any]) -> Any:
    first, last = body["messages"][0]["content"], body["messages"][-1]["content"]
    paraphrase = paraphrase_for(first)
    place = last.partition("through ")[2].rstrip("?")
    return chat(body, paraphrase.replace("Lyon", place) if paraphrase else "It is the Rhone.")


async def ask(session: aiohttp.ClientSession, mode: str) -> Timed:
    """Each question is new, so that no rewrite comes from the cache."""
    question = QUESTION.replace("Lyon", f"Lyon in {next(_years)}")
    body = {
        "model": MODEL,
        "messages": [{"role": "user", "content": question}],
        "comeagain": {"reprompt": mode},
    }
    began = time.perf_counter()
    async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
        verdict = (await response.json())["hallucination"]
    return time.perf_counter() - began, verdict["reprompt"]


async def keep_asking(session: aiohttp.ClientSession, mode: str, rate: int) -> list[Timed]:
    requests = []
    for _ in range(SECONDS * rate):
        requests.append(asyncio.create_task(ask(session, mode)))
        await asyncio.sleep(1 / rate)
    return await asyncio.gather(*requests)


def print_row(name: str, timed: list[Timed]) -> None:
    seconds = sorted(each for each, _ in timed)
    p50, p99 = statistics.median(seconds), seconds[int(0.99 * len(seconds))]
    print(f"| {name} | {len(seconds):,} | {1000 * p50:,.1f} | {1000 * p99:,.1f} |")


async def measure(url: str) -> None:
    async with aiohttp.ClientSession(url) as session:
        await ask(session, "always")
        alone = await keep_asking(session, "off", PLAIN_RATE)
        beside, rewrites = await asyncio.gather(
            keep_asking(session, "off", PLAIN_RATE), keep_asking(session, "always", REWRITE_RATE)
        )
    by_outcome: dict[str, list[Timed]] = defaultdict(list)
    for timed in rewrites:
        reason = (timed[1] or {})["reason"]
        by_outcome["done" if reason in (None, "original_best") else reason].append(timed)
    print("| Requests | Count | p50, ms | p99, ms |\n|---|---|---|---|")
    print_row("Plain, alone", alone)
    print_row("Plain, beside the rewrites", beside)
    for outcome, timed in by_outcome.items():
        print_row(f"Rewrites: {outcome}", timed)


if __name__ == "__main__":
    with scripted_backend() as backend:
        backend.script = script
        with servers.come_again(Path(sys.executable), backend.url, "--reprompt", "always") as proxy:
            asyncio.run(measure(proxy.url))
