"""A load generator for loopback, light enough to share two cores with what it measures."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from typing import Any

import httptools
from servers import KEY


@dataclass
class Timings:
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    first_tokens: list[float] = field(default_factory=list)
    last_body: bytes = b""


class _Connection(asyncio.Protocol):
    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] = asyncio.Future()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._done.done():
            self._done.set_exception(ConnectionError("The server closed the connection."))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    async def exchange(self, request: bytes) -> None:
        self._done, self._parts, self._has_token = asyncio.Future(), [], False
        self._began = time.perf_counter()
        self.transport.write(request)
        await self._done

    def on_body(self, data: bytes) -> None:
        self._parts.append(data)
        # Every replayed answer opens with this word.
        if not self._has_token and b'"The' in data:
            self._has_token = True
            self._timings.first_tokens.append(time.perf_counter() - self._began)

    def on_message_complete(self) -> None:
        self._timings.latencies.append(time.perf_counter() - self._began)
        self._timings.last_body = b"".join(self._parts)
        if self._parser.get_status_code() == 200 and self._has_token:
            self._done.set_result(None)
        else:
            self._done.set_exception(RuntimeError(f"A request failed: {self._timings.last_body[:300]!r}"))


async def run_load(port: int, body: dict[str, Any], connections: int, seconds: float) -> Timings:
    """Each connection sends one request after another until the time is up, and at least one."""
    data = json.dumps(body).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    request = f"{head}authorization: Bearer {KEY}\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data
    timings, loop, began = Timings(), asyncio.get_running_loop(), time.perf_counter()

    async def keep_asking() -> None:
        _, connection = await loop.create_connection(lambda: _Connection(timings), "127.0.0.1", port)
        await connection.exchange(request)
        while time.perf_counter() - began < seconds:
            await connection.exchange(request)
        connection.transport.close()

    await asyncio.wait_for(asyncio.gather(*(keep_asking() for _ in range(connections))), seconds + 300)
    timings.seconds = time.perf_counter() - began
    return timings
