"""A linear model over a request's words: the log-odds that it asks for facts."""

import re
from functools import cache
from itertools import repeat
from pathlib import Path

import msgspec

from .words import words_of

_OPENING = 240
_NAME = re.compile(r"[a-z,] [A-Z][a-z]")


def features(text: str) -> tuple[list[str], float, list[str]]:
    """The words and pairs of words, the factor on their weights, and the marks that count in full."""
    words = words_of(text[:_OPENING])
    terms = words + [f"{first} {second}" for first, second in zip(["^", *words], words, strict=False)]
    marks = [
        "^",
        "^1 " + "".join(words[:1]),
        "^2 " + " ".join(words[:2]),
        "$?" if text.endswith("?") else "$",
    ]
    if _NAME.search(text, 0, _OPENING):
        marks.append("$name")
    return terms, 2 / max(1, len(terms)) ** 0.5, marks


def log_odds(text: str) -> float:
    weight = _weights().get
    terms, factor, marks = features(text)
    return factor * sum(map(weight, terms, repeat(0.0))) + sum(map(weight, marks, repeat(0.0)))


@cache
def _weights() -> dict[str, float]:
    return msgspec.json.decode(Path(__file__).parent.joinpath("weights", "wording.json").read_bytes())[
        "weights"
    ]
