"""Tells requests for facts from greetings, fiction, code, rewording and advice.

Rules are exact but miss new wordings, and word weights are the reverse, so both have a say. One clause
that asks for a fact is enough: no amount of other wording lets a question go unchecked.
"""

import re
from enum import Enum, auto

from ..english import QUESTION_WORDS, word_set
from ..language import is_foreign
from .clauses import Clause, Kind, read_clauses
from .phrases import any_of, phrase
from .request import Request
from .wording import log_odds
from .words import words_of

_LONGEST = 1500
_LONGEST_FOLLOW_UP = 5
_FEWEST_WORDS = 4

# All in log-odds that a request is factual. The first kind that a request has gives its evidence.
_EVIDENCE = {Kind.REWORDING: -4.0, Kind.FREE: -3.0, Kind.OTHER: 0.5, Kind.QUESTION: 0.0, Kind.CHAT: -4.0}
_UNSURE_FROM = -2.5
_QUESTION_STANDS_FROM = -2.5

_ASKING = QUESTION_WORDS | word_set("explain describe define list name")
_NOT_PLAIN = word_set(
    """i my we our you your yourself u should would could might good best way ways some fun nice cool wrong
    up going life everything someone beginner python javascript things goes ideas tips advice imaginary
    fictional fantasy haunted magical flowery poet funny silly"""
)
"""A question without any of these words is neither advice, small talk nor fiction."""

_ASSERTION = phrase("assertion")
_SOURCE_CODE = re.compile(any_of("source_code"))
_CONTINUES = re.compile(
    r"\W*(?:now |ok |thanks\W+)?(?:yes|another|one more|more|again|go on|continue|next)\b", re.I
)
_NAME_OR_NUMBER = re.compile(r"[a-z,] [\"“*]*(?:[A-Z][a-z]|\d)|^\W*(?:[A-Z\d]\w*+[ .]*+){1,3}$")


class Intent(Enum):
    FACTUAL = auto()
    UNSURE = auto()
    FREE = auto()

    def covers(self, text: str, start: int, end: int) -> bool:
        """Whether to check a sentence of the answer. One that reads like an encyclopedia always is."""
        if self is Intent.FACTUAL:
            return True
        sentence = text[start : min(end, start + _LONGEST)]
        return bool(
            _ASSERTION.search(sentence) or (self is Intent.UNSURE and _NAME_OR_NUMBER.search(sentence))
        )


def read_intent(request: Request) -> Intent:
    """A follow-up such as "another one" is whatever the request before it was."""
    if request.follows_up and len(request.words) <= _LONGEST_FOLLOW_UP and _CONTINUES.match(request.text):
        earlier = next((text for text in request.earlier if not _CONTINUES.match(text)), "")
        if _judge(earlier, words_of(earlier)) is Intent.FACTUAL:
            return Intent.FACTUAL
        return Intent.FACTUAL if _asks_for_fact(read_clauses(request.text)) else Intent.FREE
    intent = _judge(request.text, request.words)
    return Intent.UNSURE if intent is Intent.FREE and request.may_hide_question else intent


def _judge(text: str, words: list[str]) -> Intent:
    if _is_plain_question(text, words) or not words or is_foreign(words):
        return Intent.FACTUAL
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]}\n{text[-_LONGEST // 2 :]}"
    clauses = read_clauses(text)
    if _asks_for_fact(clauses):
        return Intent.FACTUAL
    kinds = {clause.kind for clause in clauses} | ({Kind.FREE} if _SOURCE_CODE.search(text) else set())
    instruction = next((clause.text for clause in clauses if clause.kind is Kind.REWORDING), text)
    evidence = next((value for kind, value in _EVIDENCE.items() if kind in kinds), 0.0)
    odds = log_odds(instruction) + evidence
    # The weights of a word or two are too little to go on.
    if odds >= 0 or (len(words) < _FEWEST_WORDS and Kind.QUESTION in kinds):
        return Intent.FACTUAL
    unclear = len(words) < _FEWEST_WORDS and kinds == {Kind.OTHER}
    return Intent.UNSURE if unclear or odds >= _UNSURE_FROM else Intent.FREE


def _asks_for_fact(clauses: list[Clause]) -> bool:
    return any(kind is Kind.TRUTH or (kind is Kind.QUESTION and _stands(text)) for text, kind in clauses)


def _stands(question: str) -> bool:
    """Only strong evidence from its words overrules the form of a question."""
    return _is_plain_question(question, words_of(question)) or log_odds(question) >= _QUESTION_STANDS_FROM


def _is_plain_question(text: str, words: list[str]) -> bool:
    """Most factual questions are settled here, without a search."""
    if len(words) < _FEWEST_WORDS or words[1] in ("to", "a", "an", "if") or not _NOT_PLAIN.isdisjoint(words):
        return False
    if words[0] in _ASKING or words[:3] == ["tell", "me", "about"]:
        return True
    return text.endswith("?") and ":" not in text and not _ASKING.isdisjoint(words)
