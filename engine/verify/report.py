"""What the verdict says about evidence."""

from typing import Literal, Self

from msgspec import Struct, structs

from ..prompt import Origin, Passage

Label = Literal["support", "refute", "not_enough_info"]
Skipped = Literal[
    "not_doubtful",
    "not_sampled",
    "nothing_to_check",
    "no_evidence",
    "not_installed",
    "source_failed",
    "deadline",
    "overloaded",
    "error",
]


class SentenceCheck(Struct, kw_only=True):
    """The result of the check against evidence for one sentence or JSON field."""

    start: int
    end: int
    path: str | None = None
    """The JSON path, as in a span."""
    text: str | None
    label: Label
    support: float
    """From 0 to 1: how well the evidence supports this sentence."""
    quote: str | None = None
    """The evidence nearest to the sentence. Null if none is near."""
    source: str | None = None
    origin: Origin | None = None
    explanation: str | None = None
    """The judge's reason, in one line."""


class EvidenceReport(Struct, kw_only=True):
    label: Label | None = None
    support: float | None = None
    """From 0 to 1: how well the evidence supports the whole answer."""
    sentences: list[SentenceCheck] = []
    relevant: bool | None = None
    """Always null, except in old records. The checker flags an answer that is beside the question."""
    origins: list[Origin] = []
    """Where the passages that were read came from."""
    reason: Skipped | None = None
    """Why the check gave no result."""
    note: str | None = None
    """A caveat, such as the name of a source that failed. It quotes nothing."""
    repaired: bool = False
    """The answer replaces a flagged one, and was written after the model was shown the evidence."""
    citations: list[Passage] = []
    """Of the passages that were shown, those that a repaired answer rests on."""

    def without_text(self) -> Self:
        """A copy that quotes neither answer nor evidence, for storing and for blocked answers.

        Sources go too: a URL or a file name can give the topic away.
        """
        bare = [
            structs.replace(check, text=None, quote=None, source=None, explanation=None, path=None)
            for check in self.sentences
        ]
        return structs.replace(self, sentences=bare, citations=[])
