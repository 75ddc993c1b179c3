"""Reads users' tables: CSV, TSV, JSON Lines, JSON, an Excel workbook or a hub data set."""

import gzip
import json
import re
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from io import BufferedIOBase
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..engine.errors import ComeAgainError, require_extra
from ..sources.files import PARSERS, Cells, Unreadable, csv_rows, decode, find_header, unfenced
from .rows import Row

MAX_ROWS = 1_000_000
MAX_BYTES = 1 << 30
"""The largest table that is read, measured after decompression."""

SOURCE_HELP = (
    "A CSV, TSV, JSON Lines or JSON file, gzipped or not, an .xlsx file, "
    "or a hub data set: owner/name:config@split."
)


_START_SIZES = tuple(mebibytes << 20 for mebibytes in (1, 4, 16, 64, 256))
"""The prefix sizes to try when only the first rows of a file are needed, smallest first."""
_HEADER_SAMPLE = 50
"""How many of the first rows are searched for the header."""
_HIGH_BYTES = bytes(range(128, 256))
_VISIBLE = re.compile(r"[^\s\ufeff]")
_JSON = json.JSONDecoder(parse_constant=lambda _: None)
_LONE_COLUMNS = ("question", "prompt", "query", "input", "instruction", "messages", "text")
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")
_SUFFIXES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".gz", ".xlsx", ".parquet"}

_Rows = Iterator[tuple[str, Any]]
"""What each format's reader yields: a row's location, for error messages, and the row."""


def read_records(source: str | Path, limit: int | None = None) -> list[Row]:
    """Returns the first `limit` rows that are not blank. Raises if there are none."""
    path = Path(source).expanduser()
    hub = None if path.suffix.lower() in _SUFFIXES or _exists(path) else _HUB_NAME.fullmatch(str(source))
    if limit and limit <= MAX_ROWS and not hub and (first := _first_records(path, limit)):
        return first
    rows = _hub_rows(**hub.groupdict()) if hub else _file_rows(path)
    records = list(islice(_records(rows), min(limit or MAX_ROWS + 1, MAX_ROWS + 1)))
    if len(records) > MAX_ROWS:
        raise ComeAgainError(f"{source} has more than {MAX_ROWS:,} rows, which is the limit.")
    if not records:
        raise ComeAgainError(f"{source} has no rows. A CSV file needs a header line, then the rows.")
    return records


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False


def _records(rows: _Rows) -> Iterator[Row]:
    for where, row in rows:
        if not isinstance(row, Mapping):
            raise ComeAgainError(f'{where}: expected an object such as {{"question": "..."}}.')
        record = Row(where, {column_name(name): value for name, value in row.items()})
        if len(record.fields) < len(row):
            _refuse_repeats(map(column_name, row), where)
        if record.get(*record.fields) is not None:
            yield record


def _first_records(path: Path, limit: int) -> list[Row] | None:
    """The first rows of a large file, from its start alone. None if the whole file must be read."""
    if not (_exists(path) and path.is_file()) or path.suffix.lower() == ".xlsx":
        return None
    # The last row may be cut off, so one more is read than is used.
    wanted = max(limit, _HEADER_SAMPLE) + 1
    for size in _START_SIZES:
        with _opened(path) as stream:
            start = stream.read(size)
        if len(start) < size:
            break
        # An error may be due to the cut. If it is not, reading the whole file reports it.
        with suppress(ComeAgainError):
            # The cut must fall neither inside a character nor inside a quoted cell.
            text = _decoded(start.rstrip(_HIGH_BYTES), path)
            if text.count('"') % 2:
                text = text[: text.rindex('"')]
            records = list(islice(_records(_text_rows(text, path)), wanted))
            if len(records) == wanted:
                return records[:limit]
    return None


def _file_rows(path: Path) -> _Rows:
    if path.suffix.lower() == ".xlsx":
        return _sheet_rows(path)
    return _text_rows(read_text(path), path)


def _text_rows(text: str, path: Path) -> _Rows:
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    try:
        text = unfenced(text)
        looks_like_json = text.lstrip().startswith(("[", "{")) and not suffixes & {".csv", ".tsv"}
        is_json = looks_like_json or suffixes & {".json", ".jsonl", ".ndjson"}
        yield from (
            _json_rows(text, path) if is_json else _named(csv_rows(text, _LONE_COLUMNS), f"{path}, line")
        )
    except Unreadable as problem:
        raise ComeAgainError(f"{path}, line {problem.line}: {problem}.") from None


def read_text(path: Path) -> str:
    """Reads a text file in UTF-8 or UTF-16, gzipped or not."""
    return _decoded(_read(path), path)


def _decoded(data: bytes, path: Path) -> str:
    try:
        return decode(data)
    except Unreadable as problem:
        raise ComeAgainError(f"{path}: {problem}.") from None


