"""The verdict that clients receive. Keys may be added, never changed."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, structs

from .reprompt.report import RepromptReport
from .verify.report import EvidenceReport

Action = Literal["flag", "warn", "block"]
Category = Literal["person", "location", "number", "time", "other"]
Reason = Literal["empty", "tool_call", "refusal", "not_factual", "no_logprobs", "bad_logprobs", "error"]

COULD_NOT_CHECK: frozenset[Reason] = frozenset({"no_logprobs", "bad_logprobs", "error"})
"""The other reasons mean that there was nothing to check."""


class Features(Struct, frozen=True, gc=False):
    """The four features of the token-probability paper."""

    mtp: float
    avgtp: float
    mdvtp: float
    mmdvp: float


class Span(Struct, frozen=True, gc=False):
    start: int
    end: int
    text: str | None
    """Null where the text is withheld or was not stored."""
    score: float
    category: Category


class Verdict(Struct, kw_only=True):
    flagged: bool | None = None
    score: float | None = None
    """The probability that the answer is wrong."""
    threshold: float
    calibrated: bool = False
    reason: Reason | None = None
    """Why there is no score."""
    action: Action = "flag"
    detector: str
    features: Features | None = None
    spans: list[Span] = []
    note: str | None = None
    """A caveat about the score, such as a language that the detector was not fitted on."""
    released: int | None = None
    """For a blocked answer, how many of its characters the client received."""
    reprompt: RepromptReport | None = None
    evidence: EvidenceReport | None = None

    @property
    def outcome(self) -> Literal["flagged", "clear", "unscored"]:
        if self.flagged is None:
            return "unscored"
        return "flagged" if self.flagged else "clear"

    def shift(self, offset: int) -> None:
        """Make the offsets count in a text in which the answer starts at `offset`."""

        def shifted(ranges: list[Any]) -> list[Any]:
            return [
                structs.replace(each, start=each.start + offset, end=each.end + offset) for each in ranges
            ]

        self.spans = shifted(self.spans)
        if self.evidence:
            self.evidence = structs.replace(self.evidence, sentences=shifted(self.evidence.sentences))


def riskiest(verdicts: Sequence[Verdict]) -> Verdict:
    """Unknown is not safe: what could not be checked ranks below a flag and above a clear answer."""

    def risk(verdict: Verdict) -> tuple[bool, bool, float]:
        score = -1 if verdict.score is None else verdict.score
        return bool(verdict.flagged), verdict.reason in COULD_NOT_CHECK, score

    return verdicts[0] if len(verdicts) == 1 else max(verdicts, key=risk)
