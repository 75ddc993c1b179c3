"""Cuts an answer into the pieces that are scored apart: sentences, or the values of JSON."""

import re

from ..text import sentence_ends

_JSON_START = re.compile(r"""\s*(?:```(?:json)?\s*)?(?:\{\s*["}]|\[\s*["{\[])""")
_JSON_SCALAR = re.compile(r'"((?:[^"\\]|\\.)*+)(?:"(\s*:)?|\\?\Z)|-?\d[\d.eE+-]*|true|false|null', re.DOTALL)
_MARKUP = re.compile(r"\s*(?:```\w*\s*$|(?:1|(?<=\s)\d{1,3})[.)]\s+(?=\S))?")
_THINKING, _THOUGHT = "<think>", "</think>"


def is_json(text: str, start: int, structured: bool) -> bool:
    """A grammar may also force a bare label, which is read as prose."""
    if structured and text[start : start + 64].lstrip().startswith(("{", "[")):
        return True
    return _JSON_START.match(text, start) is not None


def json_values(text: str, start: int) -> list[tuple[int, int]]:
    """Keys and punctuation are forced by the schema, so their certainty means nothing."""
    ranges = []
    for match in _JSON_SCALAR.finditer(text, start):
        if match[1] is None:
            ranges.append(match.span())
        elif not match[2]:
            first = match.start(1)
            ends = [first + end for end in sentence_ends(match[1])] + [match.end(1)]
            ranges += zip([first, *ends], ends, strict=False)
    return ranges


def after_markup(text: str, start: int, end: int) -> int:
    """Where a sentence begins, past a code fence or a list number. An opening "8." is an answer."""
    match = _MARKUP.match(text, start, end)
    return match.end() if match else start


def inline_reasoning_end(text: str) -> int | None:
    """Without a reasoning parser, thinking opens the text. None while it has not been closed."""
    if not text[:32].lstrip().startswith(_THINKING):
        return 0
    end = text.find(_THOUGHT)
    return end + len(_THOUGHT) if end >= 0 else None
