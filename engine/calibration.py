"""A calibration: the final score as fitted on an operator's labels, and the settings it holds for.

It is applied last, and only to the answer that is delivered. Which answers count as doubtful, which are asked
again and which of several wins all stay as they were when the labels were made. Otherwise a new threshold
would change the traffic that it was chosen on, and the promised error rate would not hold.
"""

from operator import mul
from typing import Annotated

from msgspec import Meta, Struct, structs

from .findings import Findings
from .join import join
from .odds import as_score, logit

INPUTS = (
    *("joined", "threshold"),
    *("detection", "has detection", "consistency", "has consistency", "evidence", "has evidence"),
)
RISING = ("joined", "detection", "consistency", "evidence")
"""The inputs whose weights are never negative, so that more doubt at any stage never lowers the score."""


class Setup(Struct, frozen=True, omit_defaults=True):
    """The settings that change which answers are delivered, or what a score means."""

    reprompt: str = "off"
    self_check: str = "off"
    evidence: str | None = None
    judge: str = "off"
    """`auto` only where a calibration counts on the judge. Elsewhere `auto` is written as `off`."""
    grounded: bool = False
    trusted: tuple[str, ...] = ()
    distrusts_client: bool = False
    checker: str = ""
    index: str = ""
    """The name of the index's folder, without its path, which may differ on another machine."""
    escalate_model: str | None = None
    sample: float = 1.0
    threshold: float | None = None
    """The operator's threshold, if the logprob score decides which later stages run."""

    @property
    def is_steered(self) -> bool:
        """Whether the logprob score decides which stages run."""
        return self.reprompt == "on-flag" or "doubtful" in (self.self_check, self.evidence, self.judge)

    @property
    def has_later_stages(self) -> bool:
        return self.is_steered or self.self_check != "off" or "always" in (self.evidence, self.judge)

    def checks_like(self, other: "Setup") -> bool:
        """Whether both give a claim the same score against the same evidence."""
        return (self.checker, self.grounded) == (other.checker, other.grounded)

    def __str__(self) -> str:
        names = (
            "reprompt",
            "self_check",
            "evidence",
            "index",
            "judge",
            "grounded",
            "escalate_model",
            "threshold",
        )
        on = [
            f"{name} = {_shown(value)}"
            for name in names
            if (value := getattr(self, name)) not in (None, "", "off", False)
        ]
        return ", ".join(on) or "no index, reprompting or self-check"

    def differences(self, other: "Setup") -> str:
        pairs = zip(self.__struct_fields__, structs.astuple(self), structs.astuple(other), strict=True)
        return ", ".join(f"{name} is {_shown(a)} and not {_shown(b)}" for name, a, b in pairs if a != b)


class Calibration(Struct, frozen=True):
    """A logistic regression over the stages' scores, and the threshold that was chosen for it."""

    setups: Annotated[tuple[Setup, ...], Meta(min_length=1)]
    """The settings that it was fitted under, then any others that would have given the same findings."""
    stages: frozenset[str]
    """The stages that scored at least one labelled answer."""
    weights: Annotated[tuple[float, ...], Meta(min_length=len(INPUTS), max_length=len(INPUTS))]
    bias: float
    threshold: Annotated[float, Meta(ge=0, le=1)]

    @property
    def steering_threshold(self) -> float | None:
        """The threshold that replaces the operator's in every decision before the final verdict."""
        return self.setups[0].threshold

    @property
    def needs_judge(self) -> bool:
        return "judge" in self.stages

    def applies(self, findings: Findings, setup: Setup) -> bool:
        """Whether the labels covered the stages that scored this answer.

        If not, the uncalibrated joint score decides.
        """
        scored = findings.scored
        known = "evidence" not in scored or setup.checks_like(self.setups[0])
        return bool(scored) and scored <= self.stages and known

    def covers(self, setup: Setup) -> bool:
        """Whether its scores are probabilities under `setup`, and its promised error rate holds."""
        return setup in self.setups

    def score(self, findings: Findings) -> float:
        return as_score(max(sum(map(mul, self.weights, row), self.bias) for row in inputs(findings)))


def inputs(findings: Findings) -> list[list[float]]:
    """The calibration's input rows, one for each joint score, laid out as `INPUTS`.

    A row starts with the joint log-odds, so weights of 1, 0, 0... give the uncalibrated score, and a fit on
    few labels stays close to that. The judge has no input of its own, since the join has counted its vote.
    """
    joints = join(findings)
    if findings.objection and findings.objection.score is None:
        del joints[1:]
    rows = []
    # The judge's vote alone makes a row only if no other stage gave a score.
    for joint in [each for each in joints if each.before_judge is not None] or joints[:1]:
        if joint.log_odds is not None:
            row = [joint.log_odds, logit(joint.threshold)]
            for stage in joint.stages:
                row += (0.0, 0.0) if stage is None or stage.score is None else (logit(stage.score), 1.0)
            rows.append(row)
    return rows


def scope(promise: str, calibration: Calibration | None, setup: Setup, threshold: float | None) -> str:
    """A sentence on whether a detector's promised error rate holds under the operator's settings."""
    if threshold is not None:
        cause = f"threshold = {threshold:g} takes the place of the detector's own"
    elif calibration and not calibration.covers(setup):
        cause = setup.differences(calibration.setups[0])
    elif calibration is None and (setup.has_later_stages or setup.reprompt != "off"):
        cause = "it is for the logprob score alone, and these settings add stages"
    else:
        return f"The detector's promise holds: {promise}."
    return f"The detector's promise does NOT hold under these settings: {cause}."


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    text = ",".join(value) if isinstance(value, tuple) else value
    return "unset" if text in (None, "") else str(text)
