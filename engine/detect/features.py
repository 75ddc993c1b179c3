"""Token probabilities, and the four features of the token-probability paper."""

import math
from collections.abc import Sequence
from operator import sub

from ..answer import Token
from ..verdict import Features

# Rounding puts a certain token a hair above zero. Logits lie far above it.
_ROUNDING = 1e-3
_SUSPICIOUS_RUN = 16


class Probabilities:
    """For each token so far: its own probability, and the highest at its position."""

    __slots__ = ("_possible", "best", "logprobs", "own")

    def __init__(self, tokens: Sequence[Token] = ()) -> None:
        self.logprobs: list[float] = []
        self.own: list[float] = []
        self.best: list[float] = []
        self._possible = True
        """False once a value was NaN or above zero."""
        self.catch_up(tokens)

    def catch_up(self, tokens: Sequence[Token]) -> None:
        fresh = tokens[len(self.logprobs) :]
        if not fresh or not self._possible:
            return
        logprobs = [token.logprob for token in fresh]
        highest = max(logprobs)
        if highest > _ROUNDING or math.isnan(sum(logprobs)):
            self._possible = False
            return
        if highest > 0:
            logprobs = [min(logprob, 0.0) for logprob in logprobs]
        own = list(map(math.exp, logprobs))
        self.logprobs += logprobs
        self.own += own
        # Nothing can outrank a token that holds half of the probability.
        self.best += [p if p >= 0.5 else _best(fresh[i], p) for i, p in enumerate(own)]

    @property
    def usable(self) -> bool:
        """Some servers report 0.0 throughout when they have no real values."""
        count = len(self.logprobs)
        return self._possible and count > 0 and (count < _SUSPICIOUS_RUN or any(self.logprobs))

    def features(self, first: int = 0, last: int | None = None) -> Features:
        """An API never lists the least likely token, so its probability counts as 0 in `mmdvp`."""
        own, best = self.own[first:last], self.best[first:last]
        return Features(min(own), sum(own) / len(own), max(map(sub, best, own)), min(best))


def four_features(tokens: Sequence[Token]) -> Features:
    return Probabilities(tokens).features()


def _best(token: Token, own: float) -> float:
    highest = token.logprob
    for alternative in token.alternatives:
        if highest < alternative.logprob <= 0:
            highest = alternative.logprob
    return own if highest == token.logprob else math.exp(highest)
