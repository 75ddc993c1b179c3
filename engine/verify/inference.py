"""What the entailment model is asked about each claim."""

import math
from collections.abc import Iterator, Sequence

from ..entailment import Entailment, Inference
from .claims import with_question
from .deadline import until
from .features import Features, genre_of
from .matching import Match, keys_of
from .weights import logit

FEATURES = ("entailment", "contradiction", "reply_entailment", "reply_contradiction")
REPLY_TERMS = 4
PAIRS_BETWEEN_DEADLINES = 8

_UNRELATED = Inference(0.0, 1.0, 0.0)


def entailment_features(
    entailment: Entailment, matches: Sequence[Match], expires: float = math.inf
) -> list[Features]:
    pairs = [match.pair for match in matches]
    if genre_of(matches) == "reply":
        pairs.append(_reply_pair(matches[0]))
    odds = [(logit(each.entailment), logit(each.contradiction)) for each in infer(entailment, pairs, expires)]
    replies = [odds.pop() if len(odds) > len(matches) else (0.0, 0.0)] + [(0.0, 0.0)] * (len(matches) - 1)
    return [
        dict(zip(FEATURES, (*own, *reply), strict=True)) for own, reply in zip(odds, replies, strict=True)
    ]


def infer(
    entailment: Entailment, pairs: Sequence[tuple[str, str]], expires: float = math.inf
) -> Iterator[Inference]:
    for start in until(expires, range(0, len(pairs), PAIRS_BETWEEN_DEADLINES)):
        batch = pairs[start : start + PAIRS_BETWEEN_DEADLINES]
        results = iter(entailment([pair for pair in batch if pair[0]]))
        yield from (next(results) if premise else _UNRELATED for premise, _ in batch)


def _reply_pair(match: Match) -> tuple[str, str]:
    """The question with only the answer's new words in it. A true sentence can miss the question."""
    claim, asked = match.claim, keys_of(match.asked)
    new = [claim.text[term.start : term.end] for term in claim.terms if term.key not in asked]
    reply = " ".join(new[:REPLY_TERMS]) or ("something" if claim.terms else claim.text)
    return match.near[0].text if match.near else "", with_question(reply, claim.question)
