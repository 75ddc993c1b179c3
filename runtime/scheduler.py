"""Schedules the jobs of a local model fairly between owners, and refuses those that would be late.

Owners take turns, and each owner's jobs run in order of deadline. A check is several jobs in a row, so one
turn covers several jobs. A check that has begun goes before new ones, or none would finish under overload.
"""

import asyncio
import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..engine.errors import Overloaded

MAX_WAITING = 1000
JOBS_A_TURN = 8
HEADROOM = 1.3
"""A new job is admitted only if it would meet its deadline with the expected wait multiplied by this."""
STUCK_SECONDS = 600
"""How long past its deadline a running job counts as hung."""


@dataclass(eq=False, slots=True)
class _Entry:
    job: Any
    owner: str
    deadline: float
    turn: int
    """The job's place in the round-robin order. Zero if its turn has already begun."""
    result: asyncio.Future[Any]


def _urgency(entry: _Entry) -> float:
    """The sort key of an owner's jobs. One with no deadline goes first, or it could wait forever."""
    return entry.deadline if entry.deadline < math.inf else -math.inf


class _Done(NamedTuple):
    seconds: float
    began_turn: bool


class Scheduler:
    """The job queue of one stage. Its worker loads at the first job, and runs off the event loop."""

    # Importing torch and transformers from two threads at once can deadlock.
    _loading = threading.Lock()

    def __init__(self, load: Callable[[], Callable[[Any], Any]], threads: int = 1, batch: int = 1) -> None:
        """`threads` is above 1 for a worker that only waits for another server.

        With `batch` above 1, the worker takes a list of up to that many waiting jobs, and returns a list.
        """
        self.busy_seconds = 0.0
        self.outcomes = {"done": 0, "failed": 0, "refused": 0}
        self._load = load
        self._worker: Any = None
        self._at_once = threads
        self._batch = batch
        self._threads = ThreadPoolExecutor(threads)
        self._line: list[_Entry] = []
        self._turn = 0
        self._runners: list[asyncio.Task[None]] = []
        self._running: set[_Entry] = set()
        self._recent: deque[_Done] = deque(maxlen=25)

    @property
    def is_stuck(self) -> bool:
        """Whether a job has hung. A thread cannot be stopped, so only a new process fixes this."""
        return any(time.monotonic() > entry.deadline + STUCK_SECONDS for entry in self._running)

    async def run(self, job: Any, owner: str = "", seconds: float = math.inf, begun: bool = False) -> Any:
        """Queues a job and returns its result.

        It raises `Overloaded` as soon as the job cannot be done within `seconds`. A job of None only loads
        the worker.
        """
        entry = _Entry(job, owner, time.monotonic() + seconds, 0, asyncio.get_running_loop().create_future())
        if not begun:
            own = [each for each in self._line if each.owner == owner and each.turn]
            turns = [each.turn for each in own]
            turns.append(max([self._turn, *turns]) + 1)
            for each, turn in zip(sorted([*own, entry], key=_urgency), turns, strict=True):
                each.turn = turn
        self._line = sorted([*self._line, entry], key=lambda each: each.turn)
        self._shed(entry)
        self._runners = [runner for runner in self._runners if not runner.done()]
        if len(self._runners) < self._at_once:
            self._runners.append(asyncio.create_task(self._drain()))
        return await entry.result

    def _shed(self, newcomer: _Entry | None = None) -> None:
        """Refuses the jobs that would miss their deadlines.

        The first in line is tried unless it has expired, so an outdated estimate of the pace corrects itself.
        """
        now, pace, ahead = time.monotonic(), self._pace(), 0
        line, self._line = self._line, []
        for entry in line:
            if entry.result.cancelled():
                continue
            wait = (ahead + 1) * pace * (HEADROOM if entry is newcomer else 1) if ahead and entry.turn else 0
            if now + wait > entry.deadline or len(self._line) >= MAX_WAITING:
                self.outcomes["refused"] += 1
                entry.result.set_exception(Overloaded("More checks are waiting than can be done in time."))
            else:
                self._line.append(entry)
                ahead += entry.deadline < math.inf

    def _pace(self) -> float:
        """Estimates the seconds that one turn takes.

        It uses a median, so a job that loaded a model is ignored.
        """
        if len(self._recent) < 3:
            return 0
        seconds, turns = zip(*self._recent, strict=True)
        return statistics.median(seconds) * len(seconds) / max(sum(turns), 1) / self._at_once

    async def _drain(self) -> None:
        while self._line:
            entries = self._line[: self._batch]
            del self._line[: self._batch]
            self._turn = max(self._turn, entries[-1].turn)
            began = time.monotonic()
            self._running.update(entries)
            results = await asyncio.wrap_future(self._threads.submit(self._work, entries))
            self._running.difference_update(entries)
            seconds = time.monotonic() - began
            self.busy_seconds += seconds / self._at_once
            for entry, result in zip(entries, results, strict=True):
                self._settle(entry, result, seconds / len(entries))
            self._shed()

    def _settle(self, entry: _Entry, result: Any, seconds: float) -> None:
        if entry.deadline < math.inf:
            self._recent.append(_Done(seconds, entry.turn > 0))
        failed = isinstance(result, Exception)
        self.outcomes["failed" if failed else "done"] += 1
        if not entry.result.cancelled():
            (entry.result.set_exception if failed else entry.result.set_result)(result)

    def _work(self, entries: list[_Entry]) -> list[Any]:
        """Runs the entries' jobs, and returns each one's result or exception."""
        try:
            if self._worker is None:
                with self._loading:
                    self._worker = self._worker or self._load()
            jobs = [entry.job for entry in entries if entry.job is not None]
            results = iter(self._worker(jobs) if self._batch > 1 else map(self._worker, jobs))
            return [None if entry.job is None else next(results) for entry in entries]
        except Exception as error:
            return [error] * len(entries)
