"""Counts every failure of the store, and logs a few of them."""

import logging
import time
from collections.abc import Callable
from typing import Literal

from ...engine.errors import ComeAgainError

WARNING_SECONDS = 30.0

Operation = Literal["write", "retry", "read", "feedback", "erase", "cache", "prune", "spool"]
"""The label of a failure. `write` is a lost verdict, and `retry` a failed batch that will be tried again."""

log = logging.getLogger("comeagain")


class Failures:
    """Counts store failures, and logs at most one per `WARNING_SECONDS`. Any thread may call it."""

    def __init__(self, store: str, count: Callable[[Operation], None]) -> None:
        self.count = count
        self._store = store
        self._next_warning = 0.0

    def report(self, operation: Operation, message: str) -> None:
        self.count(operation)
        now = time.monotonic()
        if now >= self._next_warning:
            self._next_warning = now + WARNING_SECONDS
            log.warning("%s", message)

    def report_error(self, operation: Operation, error: Exception) -> None:
        """Reports an exception. A library's is logged by type only, since its message may quote a record."""
        if isinstance(error, ComeAgainError):
            self.report(operation, str(error))
        else:
            self.report(operation, f"The store at {self._store} failed: {type(error).__name__}")
