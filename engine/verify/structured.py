"""Finds the passages in a message's XML tags, and in its lists of JSON or Python records."""

import html
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..text import Range, unescaped
from .blocks import LONGEST_NAME, SHORTEST_PASSAGE, SOURCE_WORDS, Block, Fields, block_of, is_identifying

_TAG = re.compile(r"<(/?)([A-Za-z][\w:-]{0,40}+)((?:\s[^<>]{0,1000}+)?)>")
_ATTRIBUTE = re.compile(r"""(?<![\w-])([\w-]{1,40}+)\s*=\s*(?:"([^"]*+)"|'([^']*+)'|([^\s"'/]++))""")
_PASSAGE_TAG = re.compile(rf"(?:\w+[_-])?(?:{SOURCE_WORDS}|result|reference|article|hit)(?:_?\d+)?", re.I)
_CONTENT = re.compile(r"(?:\w+_)?(?:contents?|context|text|body|snippet)", re.IGNORECASE)
_HTML_TAGS = """a b i p h1 h2 h3 h4 h5 h6 div span li ul ol td th tr table form nav main button select script
style""".split()  # noqa: SIM905

_JSON_START = re.compile(r"""\s*+(?:\{\s*+["']|\[\s*+\{)""")
_LIST_START = re.compile(r"""\[\s{0,40}+(?:\{\s{0,40}+["']|Document\()""")
_TOKEN = re.compile(
    r"""(?:"(?P<double>(?:[^"\\\n]|\\.)*+)"?|'(?P<single>(?:[^'\\\n]|\\.)*+)'?|(?P<bare>[\w.-]++))"""
    r"(?P<is_key>[ \t]*+[:=])?|(?P<opens>[\[{(])|(?P<closes>[\]})])"
)


def attributes_of(text: str) -> Iterator[tuple[str, Range]]:
    """The key of each attribute in a tag's text, and where its value stands."""
    for match in _ATTRIBUTE.finditer(text):
        yield match[1], match.span(match.lastindex or 0)


def elements_in(text: str) -> list[Block]:
    """Find passages in XML elements, such as `<source id="1">` or a `<document>` with a `<title>`.

    Where they nest, the innermost counts.
    """
    blocks: list[Block] = []
    children: list[tuple[int, str, str]] = []
    content: Range = (0, 0)
    opened: dict[str, list[re.Match[str]]] = {}
    for tag in _TAG.finditer(text):
        name = tag[2]
        if not tag[1]:
            opened.setdefault(name, []).append(tag)
            continue
        if not opened.get(name):
            continue
        opening = opened[name].pop()
        start, inside = opening.start(), (opening.end(), tag.start())
        fields = [(key, html.unescape(opening[3][a:b])) for key, (a, b) in attributes_of(opening[3])]
        is_named = any(is_identifying(key) for key, _ in fields) and name not in _HTML_TAGS
        is_short = inside[1] - inside[0] <= LONGEST_NAME and text.find("<", *inside) < 0
        if not is_named and is_identifying(name) and is_short:
            children.append((start, name, html.unescape(text[slice(*inside)])))
        elif not is_named and _CONTENT.fullmatch(name):
            content = inside
        elif (is_named or _PASSAGE_TAG.fullmatch(name)) and not (blocks and blocks[-1].end > start):
            own: Fields = []
            while children and children[-1][0] > start:
                own.append(children.pop()[1:])
            body = content if start < content[0] else inside
            blocks.append(block_of(start, tag.end(), body, [*fields, *reversed(own)]))
    return blocks if len(blocks) > 1 or any(block.ids or block.names for block in blocks) else []


class _Record(NamedTuple):
    """The range of a JSON record, and where its own values stand among all that were read."""

    start: int
    end: int
    values: slice


class _Open(NamedTuple):
    """A JSON bracket that is still open."""

    start: int
    is_list: bool
    values_before: int
    found_before: int
    records: list[_Record]
    """The records directly inside a list."""


def _records(text: str, position: int) -> tuple[list[Block], int]:
    """The records of the outermost lists in JSON or in Python literals, and where the data ends.

    It is parsed by hand, since no library gives offsets or reads JSON that was cut off.
    """
    values: list[tuple[str, int, int]] = []
    found: list[_Record] = []
    stack: list[_Open] = []
    key, end = "", len(text)
    for token in _TOKEN.finditer(text, position):
        if token["opens"]:
            stack.append(_Open(token.start(), token[0] == "[", len(values), len(found), []))
        elif token["closes"] and stack:
            closed = stack.pop()
            record = _Record(closed.start, token.end(), slice(closed.values_before, len(values)))
            # A list's records replace those found inside them, unless it has only one, which wraps them.
            if len(closed.records) > 1 or len(found) == closed.found_before:
                found[closed.found_before :] = closed.records
            if not stack:
                end = token.end()
                if not found and any(is_identifying(key) for key, *_ in values):
                    found = [record]
                break
            if stack[-1].is_list and not closed.is_list:
                stack[-1].records.append(record)
        elif not token["closes"]:
            group = next(name for name in ("double", "single", "bare") if token[name] is not None)
            if not token["is_key"] and token[group] not in ("None", "null"):
                values.append((key, *token.span(group)))
            key = token[group] if token["is_key"] else ""
    if stack and stack[0].records:
        found = stack[0].records
    return [_record(text, each.start, each.end, values[each.values]) for each in found], end


def _record(text: str, start: int, end: int, values: Sequence[tuple[str, int, int]]) -> Block:
    """The block for one JSON record. Its body is its longest value if that is prose, and else all of it."""
    key, first, last = max(values, key=lambda value: value[2] - value[1], default=("", start, start))
    body = (first, last) if last - first >= SHORTEST_PASSAGE or _CONTENT.fullmatch(key) else (start, end)
    fields = ((key, unescaped(text[a:b])) for key, a, b in values if is_identifying(key))
    return block_of(start, end, body, fields)


def leading_records(text: str) -> tuple[list[Block], bool]:
    """Find passages in a text that starts as JSON, and say whether they are a list and not a lone record."""
    records, end = _records(text, 0) if _JSON_START.match(text) else ([], 0)
    return records, bool(records) and records[0].end < end


def records_in_prose(text: str) -> list[Block]:
    """Find passages in the lists of records that stand amid prose."""
    blocks: list[Block] = []
    position = 0
    while opening := _LIST_START.search(text, position):
        found, position = _records(text, opening.start())
        blocks += found
    return blocks
