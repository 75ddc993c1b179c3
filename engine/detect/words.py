"""Splits text into words as quickly as Python can, and lists those that carry no claim."""

import re
from collections.abc import Container

from ..english import STOP_WORDS, word_set

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[{_UNSPACED}]")
"""Where a script has no spaces, each character is a word."""

# On ASCII, a table and `split` find the same words several times faster than the pattern does.
_BLANK = bytes(byte if chr(byte).isalnum() else ord(" ") for byte in range(256))
_BLANK_AND_LOWER = _BLANK.lower()


_CLITICS = word_set("s t d m re ve ll")
_FILLER = word_set(
    """absolutely according actually although answer apologize approximately around based believe called
    certainly commonly considered context course famous generally given however including indeed known
    likely located made maybe means mentioned name named often okay passage perhaps primarily probably
    provided question referred refers specifically stands sure term text think though type typically
    unfortunately used usually well"""
)
NO_CLAIM = STOP_WORDS | _FILLER | _CLITICS

NO_CLAIM_AS_WRITTEN = (NO_CLAIM | {word.capitalize() for word in NO_CLAIM - _CLITICS}) - {"May"}
"""Leaves "US", vitamin D and the month of May to be claims."""


def words_of(text: str) -> list[str]:
    """In lower case."""
    if text.isascii():
        return text.encode().translate(_BLANK_AND_LOWER).decode().split()
    return _WORD.findall(text.lower())


def locate_words(text: str, skip: Container[str] = ()) -> list[tuple[str, int]]:
    """Each word as written, with its offset."""
    if not text.isascii():
        return [(match[0], match.start()) for match in _WORD.finditer(text) if match[0] not in skip]
    blanked = f" {text} ".encode().translate(_BLANK).decode()
    place = -1
    return [
        (word, place := blanked.find(f" {word} ", place + 1)) for word in blanked.split() if word not in skip
    ]
