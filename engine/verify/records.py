"""Reads JSON, such as a tool's result, as short statements."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

LONG_VALUE = 80
DEEPEST = 32
LARGEST_RECORD = 2**20
"""Characters. Deeper and larger records are read as plain text."""

_OPENING = re.compile(r"""[{\[][\s\[{]{0,64}["']""")
_KEY_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[_-]")
_SWITCHES = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None}


class Switch(NamedTuple):
    """A field that says yes, no, or unknown. Its name appears in the evidence whichever it says."""

    name: str
    value: bool | None


class Statement(NamedTuple):
    text: str
    switch: Switch | None = None


def statements(text: str) -> list[Statement]:
    """The record that `text` holds, with the prose around it. Text with no record is one statement."""
    if len(text) <= LARGEST_RECORD and (opening := _OPENING.search(text)):
        end = text.rfind("}" if opening[0][0] == "{" else "]") + 1
        if record := _parse(text[opening.start() : end]):
            return [Statement(text[: opening.start()]), *_flatten(record, ()), Statement(text[end:])]
    return [Statement(text)]


def key_words(key: object) -> str:
    return _KEY_BREAK.sub(" ", str(key))


def _parse(text: str) -> Any:
    # Tools often return a Python dictionary's `str`.
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _flatten(record: Any, path: tuple[str, ...]) -> Iterator[Statement]:
    """Short fields of one object stay in one statement, so that a price stays with its product."""
    fields = record.items() if isinstance(record, dict) else (("", item) for item in record)
    heading = f"{path[-1]}: " if path else ""
    short = []
    for key, value in fields:
        name = key_words(key)
        if isinstance(value, dict | list | tuple) and len(path) < DEEPEST:
            yield from _flatten(value, (*path, name or heading.rstrip(": ")))
            continue
        written = json.dumps(value) if value is None or isinstance(value, bool) else str(value)
        field = f"{name}: {written}" if name else written
        if name and written.lower() in _SWITCHES:
            yield Statement(heading + field, Switch(name, _SWITCHES[written.lower()]))
        elif len(written) > LONG_VALUE:
            yield Statement(field)
        else:
            short.append(field)
    if short:
        yield Statement(heading + ", ".join(short))
