"""Decodes stored records, even damaged ones, so that lists, exports and erasure keep working."""

import logging
import re
from typing import Any

import msgspec

from ...engine.record import Record, decode
from ...engine.verdict import Unchecked, Verdict

_MOST_REPAIRS = 20
_PATH = re.compile(r" - at `\$(.*)`$")
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")

log = logging.getLogger("comeagain")


def read_body(body: bytes | None, name: str, owner: str, time: float) -> Record:
    """Decodes a record, dropping unreadable values. If that fails, returns an unchecked placeholder."""
    try:
        return decode(body or b"")
    except (ValueError, TypeError, RecursionError):
        log.warning("Part of the stored record %s cannot be read, and is left out.", name)
    try:
        return _repaired(msgspec.msgpack.decode(body or b""))
    except (ValueError, LookupError, TypeError, RecursionError):
        unreadable = [Unchecked("score", "unreadable_record")]
        verdict = Verdict(threshold=1, detector="", reason="error", unchecked=unreadable)
        return Record(name, owner, "", time, verdict)


def _repaired(values: Any) -> Record:
    """Builds a record by dropping each invalid value.

    If the value was required, its parent is dropped too.
    """
    for _ in range(_MOST_REPAIRS):
        try:
            return msgspec.convert(values, Record)
        except msgspec.ValidationError as error:
            path = _PATH.search(str(error))
            *parents, last = (key or int(index) for key, index in _STEP.findall(path[1] if path else ""))
            holder = values
            for step in parents:
                holder = holder[step]
            del holder[last]
    raise ValueError("Too much of it is damaged.")