def _read(path: Path) -> bytes:
    if _exists(path) and path.is_file():
        # Measured first, so that a file over the limit takes no memory. A pipe can be read only once.
        with _opened(path) as stream:
            _check_size(path, sum(map(len, _chunks(stream))))
    with _opened(path) as stream:
        data = b"".join(_chunks(stream))
    _check_size(path, len(data))
    return data


@contextmanager
def _opened(path: Path) -> Iterator[BufferedIOBase]:
    """The file's bytes, unpacked if it is gzipped."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ComeAgainError(f"{path} is a damaged gzip file: {error}.") from None
    except OSError as error:
        raise ComeAgainError(f"Cannot read {path}: {error.strerror}.") from None


def _chunks(stream: BufferedIOBase) -> Iterator[bytes]:
    """Yields 1 MiB chunks, up to one past the size limit, so that an oversized file is noticed."""
    return islice(iter(lambda: stream.read(1 << 20), b""), (MAX_BYTES >> 20) + 1)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ComeAgainError(f"{path} holds more than {MAX_BYTES >> 20:,} MiB, which is the limit.")


def _sheet_rows(path: Path) -> _Rows:
    """Reads a workbook's sheet with the most cells. The others are usually notes and summaries."""
    require_extra("Reading a workbook", "index", *PARSERS)
    from ..sources.documents import read_sheets

    try:
        sheets = read_sheets(path)
    except Unreadable as problem:
        raise ComeAgainError(f"{path}: {problem}.") from None
    name = max(sheets, key=lambda name: sum(len(cells) for _, cells in sheets[name]), default="")
    return _named(iter(sheets.get(name, [])), f"{path}, {name}, row")


def _named(rows: Iterator[tuple[int, Cells]], unit: str) -> _Rows:
    first = list(islice(rows, _HEADER_SAMPLE))
    if not first:
        return
    header = find_header([cells for _, cells in first], _LONE_COLUMNS)
    names = [column_name(name) for name in header.names]
    _refuse_repeats(names, f"{unit} {first[header.end - 1][0]}")
    for line, cells in chain(first[header.end :], rows):
        where = f"{unit} {line}"
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ComeAgainError(
                f"{where}: {len(cells)} cells under {len(names)} headers. Quote those that hold a separator."
            )
        padded = zip(names, chain(cells, [""] * len(names)), strict=False)
        yield where, {name: cell for name, cell in padded if name}


def _json_rows(text: str, path: Path) -> _Rows:
    """Reads JSON Lines, objects spread over several lines, and arrays of objects."""
    start = end = 0
    line = 1
    while (following := _skip_space(text, end)) < len(text):
        line += text.count("\n", start, following)
        start = following
        try:
            if text[start] == "[":
                end = yield from _json_items(text, start, path)
            else:
                value, end = _JSON.raw_decode(text, start)
                yield f"{path}, line {line}", value
        except json.JSONDecodeError as error:
            is_open = text[start] != "[" and (text.startswith("{", error.pos) or error.pos == len(text))
            at = line if is_open else error.lineno
            raise ComeAgainError(f"{path}, line {at}: not valid JSON ({error.msg}).") from None
        except (RecursionError, ValueError):
            raise ComeAgainError(
                f"{path}, line {line}: nested too deeply, or a number is too long."
            ) from None


def _json_items(text: str, start: int, path: Path) -> Generator[tuple[str, Any], None, int]:
    """Yields the items of the array at `start` lazily, and returns the position of its end."""
    position, number = _skip_space(text, start + 1), 0
    while not text.startswith("]", position):
        if number:
            if not text.startswith(",", position):
                raise json.JSONDecodeError("Expecting ',' delimiter", text, position)
            position = _skip_space(text, position + 1)
        item, end = _JSON.raw_decode(text, position)
        number += 1
        yield f"{path}, item {number}", item
        position = _skip_space(text, end)
    return position + 1


def _skip_space(text: str, position: int) -> int:
    visible = _VISIBLE.search(text, position)
    return visible.start() if visible else len(text)


def _hub_rows(name: str, config: str | None, split: str | None) -> _Rows:
    """Streams a hub data set, so a limit saves downloading. The default split is train, or the first."""
    require_extra(f"There is no file {name}, and reading it as a hub data set", "hub", "datasets")
    import datasets

    try:
        data: Any = datasets.load_dataset(name, config, split=split, streaming=True)
        rows = data if split else data["train" if "train" in data else next(iter(data))]
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
    except Exception as error:  # The library raises its own errors, and those of HTTP, Arrow and fsspec.
        cause = " ".join(str(error).split())[:400]
        raise ComeAgainError(
            f"There is no file {name}, and no hub data set could be read: {cause}"
        ) from error


@lru_cache(maxsize=1024)
def column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.lstrip("\ufeff").strip().casefold())


def _refuse_repeats(names: Iterable[str], where: str) -> None:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise ComeAgainError(f'{where}: there are two columns named "{name[:40]}".')
        seen.add(name)
