"""What an answer asserts, one sentence at a time."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..text import sentences
from .records import key_words
from .terms import Term, terms

BARE_TERMS = 8
LONGEST_CLAIM = 600
"""Characters. A longer sentence is checked in parts."""

WH_WORD = re.compile(r"\b(?:how (?:many|much)|what|which|who|whom|whose|when|where|why|how)\b", re.I)
_FRONTED = re.compile(
    r"(?P<asked>.*?)\s+(?:do|does|did)\s+(?P<rest>.+)"
    r"|(?:when|where|why|how)\s+(?:is|are|was|were)\s+(?P<subject>.+)",
    re.I | re.S,
)
_AUXILIARY = "is|are|was|were|has|have|had|do|does|did|can|will"
_VERB = re.compile(rf"\w (?:{_AUXILIARY})\b")
_POLAR = re.compile(rf"(?P<verb>{_AUXILIARY}) (?P<rest>[^?]+)\??", re.I)
_PREDICATE = re.compile(r" (?:an?|the|both|in|on|at|from|[a-z]+(?:ed|ing|lt|orn))\b| \S+\Z")
_OPTIONS = re.compile(r"(?<=\w)[,:] [^,:]{1,80},? or [^,]{1,80}\Z")
_YES_OR_NO = re.compile(r"\W*(yes|no)\W*", re.I)
_CODE = re.compile(r"```(?P<json>json\b)?(?P<body>.*?)(?:```|\Z)", re.S)
_PART = re.compile(rf"\S.{{0,{LONGEST_CLAIM - 1}}}(?!\S)|\S{{{LONGEST_CLAIM}}}", re.S)
_JSON_KEY = re.compile(r'"([\w -]{1,64})"(?=\s*:)')
_FURNITURE = re.compile(
    r"^\W*(?:step )?\d{1,2}[.):](?!\d)|\[\d+\]|\b(?:passage|source|document)s? \d+(?:(?:,| and|, and) \d+)*"
    r"|&\w{2,6};|\b(?:in|within) \d+ words|^\W*(?:yes|no|sure|certainly)[,.!]",
    re.I,
)
_NO_ANSWER = re.compile(
    r"\b(?:unable to (?:answer|provide|determine|find)|I (?:do not|don['’]t) (?:know|have)"
    r"|I (?:cannot|can['’]t|could not|couldn['’]t) (?:answer|find|determine|say|provide)"
    r"|(?:passages?|context|text|documents?) (?:provided |given )?do(?:es)?(?: not|n['’]t) "
    r"(?:mention|say|state|provide|specify|contain)|let me know|I hope (?:this|that) helps)",
    re.I,
)


class Claim(NamedTuple):
    start: int
    end: int
    text: str
    terms: list[Term]
    """Their offsets are into `text`."""
    statement: str
    """What the entailment model reads: the sentence, joined with its question if it cannot stand alone."""
    question: str
    """Empty but for the sentence that answers it."""
    bare: bool
    denies: bool = False
    """It is a plain "No", so it says that `statement` is false."""


def claims(answer: str, question: str) -> list[Claim]:
    """Code, questions, admissions of ignorance and courtesies assert nothing."""
    found: list[Claim] = []
    for start, end in _ranges(answer):
        text = answer[start:end]
        if text.endswith("?") or _NO_ANSWER.search(text):
            continue
        if claim := _claim(start, end, text, "" if found or text.endswith(":") else question):
            found.append(claim)
    return found


def _claim(start: int, end: int, text: str, question: str) -> Claim | None:
    if polar := _POLAR.fullmatch(question):
        if reply := _YES_OR_NO.fullmatch(text):
            return Claim(start, end, text, [], _affirmed(polar), question, True, reply[1].lower() == "no")
        # What the question suggests may be false, and the sentence may be saying so.
        question = question if " or " in question else ""
    own = terms(_FURNITURE.sub(_blank, _JSON_KEY.sub(_blank, text)))
    bare = bool(question) and _is_bare(text, own, question)
    statement = with_question(text, question) if bare else _plain(text)
    return Claim(start, end, text, own, statement, question, bare) if own else None


def _affirmed(polar: re.Match[str]) -> str:
    """ "Is the tower in Rome?" gives "the tower is in Rome."."""
    verb, rest = polar["verb"].lower(), polar["rest"]
    predicate = _PREDICATE.search(rest)
    if verb in ("do", "does", "did") or predicate is None:
        return f"{rest}."
    return f"{rest[: predicate.start()]} {verb}{rest[predicate.start() :]}."


def _ranges(answer: str) -> Iterator[tuple[int, int]]:
    for start, end in sentences(_CODE.sub(_blank_code, answer)):
        yield from (part.span() for part in _PART.finditer(answer, start, end))


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _blank_code(block: re.Match[str]) -> str:
    """JSON states facts, so only its fences go."""
    if not block["json"]:
        return _blank(block)
    return (" " * (block.start("body") - block.start()) + block["body"]).ljust(len(block[0]))


def _plain(text: str) -> str:
    named = _JSON_KEY.sub(lambda key: key_words(key[1]), text)
    return re.sub(r"[*`{}]|\(\s*\)", "", _FURNITURE.sub("", named)).strip(" ,:-")


def _is_bare(text: str, own: list[Term], question: str) -> bool:
    asked = {term.key for term in terms(question)}
    repeated = asked.intersection(term.key for term in own)
    return len(own) <= BARE_TERMS and len(repeated) * 2 < len(asked) and not _VERB.search(text)


def with_question(answer: str, question: str) -> str:
    """Rough grammar is enough: "When did it sink?" and "1912" give "it sink: 1912."."""
    reply, question = _plain(answer).rstrip("."), _OPTIONS.sub("", question).rstrip("? ")
    asking = WH_WORD.search(question)
    if asking is None:
        return f"{question}: {reply}."
    if asking.start() < 10 and (fronted := _FRONTED.fullmatch(question)):
        return f"{fronted['rest'] or fronted['subject']}: {reply}."
    return f"{question[: asking.start()]}{reply}{question[asking.end() :]}."
