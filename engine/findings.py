"""What each checking stage finds about one answer: a score, that it was not needed, or that it failed."""

from typing import Any, Self

from msgspec import Struct, field, structs

from .prompt import Passage
from .verdict import Features, JudgeReport, SelfCheckReport, Span, Unchecked, is_in_call
from .verify.report import EvidenceReport

NOT_NEEDED = frozenset(
    {
        "empty",
        "tool_call",
        "refusal",
        "not_factual",
        "not_doubtful",
        "not_sampled",
        "nothing_to_check",
        "no_evidence",
        "has_evidence",
        "not_installed",
        "unseen_input",
        "failed_exam",
    }
)
"""The reasons for having no score that are not failures.

Any other reason is a failure, so that a stage cannot pass an answer by accident.
"""


class Finding(Struct, kw_only=True, omit_defaults=True):
    """One stage's result for one answer: a score, or the reason why there is none."""

    score: float | None = None
    """From 0 to 1, higher for an answer more likely to be wrong."""
    reason: str | None = None
    """Why there is no score."""
    name: str = ""
    """The name of the classifier that gave the score."""
    threshold: float | None = None
    """The classifier's threshold for this kind of answer.

    It applies to the score joined with earlier stages'.
    """
    calibrated: bool = False
    prior: float = 0.0
    """The weight of the earlier stages in the joint score.

    It multiplies their log-odds above their threshold.
    """
    clears: bool = True
    """Whether a low score may lift the flag of the stages before it."""
    spans: list[Span] = []
    settled: list[tuple[int, int]] = []
    """Ranges of the answer that this stage found supported. Earlier stages' spans there are dropped."""
    note: str | None = None
    unchecked: list[Unchecked] = []
    """The parts of the stage that failed, such as one source, where the rest gave a result."""

    @property
    def failed(self) -> bool:
        return self.score is None and self.reason not in NOT_NEEDED

    def bare(self) -> Self:
        """A copy with only the numbers that a decision needs, and no spans."""
        return structs.replace(self, spans=[], settled=[])

    def shifted(self, offset: int) -> Self:
        """A copy whose offsets count in a text in which the answer starts at `offset`."""
        settled = [(start + offset, end + offset) for start, end in self.settled]
        return structs.replace(self, spans=_shifted(self.spans, offset), settled=settled)


class Detection(Finding):
    """The detector's finding, from the answer's own token probabilities."""

    features: Features | None = None
    inputs: list[list[float]] = []
    """The classifier's input rows. They hold no text, and are stored so that feedback can refit it."""
    input_set: str = ""
    """The name of the set of signals in those rows, such as `doubt`."""


class Consistency(Finding):
    """The self-check's finding, from the model's other answers to the same request."""

    report: SelfCheckReport = field(default_factory=SelfCheckReport)

    @classmethod
    def skipped(cls, reason: str) -> Self:
        return cls(reason=reason, report=SelfCheckReport(reason=reason))


class Verification(Finding):
    """The finding of the check against evidence."""

    report: EvidenceReport = field(default_factory=EvidenceReport)
    passages: list[Passage] = []
    """What a search found, for whoever reviews the answer."""
    miscites: bool = False
    """The answer has a wrong citation, which the judge is not asked about."""

    @classmethod
    def skipped(cls, reason: str) -> Self:
        return cls(reason=reason, report=EvidenceReport(reason=reason))  # pyright: ignore[reportArgumentType]

    def bare(self) -> Self:
        return structs.replace(
            super().bare(), report=structs.replace(self.report, sentences=[], citations=[]), passages=[]
        )

    def shifted(self, offset: int) -> Self:
        report = structs.replace(self.report, sentences=_shifted(self.report.sentences, offset))
        return structs.replace(super().shifted(offset), report=report)


class Judgement(Finding):
    """The judge's finding. The score is its probability that the answer is wrong, and 0.5 is neutral."""

    report: JudgeReport = field(default_factory=JudgeReport)
    is_swayable: bool = False
    """The exam showed that this judge obeys injected orders, so its approval never lowers a score."""

    @classmethod
    def skipped(cls, reason: str) -> Self:
        return cls(reason=reason, report=JudgeReport(reason=reason))

    def bare(self) -> Self:
        return structs.replace(super().bare(), report=structs.replace(self.report, explanation=None))


class Findings(Struct, omit_defaults=True):
    """All that `decide` reads. A stage that the policy does not ask for has None."""

    detection: Detection
    consistency: Consistency | None = None
    verification: Verification | None = None
    objection: Verification | None = None
    """A check against evidence that the client could have made up. It may raise the score, never lower it."""
    judgement: Judgement | None = None

    @property
    def scored(self) -> frozenset[str]:
        """The names of the stages that gave a score."""
        names = ("detection", "consistency", "evidence", "evidence", "judge")
        stages = zip(names, structs.astuple(self), strict=True)
        return frozenset(name for name, finding in stages if finding and finding.score is not None)

    def bare(self) -> "Findings":
        return Findings(*(each and each.bare() for each in structs.astuple(self)))

    def shifted(self, offset: int) -> "Findings":
        return Findings(*(each and each.shifted(offset) for each in structs.astuple(self)))

    def with_evidence_report(self, report: EvidenceReport) -> "Findings":
        """A copy whose verdict has `report` as its `evidence`."""
        name = "objection" if self.objection else "verification"
        return structs.replace(self, **{name: structs.replace(getattr(self, name), report=report)})


def _shifted(ranges: list[Any], offset: int) -> list[Any]:
    """Spans or sentences, moved by `offset`. Those in a tool call count in its arguments, and stay."""
    return [
        each
        if is_in_call(each.path)
        else structs.replace(each, start=each.start + offset, end=each.end + offset)
        for each in ranges
    ]
