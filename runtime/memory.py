"""Limits the total bytes that requests hold in a worker, since a count of requests does not bound memory."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from .dialects.codec import levels
from .errors import ApiError

SMALL = 64 * 1024
"""A request of up to this many bytes is always admitted, so that large ones cannot crowd out plain chat."""


@dataclass(slots=True)
class Buffers:
    """The memory budget that all requests of one worker share, in bytes."""

    limit: int
    held: int = 0


@dataclass(slots=True)
class Share:
    """One request's part of the worker's memory budget. A request that is alone may exceed the limit."""

    buffers: Buffers
    held: int = 0

    def hold(self, size: int) -> None:
        """Counts `size` more bytes. Raises a 429 if that leaves a large request over the shared limit."""
        self.held += size
        self.buffers.held += size
        if self.buffers.held > self.buffers.limit and SMALL < self.held < self.buffers.held:
            raise ApiError(
                429, "Too many large requests are under way (max_buffered_bytes).", code="overloaded"
            )

    def release(self) -> None:
        """Returns the bytes to the budget. Later work, such as a shadow check, has its own limits."""
        self.buffers.held -= self.held
        self.buffers, self.held = Buffers(sys.maxsize), 0


share: ContextVar[Share | None] = ContextVar("share", default=None)
"""The memory budget of the current request."""


def footprint(value: Any) -> int:
    """Estimates the memory that decoded JSON takes, which can far exceed its encoded size.

    One emoji makes a string take four bytes a character, and `[]` takes over fifty.
    """
    return sum(sum(map(sys.getsizeof, level)) for level in levels(value))
