"""Decides which paraphrases may stand in for a question: coverage, then details, then entailment."""

import re
from collections.abc import Sequence

from ..entailment import Entailment
from ..text import WORD
from .details import keeps_details
from .report import Candidate, Rejection

MIN_EDITS = 3
MIN_ENTAILMENT = 0.5

_TO_STATEMENT = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"^(?:can|could|would|do) you (?:please )?(?:tell me|know|explain) (?:whether |if )?", ""),
        (r"^(?:please )?(?:tell me|explain) ", ""),
        (r"(?<=\.) (?:wh\w+|how)\b[^.]{0,40} (?:it|they|he|she|this|that)\?$", ""),
        (r" (?:is|was|are|were) (?:called |known as )?(?:what|who)\?$", ""),
        (r"^(?:name|identify|what (?:is|was|are|were) the names? of) ", ""),
        (r"^(?:what|who) (?:is|was|are|were) (?=the )", ""),
        (r"^(?:what|who) (the .+) (?:is|was|are|were)[?.]$", r"\1"),
        (r"\ba certain\b", "some"),
        (r"^(?:the person who|who)\b", "someone"),
        (r"^the (\w+(?: \w+){0,3}) (?:that|who|which)\b", r"some \1"),
        (r"^where\b", "somewhere"),
        (r"^when\b", "at some time"),
        (r"^(?:why|(?:what is )?the reason that)\b", "for some reason"),
        (r"\bhow (?:many|much)\b", "some number of"),
        (r"^what(?= (?:is|was|are|were|do|does|did)\b)|\bwhat(?=\?)", "something"),
        (r"(?:^|(?<=, )|(?<=\b(?:in|of|on|by|to|at|is|as) )|(?<=\bfor ))(?:which|what)\b", "some"),
        (r"(?:,? please)?[?.]*$", ""),
    )
]


def gate(question: str, paraphrases: Sequence[str], entail: Entailment) -> list[Candidate]:
    """A candidate for each distinct paraphrase. The model reads only those that the rules let through."""
    candidates = [
        Candidate(text=text, rejected=_screen(question, text)) for text in dict.fromkeys(paraphrases)
    ]
    screened = [candidate for candidate in candidates if not candidate.rejected]
    pairs = [(as_statement(question), as_statement(candidate.text or "")) for candidate in screened]
    inferences = entail([*pairs, *((second, first) for first, second in pairs)])
    for index, candidate in enumerate(screened):
        candidate.entailment = round(min(way.entailment for way in inferences[index :: len(pairs)]), 4)
        if candidate.entailment < MIN_ENTAILMENT:
            candidate.rejected = "not_entailed"
    return candidates


def _screen(question: str, paraphrase: str) -> Rejection | None:
    if not paraphrase or len(paraphrase) > 2 * len(question) + 40:
        return "not_a_rewording"
    if word_edits(question, paraphrase) < MIN_EDITS:
        return "too_close"
    return None if keeps_details(question, paraphrase) else "changed_detail"


def word_edits(first: str, second: str) -> int:
    """The edit distance in words."""
    words = WORD.findall(second.lower())
    row = list(range(len(words) + 1))
    for word in WORD.findall(first.lower()):
        above, row = row, [row[0] + 1]
        for i, other in enumerate(words):
            row.append(min(row[i] + 1, above[i + 1] + 1, above[i] + (word != other)))
    return row[-1]


def as_statement(question: str) -> str:
    """What a question takes for granted, since entailment models are trained on statements."""
    for pattern, replacement in _TO_STATEMENT:
        question = pattern.sub(replacement, question, count=1)
    return question[:1].upper() + question[1:] + "."
