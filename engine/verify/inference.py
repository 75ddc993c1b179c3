"""What the entailment model is asked about each claim."""

import math
from collections.abc import Iterator, Sequence

from ..entailment import Entailment, Inference
from ..odds import logit
from .claims import with_question
from .deadline import until
from .features import Features, genre_of
from .matching import Match

FEATURES = ("entailment", "contradiction", "reply_entailment", "reply_contradiction", "clash")
REPLY_TERMS = 4
PAIRS_BETWEEN_DEADLINES = 8

_UNRELATED = Inference(0.0, 1.0, 0.0)


def entailment_features(
    entailment: Entailment, matches: Sequence[Match], expires: float = math.inf
) -> list[Features]:
    pairs = [match.pair for match in matches]
    if genre_of(matches) == "reply":
        pairs.append(_reply_pair(matches[0]) if matches[0].claim.terms else pairs[0])
    odds = [(logit(each.entailment), logit(each.contradiction)) for each in infer(entailment, pairs, expires)]
    replies = [odds.pop() if len(odds) > len(matches) else (0.0, 0.0)] + [(0.0, 0.0)] * (len(matches) - 1)
    clashes = (max(own[1], 0) * match.on_topic for own, match in zip(odds, matches, strict=False))
    rows = zip(odds, replies, clashes, strict=True)
    return [dict(zip(FEATURES, (*own, *reply, clash), strict=True)) for own, reply, clash in rows]


def infer(
    entailment: Entailment, pairs: Sequence[tuple[str, str]], expires: float = math.inf
) -> Iterator[Inference]:
    for start in until(expires, range(0, len(pairs), PAIRS_BETWEEN_DEADLINES)):
        batch = pairs[start : start + PAIRS_BETWEEN_DEADLINES]
        results = iter(entailment([pair for pair in batch if pair[0]]))
        yield from (next(results) if premise else _UNRELATED for premise, _ in batch)


def _reply_pair(match: Match) -> tuple[str, str]:
    """The question with only the answer's new words in it. A true sentence can miss the question."""
    claim = match.claim
    new = [claim.text[term.start : term.end] for term in match.reply]
    reply = " ".join(new[:REPLY_TERMS]) or "something"
    return match.near[0].text if match.near else "", with_question(reply, claim.question)
