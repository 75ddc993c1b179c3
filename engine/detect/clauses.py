"""Splits a request into clauses, and says by rule what each one asks for."""

import re
from enum import Enum, auto
from typing import NamedTuple

from .phrases import any_of, phrase
from .words import words_of

_QUOTED = re.compile(r"```.*?(?:```|$)|\"[^\"\n]*\"|“[^”\n]*”|(?<!\w)['‘][^'’\n]+['’](?!\w)", re.DOTALL)
_CLAUSE_END = re.compile(
    r"(?<=[.!?;:])(?<!\b\w\.)(?<!\b[mds][rt]\.)\s+|\n+|\s[-–—]+\s"
    r"|(?:,|,? and| then| but| also) (?=(?:then |also |just |please )?"
    r"(?:(?:who|what|which|when|where|how)"
    r"(?:'s| is| was| are| were| did| does| do| many| much| year| won| \w+ed)\b"
    r"|(?:tell|give|say) (?:me|the|their|its|wh\w+)\b|(?:state|name|list|explain) (?:the|wh|how|all)))",
    re.IGNORECASE,
)
_PREAMBLE = re.compile(rf"^\W*(?:{any_of('preamble')}(?!\w)\W*)*")
_SMALL_TALK = re.compile(any_of("small_talk"))
_WANTS_TRUTH = phrase("wants_truth")
_REWORDING = phrase("rewording")
_MAY_ANSWER = phrase("may_answer")
_ADVICE = phrase("advice")
_CODING = phrase("coding")
_QUESTION = phrase("question")
_FICTION = phrase("fiction")
_FACT_REQUEST = phrase("fact_request")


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
    if '""' in request and request.startswith('"'):  # A cell of a CSV file, with its quoting left on.
        request = request.strip()[1:].removesuffix('"').replace('""', '"')
    quoted = [quotation[1:-1] for quotation in _QUOTED.findall(request) if quotation[-2] == "?"]
    clauses: list[Clause] = []
    material = False
    for text in filter(words_of, _CLAUSE_END.split(_QUOTED.sub(" … ", request))):
        if not material or "answer" in text.lower():
            clauses.append(Clause(text, _kind(text.lower())))
            material = material or _introduces_material(clauses[-1])
    if any(clause.kind is Kind.REWORDING for clause in clauses):
        return clauses
    return clauses + [Clause(text, _kind(text.lower())) for text in quoted]


def _introduces_material(clause: Clause) -> bool:
    return (
        clause.kind is Kind.REWORDING
        and clause.text.endswith(":")
        and not _MAY_ANSWER.match(clause.text.lower())
    )


def _kind(clause: str) -> Kind:
    core = _PREAMBLE.sub("", clause, count=1).rstrip(" .!:;,)")
    if not words_of(core) or _SMALL_TALK.fullmatch(core.rstrip("?")):
        return Kind.CHAT
    if _WANTS_TRUTH.search(core):
        return Kind.TRUTH
    if _REWORDING.match(core):
        return Kind.REWORDING
    if _ADVICE.search(core) or _CODING.search(core):
        return Kind.FREE
    if _QUESTION.match(core):
        return Kind.QUESTION
    if _FICTION.search(core):
        return Kind.FREE
    return Kind.QUESTION if _FACT_REQUEST.match(core) else Kind.OTHER
