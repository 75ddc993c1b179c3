"""Writes records as JSON Lines or CSV, one at a time."""

import csv
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Literal

import msgspec
from pydantic import TypeAdapter, ValidationError

from ...engine.errors import ComeAgainError
from ...engine.record import COLUMNS, Record, to_cells, to_row
from ...runtime.outputs import check_writable
from .queries import seconds

Format = Literal["jsonl", "csv"]


def moment(name: str, text: str | None) -> float | None:
    """Parses a time option in the formats that the record list's filters accept."""
    try:
        return seconds(TypeAdapter(datetime | None).validate_python(text))
    except ValidationError:
        forms = "2026-03-01, 2026-03-01T14:00+01:00, or seconds since the epoch"
        raise ComeAgainError(f"{name} takes a time such as {forms}, but not {text!r}.") from None


def export(records: Iterable[Record], path: Path, form: Format | None, store: str) -> int:
    """Writes records to `path`, or to stdout for `-`, and returns how many it wrote."""
    count = 0
    with _writing(path, store.removeprefix("sqlite:///")) as file:
        if (form or path.suffix.lower().lstrip(".")) == "csv":
            # Excel reads UTF-8 only after a byte order mark. Where the list separator is a semicolon, it
            # would start a cell at one inside an unquoted text.
            text = TextIOWrapper(file, "utf-8-sig", newline="", write_through=True)  # pyright: ignore
            try:
                csv.writer(text).writerow(COLUMNS)
                writer = csv.writer(text, quoting=csv.QUOTE_ALL)
                for count, record in enumerate(records, 1):  # noqa: B007
                    writer.writerow(to_cells(record))
            finally:
                text.detach()
        else:
            for count, record in enumerate(records, 1):  # noqa: B007
                file.write(_line(record))
    return count


def _line(record: Record) -> bytes:
    """Encodes a record as a JSON line, escaping three Unicode characters that some readers split lines at."""
    line = msgspec.json.encode(to_row(record))
    for character in "\x85\u2028\u2029":
        line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return line + b"\n"


@contextmanager
def _writing(path: Path, store: str) -> Iterator[IO[bytes]]:
    """Opens the export for writing.

    A regular file is replaced only on success, and only its owner can read it.
    """
    if str(path) == "-":
        yield sys.stdout.buffer
        return
    check_writable(path, store)
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as device:
                yield device
            return
        path = path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as folder:
            with open(draft := os.path.join(folder, path.name), "wb") as file:
                os.chmod(draft, 0o600)
                yield file
            os.replace(draft, path)
    except OSError as error:
        raise ComeAgainError(f"Cannot write {path}: {error.strerror}.") from None
