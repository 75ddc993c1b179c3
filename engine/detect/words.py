"""The words that carry no claim."""

import re

from ..text import STOP_WORDS

_IDEOGRAPHS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"

WORD = re.compile(
    rf"([A-Za-z]+(?![^\W_])|\d+(?:[.,:/]\d+)+|[^\W_{_IDEOGRAPHS}]+|[{_IDEOGRAPHS}])"
    r"(?:['’](?:[stdm]|re|ve|ll)\b)?"
)
"""Group 1 is the word without its clitic. Where a script has no spaces, a character is a word."""


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_FILLER = word_set(
    """absolutely according actually although answer apologize approximately around based believe called
    certainly commonly considered context course famous generally given however including indeed known
    likely located made maybe means mentioned name named often okay passage perhaps primarily probably
    provided question referred refers specifically stands sure term text think though type typically
    unfortunately used usually well"""
)

NO_CLAIM = STOP_WORDS | _FILLER

_SPACES = str.maketrans(dict.fromkeys("!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~", " "))
_JOINED_NUMBER = re.compile(r"\d[.,:/]\d")


def words_of(text: str) -> list[str]:
    """The words in lower case. Plain text takes a path that is several times quicker than `WORD`."""
    if text.isascii() and not _JOINED_NUMBER.search(text):
        return text.lower().translate(_SPACES).split()
    return WORD.findall(text.lower())
