"""Mixed requests on loopback, while the backend, the checker, PostgreSQL and the workers are killed in turn.

Between kills a key is replaced and the settings file is spoiled. Some answers are labelled or erased at once.
Exits with an error if an answer or a label is lost, mixed up, leaked or falsely clear, if a revoked key
works, if an erased record is stored, or if memory grows.
"""

import argparse
import asyncio
import json
import math
import random
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

import aiohttp
import psycopg
from deployment import TEAMS, Deployment, answer_to, draw_kind, key_of

from comeagain.engine.policy import NOTICE, REPLACEMENT

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.exchanges import PATHS, bearer, read_reply, request_body
from support.gateway import GUARDRAIL, guardrail_calls

HANDED_OVER = 0.1
"""The share of answers that come through LiteLLM's guardrail route or as a stored check."""
PARTS = ("backend", "checker", "store", "worker")
REQUEST_SECONDS = 60
QUEUED_SECONDS = 15
"""For how long a verdict may be in a worker's memory alone: in shadow it waits for its check."""
RELOAD_SECONDS = 2
"""This long after one worker serves a new settings file, all must."""
MOST_GROWTH = 1.1


@dataclass
class Run:
    deployment: Deployment
    session: aiohttp.ClientSession
    endings: Counter[str] = field(default_factory=Counter)
    reviews: Counter[str] = field(default_factory=Counter)
    answered: dict[str, tuple[str, str, float]] = field(default_factory=dict)
    """By the response's id: its team, its kind and when it ended."""
    kills: list[tuple[str, float]] = field(default_factory=list)
    store_back_at: float = -math.inf
    """When the killed store last came back. Infinite while it is away."""
    labelled: set[str] = field(default_factory=set)
    erased: set[str] = field(default_factory=set)
    in_doubt: set[str] = field(default_factory=set)
    """An erasure was sent, and no answer said that it took effect."""
    generation: int = 0
    """Of the rotating key. Every earlier one is revoked."""
    memory: list[float] = field(default_factory=list)

    async def client(self, numbers: Iterator[int], until: float) -> None:
        for number in numbers:
            began = time.monotonic()
            if began > until:
                break
            try:
                ending = await self.request(number)
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                assert self.worker_killed(began - 1, time.monotonic()), f"Request {number} was cut off."
                ending = "cut off with its worker"
            self.endings[ending] += 1
            # As a real client would, back off while the backend is away.
            await asyncio.sleep(0.5 if "unreachable" in ending else 0)

    async def request(self, number: int) -> str:
        """How it ended. Raises if that is neither its own answer nor a clear error."""
        chance, ticket = random.Random(number), f"T{number}x"
        kind, api = draw_kind(chance), chance.choice([*PATHS])
        stream, team = chance.random() < 0.6, chance.choice([*TEAMS])
        context = {"supported": f"The code is {ticket}.", "refuted": f"The code is never {ticket}."}.get(kind)
        if chance.random() < HANDED_OVER:
            return await self.hand_over(ticket, kind, team, context, as_check=chance.random() < 0.3)
        options = {"comeagain": {"context": context}} if context else {}
        body = request_body(api, stream, "What is the code?", user=f"{ticket} {kind}", **options)
        began = time.monotonic()
        async with self.session.post(PATHS[api], json=body, headers=bearer(key_of(team))) as reply:
            if kind == "drop":
                reply.close()
                return "dropped by the client"
            text = await reply.text()
        assert set(re.findall(r"T\d+x", text)) <= {ticket}, f"{ticket} got another's text: {text}"
        assert team != "block" or "Zorblat" not in text, f"A blocked answer leaked: {text}"
        last = json.loads(text.strip().rpartition("data: ")[2].replace("[DONE]", "{}"))
        if "error" in last:
            assert last["error"]["message"] and last["error"]["code"] != "internal_error", text
            return f"error: {last['error']['code']}"
        assert kind not in ("cut", "garbage", "busy"), f"A broken answer looks complete: {text}"
        received, written = read_reply(api, stream, text), answer_to(ticket, kind).replace("*", "")
        self.answered[received.id] = (team, kind, time.monotonic())
        if number % 100 == 0:
            await self.pry(received.id, chance.choice([other for other in TEAMS if other != team]))
        if number % 50 in (1, 2):
            await self.review(received.id, team, began, erase=number % 50 == 2)
        if number % 50 == 3 and self.generation:
            revoked = chance.randrange(self.generation)
            assert await self.status_for(f"rotating-{revoked}") == 401, f"Key {revoked} works again."
        if team == "shadow":
            assert received.text == written, text
            return "answered in shadow"
        flagged, unchecked = received.verdict["flagged"], received.verdict["unchecked"]
        assert flagged is (None if unchecked else kind in ("guess", "refuted")), text
        acted = {"flag": written, "warn": written + NOTICE, "block": REPLACEMENT}[team]
        assert received.text == (acted if flagged or (unchecked and team == "block") else written), text
        return "answered, unchecked" if unchecked else "answered"

    async def hand_over(self, ticket: str, kind: str, team: str, context: str | None, as_check: bool) -> str:
        """An answer that the client got elsewhere. The guardrail's two calls may reach different workers."""
        question, written = "What is the code?", answer_to(ticket, kind).replace("*", "")
        if as_check:
            path = "/v1/hallucination/check"
            bodies = [{"prompt": question, "answer": written, "context": context, "store": True}]
        else:
            path, bodies = (
                GUARDRAIL,
                guardrail_calls(written, question=question, options={"context": context}),
            )
        for body in bodies:
            async with self.session.post(path, json=body, headers={"x-api-key": key_of(team)}) as reply:
                text = await reply.text()
            assert reply.status == 200, text
        assert set(re.findall(r"T\d+x", text)) <= {ticket}, f"{ticket} got another's text: {text}"
        result = json.loads(text)
        self.answered[result["id"]] = (team, kind, time.monotonic())
        if not as_check and team in ("flag", "shadow"):
            assert result["action"] == "NONE", text
            return "handed over, checked later"
        flagged, unchecked = result["hallucination"]["flagged"], result["hallucination"]["unchecked"]
        assert flagged is (kind in ("guess", "refuted")) or (unchecked and flagged is None), text
        if not as_check:
            acted = {"warn": "GUARDRAIL_INTERVENED", "block": "BLOCKED"}[team]
            assert result["action"] == (acted if flagged or (unchecked and team == "block") else "NONE"), text
            assert team != "block" or "Zorblat" not in text, f"A blocked answer leaked: {text}"
        return "handed over, unchecked" if unchecked else "handed over"

    async def pry(self, response_id: str, team: str) -> None:
        path = f"/v1/hallucination/{response_id}"
        async with self.session.get(path, headers=bearer(key_of(team))) as reply:
            assert reply.status in (404, 503), f"{team} read another's record: {await reply.text()}"

    async def review(self, response_id: str, team: str, asked_at: float, erase: bool) -> None:
        """It may fail only while the store is away."""
        path, began = f"/v1/hallucination/{response_id}", time.monotonic()
        method, path, body = (
            ("DELETE", path, None) if erase else ("POST", f"{path}/feedback", {"hallucinated": True})
        )
        if erase:
            self.in_doubt.add(response_id)
        async with self.session.request(method, path, json=body, headers=bearer(key_of(team))) as reply:
            text = await reply.text()
        self.reviews[f"{'erasure' if erase else 'label'} {reply.status}"] += 1
        if reply.status == 503:
            assert self.store_back_at > began, f"The store is up, and: {text}"
        elif erase:
            # A 404 too: a record that another worker has yet to write must never be stored.
            assert reply.status in (200, 404), text
            self.erased.add(response_id)
        elif reply.status == 404:
            assert self.store_back_at > asked_at, f"The store was up, and: {text}"
        else:
            assert reply.status == 200, text
            self.labelled.add(response_id)

    async def status_for(self, key: str) -> int:
        async with self.session.get("/v1/hallucination/no/route", headers=bearer(key)) as reply:
            return reply.status

    async def rotate(self) -> None:
        """Revokes a key, and then spoils the file, so that the next new worker cannot read it."""
        self.deployment.configure(self.generation + 1)
        async with asyncio.timeout(REQUEST_SECONDS):
            while await self.status_for(f"rotating-{self.generation + 1}") == 401:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        await asyncio.sleep(RELOAD_SECONDS)
        self.generation += 1
        self.deployment.configure(0, typo='acton = "warn"')

    def worker_killed(self, since: float, until: float) -> bool:
        return any(part == "worker" and since <= when <= until for part, when in self.kills)

    async def havoc(self, every: float, traffic: asyncio.Future[object]) -> None:
        for part in cycle(PARTS):
            await asyncio.wait([traffic], timeout=every)
            if traffic.done():
                return
            await self.rotate()
            self.memory.append(self.deployment.workers()[0].memory_info().rss / 1e6)
            if part == "store":
                self.store_back_at = math.inf
            if part == "worker":
                # Not on a thread, so that the kill is noted before any client notices it.
                self.deployment.kill(part)
            else:
                await asyncio.to_thread(self.deployment.kill, part)
            self.kills.append((part, time.monotonic()))
            await asyncio.sleep(1)
            await asyncio.to_thread(self.deployment.start, part)
            if part == "store":
                self.store_back_at = time.monotonic()

    def audit_store(self) -> None:
        """Every answer has its record. Only one whose worker was killed during its checks has no verdict."""
        missing = dict(self.answered)
        with psycopg.connect(self.deployment.store) as database:
            both = "SELECT id FROM comeagain_records {} UNION SELECT id FROM comeagain_pending {}"
            stored = {name for (name,) in database.execute(both.format("", ""))}
            assert not stored & self.erased, f"Erased, and still stored: {stored & self.erased}"
            unknown = self.answered.keys() - stored - self.in_doubt
            assert not unknown, f"{len(unknown)} records were lost, such as {min(unknown)}"
            having = (f"WHERE seq IN (SELECT {own} FROM comeagain_labels)" for own in ("record", "pending"))
            labelled = {name for (name,) in database.execute(both.format(*having))}
            assert self.labelled <= labelled, f"Labels were lost: {self.labelled - labelled}"
            for name, team, flagged in database.execute("SELECT id, team, flagged FROM comeagain_records"):
                if name in self.answered:
                    own, kind, _ = missing.pop(name)
                    assert team == own, f"{name} was stored for another team."
                    assert flagged is None or bool(flagged) == (kind in ("guess", "refuted")), name
        stored = len(self.answered) - len(missing)
        missing = {name: facts for name, facts in missing.items() if name not in self.in_doubt}
        lost = [
            n
            for n, (*_, ended) in missing.items()
            if not self.worker_killed(ended - 1, ended + QUEUED_SECONDS)
        ]
        assert not lost, f"{len(lost)} verdicts were lost, such as {lost[0]}: {self.answered[lost[0]]}"
        print(f"Stored: {stored:,}. Pending, as their worker died: {len(missing):,}.")
        print(f"Labels kept: {len(self.labelled):,}. Erased: {len(self.erased):,}.")
        print(f"Replies to them: {dict(sorted(self.reviews.items()))}")
        print(f"Keys revoked: {self.generation}.")

    def report(self, seconds: float) -> None:
        print(*(f"{count:9,} {ending}" for ending, count in self.endings.most_common()), sep="\n")
        kills = dict(Counter(part for part, _ in self.kills))
        print(f"{self.endings.total():,} requests in {seconds:.0f} s. Kills: {kills}")
        if quarter := len(self.memory) // 4:
            early, late = map(statistics.median, (self.memory[quarter : 2 * quarter], self.memory[-quarter:]))
            print(f"A worker's memory: {early:.0f} MB in the second quarter, {late:.0f} MB in the last")
            assert quarter < 2 or late <= early * MOST_GROWTH


async def run(deployment: Deployment, options: argparse.Namespace) -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(REQUEST_SECONDS)
    async with aiohttp.ClientSession(deployment.proxy.url, connector=connector, timeout=timeout) as session:
        traffic, numbers, began = Run(deployment, session), iter(range(options.requests)), time.monotonic()
        until = began + options.seconds
        tasks = [asyncio.create_task(traffic.client(numbers, until)) for _ in range(options.at_once)]
        try:
            await traffic.havoc(options.kill_every, clients := asyncio.gather(*tasks))
            await clients
        finally:
            # Otherwise the first failure is buried under those of the clients that were still running.
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        seconds = time.monotonic() - began
    await asyncio.sleep(QUEUED_SECONDS)
    traffic.report(seconds)
    traffic.audit_store()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=3600, help="Stop after this long in any case.")
    parser.add_argument("--kill-every", type=float, default=30, help="Seconds between two kills.")
    parser.add_argument("--at-once", type=int, default=200)
    options = parser.parse_args()
    with ExitStack() as stack:
        asyncio.run(run(Deployment(stack), options))


if __name__ == "__main__":
    main()
