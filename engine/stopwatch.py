"""Times the stages of one request, and keeps a failing one from failing the request."""

import logging
import time
from collections.abc import Awaitable
from typing import TypeVar

Result = TypeVar("Result")

log = logging.getLogger("comeagain")


class Stopwatch:
    __slots__ = ("seconds",)

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def count(self, stage: str, began: float) -> None:
        """`began` is a reading of `time.perf_counter`."""
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - began

    async def run(self, stage: str, work: Awaitable[Result]) -> Result | None:
        """None if the stage failed."""
        began = time.perf_counter()
        try:
            return await work
        except Exception:
            log.exception("The %s stage failed.", stage)
            return None
        finally:
            self.count(stage, began)
