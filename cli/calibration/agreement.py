"""Labels an answer without a gold one: a model that knows a fact gives it again when sampled."""

from collections.abc import Sequence

from ...engine.grading import normalise
from ...engine.text import STOP_WORDS

TEMPERATURE = 0.7


def disagreement(question: str, answer: str, samples: Sequence[str]) -> float:
    """From 0, where every sample repeats the answer's claim, to 1, where none does."""
    claim = _claim(question, answer)
    shares = [len(claim & _words(sample)) / len(claim) for sample in samples]
    return 1 - sum(shares) / len(shares)


def _claim(question: str, answer: str) -> set[str]:
    fresh = _words(answer) - STOP_WORDS - _words(question)
    return fresh or _words(answer) or {""}


def _words(text: str) -> set[str]:
    return set(normalise(text).split())
