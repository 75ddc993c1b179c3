"""Says what kind of thing a few words name, from their shape and their neighbours."""

import re
from collections.abc import Set
from pathlib import Path

from ..text import NUMBER_WORDS
from ..text import words as words_of
from ..verdict import Category


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_PLACES = frozenset(Path(__file__).with_name("places.txt").read_text(encoding="utf-8").lower().splitlines())
_TIME_WORDS = word_set(
    """century centuries bc bce ad ce noon midnight spring summer autumn winter january february march april
    may june july august september october november december monday tuesday wednesday thursday friday
    saturday sunday"""
)
_NUMBER_WORDS = word_set(
    """first second third fourth fifth sixth seventh eighth ninth tenth hundred thousand million billion
    trillion dozen half"""
).union(NUMBER_WORDS)
_PLACE_WORDS = word_set(
    """avenue bay beach canal canyon cape city coast county desert falls fort gulf island islands isle kingdom
    lake mount mountain mountains mt ocean park peninsula port province republic river road san santa sea
    square strait street valley"""
)
_TITLES = word_set(
    """admiral captain chancellor dame doctor dr duke emperor empress general king lady lord minister miss mr
    mrs ms pope president prince princess professor queen saint senator sir"""
)
_THING_WORDS = word_set(
    """academy act airlines army association award bank battle church club college company corporation council
    cup day festival games group inc institute league museum party prize records school society treaty union
    university war"""
)
_PLACE_BEFORE = word_set("in at near from across")
_PLACE_ASKED = word_set("where city country capital state town island river continent county village")
_PERSON_ASKED = word_set("who whom whose")
_DATE = re.compile(r"(?:1\d|20)\d\d(?:s|[-–]\d+)?|\d\d?:\d\d(?::\d\d)?|\d{1,4}[/-]\d\d?[/-]\d{1,4}|\d0s")
_NEAR = 24


def categorise(text: str, start: int, end: int, asked: Set[str] = frozenset()) -> Category:
    """Whether `text[start:end]` names a person, a location, a number or a time.

    `asked` holds the words of the question, in lower case.
    """
    written = text[start:end]
    words = words_of(written)
    if not words:
        return "other"
    before = "".join(words_of(text[max(0, start - _NEAR) : start])[-1:])
    if words[0][0].isdigit() or _NUMBER_WORDS.issuperset(words):
        after = words_of(text[end : end + _NEAR])[:1]
        dated = _DATE.fullmatch(written) or not _TIME_WORDS.isdisjoint([before, *words, *after])
        return "time" if dated and not ("many" in asked and words[0].isdigit()) else "number"
    if words[0] in _TIME_WORDS and (len(words) == 1 or words[1][0].isdigit()):
        return "time"
    is_acronym = len(written) > 1 and written.isalpha() and written.isupper() and words[0] not in _PLACES
    if is_acronym or not written[0].isupper():
        return "other"
    return _kind_of_name(words, before, asked, quoted=text[start - 1 : start] in ('"', "“") and start > 1)


def _kind_of_name(words: list[str], before: str, asked: Set[str], quoted: bool) -> Category:
    if words[0] in _TITLES or before in _TITLES:
        return "person"
    if " ".join(words) in _PLACES or words[0] in _PLACE_WORDS or words[-1] in _PLACE_WORDS:
        return "location"
    if not _THING_WORDS.isdisjoint(words):
        return "other"
    if before in _PLACE_BEFORE and not quoted:
        return "location"
    if before == "by" or (before != "the" and not _PERSON_ASKED.isdisjoint(asked)):
        return "person"
    if not _PLACE_ASKED.isdisjoint(asked):
        return "location"
    return "person" if 2 <= len(words) <= 3 and before != "the" and not quoted else "other"
