"""Cuts a conversation into the windows that the checker reads. No text is changed or left out.

A cut falls between records, rows, paragraphs or sentences. A piece that starts in the middle of something
repeats its header, such as a table's first row, so that it can be read alone.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct, structs

from ..prompt import Origin

Role = Literal["system", "user", "assistant", "call", "tool", "document"]

WINDOW_BYTES = 1000
"""The size of a window in UTF-8 bytes, which track the number of tokens in any script."""
HEADER_CHARACTERS = 120

_JSON_START = re.compile(r"""\s*(?:\{\s*["']|\[\s*[{\["'])""")
_JSON_MARK = re.compile(r""""(?:[^"\\\n]|\\.){0,4000}+"|'(?:[^'\\\n]|\\.){0,4000}+'|[\[\]{},]""")
_BREAKS = [
    re.compile(pattern)
    for pattern in (r"\n\s*\n(?=[#<\[-])|\n(?=#|\[\d)", r"\n\s*\n", r"\n", r"[.!?।] |[。！？]", r"[ ,，、]")
]
"""The places where prose may be cut, best first."""
_HEADING = re.compile(r"^#{1,6} .*", re.MULTILINE)


class Piece(Struct, frozen=True):
    """A message or a passage, or a part of one."""

    role: Role
    text: str
    source: str = ""
    origin: Origin | None = None
    """None for what is shown but is no evidence, such as an earlier answer."""
    header: str = ""
    """What is needed to read this piece alone, such as its heading or the tool call that it answers."""


Window = tuple[Piece, ...]


def windows_of(pieces: Iterable[Piece]) -> list[Window]:
    """Cut pieces into windows.

    Short pieces share a window, so that a tool's result is read beside its call.
    """
    windows: list[list[Piece]] = []
    room = 0
    for whole in pieces:
        for piece in _cut(whole):
            size = len(piece.text.encode()) + 20
            if size > room:
                windows.append([])
                room = WINDOW_BYTES
            elif piece.role == "tool" and windows[-1][-1].role == "call":
                piece = structs.replace(piece, header="")
            windows[-1].append(piece)
            room -= size
    return [tuple(window) for window in windows]


def _cut(piece: Piece) -> Iterator[Piece]:
    text = piece.text
    structure = _Records(text) if _JSON_START.match(text) else _Prose(text)
    start, header = 0, ""
    while True:
        end, next_header = fitting_end(text, start, WINDOW_BYTES), ""
        if end < len(text):
            end, next_header = structure.cut(start, end)
        headers = filter(None, (piece.header[:HEADER_CHARACTERS], header))
        yield structs.replace(piece, text=text[start:end], header=" ".join(headers))
        if end == len(text):
            return
        start, header = end, next_header


def fitting_end(text: str, start: int, size: int) -> int:
    """The end of the longest text from `start` that fits into `size` bytes of UTF-8."""
    fitting = text[start : start + size].encode(errors="replace")[:size]
    return start + len(fitting.decode(errors="ignore"))


def best_break(text: str, start: int, end: int) -> int:
    """The best place to cut prose, in the last two thirds of `text[start:end]`."""
    for pattern in _BREAKS:
        if found := [match.end() for match in pattern.finditer(text, start + (end - start) // 3, end)]:
            return found[-1]
    return end


class _Prose:
    """Cuts text. The header of the next piece is the last heading, and the first line of a cut block."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._heading = ""
        self._block_start = 0

    def cut(self, start: int, limit: int) -> tuple[int, str]:
        text = self._text
        end = best_break(text, start, limit)
        for heading in _HEADING.finditer(text, start, end):
            self._heading = heading[0][:HEADER_CHARACTERS]
        blank_line = text.rfind("\n\n", start, end)
        if blank_line >= 0:
            self._block_start = blank_line + 2
        if text.startswith("#", end):
            return end, ""
        block = text[self._block_start : min(end, self._block_start + 2 * HEADER_CHARACTERS)]
        first_line = block.removeprefix(self._heading).lstrip().partition("\n")[0][:HEADER_CHARACTERS]
        return end, " ".join(filter(None, (self._heading, first_line)))


class _Records:
    """Cuts JSON at the least nested comma. The header is how each enclosing record or list begins."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._commas = self._scan()
        self._ahead: list[tuple[int, int, list[int]]] = []

    def cut(self, start: int, limit: int) -> tuple[int, str]:
        while not self._ahead or self._ahead[-1][0] <= limit:
            self._ahead.append(next(self._commas, (len(self._text) + 1, 0, [])))
        self._ahead = [comma for comma in self._ahead if comma[0] > start + (limit - start) // 3]
        if len(self._ahead) > 1:
            end, _, openings = min(reversed(self._ahead[:-1]), key=lambda comma: comma[1])
        else:
            end, openings = best_break(self._text, start, limit), self._ahead[0][2]
        beginnings = (self._beginning(opening) for opening in openings if opening < end)
        return end, " ".join(beginnings)

    def _beginning(self, opening: int) -> str:
        """A list's key, or a record's key and first field."""
        key = self._text[max(0, opening - 30) : opening].rpartition(",")[2].strip()
        if self._text[opening] == "[":
            return f"{key} ["
        first_field = self._text[opening : opening + HEADER_CHARACTERS // 2].partition(",")[0]
        return f"{key} {first_field.partition('[')[0]}"

    def _scan(self) -> Iterator[tuple[int, int, list[int]]]:
        """Each comma's end, its depth, and where the three innermost brackets around it open."""
        openings: list[int] = []
        for mark in _JSON_MARK.finditer(self._text):
            if mark[0] in "[{":
                openings.append(mark.start())
            elif mark[0] in "]}":
                del openings[-1:]
            elif mark[0] == ",":
                yield mark.end(), len(openings), openings[-3:]
