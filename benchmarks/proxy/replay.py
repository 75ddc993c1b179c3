"""A backend that replays recorded vLLM answers at almost no cost, so that a proxy's own cost shows.

It honours `logprobs` and `top_logprobs`. `max_tokens` sets the length of the long answer. A temperature
of `PACED` asks for a stream at a real model's speed: every proxy forwards that field.
"""

import asyncio
import json
import sys
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import httptools
import msgspec
import uvloop

WIRE = Path(__file__).parents[2] / "tests" / "proxy" / "wire"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHORT_QUESTION = "What is the capital of France?"
LONG_QUESTION = "Tell me about the history of the Eiffel Tower."
SHORT_TOKENS = 24
PACED = 0.5
SECONDS_PER_TOKEN = 0.02

_ID = b"0" * 16
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_STREAM_END = b"0\r\n\r\n"


class Request(msgspec.Struct):
    max_tokens: int = SHORT_TOKENS
    stream: bool = False
    logprobs: bool | None = None
    top_logprobs: int | None = None
    temperature: float | None = None


def _answer(tokens: int, alternatives: int | None) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    name = "chat-right" if tokens <= SHORT_TOKENS else "chat-long"
    response = json.loads(json.loads((WIRE / f"{name}.json").read_text())["body"])
    entries = response["choices"][0]["logprobs"]["content"]
    entries = entries if tokens <= SHORT_TOKENS else islice(cycle(entries), tokens)
    cut = [entry | {"top_logprobs": entry["top_logprobs"][: alternatives or 0]} for entry in entries]
    return response | {"id": f"chatcmpl-{_ID.decode()}"}, cut


def _text(entry: dict[str, Any]) -> str:
    return entry["token"].replace("<|im_end|>", "")


@cache
def whole(tokens: int, alternatives: int | None) -> bytes:
    response, entries = _answer(tokens, alternatives)
    choice = response["choices"][0]
    choice["message"]["content"] = "".join(map(_text, entries))
    choice["logprobs"] = None if alternatives is None else {"content": entries}
    return _json_response(response)


@cache
def frames(tokens: int, alternatives: int | None) -> list[bytes]:
    response, entries = _answer(tokens, alternatives)
    envelope = {key: response[key] for key in ("id", "created", "model")} | {
        "object": "chat.completion.chunk"
    }
    steps = [({"role": "assistant", "content": ""}, None, None)]
    steps += [
        ({"content": _text(entry)}, entry, "stop" if entry is entries[-1] else None) for entry in entries
    ]
    payloads = []
    for delta, entry, finish in steps:
        logprobs = {"content": [entry]} if entry and alternatives is not None else None
        choice = {
            "index": 0,
            "delta": delta,
            "logprobs": logprobs,
            "finish_reason": finish,
            "token_ids": None,
        }
        payloads.append(msgspec.json.encode(envelope | {"choices": [choice]}))
    return [b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data) for data in (*payloads, b"[DONE]")]


@cache
def stream_at_once(tokens: int, alternatives: int | None) -> bytes:
    return _STREAM_HEAD + b"".join(frames(tokens, alternatives)) + _STREAM_END


def _json_response(value: object) -> bytes:
    body = msgspec.json.encode(value)
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )


class Connection(asyncio.Protocol):
    answered = 0

    def connection_made(self, transport: Any) -> None:
        self._transport, self._parser = transport, httptools.HttpRequestParser(self)
        self._body, self._url = bytearray(), b""

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._url = url

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        body, self._body = self._body, bytearray()
        if not self._url.endswith(b"/chat/completions"):
            self._transport.write(
                _json_response({"object": "list", "data": [{"id": MODEL, "object": "model"}]})
            )
            return
        request = msgspec.json.decode(body, type=Request)
        shape = request.max_tokens, (request.top_logprobs or 0) if request.logprobs else None
        Connection.answered += 1
        identity = b"%016x" % Connection.answered
        if request.temperature == PACED:
            self._transport.write(_STREAM_HEAD)
            self._pace(iter([*frames(*shape), _STREAM_END]), identity)
        else:
            self._transport.write(
                (stream_at_once if request.stream else whole)(*shape).replace(_ID, identity)
            )

    def _pace(self, remaining: Any, identity: bytes) -> None:
        if not self._transport.is_closing() and (frame := next(remaining, None)):
            self._transport.write(frame.replace(_ID, identity))
            asyncio.get_running_loop().call_later(SECONDS_PER_TOKEN, self._pace, remaining, identity)


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
