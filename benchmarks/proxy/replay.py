"""A backend that replays recorded vLLM answers at almost no cost, so that a proxy's own cost shows.

No two answers are alike. It honours the options for logprobs, and the token limit sets the answer's length.
A temperature of `PACED` asks for a stream at a real model's speed: every proxy forwards that field.
"""

import asyncio
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import answers
import httptools
import msgspec
import uvloop
from answers import MODEL, SHORT_TOKENS

PACED = 0.5
SECONDS_PER_TOKEN = 0.02

_TAG = answers.TAG.encode()
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_STREAM_END = b"0\r\n\r\n"


class Request(msgspec.Struct):
    max_tokens: int = SHORT_TOKENS
    max_output_tokens: int | None = None
    stream: bool = False
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    temperature: float | None = None

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs in (True, None) else self.logprobs


@cache
def whole(path: str, tokens: int, alternatives: int | None) -> bytes:
    return _json_response(answers.whole(path, tokens, alternatives))


@cache
def frames(path: str, tokens: int, alternatives: int | None) -> list[bytes]:
    events = answers.events(path, tokens, alternatives)
    if path.endswith("/responses"):
        texts = [
            b"event: %b\ndata: %b" % (each["type"].encode(), msgspec.json.encode(each)) for each in events
        ]
    else:
        texts = [*(b"data: " + msgspec.json.encode(each) for each in events), b"data: [DONE]"]
    return [*(b"%x\r\n%b\n\n\r\n" % (len(text) + 2, text) for text in texts), _STREAM_END]


@cache
def stream_at_once(path: str, tokens: int, alternatives: int | None) -> bytes:
    return _STREAM_HEAD + b"".join(frames(path, tokens, alternatives))


def _json_response(value: object) -> bytes:
    body = msgspec.json.encode(value)
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
    return head + body


class Connection(asyncio.Protocol):
    tags = answers.new_tags()

    def connection_made(self, transport: Any) -> None:
        self._transport, self._parser = transport, httptools.HttpRequestParser(self)
        self._body, self._path = bytearray(), ""

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path = url.decode()

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        body, self._body = self._body, bytearray()
        if not self._path.endswith(("/completions", "/responses")):
            models = {"object": "list", "data": [{"id": MODEL, "object": "model"}]}
            self._transport.write(_json_response(models))
            return
        request, tag = msgspec.json.decode(body, type=Request), next(self.tags).encode()
        shape = self._path, request.max_output_tokens or request.max_tokens, request.alternatives
        if request.temperature == PACED:
            self._transport.write(_STREAM_HEAD)
            self._pace(iter(frames(*shape)), tag)
        else:
            self._transport.write((stream_at_once if request.stream else whole)(*shape).replace(_TAG, tag))

    def _pace(self, remaining: Iterator[bytes], tag: bytes) -> None:
        if not self._transport.is_closing() and (frame := next(remaining, None)):
            self._transport.write(frame.replace(_TAG, tag))
            asyncio.get_running_loop().call_later(SECONDS_PER_TOKEN, self._pace, remaining, tag)


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
