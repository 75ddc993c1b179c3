"""The bytes that requests hold in a worker. The limit is on their sum: a count of requests bounds nothing."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from .errors import ApiError

SMALL = 64 * 1024
"""A request that holds no more is always let in, so that large ones cannot crowd out plain chat."""


@dataclass(slots=True)
class Buffers:
    limit: int
    held: int = 0


@dataclass(slots=True)
class Share:
    """One request's part of them. A request that is alone may pass the limit."""

    buffers: Buffers
    held: int = 0

    def hold(self, size: int) -> None:
        self.held += size
        self.buffers.held += size
        if self.buffers.held > self.buffers.limit and SMALL < self.held < self.buffers.held:
            raise ApiError(
                429, "Too many large requests are under way (max_buffered_bytes).", code="overloaded"
            )

    def release(self) -> None:
        """Work that outlives the request, such as a check in shadow, has limits of its own."""
        self.buffers.held -= self.held
        self.buffers, self.held = Buffers(sys.maxsize), 0


share: ContextVar[Share | None] = ContextVar("share", default=None)
"""That of the request which is being served."""


def footprint(value: Any) -> int:
    """Of decoded JSON. One emoji makes a text take four bytes a character, and `[]` takes over fifty."""
    size, level = 0, [value]
    while level:
        size += sum(map(sys.getsizeof, level))
        inside = [each for node in level if type(node) is dict for pair in node.items() for each in pair]
        level = inside + [each for node in level if type(node) is list for each in node]
    return size
