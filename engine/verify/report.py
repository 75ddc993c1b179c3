"""What the verdict says about evidence."""

from typing import Literal, Self

from msgspec import Struct, structs

Label = Literal["support", "refute", "not_enough_info"]
Skipped = Literal["not_doubtful", "nothing_to_check", "no_evidence", "source_failed", "deadline", "error"]


class Passage(Struct, frozen=True):
    text: str
    source: str
    """Such as `context 1`, `message 2 (tool)`, `manual.pdf, page 3` or a URL. Untrusted, like the text."""


class SentenceCheck(Struct, kw_only=True):
    start: int
    end: int
    text: str | None
    label: Label
    support: float
    """The probability that this sentence is supported."""
    quote: str | None = None
    """The evidence nearest to the sentence. Null if none is near."""
    source: str | None = None


class EvidenceReport(Struct, kw_only=True):
    label: Label | None = None
    support: float | None = None
    """The probability that the whole answer is supported."""
    sentences: list[SentenceCheck] = []
    reason: Skipped | None = None
    """Why the check gave no result."""
    note: str | None = None
    """A caveat, such as the name of a source that failed. It quotes nothing."""
    repaired: bool = False
    """The answer replaces a flagged one, and was written from retrieved passages."""
    citations: list[Passage] = []
    """The passages that a repaired answer rests on."""

    def without_text(self) -> Self:
        """A copy that quotes neither answer nor evidence, for storing and for blocked answers.

        Sources go too: a URL or a file name can give the topic away.
        """
        bare = [structs.replace(check, text=None, quote=None, source=None) for check in self.sentences]
        return structs.replace(self, sentences=bare, citations=[])
