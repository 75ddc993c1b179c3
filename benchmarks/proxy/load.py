"""A load generator for loopback, light enough to share two cores with what it measures."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import httptools
from answers import MODEL, TAG, new_tags
from servers import KEY, Server

CHAT = "/v1/chat/completions"

_TAGS = new_tags()
_STORE_SECONDS = 0.25


@dataclass
class Timings:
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


def asking(question: str, tokens: int, path: str = CHAT, **options: Any) -> dict[str, Any]:
    """The body of a request to the API at `path`."""
    if path == "/v1/responses":
        own = {"input": question, "max_output_tokens": tokens}
    elif path == "/v1/completions":
        own = {"prompt": question, "max_tokens": tokens}
    else:
        own = {"messages": [{"role": "user", "content": question}], "max_tokens": tokens}
    return {"model": MODEL, **own, **options}


async def run_load(
    port: int, body: dict[str, Any], connections: int, requests: int, path: str = CHAT
) -> Timings:
    """Sends `requests` requests, each with a new word for `TAG`, over this many connections."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    request = f"{head}authorization: Bearer {KEY}\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data
    timings, loop, tags = Timings(), asyncio.get_running_loop(), islice(_TAGS, requests)

    async def keep_asking() -> None:
        _, connection = await loop.create_connection(lambda: _Connection(timings), "127.0.0.1", port)
        for tag in tags:
            await connection.exchange(request.replace(TAG.encode(), tag.encode()))
        connection.transport.close()

    await asyncio.wait_for(asyncio.gather(*(keep_asking() for _ in range(connections))), 600)
    return timings


async def cpu_milliseconds(
    server: Server, body: dict[str, Any], connections: int, requests: int, path: str = CHAT
) -> float:
    """The CPU time that the server spends on one such request."""
    before = server.cpu_seconds()
    await run_load(server.port, body, connections, requests, path)
    # The store writes in the background, and that counts too.
    await asyncio.sleep(_STORE_SECONDS)
    return 1000 * (server.cpu_seconds() - before) / requests
