"""Decides whether an answer agrees with a gold answer."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

_WORD = re.compile(r"[^\W_]+")
_ARTICLES = frozenset({"a", "an", "the"})


def normalise(text: str) -> str:
    """Lower-case words without accents, articles or punctuation."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c))
    words = _WORD.findall(plain)
    return " ".join([word for word in words if word not in _ARTICLES] or words)


def is_right(answer: str, gold: Iterable[str]) -> bool:
    """Whether any gold answer appears in `answer` as whole words."""
    padded = f" {normalise(answer)} "
    return any(alias and f" {alias} " in padded for alias in map(normalise, gold))


def answers_question(answer: str, gold: Sequence[str], question: str) -> bool:
    """Like `is_right`, but an alias that the question holds earns nothing, or an echo would be right."""
    fresh = [alias for alias in gold if not is_right(question, [alias])]
    return is_right(answer, fresh or gold)
