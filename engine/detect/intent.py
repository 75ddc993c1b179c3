"""Tells requests for facts from greetings, fiction, code, rewording and advice.

Checking is the default. A request is let off only if one of its clauses is of a free kind and none
asks for a fact, so adding words to a factual question never lets it off.
"""

import re
from enum import Enum

from . import phrases
from .request import Request
from .words import words_of

_LONGEST = 1500
_QUOTED = re.compile(r"```.*?(?:```|$)|\"[^\"\n]*\"|“[^”\n]*”|(?<!\w)['‘][^'’\n]+['’](?!\w)", re.DOTALL)
_CLAUSE_END = re.compile(
    r"(?<=[.!?;:])(?<!\b\w\.)(?<!\b[mds][rt]\.)\s+|\n+|\s[-–—]+\s"
    r"|(?:,|,? and| then| but| also) (?=(?:then |also |just |please )?"
    r"(?:(?:who|what|which|when|where|how)(?:'s| is| was| are| were| did| does| do| many| much| year| \w+ed)\b"
    r"|(?:tell|give) (?:me|the|their|its)\b|(?:state|name|list|explain) (?:the|why|wh|how|all)))"
)


class Kind(Enum):
    FACT = "asks for a fact"
    FREE = "asks for something that is neither true nor false"
    REWORD = "asks for other words for the text that follows"
    CHAT = "small talk"
    OTHER = "none of these"


def seeks_facts(request: Request) -> bool:
    """A follow-up such as "another one" is whatever the request before it was."""
    if _is_plain_question(request):
        return True
    verdict = _judge(request.text)
    if verdict is None and request.follows_up:
        verdict = next((found for text in request.earlier if (found := _judge(text)) is not None), None)
    return verdict is not False


def asserts_fact(text: str, start: int, end: int) -> bool:
    """Whether a sentence reads like an encyclopedia. Those are checked whatever was requested."""
    return phrases.ASSERTION.search(text, start, min(end, start + _LONGEST)) is not None


def _is_plain_question(request: Request) -> bool:
    """Most factual questions are settled here, without a search."""
    words = request.words
    if len(words) < 4 or words[1] in ("to", "a", "an") or not phrases.NOT_PLAIN.isdisjoint(words):
        return False
    if words[0] in phrases.ASKING or words[:3] == ["tell", "me", "about"]:
        return True
    return request.text.endswith("?") and ":" not in request.text and not phrases.ASKING.isdisjoint(words)


def _judge(text: str) -> bool | None:
    """Whether the text seeks facts. None if it gives no sign either way."""
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]}\n{text[-_LONGEST // 2 :]}"
    plain = text.lower().replace("’", "'")
    kinds = _kinds(_QUOTED.sub(" … ", plain))
    if Kind.FACT in kinds:
        return True
    if Kind.REWORD in kinds or phrases.SOURCE_CODE.search(text):
        return False
    if Kind.FREE in kinds:
        return any(Kind.FACT in _kinds(quoted[1:-1]) for quoted in _QUOTED.findall(plain) if "?" in quoted)
    if Kind.CHAT in kinds:
        return kinds[-1] is Kind.OTHER and not phrases.PERSONAL.search(plain)
    return None


def _kinds(text: str) -> list[Kind]:
    kinds: list[Kind] = []
    material = False
    for clause in filter(words_of, _CLAUSE_END.split(text)):
        # What follows "Rewrite this:" is no request, even if it is a question.
        if not material or "answer" in clause:
            kinds.append(_kind(clause, kinds))
            material = material or (kinds[-1] is Kind.REWORD and clause.endswith(":"))
    return kinds


def _kind(clause: str, before: list[Kind]) -> Kind:
    core = phrases.PREAMBLE.sub("", clause, count=1).rstrip(" .!:;,)")
    greets = len(words_of(core)) <= (core != clause.rstrip(" .!:;,)") and not core.endswith("?"))
    if greets or phrases.SMALL_TALK.fullmatch(core.rstrip("?")):
        return Kind.CHAT
    if phrases.WANTS_TRUTH.search(core):
        return Kind.FACT
    if phrases.REWORDING.match(core):
        return Kind.REWORD
    if phrases.ADVICE.search(core) or phrases.CODING.search(core):
        return Kind.FREE
    if phrases.QUESTION.match(core):
        return Kind.FREE if Kind.FREE in before and phrases.ABOUT_THAT.search(core) else Kind.FACT
    if phrases.FICTION.search(core):
        return Kind.FREE
    if phrases.FACT_REQUEST.match(core) or (core.endswith("?") and phrases.LATE_QUESTION.search(core)):
        return Kind.FACT
    return Kind.CHAT if phrases.PERSONAL.search(core) else Kind.OTHER
