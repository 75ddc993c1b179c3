"""Decodes text files and parses irregular CSV, for the index and for the tables that commands read."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import NamedTuple

PARSERS = ("bs4", "lxml", "mammoth", "openpyxl", "pptx", "pypdf")
"""The modules that `documents` needs from the `index` extra."""
MAX_CELL = 10_000_000
TITLE_ROWS = 10
"""The most rows that may stand above a table's header."""

_LINE_END = re.compile(r"\r\r?\n|\r")
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"
_SAMPLE_ROWS = 50
_LONGEST_NAME = 40
_FENCE = re.compile(r"^ {0,3}(?:```+|~~~+) *[\w-]* *$", re.MULTILINE)
_NUMBER = re.compile(r"\W*\d[\d\W]*")

Cells = list[str]
Warn = Callable[[str], None]
"""A callback that takes a warning about a file, phrased as a clause."""


class Unreadable(Exception):
    """A file cannot be read. The message is a clause, such as "it needs a password"."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


class Header(NamedTuple):
    """A table's header, which occupies the rows from `start` up to but not including `end`."""

    start: int
    """Rows above this one are titles and notes."""
    end: int
    names: Cells
    groups: Cells
    """For each column, what an upper header row calls its group of columns. Empty where there is none."""


def decode(data: bytes, encoding: str | None = None) -> str:
    """Decode a file's bytes, and normalise its line endings.

    It must be Unicode, unless it has declared its `encoding`. Nearly any bytes are valid in any code page, so
    a guess among those would garble text unseen.
    """
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = _LINE_END.sub("\n", error.object[: error.start].decode(errors="replace"))
        after = error.object[error.start : error.start + 24].decode(errors="replace")
        line, sample = before.count("\n") + 1, " ".join(f"{before[-16:]}{after}".split())
        raise Unreadable(
            f"it is not text in {encoding or 'UTF-8 or UTF-16'}, as line {line} reads {sample!r}. "
            'Save it as UTF-8 (in Excel, "CSV UTF-8")'
        ) from None
    if "\0" in text[:4096]:
        raise Unreadable("it holds NUL bytes, so it is not text, or is UTF-16 without a byte-order mark")
    return _LINE_END.sub("\n", text).rstrip("\x1a")


def unfenced(text: str) -> str:
    """Extract a table from a Markdown code fence, if there is one, keeping its line numbers."""
    fences, quotes, position = [], 0, 0
    for fence in _FENCE.finditer(text):
        quotes += text.count('"', position, fence.start())
        position = fence.start()
        # A fence after an odd number of quotation marks is inside a quoted cell.
        if quotes % 2 == 0 or (len(fences) == 1 and not text[fence.end() :].strip()):
            fences.append(fence)
        if len(fences) == 3:
            raise Unreadable("a second code block, so keep only the table", text.count("\n", 0, position) + 1)
    above = text.count("\n", 0, fences[0].start()) if fences else 0
    if not fences or (len(fences) == 1 and not text[fences[0].end() :].strip()):
        return text[: fences[0].start()] if fences else text
    if above > TITLE_ROWS:
        raise Unreadable("a code fence outside any quoted cell, so keep only the table", above + 1)
    return "\n" * above + text[fences[0].end() : fences[1].start() if fences[1:] else None]


def csv_rows(text: str, lone_columns: Collection[str] = ()) -> Iterator[tuple[int, Cells]]:
    """Yield each non-blank row with its line number, detecting the delimiter.

    If the header is a single name from `lone_columns`, the file has one column and its commas are text.
    """
    csv.field_size_limit(MAX_CELL)
    delimiter = _delimiter(text[:100_000], lone_columns)
    # Tab-separated files and plain lists often hold bare quotation marks, as in: "Hey Jude" was sung by whom?
    bare = delimiter in ("\t", _NO_DELIMITER) and not _is_well_quoted(text, delimiter)
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            is_excel_hint = line == 1 and text.startswith("sep=")
            if _filled(cells) and not is_excel_hint:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Unreadable(f"not valid CSV ({error}), so check its quotes", line) from None


