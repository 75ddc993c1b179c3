"""Stops long work that nobody waits for any more."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def until(expires: float, items: Iterable[T]) -> Iterator[T]:
    """Raises `TimeoutError` once `expires` has passed, by the wall clock, which processes share."""
    for item in items:
        if time.time() > expires:
            raise TimeoutError
        yield item
