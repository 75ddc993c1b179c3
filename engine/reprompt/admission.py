"""Turns reprompting away under load, so that no request queues for it."""

from collections.abc import Iterator
from contextlib import contextmanager


class Overloaded(Exception):
    pass


class Admission:
    """Admits up to `most` at once. A missed deadline halves the limit, and each one met adds one back."""

    def __init__(self, most: int) -> None:
        self._most = self._limit = most
        self._running = 0

    @contextmanager
    def place(self) -> Iterator[None]:
        if self._running >= self._limit:
            raise Overloaded
        self._running += 1
        try:
            yield
        except TimeoutError:
            self._limit = max(1, self._limit // 2)
            raise
        else:
            self._limit = min(self._most, self._limit + 1)
        finally:
            self._running -= 1
