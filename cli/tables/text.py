"""The text of a file, however it was compressed and encoded."""

import gzip
import json
import zlib
from itertools import islice
from pathlib import Path

from ...engine.errors import ComeAgainError

MAX_BYTES = 1 << 30
"""After decompression."""


def read_text(path: Path) -> str:
    return _decode(_read(path), path)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            data = b"".join(islice(iter(lambda: stream.read(1 << 20), b""), (MAX_BYTES >> 20) + 1))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ComeAgainError(f"{path} is a damaged gzip file: {error}.") from None
    except OSError as error:
        raise ComeAgainError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ComeAgainError(f"{path} holds more than {MAX_BYTES >> 20:,} MiB, which is the limit.")
    return data


def _decode(data: bytes, path: Path) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        if not before.isascii():
            line = before.count(b"\n") + 1
            raise ComeAgainError(f"{path}, line {line}: not valid text. Save the file as UTF-8.") from None
        text = data.decode("cp1252", errors="replace")  # As Excel saves CSV on Windows.
    if "\0" in text[:4096]:
        raise ComeAgainError(f"{path} is not a text file. Save it as CSV or JSON Lines, in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
