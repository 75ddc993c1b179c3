"""Parses an operator's files into passages, with one parser for each file type.

A parser is imported at its first file, since importing them all takes longer than indexing a hundred pages.
"""

import datetime
import json
import logging
import re
import unicodedata
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from bs4.dammit import EncodingDetector

from ..engine.text import encodable
from .files import Cells, Unreadable, Warn, csv_rows, decode, find_header, unfenced
from .markup import Section, html_sections, markdown_sections, row_text, table_text, titled
from .passages import cut

LARGEST_FILE = 256 * 2**20
LARGEST_UNPACKED = 512 * 2**20
LARGEST_XML = {".docx": 32 * 2**20, ".pptx": 64 * 2**20, ".xlsx": 256 * 2**20}
"""The most unpacked XML in an Office file.

Word's parser needs about 50 times this; a workbook is streamed.
"""
_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
MOST_CELLS = 20_000_000
"""The most cells in a workbook.

Empty cells before a row's last value count, since the parser fills them in.
"""

_TEXT_FIELDS = ("text", "content", "contents", "body", "passage", "context", "page_content")
_NAME_FIELDS = ("url", "source", "title", "id")
_PLAIN = str.maketrans(
    {"\xa0": " ", "\v": "\n", "\f": "\n", "\0": None, "\xad": None, "\ufeff": None, "\u200b": None}
    | {chr(code): unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
    # As in a browser, a page that declares Latin-1 means Windows-1252.
    | {chr(code): bytes([code]).decode("cp1252", "ignore") for code in range(0x80, 0xA0)}
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_HYPHENATED = re.compile(r"\b(\w+)([-\u2010\xad]) *\n *(\w+)")

# pypdf logs each flaw that it works around.
logging.getLogger("pypdf").setLevel(logging.ERROR)


def read_passages(path: Path, warn: Warn) -> list[Section]:
    """Parse a file and cut it into passages, or raise `Unreadable`. Partial problems go to `warn`."""
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise Unreadable(f"it is over {LARGEST_FILE >> 20} MB, so split it")
        sections = [Section(*map(_plain, section)) for section in READERS[path.suffix.lower()](path, warn)]
    except OSError as error:
        raise Unreadable(error.strerror or str(error)) from None
    return [section._replace(text=text) for section in sections for text in cut(section.text)]


def _plain(text: str) -> str:
    """Normalise text, removing colour codes, invisible characters and lone surrogates (from JSON or PDF)."""
    text = _COLOUR.sub("", encodable(text)).translate(_PLAIN)
    return unicodedata.normalize("NFC", "\n".join(line.rstrip() for line in text.split("\n")))


def _text(path: Path, warn: Warn) -> list[Section]:
    return [Section(_unwrapped(_plain(decode(path.read_bytes()))))]


def _markdown(path: Path, warn: Warn) -> list[Section]:
    return markdown_sections(_plain(decode(path.read_bytes())))


def _html(path: Path, warn: Warn) -> list[Section]:
    data = path.read_bytes()
    declared = EncodingDetector.find_declared_encoding(data, is_html=True) or "utf-8"
    # A byte-order mark overrides the declaration, and a page that says UTF-16 in ASCII is not UTF-16.
    is_unicode = declared.startswith("utf") or EncodingDetector.strip_byte_order_mark(data)[1]
    try:
        return html_sections(decode(data, None if is_unicode else declared))
    except LookupError:  # No encoding has the declared name.
        return html_sections(decode(data))


def _pdf(path: Path, warn: Warn) -> list[Section]:
    import pypdf
    from pypdf.errors import FileNotDecryptedError

    try:
        pages = [page.extract_text() for page in pypdf.PdfReader(path).pages]
    except FileNotDecryptedError:
        raise Unreadable("it needs a password") from None
    except Exception as error:  # A damaged PDF can make pypdf raise nearly anything.
        raise Unreadable(f"it is not a readable PDF ({error})") from None
    if not any(map(str.strip, pages)):
        raise Unreadable("it has no text layer, so run OCR on it first")
    compounds = set(re.findall(r"\b\w+-\w+", " ".join(pages).lower()))

    def join(match: re.Match[str]) -> str:
        """Rejoin a word split over two lines.

        Keep the hyphen in "COVID-19" and in compounds seen elsewhere.
        """
        first, hyphen, second = match.groups()
        is_one_word = first[-1].isalpha() and second.isalpha() and second[0].isupper() == first[-1].isupper()
        is_break = hyphen == "\xad" or (is_one_word and f"{first}-{second}".lower() not in compounds)
        return first + second if is_break else f"{first}-{second}"

    return [Section(_unwrapped(_HYPHENATED.sub(join, text)), f"page {n}") for n, text in enumerate(pages, 1)]


def _unwrapped(text: str) -> str:
    """Rejoin hard-wrapped lines, because the checks treat a line break as the end of a sentence."""

    def join(match: re.Match[str]) -> str:
        line, following = match[1].rstrip(), match[2]
        goes_on = following.islower() or line[-1:].islower() or line.endswith(",")
        return f"{line} " if len(line) > 50 and goes_on and following.isalnum() else match[0]

    return re.sub(r"^(.*)\n(?=(.))", join, text, flags=re.M)


def _json(path: Path, warn: Warn) -> Iterable[Section]:
    """Parse one JSON value, an array or JSON Lines, regardless of the file's extension."""
    text = decode(path.read_bytes())
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        return _json_lines(text, warn, error)
    if isinstance(whole, list):
        return [_item(item, f"item {number}") for number, item in enumerate(whole, 1)]
    return [_item(whole, "line 1")]


def _json_lines(text: str, warn: Warn, as_whole: Exception) -> Iterator[Section]:
    read, bad = 0, []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line := line.strip().lstrip("\ufeff"):
                yield _item(json.loads(line), f"line {number}")
                read += 1
        except (ValueError, RecursionError):
            bad.append(number)
    if bad and not read:
        raise Unreadable(f"it is neither JSON Lines nor JSON ({str(as_whole)[:200]})")
    if bad:
        warn(f"left out {len(bad)} of its lines as not JSON, the first being line {bad[0]}")


def _item(item: Any, place: str) -> Section:
    """Turn a JSON value into a section, using its text field if it has one and otherwise its whole JSON."""
    fields = {key.strip().lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
    whole = item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
    text = next((value for key in _TEXT_FIELDS if isinstance(value := fields.get(key), str)), whole)
    name = next((f" ({str(fields[key])[:200]})" for key in _NAME_FIELDS if fields.get(key)), "")
    return Section(text, place + name, titled([str(fields.get("title") or "")]))


def _csv(path: Path, warn: Warn) -> Iterable[Section]:
    try:
        return _rows(list(csv_rows(unfenced(decode(path.read_bytes())))), "line")
    except Unreadable as error:
        raise Unreadable(f"line {error.line} is {error}" if error.line else str(error)) from None


def _rows(rows: Sequence[tuple[int, Cells]], unit: str, name: str = "") -> list[Section]:
    """Make one section per row, titled with the sheet's name and any text above the header."""
    if not rows:
        return []
    top, end, names, groups = find_header([cells for _, cells in rows[:50]])
    header = [f"{group} {name}".strip() for group, name in zip(groups, names, strict=True)]
    # If there are two columns and the second "header" is a bare amount, the rows are names and values.
    is_header = len(rows) > end and not (len(header) == 2 and re.fullmatch(r"\W*[\d.,]+\W*", header[1]))
    title = titled([name, *(row_text([], cells) for _, cells in rows[:top])])
    return [
        Section(row_text(header, cells) if is_header else table_text([cells]), f"{unit} {number}", title)
        for number, cells in rows[end if is_header else top :]
    ]


@contextmanager
def _office(path: Path) -> Iterator[None]:
    """Check an Office file's unpacked size, and turn parser errors into `Unreadable`.

    The sizes in the ZIP directory can be trusted, because `zipfile` never unpacks more than they state.
    """
    kind = path.suffix.lower()
    try:
        with zipfile.ZipFile(path) as archive:
            parts = archive.infolist()
        xml = sum(part.file_size for part in parts if part.filename.lower().endswith((".xml", ".rels")))
        if xml > LARGEST_XML[kind]:
            raise Unreadable(f"it unpacks to over {LARGEST_XML[kind] >> 20} MB of XML, so split it")
        if sum(part.file_size for part in parts) > LARGEST_UNPACKED:
            raise Unreadable(f"it unpacks to over {LARGEST_UNPACKED >> 20} MB, so split it")
        # The parsers warn about each feature that they skip.
        with warnings.catch_warnings(action="ignore"):
            yield
    except Unreadable:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise Unreadable(f"it cannot be opened ({error.strerror})") from None
    except zipfile.BadZipFile:
        raise Unreadable(f"it is damaged, needs a password, or is not a {kind} file") from None
    except Exception as error:  # The parsers raise zlib errors, XML errors and their own.
        raise Unreadable(f"it is not a readable {kind} file ({str(error)[:200]})") from None


def _docx(path: Path, warn: Warn) -> list[Section]:
    import mammoth

    with _office(path), path.open("rb") as file:
        html = mammoth.convert_to_html(
            file, convert_image=lambda image: [], style_map="p.Title => title:fresh"
        )
    return html_sections(html.value)


def _pptx(path: Path, warn: Warn) -> list[Section]:
    import pptx

    sections = []
    with _office(path):
        for number, slide in enumerate(pptx.Presentation(str(path)).slides, 1):
            heading = slide.shapes.title
            title = titled([heading.text]) if heading else ""
            texts = list(_shape_texts(shape for shape in slide.shapes if shape != heading))
            if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame):
                texts.append(notes.text)
            text = "\n\n".join(texts).strip()
            sections.append(Section(text or title, f"slide {number}", title if text else ""))
    return sections


def _shape_texts(shapes: Iterable[Any]) -> Iterator[str]:
    from pptx.shapes.group import GroupShape

    for shape in shapes:
        if isinstance(shape, GroupShape):
            yield from _shape_texts(shape.shapes)
        elif shape.has_text_frame:
            yield shape.text_frame.text
        elif getattr(shape, "has_table", False):
            rows: list[Cells] = []
            for row in shape.table.rows:
                # A vertically merged cell is repeated in each row that it covers.
                rows.append(
                    [rows[-1][n] if rows and c.is_spanned else c.text for n, c in enumerate(row.cells)]
                )
            yield table_text(rows[1:], rows[0]) if shape.table.first_row and rows else table_text(rows)


def _xlsx(path: Path, warn: Warn) -> list[Section]:
    return [each for name, rows in read_sheets(path).items() for each in _rows(rows, f"{name}, row", name)]


def read_sheets(path: Path) -> dict[str, list[tuple[int, Cells]]]:
    """Return each visible sheet's non-blank rows, with their row numbers."""
    import openpyxl

    sheets, room = {}, MOST_CELLS
    with _office(path), closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            # The stated size of a sheet is often wrong, and may be the whole grid.
            sheet.reset_dimensions()  # pyright: ignore[reportAttributeAccessIssue]
            for number, row in enumerate(sheet.iter_rows(), 1):
                if (room := room - len(row) - 1) < 0:
                    raise Unreadable(f"its rows reach over {MOST_CELLS:,} cells, so split it")
                if any(cells := ["" if cell.value is None else _shown(cell) for cell in row]):
                    sheets.setdefault(sheet.title, []).append((number, cells))
            room = _fill_merged(sheet, sheets.get(sheet.title, []), room)
    return sheets


def _fill_merged(sheet: Any, rows: list[tuple[int, Cells]], room: int) -> int:
    """Copy each vertically merged cell into the rows it covers. Return what is left of the cell budget."""
    from openpyxl.utils import column_index_from_string

    numbers = [number for number, _ in rows]
    # openpyxl lists merged cells only when it holds the whole sheet in memory.
    with sheet._get_source() as source:
        ranges = _MERGED.findall(source.read())
    for letters, top, bottom in ranges:
        column = column_index_from_string(letters.decode()) - 1
        first, end = bisect_left(numbers, int(top)), bisect_right(numbers, int(bottom))
        if first == end or numbers[first] != int(top) or column >= len(rows[first][1]):
            continue
        for _, cells in rows[first + 1 : end]:
            missing = max(0, column + 1 - len(cells))
            room -= missing + 1
            if room < 0:
                raise Unreadable(f"its rows reach over {MOST_CELLS:,} cells, so split it")
            cells += [""] * missing
            cells[column] = rows[first][1][column]
    return room


def _shown(cell: Any) -> str:
    """Format a cell roughly as the spreadsheet displays it: 0.15 may be 15%, and 12 may be $12.00."""
    value = cell.value
    if isinstance(value, datetime.datetime | datetime.time):
        return str(value).removesuffix(" 00:00:00").removesuffix(":00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value).strip()
    form = cell.number_format.split(";")[0]
    # Strip the format down to its digit pattern and the text around it, such as a currency or a unit.
    form = re.sub(r'\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|["\\]', lambda match: match[1] or "", form)
    parts = re.fullmatch(r"([^#0?]*)([#0,]*[#0])(?:\.([0#]+))?([^#0?,]*)", form)
    if not parts:
        return f"{value:.15g}"
    before, whole, decimals, after = parts.groups("")
    width = f"0{len(whole)}" if set(whole) == {"0"} and not decimals else ""
    digits = f"{abs(value) * (100 if '%' in after else 1):{width}{',' * (',' in whole)}.{len(decimals)}f}"
    return f"{'-' * (value < 0)}{before}{digits}{after}".strip()


READERS: dict[str, Callable[[Path, Warn], Iterable[Section]]] = {
    **dict.fromkeys((".txt", ".text", ".rst"), _text),
    **dict.fromkeys((".md", ".markdown"), _markdown),
    **dict.fromkeys((".html", ".htm"), _html),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    **dict.fromkeys((".csv", ".tsv"), _csv),
    ".pdf": _pdf,
    ".docx": _docx,
    ".pptx": _pptx,
    ".xlsx": _xlsx,
}
