"""What the self-check, the paraphrase gate and published checkers need from an entailment model."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from .errors import ComeAgainError

DEFAULT_MODEL = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
MULTILINGUAL_MODEL = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli"

_SUPPORTED = ("entail", "support", "consistent", "faithful", "factual", "grounded", "true", "yes")
_UNSUPPORTED = ("halluc", "un", "not", "inconsistent", "contradict")

Pair = tuple[str, str]
"""A premise and a hypothesis."""


class Inference(NamedTuple):
    """The probabilities that a premise entails a hypothesis, is neutral to it, or contradicts it."""

    entailment: float
    neutral: float
    contradiction: float


Entailment = Callable[[Sequence[Pair]], list[Inference]]


def inference_of(shares: Mapping[str, float]) -> Inference:
    """Map a classifier's label probabilities, given in label order, to an `Inference`.

    A model with fewer than three labels cannot report contradiction, which then counts as neutral.
    """
    shares = {label.lower(): share for label, share in shares.items()}
    if set(shares) == set(Inference._fields):
        return Inference(**shares)
    if len(shares) > 2:
        raise ComeAgainError(
            f"The model cannot check claims: its labels are {', '.join(shares)}. It needs "
            f"{', '.join(Inference._fields)}, or two labels of which one means supported."
        )
    named = (share for label, share in shares.items() if label.startswith(_SUPPORTED))
    negated = (1 - share for label, share in shares.items() if label.startswith(_UNSUPPORTED))
    support = next(named, next(negated, [*shares.values()][-1]))
    return Inference(support, 1 - support, 0.0)


class PairScores(Struct, frozen=True):
    """An entailment model's probabilities for one pair, with the output of its `LinearProbe`, if any."""

    entailment: float
    neutral: float
    contradiction: float
    doubt: float = 0.0
    """The head's log-odds that the premise does not support the hypothesis."""


class LinearProbe(Struct, frozen=True, omit_defaults=True):
    """A linear probe on the first token's hidden states in some layers of a frozen encoder.

    The last number in `pair` is the bias.
    """

    layers: list[int]
    pair: list[float]
