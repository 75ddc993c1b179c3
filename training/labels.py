"""The input to calibration: labelled answers, with the pipeline's findings on each."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, cast

from msgspec import Struct, structs

from ..engine.calibration import Setup
from ..engine.detect import TokenDetector
from ..engine.errors import ComeAgainError
from ..engine.findings import Findings
from ..engine.policy import Policy
from ..engine.verdict import Verdict
from ..runtime.evaluator import SHIPPED, detector_name, full_name, local_detector
from ..runtime.policies import Policies
from ..runtime.settings import Settings

MIN_ROWS = 30
MIN_PER_CLASS = 5

Labelling = Literal["gold answers", "given labels", "model-labelled", "feedback"]


class LabelledFindings(Struct):
    findings: Findings
    verdict: Verdict
    """The verdict of the detector before calibration."""
    wrong: float
    """1 if the answer is wrong and 0 if right. A model-labelled answer may have a value in between."""
    question: str
    """Identifies the question, so that its answers stay on the same side of a split."""
    length: int | None = None
    fair: bool = True
    """Whether the answer is representative of the traffic, and so may be held out to set the threshold."""

    @property
    def is_wrong(self) -> bool:
        return self.wrong >= 0.5


@dataclass
class LabelSet:
    """A set of labelled answers, and where they came from."""

    labelling: Labelling
    policy: Policy
    """The policy that produced the findings, with the detector before calibration."""
    answers: list[LabelledFindings] = field(default_factory=list)
    models: tuple[str, ...] = ()
    """The models that gave the token probabilities."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Counts of unused rows, by cause."""
    evaluator: str | None = None
    """The local model that gave the probabilities, if the answering model did not."""
    until: float | None = None
    """The time of the latest stored record among the labels."""
    flaw: str | None = None
    """The reason, if any, why these labels cannot support an error guarantee."""
    is_random: bool = False
    """Whether the fair answers are known to be a random sample of the traffic."""
    unlike: str = ""
    """How the settings that the labels apply to differ from the settings that were given."""

    @property
    def detector(self) -> TokenDetector:
        return cast(TokenDetector, self.policy.detector)

    @property
    def is_joined(self) -> bool:
        """Whether the final score depends on later stages or reprompting, and not on logprobs alone."""
        setup = self.policy.setup
        later = any(each.findings.scored - {"detection"} for each in self.answers)
        return later or setup.has_later_stages or setup.reprompt != "off"

    @property
    def setups(self) -> tuple[Setup, ...]:
        """The setups that the labels are valid for.

        If no client supplied evidence, they hold whether or not clients' evidence is trusted.
        """
        setup = self.policy.setup
        if setup.judge == "off" and any("judge" in each.findings.scored for each in self.answers):
            setup = structs.replace(setup, judge="auto")
        suspect = replace(self.policy, action="block", trust_context=False).distrusted
        checks = (each.findings.objection or each.findings.verification for each in self.answers)
        if any(check and suspect.intersection(check.report.origins) for check in checks):
            return (setup,)
        return setup, structs.replace(setup, distrusts_client=not setup.distrusts_client)

    def add(self, answer: LabelledFindings) -> None:
        """Add an answer, unless it had nothing to check.

        Such an answer is still added if it was explicitly labelled wrong, since it is a miss at every
        threshold.
        """
        verdict = answer.verdict
        is_missed = answer.is_wrong and self.labelling in ("feedback", "given labels")
        if verdict.score is not None or verdict.unchecked or is_missed:
            self.answers.append(answer)
        else:
            self.left_out[f"unscored ({verdict.reason})"] += 1

    def error(self, message: str) -> ComeAgainError:
        return ComeAgainError(with_left_out(message, self.left_out))


def with_left_out(message: str, left_out: Mapping[str, int]) -> str:
    """Return `message`, followed by a sentence that counts the unused rows by cause, if there are any."""
    causes = ", ".join(f"{count:,} {cause}" for cause, count in Counter(left_out).most_common())
    return f"{message} Left out: {causes}." if causes else message


def fitting_evaluator(settings: Settings, evaluator: str | None) -> Settings:
    """Return the settings for calibrating `evaluator`, or the served model's own logprobs if it is None.

    An evaluator that the settings name for serving is calibrated only if it is named here too.
    """
    name = evaluator and full_name(evaluator)
    file = None
    if name and settings.evaluator and full_name(settings.evaluator) == name:
        file = settings.evaluator_detector
    if name and name not in SHIPPED:
        file = file or settings.detector
    update = {"evaluator": evaluator, "evaluator_detector": file, "evaluator_fallback": False}
    return settings.model_copy(update=update)


def policy_for(settings: Settings, model: str, team: str | None, requested: str = "") -> Policy:
    """Return the policy to calibrate. With an evaluator, that evaluator's classifier is the only check."""
    policy = Policies(settings).of(requested or model, team or "", model)
    if settings.evaluator is None:
        return policy
    detector = local_detector(settings.evaluator, settings.evaluator_detector)
    detector = structs.replace(detector, name=detector_name(settings.evaluator))
    return logprobs_alone(replace(policy, detector=detector))


def logprobs_alone(policy: Policy) -> Policy:
    """Return `policy` with every stage turned off except logprob scoring."""
    return replace(
        policy, evidence="off", self_check="off", judge="off", reprompt="off", escalate_model=None, sample=1.0
    )
