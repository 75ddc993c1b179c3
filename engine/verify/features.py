"""The numbers that describe how well the evidence bears a claim out."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, pairwise

from .hours import hours_differ
from .matching import Match, keys_of
from .terms import NEGATION, Term
from .weights import Genre

Features = dict[str, float]

SHORT_ANSWER = 2
"""Claims."""

_ASKS_NUMBER = re.compile(r"\b(?:how (?:many|much|long|old)|what (?:year|percent\w*|century)|^when)\b", re.I)
_OPPOSITE = re.compile(r"(?:un(?!i|der)|non|anti|dis(?!c|t))|(?:least|less|last|low|small|few)(?:e[rs]t?)?$")
_ASKS_NAME = re.compile(r"^(?:who|whom|whose|where)\b", re.I)


def describe(matches: Iterable[Match], filler: Mapping[str, int]) -> list[Features]:
    """One row for each claim of an answer. `filler` counts how often sound answers add each word."""
    rows = [_words(match, filler) | _facts(match) | _question(match, filler) for match in matches]
    shared = {
        "claims": math.log(len(rows)),
        "answer_novelty": sum(row["novel_share"] for row in rows) / len(rows),
    }
    return [row | shared | {"place": place / len(rows)} for place, row in enumerate(rows)]


def genre_of(matches: Sequence[Match]) -> Genre:
    if len(matches) <= SHORT_ANSWER:
        return "reply" if matches[0].claim.question else "statement"
    return "record" if matches[0].evidence.switches else "prose"


def _words(match: Match, filler: Mapping[str, int]) -> Features:
    own, size = match.claim.terms, max(len(match.claim.terms), 1)
    novelty = _novelty(match.unseen, filler)
    runs = [len(list(run)) for unseen, run in groupby(own, lambda term: term in match.unseen) if unseen]
    seen = [term for term in own if term not in match.unseen]
    pairs = [(first.key, second.key) in match.evidence.pairs for first, second in pairwise(own)]
    return {
        "terms": math.log(size),
        "unseen_share": len(match.unseen) / size,
        "novel": math.log1p(novelty),
        "novel_share": novelty / size,
        "unseen_run": math.log1p(max(runs, default=0)),
        "scattered": 1 - match.share_in(match.near_keys, seen),
        "beyond_nearest": 1 - match.share_in(match.near[0].keys if match.near else (), seen),
        "new_pairs": math.log1p(pairs.count(False)),
        "new_pair_share": pairs.count(False) / max(len(pairs), 1),
        "swapped": math.log1p(match.swapped(own)),
        "disorder": match.disorder(own),
        "lead_in": match.claim.text.endswith(":"),
    }


def _facts(match: Match) -> Features:
    values = [line.switch.value for _, line in match.switches if line.switch]
    stated = {term.key for term in match.near[0].terms if term.kind == "number"} if match.near else set()
    return {
        "unseen_names": _count(match.unseen, "name"),
        "unseen_numbers": _count(match.unseen, "number"),
        "unseen_digits": any(match.claim.text[term.start].isdigit() for term in match.unseen),
        "hours_differ": bool(match.near)
        and any(hours_differ(match.claim.text, line.text) for line in match.near),
        "misplaced_names": _count(match.misplaced, "name"),
        "misplaced_numbers": _count(match.misplaced, "number"),
        "numbers": _count(match.claim.terms, "number"),
        "numbers_left_out": math.log1p(len(stated - match.keys)) if stated & match.keys else 0,
        "replaced": bool(match.replaced),
        "negation_added": _negates(match.claim.statement) and not _negates(match.premise),
        "negation_dropped": bool(match.near)
        and _negates(match.near[0].text)
        and not _negates(match.claim.statement),
        "field_unknown": None in values,
        "field_opposed": any(value is not None for value in values),
    }


def _question(match: Match, filler: Mapping[str, int]) -> Features:
    """Whether the evidence speaks of what was asked, and gives this as the answer."""
    question, asked = match.claim.question, keys_of(match.asked)
    reply = match.reply
    lines = [line for line in match.near if line.keys & keys_of(reply)] or match.near
    home = max(lines, key=lambda line: match.share_in(line.keys, reply), default=None)
    beside = match.share_in(home.keys if home else (), match.asked)
    best = match.evidence.nearest(asked)[:1]
    missing = [term for term in match.asked if not match.evidence.has(term)]
    kinds = {term.kind for term in reply}
    row = {
        "asked": 1,
        "bare": match.claim.bare,
        "question_unseen": math.log1p(len(missing)),
        "question_novel": math.log1p(_novelty(missing, filler)),
        "question_swapped": math.log1p(match.swapped(match.asked)),
        "question_disorder": match.disorder(match.asked),
        "question_numbers_apart": any(
            t.kind == "number" and t.key not in match.near_keys for t in match.asked
        ),
        "question_opposite": any(_OPPOSITE.match(term.key) for term in missing),
        "question_inverted": bool(home) and _negates(home.text) and not _negates(question),
        "question_unseen_share": len(missing) / max(len(asked), 1),
        "question_facts_unseen": any(term.kind != "word" for term in missing),
        "question_facts_apart": any(t.kind != "word" and t.key not in match.near_keys for t in match.asked),
        "question_apart": 1 - beside,
        "question_elsewhere": match.share_in(best[0].keys, match.asked) - beside if best else 0,
        "question_negated": _negates(question) and not (home and _negates(home.text)),
        "reply_empty": not reply,
        "reply_unseen": sum(term in match.unseen for term in reply) / max(len(reply), 1),
        "reply_distance": math.log(_distance(home.terms if home else (), keys_of(reply), asked)),
        "reply_kind": bool(_ASKS_NUMBER.search(question) and "number" not in kinds)
        or bool(_ASKS_NAME.search(question) and "name" not in kinds),
    }
    return row if question else dict.fromkeys(row, 0.0)


def _novelty(unseen: Sequence[Term], filler: Mapping[str, int]) -> float:
    return sum(1 / (1 + filler.get(key, 0) / 2) for key in sorted(keys_of(unseen)))


def _distance(line: Sequence[Term], reply: frozenset[str], asked: frozenset[str]) -> int:
    """In terms, from the reply to the nearest word of the question."""
    first, second = ([i for i, term in enumerate(line) if term.key in keys] for keys in (reply, asked))
    return min((max(abs(i - j), 1) for i in first for j in second), default=12)


def _count(found: Sequence[Term], kind: str) -> float:
    return math.log1p(len({term.key for term in found if term.kind == kind}))


def _negates(text: str) -> bool:
    return NEGATION.search(text) is not None
