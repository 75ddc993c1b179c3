"""Reads Markdown and JSON into parts: sentences, cells and fields, each with its place."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from markdown_it import MarkdownIt
from markdown_it.token import Token
from msgspec import Struct

from ..text import Range, sentences, unescaped

DEEPEST = 16
"""JSON that is nested deeper has the path of its ancestor at this depth. Markdown is read as prose there."""
MOST_PARSED = 20_000
"""Characters of one answer that the Markdown parser reads. Beyond them, every line is read as prose."""
LONGEST_LABEL = 120

_MARKDOWN = MarkdownIt("zero", {"maxNesting": 2 * DEEPEST + 4})
_MARKDOWN.enable(["table", "fence", "blockquote", "hr", "list", "heading"])
_HAS_BLOCKS = re.compile(r"^[ \t]*+(?:[-+*][ \t]|[#>]|```|~~~|\d{1,9}[.)][ \t]+\S)|\|", re.MULTILINE)
_TOO_DEEP = re.compile(rf"^(?:[ \t]*+(?:>|[-+*][ \t]|\d++[.)][ \t])){{{DEEPEST}}}|^[ \t]{{32}}", re.MULTILINE)
_JSON_START = re.compile(r"""\s*+(?:\[\s*+)*+(?:\{\s*+["}]|(?<=[\[\s])(?:"|-?\d[\d.]*+\s*+,))""")
_JSON_TOKEN = re.compile(
    r'[\s,:]*+(?:([{\[])|([}\]])|"((?:[^"\\]|\\.)*+)(?:"(\s*+:)?|\\?\Z)|(-?\d[\d.eE+-]*+|true|false|null))',
    re.DOTALL,
)
_KEY_JOINT = re.compile(r"[_\-.]+|(?<=[a-z])(?=[A-Z])")

Role = Literal["sentence", "item", "heading", "cell", "field"]


class Part(Struct, gc=False):
    """A sentence, list item, heading, table cell or JSON field of an answer."""

    start: int
    end: int
    text: str
    role: Role = "sentence"
    subject: str = ""
    """What it is about: a row's first cell, a record's name, or the item that a list is nested in."""
    label: str = ""
    """A column's header or a field's key."""
    path: str | None = None


def is_json(text: str, start: int = 0) -> bool:
    return text[start : start + 64].lstrip().startswith(("{", "[")) and bool(_JSON_START.match(text, start))


@dataclass(slots=True)
class _Container:
    path: str
    label: str
    subject: str
    key: str | None = None
    """None in an array."""
    index: int = 0
    named: bool = False


def json_parts(text: str, start: int, end: int, root: str = "") -> tuple[list[Part], int]:
    """The values in a JSON text, and the offset where the JSON stops.

    It is parsed by hand, since no library gives offsets or reads JSON that was cut off.
    """
    parts: list[Part] = []
    stack = [_Container(root, "", "")]
    too_deep = 0
    while token := _JSON_TOKEN.match(text, start, end):
        start, inside = token.end(), stack[-1]
        opens, closes, string, is_key, scalar = token.groups()
        if closes:
            if too_deep:
                too_deep -= 1
            elif len(stack) > 1:
                stack.pop()
            if len(stack) == 1 and not is_json(text, start):
                break
        elif is_key:
            inside.key = unescaped(string)[:LONGEST_LABEL]
        elif opens and len(stack) > DEEPEST:
            too_deep += 1
        else:
            step = str(inside.index) if inside.key is None else inside.key
            path = f"{inside.path}/{step.replace('~', '~0').replace('/', '~1')}" if len(stack) > 1 else root
            label = inside.label if inside.key is None else _KEY_JOINT.sub(" ", inside.key).strip()
            inside.index += 1
            if opens == "{":
                stack.append(_Container(path, "", f"{inside.subject} {label}".strip()[-LONGEST_LABEL:]))
            elif opens:
                stack.append(_Container(path, label, inside.subject))
            elif value := unescaped(string).strip() if scalar is None else scalar != "null" and scalar:
                first, last = token.span(5 if scalar else 3)
                parts.append(Part(first, last, value, "field", inside.subject, label, path))
                # Records open with what they describe: {"product": "Kestrel kettle", "price": 35}.
                if inside.key is not None and not inside.named and scalar is None and len(value) < 60:
                    inside.subject, inside.named = f"{inside.subject} {value}".strip(), True
    return parts, start


def field_sentences(text: str, field: Part) -> list[Part]:
    """A field that holds prose, sentence by sentence."""
    written = text[field.start : field.end].replace("\\n", " \n")
    return [
        Part(field.start + start, field.start + end, unescaped(written[start:end]), path=field.path)
        for start, end in sentences(written)
    ]


class StructureReader:
    """Reads a text that may grow. Each call parses only from the last block that was still open."""

    def __init__(self) -> None:
        self.position = 0
        """The text is read up to here. An open fence, JSON or table row has to wait for its end."""
        self._restart = 0
        self._table_head = ""
        self._fence = ""
        self._searched = 0

    def read(self, text: str, end: int, whole: bool) -> list[Part]:
        """The parts of `text[:end]` that earlier calls did not give.

        `whole` says that no more text will come.
        """
        parts: list[Part] = []
        if self.position == 0 and is_json(text):
            if not whole:
                return []
            parts, self.position = json_parts(text, 0, end)
            self._restart = self.position
        if not whole:
            if self._fence and text.find(self._fence, self._searched, end) < 0:
                self._searched = max(self._searched, end - len(self._fence))
                return []
            end = self._before_open_row(text, end)
        if end <= self.position:
            return parts
        line = max(self._restart, text.rfind("\n", 0, min(end, MOST_PARSED)) + 1)
        parsed = end if end <= MOST_PARSED else line
        if (
            self.position < parsed
            and (self._table_head or _HAS_BLOCKS.search(text, self._restart, parsed))
            and not _TOO_DEEP.search(text, self._restart, parsed)
        ):
            read = self.position
            parts += (
                part for part in self._blocks(text, parsed, whole or parsed < end) if part.start >= read
            )
            if self._fence:
                return parts
        elif parsed == end:
            self._restart = line
        parts += _prose(text, self.position, end)
        self.position = end
        return parts

    def _before_open_row(self, text: str, end: int) -> int:
        """`end`, moved back before an unfinished table row, or before a line that may be a table's header."""
        line = text.rfind("\n", 0, end - 1) + 1
        if text.find("|", line, end) < 0 or (self._table_head and text[end - 1] == "\n"):
            return end
        above = text.rfind("\n", 0, max(0, line - 1)) + 1
        return end if text[end - 1] == "\n" and text.find("|", above, line) >= 0 else line

    def _blocks(self, text: str, end: int, whole: bool) -> Iterator[Part]:
        # The parser counts lines by "\n" alone once "\r" is gone, and this keeps every offset.
        source = self._table_head + text[self._restart : end].replace("\r", " ")
        lines = source.split("\n")
        starts = list(accumulate((len(line) + 1 for line in lines), initial=end - len(source)))
        tokens: list[Token] = []
        _MARKDOWN.block.parse(source, _MARKDOWN, {}, tokens)
        self.position, self._fence = end, ""
        items: list[str] = []
        header: list[str] = []
        cells: list[Range] = []
        role, row, cursor = "", 0, 0
        for token in tokens:
            first, last = token.map or (0, 0)
            if token.map and token.level == (token.type == "list_item_open") and token.type != "inline":
                self._restart, self._table_head = max(self._restart, starts[first]), ""
                if token.type == "table_open":
                    self._table_head = "\n".join(lines[first : first + 2]) + "\n"
                    self._restart = min(end, starts[last])
            match token.type:
                case "list_item_open":
                    items.append("")
                    # "6. It is an arachnid." opens with its answer. A list opens at 1.
                    if starts[first] == 0 and token.info not in ("", "0", "1"):
                        at = text.find(token.info)
                        yield Part(at, at + len(token.info), token.info)
                case "list_item_close":
                    items.pop()
                case "tr_open":
                    cells, row, cursor = [], first, starts[first]
                case "thead_open":
                    header = []
                case "tr_close" if role == "td_open":
                    yield from _row(text, header, cells)
                case "fence":
                    closed = last - first > 1 and lines[last - 1].strip(" \t>").startswith(token.markup)
                    if not closed and not whole:
                        self.position, self._fence, self._searched = starts[first], token.markup, end
                    elif is_json(text, body := min(end, starts[first + 1])):
                        yield from json_parts(text, body, min(end, starts[last]))[0]
                case "inline" if role == "th_open":
                    header.append(token.content[:LONGEST_LABEL])
                case "inline" if role == "td_open":
                    cell = token.content.replace("|", "\\|")
                    found = max(cursor, text.find(cell, cursor, starts[row + 1]))
                    cells.append((found, cursor := found + len(cell)))
                case "inline":
                    for number, content in enumerate(token.content.split("\n"), first):
                        start = starts[number] + max(0, lines[number].rfind(content := content.strip()))
                        for part in _prose(text, start, start + len(content)):
                            if role == "heading_open":
                                part.role = "heading"
                            elif items:
                                part.role, part.subject = "item", items[-2] if len(items) > 1 else ""
                                items[-1] = items[-1] or part.text[:LONGEST_LABEL]
                            yield part
                case "heading_open" | "paragraph_open" | "th_open" | "td_open":
                    role = token.type


def _prose(text: str, start: int, end: int) -> list[Part]:
    piece = text[start:end]
    return [Part(start + first, start + last, piece[first:last]) for first, last in sentences(piece)]


def _row(text: str, header: list[str], cells: list[Range]) -> Iterator[Part]:
    """The parts of a table row.

    The first cell is the others' subject, and is included in the second's range.
    """
    filled = [(label, cell) for label, cell in zip(header, cells, strict=False) if cell[0] < cell[1]]
    subject, start = "", None
    if len(filled) > 1:
        _, (start, end) = filled.pop(0)
        subject = text[start:end][:LONGEST_LABEL]
    for label, (first, last) in filled:
        yield Part(first if start is None else start, last, text[first:last], "cell", subject, label)
        start = None
