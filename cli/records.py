"""Reads the tables that users bring: CSV, TSV, JSON Lines, JSON, any of them gzipped, or a hub data set."""

import ast
import csv
import gzip
import io
import json
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..engine.errors import ComeAgainError, require_extra

MAX_BYTES = 1 << 30
"""After decompression."""
MAX_ROWS = 1_000_000
MAX_CELL = 10_000_000

SOURCE_HELP = (
    "A CSV, TSV, JSON Lines or JSON file, gzipped or not, or a hub data set: owner/name:config@split."
)

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")
_SUFFIXES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".gz", ".xlsx", ".parquet"}
_DELIMITERS = ",\t;|"
_MOST_TITLE_LINES = 10
_HEADER_NAME = re.compile(r"[^\W\d][\w.-]*(?:\s[\w.-]+){0,2}")
_ONLY_COLUMN = re.compile("question|prompt|query|input|instruction|messages|text", re.IGNORECASE)
_FENCE = re.compile(r"\A```\w*$|^```\s*\Z", re.MULTILINE)
_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), False
)
_SURROGATE = re.compile("[\ud800-\udfff]")

Rows = Iterator[tuple[str, Any]]


@dataclass(frozen=True, slots=True)
class Record:
    """One row. Methods take a column's accepted names, in lower case, and use the first with a value."""

    where: str
    fields: Mapping[str, Any]

    def error(self, cause: str) -> ComeAgainError:
        return ComeAgainError(f"{self.where}: {cause}")

    def column(self, *names: str) -> str | None:
        """The first of `names` that is a column here, even an empty one."""
        return next((name for name in names if name in self.fields), None)

    def get(self, *names: str) -> Any:
        """None if all are missing or blank."""
        values = (self.fields.get(name) for name in names)
        return next((v for v in values if v is not None and (not isinstance(v, str) or v.strip())), None)

    def require(self, *names: str) -> Any:
        if (value := self.get(*names)) is not None:
            return value
        if name := self.column(*names):
            raise self.error(f'"{name}" is empty.')
        others = f" (or {', '.join(names[1:])})" if names[1:] else ""
        found = ", ".join(name[:40] for name in islice(self.fields, 20))
        raise self.error(f'there is no column "{names[0]}"{others}. The columns are: {found}.')

    def text(self, *names: str) -> str:
        value = self.require(*names)
        if isinstance(value, list | dict):
            raise self.error(f'"{self.column(*names)}" must be text, not a list or an object.')
        return _clean(value)

    def optional_text(self, *names: str) -> str | None:
        return None if self.get(*names) is None else self.text(*names)

    def texts(self, *names: str, separator: str | None = None) -> list[str]:
        """A list, also as a cell holds one or as SQuAD and TriviaQA nest one. Empty if there is none."""
        value = self.get(*names)
        if isinstance(value, str):
            value = _unpack(value.strip(), separator)
        return list(dict.fromkeys(filter(None, _flatten(value))))

    def flag(self, *names: str, words: Mapping[str, bool] | None = None) -> bool:
        """True, yes and 1, or their opposites, or one of the further `words`."""
        value = self.text(*names)
        known = {**_TRUTH, **(words or {})}
        if (truth := known.get(value.casefold())) is None:
            accepted = ", ".join(("true", "false", "yes", "no", "1", "0", *(words or ())))
            raise self.error(f'"{self.column(*names)}" is {value[:40]!r}. Use one of: {accepted}.')
        return truth


def read_records(source: str | Path, limit: int | None = None) -> list[Record]:
    """The first `limit` rows that are not blank. There is at least one."""
    path = Path(source).expanduser()
    hub = None if path.suffix.lower() in _SUFFIXES or _exists(path) else _HUB_NAME.fullmatch(str(source))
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


def _records(rows: Rows) -> Iterator[Record]:
    for where, row in rows:
        if not isinstance(row, Mapping):
            raise ComeAgainError(f'{where}: expected an object such as {{"question": "..."}}.')
        record = Record(where, {_column_name(name): value for name, value in row.items()})
        if len(record.fields) < len(row):
            _refuse_repeats(map(_column_name, row), where)
        if record.get(*record.fields) is not None:
            yield record


def _column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.lstrip("\ufeff").strip().casefold())


