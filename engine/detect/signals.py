"""What the default detector measures in one statement."""

import math

from .claims import Claim, token_range
from .features import Probabilities
from .request import Request
from .statements import Statement
from ..answer import Answer

NAMES = (
    "mtp",
    "avgtp",
    "mdvtp",
    "mmdvp",
    "echo",
    "first",
    "least",
    "mean",
    "key first",
    "key least",
    "log least",
    "number",
    "passage",
)


def signals(
    statement: Statement, answer: Answer, probabilities: Probabilities, request: Request
) -> list[float]:
    first, last = token_range(answer, statement.start, statement.end)
    four = probabilities.features(first, last) if first < last else probabilities.features()
    claims: list[Claim] = statement.claims
    every = [math.exp(claim.logprob) for claim in claims if not statement.echo] or [0.5]
    key = [p for p, claim in zip(every, claims, strict=False) if claim.specific] or every
    return [
        four.mtp,
        four.avgtp,
        four.mdvtp,
        four.mmdvp,
        float(statement.echo),
        every[0],
        min(every),
        sum(every) / len(every),
        key[0],
        min(key),
        math.log(min(key)),
        float(any(claim.word[0].isdigit() for claim in claims)),
        float(request.has_passage),
    ]
