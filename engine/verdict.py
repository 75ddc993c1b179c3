"""The verdict that clients receive. Keys may be added, never changed."""

from collections.abc import Iterable
from typing import Literal, Self

from msgspec import Struct, structs

from .prompt import Origin
from .reprompt.report import RepromptReport
from .verify.report import EvidenceReport

Action = Literal["flag", "warn", "block"]
Category = Literal["person", "location", "number", "time", "other"]
Kind = Literal["contradicted", "unsupported", "citation", "improbable"]
Check = Literal["logprobs", "self_check", "evidence", "judge"]
Outcome = Literal["flagged", "clear", "unscored"]
Reason = Literal[
    "empty", "tool_call", "refusal", "not_factual", "no_logprobs", "bad_logprobs", "unfinished", "error"
]
Stage = Literal["score", "self_check", "evidence", "judge"]


class Features(Struct, frozen=True, gc=False):
    """The four features of the token-probability paper."""

    mtp: float
    avgtp: float
    mdvtp: float
    mmdvp: float


class Span(Struct, frozen=True, gc=False, omit_defaults=True):
    """A range of the answer that is marked as doubtful or wrong."""

    start: int
    end: int
    text: str | None
    """Null where the text is withheld or was not stored."""
    score: float
    category: Category
    path: str | None = None
    """A JSON Pointer into a JSON answer. After `tool_calls/N`, it and the offsets are in the arguments."""
    kind: Kind | None = None
    """Why the words are marked. Unknown only in old records."""
    source: str | None = None
    """For a wrong citation, the chunk that should have been cited, if one has the words."""


class Unchecked(Struct, frozen=True):
    """A stage that should have run, and did not."""

    stage: Stage
    reason: str


class SelfCheckReport(Struct, kw_only=True):
    agreement: float | None = None
    """From 0 to 1: how far the model's other answers bear this one out."""
    answers: int = 0
    """How many other answers were compared."""
    reason: str | None = None
    """Why the check gave no result."""
    extra_calls: int = 0
    extra_tokens: int = 0


class JudgeReport(Struct, kw_only=True):
    doubt: float | None = None
    """From 0 to 1: the judge's belief that the answer is wrong, as corrected by its exam."""
    explanation: str | None = None
    """The judge's reason, in one line. It is asked for only if the judge doubts an answer that is flagged."""
    origins: list[Origin] = []
    """The origins of everything that the judge read."""
    reason: str | None = None
    """Why it gave no result."""
    extra_calls: int = 0
    extra_tokens: int = 0


class Verdict(Struct, kw_only=True, frozen=True):
    """What the checks found about one answer, and whether it is flagged."""

    flagged: bool | None = None
    """Null if there was nothing to check, or if a check that might have flagged the answer did not finish."""
    score: float | None = None
    """From 0 to 1, higher for an answer more likely to be wrong. A probability only if `calibrated`."""
    threshold: float
    calibrated: bool = False
    reason: Reason | None = None
    """Why `flagged` is null."""
    action: Action = "flag"
    detector: str
    features: Features | None = None
    spans: list[Span] = []
    note: str | None = None
    """A caveat about the score."""
    released: int | None = None
    """For a blocked answer, how many of its characters the client received."""
    reprompt: RepromptReport | None = None
    evidence: EvidenceReport | None = None
    self_check: SelfCheckReport | None = None
    judge: JudgeReport | None = None
    checks: list[Check] = []
    """The checks that gave a score, on which `flagged` rests."""
    unchecked: list[Unchecked] = []
    would: Action | None = None
    """In shadow, the action that the answer would have set off."""

    @property
    def outcome(self) -> Outcome:
        if self.flagged is None:
            return "unscored"
        return "flagged" if self.flagged else "clear"

    @property
    def risk(self) -> tuple[bool, bool, float]:
        """A sort key for answers.

        One that could not be checked ranks below a flagged one and above a clear one.
        """
        return bool(self.flagged), bool(self.unchecked), -1 if self.score is None else self.score

    def without_text(self) -> Self:
        """A copy with no word of the prompt, the answer or the evidence.

        Paths go too, since they hold the answer's JSON keys.
        """
        return structs.replace(
            self,
            spans=[structs.replace(span, text=None, path=None, source=None) for span in self.spans],
            reprompt=self.reprompt and self.reprompt.without_text(),
            evidence=self.evidence and self.evidence.without_text(),
            judge=self.judge and structs.replace(self.judge, explanation=None),
        )


def is_in_call(path: str | None) -> bool:
    """Whether a span's path points into a tool call's arguments."""
    return path is not None and path.startswith("tool_calls/")


def in_order(spans: Iterable[Span]) -> list[Span]:
    """The spans of the text from first to last, and then those of tool calls."""
    return sorted(spans, key=lambda span: (is_in_call(span.path), span.start))
