"""What all the requests of one worker share."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from ..engine.pipeline import Pipeline
from ..runtime.config import SettingsSource
from ..runtime.guard import Guard
from ..runtime.launch import Plan
from ..runtime.reloading import reloading
from .ledger import Ledger
from .metrics import Metrics
from .relay import Pacer
from .store import open_store
from .traces import Traces

SHADOW_CONCURRENCY = 8
"""A check's deadline starts when it does, so a burst waits here and is not refused by the models."""
SHADOW_DRAIN_SECONDS = 5

log = logging.getLogger("comeagain")


class Services:
    def __init__(self, plan: Plan, **stages: Any) -> None:
        self.settings = settings = plan.complete(plan.given)
        self.metrics = metrics = Metrics()
        self.store = open_store(settings, lambda operation: metrics.store_errors.labels(operation).inc())
        self.guard = Guard(plan.given, plan=plan, shared_cache=self.store and self.store.cache, **stages)
        self.pacer = Pacer(plan.given.stream_interval)
        self.ledger = Ledger(self.store)
        self.shadow = ShadowQueue(settings.max_shadow_bytes)
        self.traces = Traces(settings.traces) if settings.traces else None

    @asynccontextmanager
    async def running(self, source: SettingsSource | None = None) -> AsyncIterator[None]:
        """With a `source`, the keys, the policy and the detector follow changes to its files."""
        async with AsyncExitStack() as running:
            running.callback(self.metrics.close)
            if self.traces:
                running.callback(self.traces.close)
            if self.store:
                running.push_async_callback(self.store.close)
                await self.store.start()
            await running.enter_async_context(self.guard)
            running.push_async_callback(self.shadow.drain)
            if source:
                reloads = self.metrics.reloads
                await running.enter_async_context(
                    reloading(self.guard, source, lambda result: reloads.labels(result).inc())
                )
            yield


class ShadowQueue:
    """Delivered answers that wait for their checks. One that finds no room is recorded as unchecked."""

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._turns = asyncio.Semaphore(SHADOW_CONCURRENCY)
        self._tasks: set[asyncio.Task[None]] = set()

    def add(self, pipeline: Pipeline, size: int, then: Callable[[], None]) -> None:
        waits = pipeline.takes_time and size <= self._room
        size = size if waits else 0
        self._room -= size
        task = asyncio.create_task(self._judge(pipeline, waits, size, then))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def drain(self) -> None:
        if self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=SHADOW_DRAIN_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    async def _judge(self, pipeline: Pipeline, waits: bool, size: int, then: Callable[[], None]) -> None:
        try:
            if waits:
                with suppress(asyncio.CancelledError):
                    async with self._turns:
                        await pipeline.judge_deferred()
            await pipeline.judge_deferred(shed=True)
            then()
        except Exception:
            log.exception("An answer in shadow could not be recorded.")
        finally:
            self._room += size
