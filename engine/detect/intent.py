"""Tells requests for facts from greetings, fiction, code, rewording and advice.

Rules are exact but miss new wordings, and word weights are the reverse, so both have a say. One clause
that asks for a fact is enough: no amount of other wording lets a question go unchecked.
"""

import re
from enum import Enum, auto

from . import phrases
from .clauses import Clause, Kind, read_clauses
from .language import is_foreign
from .request import Request
from .wording import log_odds
from .words import words_of

_LONGEST = 1500
_LONGEST_FOLLOW_UP = 5

# All in log-odds that a request is factual. The first kind that a request has gives its evidence.
_EVIDENCE = {Kind.REWORDING: -4.0, Kind.FREE: -2.0, Kind.OTHER: 0.5, Kind.QUESTION: 0.0, Kind.CHAT: -4.0}
_UNSURE_FROM = -2.5
_QUESTION_STANDS_FROM = -2.5

_CONTINUES = re.compile(
    r"\W*(?:now |ok |thanks\W+)?(?:another|one more|more|again|go on|continue|next)\b", re.I
)
_NAME_OR_NUMBER = re.compile(r"[a-z,] [\"“*]*(?:[A-Z][a-z]|\d)|^\W*(?:[A-Z\d]\w*[ .]*){1,3}$")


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
            phrases.ASSERTION.search(sentence) or (self is Intent.UNSURE and _NAME_OR_NUMBER.search(sentence))
        )


def read_intent(request: Request) -> Intent:
    """A follow-up such as "another one" is whatever the request before it was."""
    if request.follows_up and len(request.words) <= _LONGEST_FOLLOW_UP and _CONTINUES.match(request.text):
        earlier = next((text for text in request.earlier if not _CONTINUES.match(text)), "")
        if _judge(earlier, words_of(earlier)) is Intent.FACTUAL:
            return Intent.FACTUAL
        return Intent.FACTUAL if _asks_for_fact(read_clauses(request.text)) else Intent.FREE
    return _judge(request.text, request.words)


def _judge(text: str, words: list[str]) -> Intent:
    if _is_plain_question(text, words) or not words or is_foreign(words):
        return Intent.FACTUAL
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]}\n{text[-_LONGEST // 2 :]}"
    clauses = read_clauses(text)
    if _asks_for_fact(clauses):
        return Intent.FACTUAL
    kinds = {clause.kind for clause in clauses} | ({Kind.FREE} if phrases.SOURCE_CODE.search(text) else set())
    instruction = next((clause.text for clause in clauses if clause.kind is Kind.REWORDING), text)
    odds = log_odds(instruction) + next(
        (evidence for kind, evidence in _EVIDENCE.items() if kind in kinds), 0.0
    )
    if odds >= 0:
        return Intent.FACTUAL
    return Intent.UNSURE if odds >= _UNSURE_FROM else Intent.FREE


def _asks_for_fact(clauses: list[Clause]) -> bool:
    return any(
        kind is Kind.TRUTH
        or (
            kind is Kind.QUESTION
            and (_is_plain_question(text, words_of(text)) or log_odds(text) >= _QUESTION_STANDS_FROM)
        )
        for text, kind in clauses
    )


def _is_plain_question(text: str, words: list[str]) -> bool:
    """Most factual questions are settled here, without a search."""
    if len(words) < 4 or words[1] in ("to", "a", "an", "if") or not phrases.NOT_PLAIN.isdisjoint(words):
        return False
    if words[0] in phrases.ASKING or words[:3] == ["tell", "me", "about"]:
        return True
    return text.endswith("?") and ":" not in text and not phrases.ASKING.isdisjoint(words)
