"""Recorded vLLM answers, cut to any length and written in each API's format.

Every clause holds `TAG`. Whoever sends an answer puts a new word in its place, so that no cache has seen it.
"""

import json
import string
from collections.abc import Iterator
from functools import cache
from itertools import count, islice, product
from pathlib import Path
from typing import Any

Json = dict[str, Any]

WIRE = Path(__file__).parents[2] / "tests" / "proxy" / "wire"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TAG = "qzqzq"
SHORT_QUESTION = f"What is the capital of France, {TAG}?"
LONG_QUESTION = f"Tell me about the history of the Eiffel Tower, {TAG}."
SHORT_TOKENS = 24
"""Up to this limit, the answer is the one sentence that answers `SHORT_QUESTION`."""

_ID = f"0123456789a{TAG}"
_END_OF_TURN = "<|im_end|>"


def new_tags() -> Iterator[str]:
    return map("".join, product(string.ascii_lowercase, repeat=len(TAG)))


@cache
def _body(name: str) -> str:
    return json.loads((WIRE / f"{name}.json").read_text())["body"]


def entries_of(tokens: int, alternatives: int) -> list[Json]:
    """The logprob entries of an answer. A long one goes round its recording, with other words each time."""
    name = "chat-right" if tokens <= SHORT_TOKENS else "chat-long"
    recorded = json.loads(_body(name))["choices"][0]["logprobs"]["content"]
    laps = ["", *islice(new_tags(), tokens // len(recorded))] if tokens > SHORT_TOKENS else [""]
    entries = []
    for lap in laps:
        for entry, following in zip(recorded, [*recorded[1:], {"token": "."}], strict=True):
            ends_clause = entry["token"][-1].isalpha() and following["token"] in (",", ".")
            token = entry["token"] + lap + TAG if ends_clause else entry["token"]
            entries.append(entry | {"token": token, "top_logprobs": entry["top_logprobs"][:alternatives]})
    return entries[:tokens]


def text_of(entries: list[Json]) -> str:
    return "".join(entry["token"] for entry in entries).replace(_END_OF_TURN, "")


def whole(path: str, tokens: int, alternatives: int | None) -> Json:
    """The response of the API at `path`. With None for `alternatives`, it has no logprobs."""
    entries = entries_of(tokens, alternatives or 0)
    text, listed = text_of(entries), [] if alternatives is None else entries
    if path.endswith("/responses"):
        response = json.loads(_body("responses")) | {"id": f"resp_{_ID}"}
        response["output"][0]["content"][0] |= {"text": text, "logprobs": listed}
    elif path.endswith("/chat/completions"):
        response = json.loads(_body("chat-right")) | {"id": f"chatcmpl-{_ID}"}
        response["choices"][0]["message"]["content"] = text
        response["choices"][0]["logprobs"] = {"content": listed} if listed else None
    else:
        response = json.loads(_body("completions")) | {"id": f"cmpl-{_ID}"}
        response["choices"][0] |= {"text": text, "logprobs": _columns(listed), "finish_reason": "stop"}
    return response


def events(path: str, tokens: int, alternatives: int | None) -> list[Json]:
    """The same response as a stream, with one token to an event."""
    response, entries = whole(path, tokens, alternatives), entries_of(tokens, alternatives or 0)
    pieces = [(text_of([entry]), [] if alternatives is None else [entry]) for entry in entries]
    if path.endswith("/responses"):
        return _response_events(response, pieces)
    envelope = {key: response[key] for key in ("id", "object", "created", "model")}
    if path.endswith("/chat/completions"):
        envelope["object"] = "chat.completion.chunk"
        choices = [{"delta": {"role": "assistant", "content": ""}, "logprobs": None}]
        choices += [
            {"delta": {"content": text}, "logprobs": {"content": own} if own else None}
            for text, own in pieces
        ]
    else:
        choices = [{"text": text, "logprobs": _columns(own)} for text, own in pieces]
    choices = [{"index": 0, **choice, "finish_reason": None, "token_ids": None} for choice in choices]
    choices[-1]["finish_reason"] = "stop"
    return [envelope | {"choices": [choice]} for choice in choices]


def _response_events(response: Json, pieces: list[tuple[str, list[Json]]]) -> list[Json]:
    lines = _body("responses.stream").splitlines()
    recorded = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    opening, delta, closing = recorded[:4], recorded[4], recorded[-4:]
    for event in opening[:2]:
        event["response"]["id"] = response["id"]
    item = response["output"][0] | {"id": delta["item_id"]}
    part = item["content"][0]
    ends = {"text": part["text"]}, {"part": part}, {"item": item}, {"response": response | {"output": [item]}}
    every = [
        *opening,
        *(delta | {"delta": text, "logprobs": own} for text, own in pieces if text),
        *(event | end for event, end in zip(closing, ends, strict=True)),
    ]
    return [event | {"sequence_number": number} for event, number in zip(every, count())]


def _columns(entries: list[Json]) -> Json | None:
    """Entries in the format of legacy completions."""
    if not entries:
        return None
    return {
        "text_offset": [0] * len(entries),
        "token_logprobs": [entry["logprob"] for entry in entries],
        "tokens": [entry["token"] for entry in entries],
        "top_logprobs": [
            {top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries
        ],
    }
