"""What the verdict says about evidence."""

from typing import Literal, Self

from msgspec import Struct, structs

Label = Literal["support", "refute", "not_enough_info"]


class SentenceCheck(Struct):
    start: int
    end: int
    label: Label


class EvidenceReport(Struct, kw_only=True):
    label: Label | None = None
    support: float | None = None
    """The probability that the whole answer is supported."""
    sentences: list[SentenceCheck] = []
    reason: str | None = None
    """Why the check did not run, or ran on less than it should have."""

    def without_text(self) -> Self:
        """A copy that quotes neither answer nor evidence, for storing and for blocked answers."""
        return structs.replace(self, sentences=[])