def _refuse_repeats(names: Iterable[str], where: str) -> None:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise ComeAgainError(f'{where}: there are two columns named "{name[:40]}".')
        seen.add(name)


def _clean(value: Any) -> str:
    return unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", str(value))).replace("\xa0", " ").strip()


def _unpack(cell: str, separator: str | None) -> Any:
    """Spreadsheets hold a list as JSON, and pandas writes it as Python."""
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell.split(separator) if separator else cell


def _flatten(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Mapping):
            pending.extend(item.get(key) for key in ("aliases", "value", "text"))
        elif isinstance(item, list | tuple):
            pending.extend(reversed(item))
        elif item is not None:
            yield _clean(item)


def _file_rows(path: Path) -> Rows:
    text = _FENCE.sub("", _decode(_read(path), path))
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    looks_like_json = text.lstrip().startswith(("[", "{")) and not suffixes & {".csv", ".tsv"}
    if looks_like_json or suffixes & {".json", ".jsonl", ".ndjson"}:
        return _json_rows(text, path)
    return _csv_rows(text, path)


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


def _json_rows(text: str, path: Path) -> Rows:
    """One loop reads JSON Lines, objects spread over several lines, and one array of objects."""
    decoder, visible = json.JSONDecoder(parse_constant=lambda _: None), re.compile(r"[^\s\ufeff]")
    start = end = 0
    line = 1
    while following := visible.search(text, end):
        line += text.count("\n", start, following.start())
        start = following.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = line if text.startswith("{", error.pos) or error.pos == len(text) else error.lineno
            raise ComeAgainError(f"{path}, line {at}: not valid JSON ({error.msg}).") from None
        except (RecursionError, ValueError):
            raise ComeAgainError(
                f"{path}, line {line}: nested too deeply, or a number is too long."
            ) from None
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _csv_rows(text: str, path: Path) -> Rows:
    lines = _csv_lines(text, path)
    where, header = next(lines, ("", []))
    names = [_column_name(name) for name in header]
    _refuse_repeats(names, where)
    for where, cells in lines:
        if len(names) == 1:
            # In a one-column list that was typed by hand, commas are part of the text.
            cells = [",".join(cells)]
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ComeAgainError(
                f"{where}: {len(cells)} cells under {len(names)} headers. Quote those that hold a separator."
            )
        padded = zip(names, chain(cells, [""] * len(names)), strict=False)
        yield where, {name: cell for name, cell in padded if name}


def _csv_lines(text: str, path: Path) -> Iterator[tuple[str, list[str]]]:
    skipped, delimiter = _find_header(text.split("\n", _MOST_TITLE_LINES + 1)[: _MOST_TITLE_LINES + 1])
    text = text.split("\n", skipped)[-1]
    # Tab-separated files often hold bare quotation marks, as in: "Hey Jude" was sung by whom?
    bare = delimiter == "\t" and not _is_well_quoted(text)
    csv.field_size_limit(MAX_CELL)
    quoting = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
    source = io.StringIO("\n" * skipped + text)
    reader = csv.reader(source, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ComeAgainError(f"{path}, line {line}: not valid CSV ({error}). Check its quotes.") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """How many lines stand above the header, such as a title or Excel's `sep=;`, and the delimiter."""
    for number, line in enumerate(lines):
        delimiter = max(_DELIMITERS, key=re.sub(r'"[^"]*"', "", line).count)
        names = [name for cell in line.split(delimiter) if (name := cell.strip('" '))]
        if len(names) > 1 and all(_HEADER_NAME.fullmatch(name) for name in names):
            return number, delimiter
        if len(names) == 1 and _ONLY_COLUMN.fullmatch(names[0]):
            return number, delimiter
    return 0, max(_DELIMITERS, key=next(filter(None, lines), "").count)


def _is_well_quoted(text: str) -> bool:
    csv.field_size_limit(MAX_CELL)
    try:
        return all(cells is not None for cells in csv.reader(io.StringIO(text), delimiter="\t", strict=True))
    except csv.Error:
        return False


def _hub_rows(name: str, config: str | None, split: str | None) -> Rows:
    """Streamed, so that a limit spares the download. Without a split: train, or else the first."""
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
