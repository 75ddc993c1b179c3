"""Encodes and decodes JSON, including the non-standard forms that real clients and servers send.

msgspec does the work. The standard library takes over for what msgspec refuses: lone surrogates,
numbers out of range, and the bare `NaN` and `Infinity` that Python servers send.
"""

import json
import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import msgspec

from ..errors import ApiError, bad_response

Json = dict[str, Any]

MAX_DEPTH = 128
MAX_BRACKETS = 400_000
MAX_COMMAS = 2_000_000
"""A limit on a request's values. Counting commas is fast, while decoding millions of values takes seconds."""
LONG_REPLY = 2_000_000
"""The size in bytes above which decoding a reply in one call would stall the event loop."""

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class _NonFinite(float):
    """A NaN or infinity. As msgspec refuses this type, it is not written as null like a plain float."""


def _parse_float(text: str) -> float:
    value = float(text)
    return value if math.isfinite(value) else _NonFinite(value)


def decode(data: bytes) -> Any:
    """Decodes JSON. Raises `ValueError` or `RecursionError`."""
    try:
        return _decode(data)
    except ValueError:
        return json.loads(data, parse_constant=_NonFinite, parse_float=_parse_float)


def encode(value: Any) -> bytes:
    try:
        return _encode(value)
    except (TypeError, UnicodeEncodeError):
        return json.dumps(value, separators=(",", ":"), default=_plain).encode()


def _plain(value: Any) -> Any:
    return json.loads(bytes(value)) if isinstance(value, msgspec.Raw) else msgspec.to_builtins(value)


def decode_request(data: bytes) -> Json:
    """Decodes a client's JSON object. Raises a 400 if it is invalid, too deep or has too many values."""
    brackets = data.count(b"{") + data.count(b"[")
    if brackets > MAX_BRACKETS or (len(data) > MAX_COMMAS and data.count(b",") > MAX_COMMAS):
        message = f"The request body has over {MAX_BRACKETS:,} opening brackets or {MAX_COMMAS:,} commas."
        raise ApiError(400, message, code="too_many_values")
    try:
        body = decode(data)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The request body must be a JSON object.", code="invalid_json")
    if brackets > MAX_DEPTH and _is_too_deep(body):
        raise _too_deep()
    return body


def decode_reply(data: bytes) -> Json:
    try:
        body = decode(data)
    except (ValueError, RecursionError):
        raise bad_response("something that is not JSON") from None
    if not isinstance(body, dict):
        raise bad_response("JSON that is not an object")
    return body


def decode_raw(value: msgspec.Raw) -> Any:
    """Decodes a part of a reply that was left undecoded."""
    return decode_reply(b'{"value":%b}' % value)["value"]


def levels(value: Any) -> Iterator[list[Any]]:
    """Yields decoded JSON level by level: the value itself, then its keys and values or items, and so on."""
    level = [value]
    while level:
        yield level
        objects = [node for node in level if type(node) is dict]
        arrays = [node for node in level if type(node) is list]
        level = [*chain(*objects, *map(dict.values, objects), *arrays)]


def _is_too_deep(body: Json) -> bool:
    beyond = next(islice(levels(body), MAX_DEPTH, None), ())
    return any(isinstance(node, dict | list) for node in beyond)


def _too_deep() -> ApiError:
    return ApiError(400, f"The request body is nested more than {MAX_DEPTH} levels deep.", code="too_deep")


def model_named_in(body: Json) -> str:
    name = body.get("model")
    return name if isinstance(name, str) else ""
