"""The words of a text that carry its meaning, in a form that matches their other spellings."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

import Stemmer

from ..english import BASE_FORMS, MONTHS, NUMBER_VALUES, STOP_WORDS
from ..grading import normalise

Kind = Literal["word", "name", "number"]

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::\d\d)?|(?= ?[ap]\.?m\b))(?: ?(?P<half>[ap])\.?m\b|(?!\d))"
    r"|(?P<number>\d+(?:,\d{3})*(?:\.\d+)?)(?:st|nd|rd|th|s)?(?:\b|(?<=\d))"
    rf"|(?:[a-z]\.){{2,}}|[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+(?:['’][^\W\d_]+)*",
    re.IGNORECASE,
)
_ISO_MONTH = re.compile(r"\b\d{4}-(0[1-9]|1[0-2])-\d\d")
_LONG_NAME = re.compile(r"\b(?!The )[A-Z][a-z]+(?: (?:of |and |for )?[A-Z][a-z]+){1,5}")
NEGATION = re.compile(r"\b(?:no|not|never|none|neither|nor|cannot|without|lacks?|lacking)\b|n['’]t\b", re.I)

_PLAIN_FORMS = BASE_FORMS | {month[:3]: month for month in MONTHS} | {"sept": "september"}
_stem = Stemmer.Stemmer("english", 0).stemWord


class Term(NamedTuple):
    key: str
    kind: Kind
    start: int
    end: int


def terms(text: str) -> list[Term]:
    """Every number, and every word but stop words and negations."""
    found = []
    for place, match in enumerate(_TOKEN.finditer(text)):
        if match["hour"]:
            key, kind = _clock(match), "number"
        elif match["number"]:
            key, kind = _number(match["number"]), "number"
        else:
            key, kind = _word(match[0], place == 0)
        if key:
            found.append(Term(key, kind, *match.span()))
    return found


def spellings(text: str, found: Sequence[Term]) -> Iterator[str]:
    """The keys under which an answer may repeat what `text` says."""
    for term in found:
        yield term.key
        if term.key.endswith(("am", "pm")) and term.kind == "number":
            yield term.key[:-2]
        elif ":" in text[term.start : term.end]:
            yield from (term.key + "am", term.key + "pm")
    for first, second in pairwise(text.replace("-", " ").split()):
        if len(first) + len(second) <= 10 and first.isalpha():
            yield _word(first + second.rstrip(".,:;"), True)[0]
    for name in _LONG_NAME.findall(text):
        yield initials(name)
    for month in _ISO_MONTH.findall(text):
        yield _stem(MONTHS[int(month) - 1])


def initials(name: str) -> str:
    return _stem("".join(filter(str.isupper, name)).lower())


@lru_cache(maxsize=65536)
def _word(word: str, opens: bool) -> tuple[str, Kind]:
    word = word.replace(".", "")
    lower = word.casefold().replace("’", "'")
    if NEGATION.search(lower):
        return "", "word"
    lower = re.sub(r"'(?:s|re|ve|ll|d|m)$", "", lower)
    is_name = word[0].isupper() and (not opens or word[1:2].isupper())
    if lower in STOP_WORDS and not (is_name and word in ("May", "US", "WHO", "IT")):
        return "", "word"
    if lower in NUMBER_VALUES:
        return str(NUMBER_VALUES[lower]), "word" if lower in ("one", "first", "second") else "number"
    return _stem(normalise(_PLAIN_FORMS.get(lower, lower))), "name" if is_name else "word"


def _number(digits: str) -> str:
    whole, _, fraction = digits.replace(",", "").partition(".")
    return f"{whole.lstrip('0') or '0'}.{fraction.rstrip('0')}".rstrip(".")


def _clock(match: re.Match[str]) -> str:
    hour, minute = int(match["hour"]), int(match["minute"] or 0)
    half = (match["half"] or ("p" if hour > 12 else "a" if hour == 0 else "")).lower()
    return f"{hour % 12 or 12}{f':{minute}' if minute else ''}{half and half + 'm'}"
