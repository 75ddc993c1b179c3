"""The English word lists that several stages share."""

from pathlib import Path


def word_list(words: str) -> list[str]:
    return words.split()


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


STOP_WORDS = word_set(
    """a about above after again against all also am an and any are as at be because been before being
    below between both but by can could did do does doing down during each few for from further had has
    have having he her here hers herself him himself his how i if in into is it it's its itself just may
    me might more most must my myself of off on once only onto or other our ours out over own same shall
    she should so some such than that that's the their theirs them themselves then there these they this
    those through to too under until up upon us very was we were what when where which while who whom
    whose why will with within would you your yours"""
)
QUESTION_WORDS = word_set("who whom whose what which when where why how")

MONTHS = word_list("january february march april may june july august september october november december")
DAYS = word_list("monday tuesday wednesday thursday friday saturday sunday")

_COUNTS = word_list(
    """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen"""
)
_TENS = word_list("twenty thirty forty fifty sixty seventy eighty ninety")
_RANKS = word_list("first second third fourth fifth sixth seventh eighth ninth tenth")
NUMBER_VALUES = {
    **{word: value for value, word in enumerate(_COUNTS)},
    **{word: 10 * tens for tens, word in enumerate(_TENS, 2)},
    **{word: rank for rank, word in enumerate(_RANKS, 1)},
}
NUMBER_WORDS = word_set("hundred thousand million billion trillion dozen half").union(NUMBER_VALUES)

_IRREGULAR = map(str.split, Path(__file__).with_name("irregular.txt").read_text().splitlines())
BASE_FORMS = {form: base for base, *forms in _IRREGULAR for form in forms}
"""Of irregular verbs and plurals, which no stemmer finds."""