def find_header(rows: Sequence[Cells], known: Collection[str] = ()) -> Header:
    """Find the header among a table's first rows. It may span two rows, as when cells are merged."""
    top = header_row(rows, known)
    if _continues_header(rows[top], rows[top + 1 :], known):
        return _stacked(rows, top)
    names = [cell.strip() for cell in rows[top]]
    needs_groups = (
        not all(names) or (top > 0 and rows[top - 1][0] == rows[top][0]) or len(set(names)) < len(names)
    )
    if top and needs_groups and (_filled(rows[top - 1]) > 1 or not rows[top - 1][0].strip()):
        return _stacked(rows, top - 1)
    return Header(top, top + 1, rows[top], [""] * len(rows[top]))


def _continues_header(header: Cells, below: Sequence[Cells], known: Collection[str]) -> bool:
    """Whether the row below `header` is a second header row, and not the first row of data."""
    if len(below) < 2 or any(len(cell) > _LONGEST_NAME or cell.endswith((".", "?")) for cell in below[0]):
        return False
    columns = [
        [cell.strip().casefold() for cell in column] for column in zip_longest(header, *below, fillvalue="")
    ]
    if any(_NUMBER.fullmatch(lower) for _, lower, *_ in columns):
        return False
    has_known = any(upper in known for upper, *_ in columns)
    for number, (upper, lower, *values) in enumerate(columns):
        if not lower or lower in values:
            continue
        if lower in known and (upper in known or not has_known):
            return True
        # A merged cell leaves blanks to its right. Below an unmerged header is a blank or a repeat.
        is_merged = number > 0 and not upper
        if is_merged and (columns[0][1] in ("", columns[0][0]) or all(map(_NUMBER.fullmatch, values))):
            return True
    return False


def _stacked(rows: Sequence[Cells], start: int) -> Header:
    """Combine two header rows into column names and group names."""
    names, groups, group = [], [], ""
    for upper, lower in zip_longest(rows[start], rows[start + 1], fillvalue=""):
        group = upper.strip() or group
        names.append(lower if lower.strip() else upper)
        groups.append("" if lower.strip() in ("", group) else group)
    return Header(start, start + 2, names, groups)


def header_row(rows: Sequence[Cells], lone_columns: Collection[str] = ()) -> int:
    """Return the index of the header row, skipping titles and notes, which are narrower than the table."""
    usual = _commonest([_filled(cells) for cells in rows[:_SAMPLE_ROWS]])
    # A header may leave its first cell empty, so measure its width by its last filled cell.
    for number, cells in enumerate(rows[: TITLE_ROWS + 1]):
        if (_filled(cells) > 1 and _reach(cells) >= usual) or cells[0].strip().casefold() in lone_columns:
            return number
    return 0


def _filled(cells: Cells) -> int:
    return sum(1 for cell in cells if cell.strip())


def _reach(cells: Cells) -> int:
    return max((column for column, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _commonest(widths: Sequence[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _delimiter(sample: str, lone_columns: Collection[str]) -> str:
    """Choose the delimiter that splits the most rows into the same number of cells."""
    first, *_ = lines = sample.strip().split("\n", TITLE_ROWS)
    for line in lines:
        if line.strip(' "').casefold() in lone_columns:
            return _NO_DELIMITER
        if any(delimiter in line for delimiter in _DELIMITERS):
            break

    def fit(delimiter: str) -> tuple[float, int]:
        reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
        widths = [len(cells) for cells in islice(filter(_filled, reader), _SAMPLE_ROWS)]
        width = _commonest([width for width in widths if width > 1])
        return widths.count(width) / max(len(widths), 1), width

    best = max(_DELIMITERS, key=fit)
    # A first line without the delimiter is a title only if a regular table follows, and not prose.
    is_prose = best in ",;" and sample.count(f"{best} ") > sample.count(best) / 2
    is_table = best in first or (fit(best)[0] > 0.5 and not is_prose)
    return best if is_table else _NO_DELIMITER


def _is_well_quoted(text: str, delimiter: str) -> bool:
    with suppress(csv.Error):
        return all(
            cells is not None for cells in csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
        )
    return False
