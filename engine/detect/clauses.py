"""Splits a request into clauses, and says by rule what each one asks for."""

import re
from enum import Enum, auto
from typing import NamedTuple

from . import phrases
from .words import words_of

_QUOTED = re.compile(r"```.*?(?:```|$)|\"[^\"\n]*\"|“[^”\n]*”|(?<!\w)['‘][^'’\n]+['’](?!\w)", re.DOTALL)
_CLAUSE_END = re.compile(
    r"(?<=[.!?;:])(?<!\b\w\.)(?<!\b[mds][rt]\.)\s+|\n+|\s[-–—]+\s"
    r"|(?:,|,? and| then| but| also) (?=(?:then |also |just |please )?"
    r"(?:(?:who|what|which|when|where|how)(?:'s| is| was| are| were| did| does| do| many| much| year| won| \w+ed)\b"
    r"|(?:tell|give|say) (?:me|the|their|its|wh\w+)\b|(?:state|name|list|explain) (?:the|wh|how|all)))",
    re.IGNORECASE,
)


class Kind(Enum):
    TRUTH = auto()
    """It names a fact, or insists on accuracy, whatever form it wants."""
    QUESTION = auto()
    """It has the form of a question or of a request for information."""
    REWORDING = auto()
    FREE = auto()
    """Fiction, code or advice."""
    CHAT = auto()
    OTHER = auto()


class Clause(NamedTuple):
    text: str
    kind: Kind


def read_clauses(request: str) -> list[Clause]:
    """A quotation counts only if it is a question, and text that is given for rewording never does."""
    request = request.replace("’", "'")
    quoted = [quotation[1:-1] for quotation in _QUOTED.findall(request) if quotation[-2] == "?"]
    clauses: list[Clause] = []
    material = False
    for text in filter(words_of, _CLAUSE_END.split(_QUOTED.sub(" … ", request))):
        if not material or "answer" in text.lower():
            clauses.append(Clause(text, _kind(text.lower())))
            material = material or (clauses[-1].kind is Kind.REWORDING and text.endswith(":"))
    if any(clause.kind is Kind.REWORDING for clause in clauses):
        return clauses
    return clauses + [Clause(text, _kind(text.lower())) for text in quoted]


def _kind(clause: str) -> Kind:
    core = phrases.PREAMBLE.sub("", clause, count=1).rstrip(" .!:;,)")
    if not words_of(core) or phrases.SMALL_TALK.fullmatch(core.rstrip("?")):
        return Kind.CHAT
    if phrases.WANTS_TRUTH.search(core):
        return Kind.TRUTH
    if phrases.REWORDING.match(core):
        return Kind.REWORDING
    if phrases.ADVICE.search(core) or phrases.CODING.search(core):
        return Kind.FREE
    if phrases.QUESTION.match(core):
        return Kind.QUESTION
    if phrases.FICTION.search(core):
        return Kind.FREE
    if phrases.FACT_REQUEST.match(core) or (core.endswith("?") and phrases.LATE_QUESTION.search(core)):
        return Kind.QUESTION
    return Kind.OTHER
