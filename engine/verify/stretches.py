"""Cuts an answer into the stretches that the checker reads one at a time."""

from collections.abc import Iterator
from typing import NamedTuple

from .windows import best_break, fitting_end

STRETCH_BYTES = 1100
LEAD_CHARACTERS = 160


class StretchBounds(NamedTuple):
    """One stretch: `text[start:end]` is judged.

    The checker reads from `lead`, so that pronouns have context.
    """

    lead: int
    start: int
    end: int


def parts_of(text: str, start: int = 0) -> Iterator[StretchBounds]:
    """Cut `text[start:]` into stretches, between paragraphs or sentences where possible."""
    while start < len(text):
        end = fitting_end(text, start, STRETCH_BYTES)
        if end < len(text):
            end = best_break(text, start, end)
        yield StretchBounds(_lead(text, start), start, end)
        start = end


def _lead(text: str, start: int) -> int:
    earliest = start - LEAD_CHARACTERS
    if earliest <= 0:
        return 0
    breaks = (text.find(mark, earliest, start - LEAD_CHARACTERS // 4) for mark in ("\n", ". ", "。", " "))
    return next((place + 1 for place in breaks if place >= 0), earliest)
