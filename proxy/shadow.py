"""Queues the checks of answers that were already delivered, as in shadow mode."""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from ..engine.pipeline import Pipeline

CONCURRENCY = 8
"""The most checks that run at once.

A check's deadline starts when it runs, so a burst waits here and is not refused by the models.
"""
DRAIN_SECONDS = 5

log = logging.getLogger("comeagain")


@dataclass(slots=True)
class _Waiter:
    size: int
    turn: asyncio.Future[bool]
    """Resolves to True when the check may start, or to False if it was evicted from the queue."""


@dataclass(slots=True)
class _Line:
    """One owner's waiting answers, oldest first."""

    waiters: deque[_Waiter] = field(default_factory=deque)
    size: int = 0


class ShadowQueue:
    """A queue of deferred checks, limited in bytes and served round-robin by owner.

    An answer that does not fit is recorded as unchecked.
    """

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._free_turns = CONCURRENCY
        self._lines: OrderedDict[str, _Line] = OrderedDict()
        self._tasks: set[asyncio.Task[None]] = set()

    def add(self, pipeline: Pipeline, size: int, then: Callable[[], None]) -> None:
        """Schedules a pipeline's deferred checks, which hold `size` bytes, and calls `then` afterwards."""
        waiter = self._join(pipeline.turn.owner, size) if pipeline.takes_time else None
        task = asyncio.create_task(self._check(pipeline, waiter, then))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def drain(self) -> None:
        """Waits up to `DRAIN_SECONDS` for the checks at shutdown, then cancels the rest."""
        if self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=DRAIN_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    def _join(self, owner: str, size: int) -> _Waiter | None:
        """Queues a check, or returns None if it does not fit.

        To make room, it evicts the newest entries of the owner with the most bytes waiting, if that owner
        would still have more than this one.
        """
        line = self._lines.get(owner) or _Line()
        while size > self._room:
            longest = max(self._lines, key=lambda each: self._lines[each].size, default=None)
            if longest is None or self._lines[longest].size <= line.size + size:
                return None
            ousted = self._leave(longest, deque.pop)
            self._room += ousted.size
            ousted.turn.set_result(False)
        waiter = _Waiter(size, asyncio.get_running_loop().create_future())
        line.waiters.append(waiter)
        line.size += size
        self._lines[owner] = line
        self._room -= size
        self._give_turns()
        return waiter

    def _leave(self, owner: str, take: Callable[[deque[_Waiter]], _Waiter]) -> _Waiter:
        line = self._lines[owner]
        waiter = take(line.waiters)
        line.size -= waiter.size
        if not line.waiters:
            del self._lines[owner]
        return waiter

    def _give_turns(self) -> None:
        while self._free_turns and self._lines:
            owner = next(iter(self._lines))
            self._lines.move_to_end(owner)
            self._leave(owner, deque.popleft).turn.set_result(True)
            self._free_turns -= 1

    async def _check(self, pipeline: Pipeline, waiter: _Waiter | None, then: Callable[[], None]) -> None:
        try:
            if waiter:
                # Only `drain` cancels, and the answer is still to be recorded.
                with suppress(asyncio.CancelledError):
                    await self._check_in_turn(pipeline, waiter)
            await pipeline.check_deferred(shed=True)
        except Exception:
            log.exception("An answer that was delivered could not be checked.")
        then()

    async def _check_in_turn(self, pipeline: Pipeline, waiter: _Waiter) -> None:
        if not await asyncio.shield(waiter.turn):
            return
        try:
            await pipeline.check_deferred()
        finally:
            self._room += waiter.size
            self._free_turns += 1
            self._give_turns()
