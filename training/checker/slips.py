"""Data augmentation that makes a wrong answer from a right one by altering one of its numbers.

The talks hold too few such errors to teach the checker how far to trust the exact check of figures.
"""

import random
import re

from ...engine.verify.figures import figures
from .examples import CONTRADICTED, SUPPORTED, Labelled, SpanLabel

_SWAPS = {"million": "billion", "billion": "million", "thousand": "million", "am": "pm", "pm": "am"}
_SWAPPABLE = re.compile(rf"(?<![a-z])(?:{'|'.join(_SWAPS)})\b")


def with_slip(answer: Labelled, rng: random.Random) -> Labelled | None:
    """Return the answer with one supported number altered and labelled contradicted, or None if it has none.

    Citation marks and list numbers are never chosen.
    """
    text = answer.text
    candidates = [
        (start, end)
        for start, end, *_ in figures(text)
        if text[start].isascii() and text[start].isdigit() and text[start - 1 : start] not in "[\n"
        if [label.classes for label in answer.labels if label.start <= start < label.end][-1] == SUPPORTED
    ]
    if not candidates:
        return None
    # Take the longer of two random candidates, since amounts matter more than counts.
    start, end = max(rng.choices(candidates, k=2), key=lambda place: place[1] - place[0])
    slipped = _slipped(text[start:end], rng)
    growth = len(slipped) - (end - start)
    labels = [
        label._replace(
            start=label.start + growth * (label.start >= end), end=label.end + growth * (label.end >= end)
        )
        for label in answer.labels
        if not (start < label.start < end or start < label.end < end)
    ]
    slip = SpanLabel(start, end + growth, CONTRADICTED)
    return answer._replace(text=text[:start] + slipped + text[end:], labels=[*labels, slip])


def _slipped(figure: str, rng: random.Random) -> str:
    """Alter a number: swap its magnitude word or am/pm, scale it by 1,000, or change one digit."""
    if _SWAPPABLE.search(figure) and rng.random() < 0.7:
        return _SWAPPABLE.sub(lambda word: _SWAPS[word[0]], figure)
    if re.fullmatch(r"\d+,000", figure) and rng.random() < 0.5:
        return figure.removesuffix(",000")
    if re.fullmatch(r"[1-9]\.\d\d?", figure) and rng.random() < 0.4:
        return figure.replace(".", ",").ljust(5, "0")
    if re.fullmatch(r"[1-9]\d\d?", figure) and rng.random() < 0.12:
        return f"{figure},000"
    place = rng.choice([digit.start() for digit in re.finditer("[0-9]", figure)][:3])
    return figure[:place] + rng.choice("123456789".replace(figure[place], "")) + figure[place + 1 :]
