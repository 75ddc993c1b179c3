"""The fitted numbers that turn features into probabilities. `benchmarks/evidence/fit.py` writes them."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from ..odds import logit, sigmoid

Genre = Literal["reply", "statement", "prose", "record"]
"""A short answer to a question; a short answer to none; a longer answer; one written from JSON."""
Method = Literal["entailment", "words"]


class Scale(Struct, frozen=True):
    """Scores the claims of one genre. A risk is the probability of being unsupported."""

    weights: dict[str, float]
    bias: float
    independence: float = 1.0
    """How far claims other than the riskiest add to the answer's risk. Mistakes come together."""
    doubt: float = 0.5
    """The risk from which a claim is no longer labelled as supported."""
    threshold: float = 0.5
    """For an answer that is scored on evidence alone."""

    def claim_risk(self, features: Mapping[str, float]) -> float:
        return sigmoid(sum((weight * features[name] for name, weight in self.weights.items()), self.bias))

    def answer_risk(self, risks: Sequence[float]) -> float:
        *others, worst = sorted(risks)
        return 1 - (1 - worst) * math.prod(1 - risk for risk in others) ** self.independence


class Join(Struct, frozen=True):
    """Joins the evidence's risk with the logprob score."""

    evidence: float
    logprobs: float
    bias: float
    threshold: float = 0.5

    def score(self, risk: float, logprob_score: float) -> float:
        return sigmoid(self.evidence * logit(risk) + self.logprobs * logit(logprob_score) + self.bias)


class Weights(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    entailment_model: str
    detector: str
    """The joins were fitted on this detector's scores."""
    scales: dict[Method, dict[Genre, Scale]]
    joins: dict[Method, Join]
    filler: dict[str, int]
    """For words such as "overall" and "mentions": to how many documents a sound answer added them."""


@cache
def shipped_weights() -> Weights:
    return msgspec.json.decode(Path(__file__).with_name("weights.json").read_bytes(), type=Weights)
