"""Cuts a document's text into the passages that are indexed."""

import re
from collections.abc import Iterator
from itertools import pairwise

from ..engine.text import sentence_ends

PASSAGE_CHARACTERS = 1000
HEADING_CHARACTERS = 200

_PARAGRAPH_BREAK = re.compile(r"\n[^\S\n]*\n")


def cut(text: str) -> Iterator[str]:
    """Cut a document into passages, at a paragraph if possible, else at a line, else at a sentence.

    A short paragraph, such as a heading or a lead-in, stays with what follows.
    """
    held = ""
    for paragraph in filter(None, map(str.strip, _PARAGRAPH_BREAK.split(text))):
        for piece in _pieces(paragraph + "\n\n"):
            if len(held) + len(piece) > PASSAGE_CHARACTERS and len(held) > HEADING_CHARACTERS:
                yield held.strip()
                held = ""
            held += piece
        if len(held) > HEADING_CHARACTERS:
            yield held.strip()
            held = ""
    if held.strip():
        yield held.strip()


def _pieces(paragraph: str) -> Iterator[str]:
    """The lines of a paragraph. A line that is too long is cut into sentences, and those at spaces."""
    for line in paragraph.splitlines(keepends=True):
        ends = sentence_ends(line) if len(line) > PASSAGE_CHARACTERS else []
        for start, end in pairwise((0, *ends, len(line))):
            while end - start > PASSAGE_CHARACTERS:
                limit = start + PASSAGE_CHARACTERS
                stop = line.rfind(" ", start + 1, limit) + 1 or limit
                yield line[start:stop]
                start = stop
            yield line[start:end]
