"""Sends a stream's events to the client as the pipeline releases them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing

from ..engine.delivery import Delivery
from ..engine.pipeline import Release
from ..engine.prefix import Cleared
from ..runtime.dialects.stream import KEEP_ALIVE, ChoiceState, Event, Stream, write_frame
from ..runtime.exchange import Exchange
from .client import Client

_UNBUFFERED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


CROWD = 32
"""The number of open streams at which a worker starts to batch their writes."""
UNPACED = 3
"""How many of a stream's first writes are never delayed, since users wait most for the first token."""


class Pacer:
    """A shared timer that lets each stream of a busy worker write once per tick.

    Waking up and writing cost far more than processing a token, so batching saves CPU.
    """

    def __init__(self, interval: float) -> None:
        self.streams = 0
        self._interval = interval
        self._waiting: list[asyncio.Future[None]] = []

    @property
    def is_busy(self) -> bool:
        return self.streams >= CROWD and self._interval > 0

    def next_tick(self) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_later(self._interval, self._tick)
        self._waiting.append(loop.create_future())
        return self._waiting[-1]

    def _tick(self) -> None:
        waiting, self._waiting = self._waiting, []
        for future in waiting:
            if not future.cancelled():
                future.set_result(None)


class Relay:
    """Relays one stream, holding events back until the pipeline clears them if the policy requires it."""

    def __init__(
        self,
        exchange: Exchange,
        client: Client,
        pacer: Pacer,
        keep_alive: float,
        identify: Callable[[object], Awaitable[str | None]],
    ) -> None:
        """`identify` is called with the stream's id, and may return another id to send instead."""
        self._exchange, self._client, self._pacer = exchange, client, pacer
        self._keep_alive, self._identify = keep_alive, identify
        self._outgoing: list[bytes] = []
        self._cleared: dict[int, Cleared] = {}
        self._deliveries: dict[int, Delivery] = {}
        self._open: dict[int, ChoiceState] = {}
        self._closed: set[int] = set()
        self._last_write = time.monotonic()
        self._keeper: asyncio.Task[None] | None = None

    async def run(self, more: bool = False) -> None:
        """Relays the stream to its end. With `more`, the response stays open for the caller to finish."""
        pipeline, backend, identified = self._exchange.pipeline, self._exchange.backend, False
        writes = 0
        self._pacer.streams += 1
        try:
            async with aclosing(pipeline.run()) as batches:
                async for releases in batches:
                    stream = backend.stream
                    assert stream is not None
                    if not self._client.status:
                        await self._begin(stream)
                    if not identified:
                        identified = await self._on_first_events(stream)
                    self._carry(stream, releases)
                    # The last events wait for the end of the stream, and go in one write with it.
                    if self._outgoing and not (stream.over and not stream.error and not stream.fresh):
                        await self._flush()
                        if (writes := writes + 1) > UNPACED and self._pacer.is_busy and not stream.over:
                            await self._pacer.next_tick()
        finally:
            self._pacer.streams -= 1
            if self._keeper:
                self._keeper.cancel()
        if backend.stream:
            self._outgoing.append(backend.stream.ending())
        await self._client.write(b"".join(self._outgoing), more)

    async def _begin(self, stream: Stream) -> None:
        headers = self._exchange.backend.reply_headers
        named = dict(headers)
        await self._client.start(200, headers + [header for header in _UNBUFFERED if header[0] not in named])

    async def _on_first_events(self, stream: Stream) -> bool:
        """Registers the stream's id, and starts keep-alives if checks may pause the stream.

        Returns True once the id and the answering model's policy are both known.
        """
        pipeline = self._exchange.pipeline
        self._client.error_frame = stream.error_frame
        if stream.id and not stream.is_identified:
            stream.new_id, stream.is_identified = await self._identify(stream.id), True
        if not self._keeper and (
            pipeline.holds_stream or (pipeline.takes_time and not pipeline.policy.shadow)
        ):
            self._keeper = asyncio.create_task(self._keep_open())
        return stream.is_identified and pipeline.knows_model

    def _carry(self, stream: Stream, releases: Sequence[Release]) -> None:
        """Applies the pipeline's releases, then queues or holds each new event."""
        for release in releases:
            if isinstance(release, Cleared):
                self._cleared[release.choice] = release
            else:
                self._deliveries[release.choice] = release
        fresh, holds = stream.fresh, self._exchange.pipeline.holds_stream
        while fresh:
            event = fresh[0]
            lane = event.lane
            if lane and event.kind == "last":
                if lane.segment.choice not in self._deliveries:
                    break
                self._close(stream, lane, event)
            elif lane and holds:
                self._hold(stream, lane, event)
            elif event.payload is None:
                self._outgoing.append(write_frame(event.head, None))
            else:
                self._outgoing.append(stream.write(event.head, event.payload))
            fresh.popleft()
        for choice, lane in list(self._open.items()) if holds else ():
            if choice in self._deliveries and not fresh:
                self._close(stream, lane, None)
            else:
                self._release(stream, lane)

    def _hold(self, stream: Stream, lane: ChoiceState, event: Event) -> None:
        if lane.segment.choice not in self._closed:
            self._open[lane.segment.choice] = lane
            lane.held.append(event)
        elif payload := event.payload and stream.after_the_end(event.payload):
            self._outgoing.append(stream.write(event.head, payload))

    def _release(self, stream: Stream, lane: ChoiceState) -> None:
        """Queues the held events whose text and tokens are both cleared. Tokens can come ahead of text."""
        cleared, count = self._cleared.get(lane.segment.choice), 0
        if cleared is None or not (cleared.text or cleared.reasoning):
            return
        for position, event in enumerate(lane.held, 1):
            characters, tokens = event.cut
            if cleared.reasoning and event.kind == "reasoning" and not characters:
                count = position
            elif characters > cleared.text or (characters and tokens > cleared.tokens):
                break
            elif event.kind == "text" and characters:
                count = position
        lane.introduced |= count > 0
        self._write(stream, (lane.held.popleft() for _ in range(count)))

    def _close(self, stream: Stream, lane: ChoiceState, last: Event | None) -> None:
        choice = lane.segment.choice
        self._release(stream, lane)
        self._write(stream, stream.close(last, self._deliveries.pop(choice)))
        lane.held.clear()
        self._open.pop(choice, None)
        self._closed.add(choice)

    def _write(self, stream: Stream, events: Iterable[Event]) -> None:
        self._outgoing += (stream.write(event.head, event.payload) for event in events if event.payload)

    async def _flush(self) -> None:
        data = b"".join(self._outgoing)
        self._outgoing.clear()
        self._last_write = time.monotonic()
        await self._client.write(data)

    async def _keep_open(self) -> None:
        while True:
            await asyncio.sleep(self._last_write + self._keep_alive - time.monotonic())
            if time.monotonic() - self._last_write >= self._keep_alive:
                self._last_write = time.monotonic()
                await self._client.write(KEEP_ALIVE)
