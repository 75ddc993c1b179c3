"""Recomputes a stored answer's verdict under another policy, reusing its stored findings where possible."""

import math
from dataclasses import replace
from typing import Literal, cast

from msgspec import structs

from ..engine.answer import Answer, Call
from ..engine.calibration import Setup
from ..engine.decision import decide
from ..engine.detect import EARLIER_DEFAULTS, TokenDetector
from ..engine.findings import Consistency, Detection, Finding, Findings, Judgement, Verification
from ..engine.gating import reason_to_skip
from ..engine.policy import IN_REQUEST, Grounding, Policy
from ..engine.prompt import Prompt
from ..engine.record import Record
from ..engine.verdict import Verdict
from ..runtime.evaluator import DETECTOR_PREFIX
from ..runtime.guard import Guard
from ..runtime.policies import Policies

Lacking = Literal["score", "evidence", "self_check", "judge"]
"""A stage that the policy needs, but whose finding the record cannot supply."""


def findings_of(record: Record) -> Findings:
    """Return a record's findings. A damaged record has none, and counts as unchecked."""
    return record.findings or Findings(Detection(reason="error"))


def as_served(policy: Policy, record: Record) -> Policy:
    """Return `policy` with the stage settings under which the record was served."""
    setup = record.setup or Setup()
    grounding = Grounding(frozenset(setup.trusted), setup.grounded, setup.index or None)  # pyright: ignore
    names = "reprompt", "self_check", "evidence", "checker", "escalate_model", "sample", "threshold"
    return replace(
        policy,
        grounding=grounding,
        judge="auto" if setup.judge == "off" else setup.judge,  # pyright: ignore[reportArgumentType]
        shadow=False,
        action="block" if setup.distrusts_client else record.verdict.action,
        trust_context=not setup.distrusts_client,
        **{name: getattr(setup, name) for name in names},
    )


def is_readable(detection: Detection, detector: TokenDetector) -> bool:
    """Whether `detector` can score the stored inputs.

    An evaluator's inputs suit only an evaluator's detector.
    """
    by_evaluator = {name.startswith(DETECTOR_PREFIX) for name in (detection.name, detector.name)}
    rows = detection.inputs if detection.score is not None else []
    fits = detection.input_set == detector.inputs and all(len(row) == detector.width for row in rows)
    return bool(rows) and fits and len(by_evaluator) == 1


def rescored(findings: Findings, detector: TokenDetector) -> Findings:
    """Return the findings with the logprob score recomputed by `detector`, if it can read the inputs."""
    detection = findings.detection
    if not is_readable(detection, detector):
        return findings
    score, threshold = detector.score(detection.inputs), detector.threshold_for(detection.inputs)
    # The inputs were rounded for storage, so keep the stored score if the new one is nearly equal.
    if math.isclose(score, detection.score or 0, abs_tol=2e-4):
        score = detection.score
    return structs.replace(findings, detection=structs.replace(detection, score=score, threshold=threshold))


def advice(detection: Detection) -> str:
    """Return a hint that names the detector which can read a stored detection's inputs."""
    was_default = detection.input_set in EARLIER_DEFAULTS and detection.name == "default"
    return f"try --detector {detection.input_set if was_default else detection.name}"


def policy_of(policies: Policies, record: Record) -> Policy:
    return policies.of_answer(record.requested, record.team, record.model)


def prompt_of(record: Record) -> Prompt | None:
    return record.conversation or (None if record.prompt is None else Prompt.of(record.prompt))


class Rejudging:
    """Judges one stored record under a policy. `lacking` holds the stages that would have to run again."""

    def __init__(self, policy: Policy, record: Record) -> None:
        self.policy, self.record, self.lacking = policy, record, set[Lacking]()
        detector = cast(TokenDetector, policy.detector)
        self.findings = findings = rescored(structs.replace(findings_of(record)), detector)
        detection = findings.detection
        if is_readable(detection, detector):
            fitted = detector.fitted_on(record.model)
            findings.detection = structs.replace(detection, name=detector.name, calibrated=fitted)
        elif detection.score is not None and not detection.name.startswith(DETECTOR_PREFIX):
            self.lacking.add("score")
        evidence = "always" if record.verdict.evidence else None
        old = record.setup or structs.replace(policy.setup, evidence=evidence and policy.evidence)
        if checks := _evidence_under(policy, old, findings):
            findings.verification, findings.objection = checks
        else:
            self.lacking.add("evidence")
        self._recall_consistency()
        self._recall_judgement()

    @property
    def has_text(self) -> bool:
        return self.record.answer is not None and prompt_of(self.record) is not None

    @property
    def can_run(self) -> bool:
        """Whether the lacking stages can run. They need the stored text, and logprobs cannot be recovered."""
        return bool(self.lacking) and "score" not in self.lacking and self.has_text

    async def run(self, guard: Guard) -> None:
        """Run only the stages that are lacking, if that is possible."""
        record, findings = self.record, self.findings
        if not self.can_run:
            return
        calls = [Call(call.arguments, name=call.name) for call in record.calls]
        answer = Answer(record.answer or "", calls=calls, calls_tool=bool(calls))
        policy = replace(self.policy, sample=1.0)
        checks = guard.pipeline(cast(Prompt, prompt_of(record)), record.model, policy).checks
        # Each new finding may change which of the later stages are needed.
        if "evidence" in self.lacking:
            findings.verification, findings.objection = await checks.verify(answer, findings)
            self.lacking.clear()
            self._recall_consistency()
        if "self_check" in self.lacking:
            findings.consistency = await checks.compare_samples(answer, findings)
        self.lacking.clear()
        self._recall_judgement()
        if self.lacking:
            heard = structs.replace(findings)
            if heard.verification and not heard.verification.passages:
                heard.verification = structs.replace(heard.verification, passages=record.passages)
            findings.judgement = await checks.ask_judge(answer, heard)
            self.lacking.clear()

    @property
    def verdict(self) -> Verdict:
        """The verdict under the new policy. A stage that is still lacking counts as unchecked."""
        findings, stored = structs.replace(self.findings), self.record.verdict
        if "score" in self.lacking:
            note = f"It was scored by another kind of detector: {advice(findings.detection)}."
            findings.detection = Detection(reason="error", name=self.policy.detector.name, note=note)
        if "evidence" in self.lacking:
            findings.verification, findings.objection = Verification(reason="no_text"), None
        if "self_check" in self.lacking:
            findings.consistency = Consistency(reason="no_text")
        if "judge" in self.lacking:
            findings.judgement = Judgement.skipped("no_text")
        if findings != findings_of(self.record):
            return decide(findings, self.policy)
        # An answer picked from several had its score raised by the others', which are not stored.
        floor = stored.score if stored.reprompt and stored.reprompt.applied else None
        verdict = decide(findings, self.policy, floor, stored.reprompt)
        # Stored findings hold no text, so the marked words and the reports come from the stored verdict.
        return structs.replace(verdict, spans=stored.spans, evidence=stored.evidence, judge=stored.judge)

    def _recall_consistency(self) -> None:
        """Reuse the stored self-check, or mark it as lacking."""
        policy, findings, stored = self.policy, self.findings, findings_of(self.record).consistency
        if policy.self_check == "off":
            findings.consistency = None
        elif reason := reason_to_skip("self_check", findings, policy):
            findings.consistency = Consistency.skipped(reason)
        elif stored and _ran(stored, policy):
            findings.consistency = stored
        else:
            findings.consistency = None
            self.lacking.add("self_check")

    def _recall_judgement(self) -> None:
        """Reuse the stored judgement, or mark it as lacking. Under `auto`, no new judgement is requested."""
        policy, findings, stored = self.policy, self.findings, findings_of(self.record).judgement
        findings.judgement = None if policy.judge == "off" else stored
        if reason := reason_to_skip("judge", findings, policy):
            findings.judgement = Judgement.skipped(reason)
        elif policy.judge in ("doubtful", "always") and not (stored and _ran(stored, policy)):
            self.lacking.add("judge")


def _evidence_under(
    policy: Policy, old: Setup, findings: Findings
) -> tuple[Verification | None, Verification | None] | None:
    """Return the stored evidence findings as `policy` would have them, or None if the check must run again.

    They are the verification, which read trusted evidence, and the objection, which read evidence that may
    flag an answer but not clear it.
    """
    new, verification, objection = policy.setup, findings.verification, findings.objection
    if new.evidence == "off":
        return None, None
    if old.evidence == "off" or (verification is None and new.evidence == "always"):
        return None
    if verification is None and objection is None and new.evidence is None:
        return (None, None) if set(new.trusted) <= set(old.trusted) else None
    origins = {origin for each in (verification, objection) if each for origin in each.report.origins}
    if reason := reason_to_skip("evidence", findings, policy, holds_evidence=bool(origins & IN_REQUEST)):
        return Verification.skipped(reason), None
    same_sources = (new.trusted, new.index) == (old.trusted, old.index)
    same_default = (new.evidence is None) == (old.evidence is None)
    is_alike = same_sources and same_default and new.checks_like(old)
    if not is_alike or (verification and not _ran(verification, policy)):
        return None
    if objection and not policy.distrusted:
        return objection, None
    if objection or not origins & policy.distrusted:
        return verification, objection
    # Some evidence was trusted, but may now only count against the answer. The stored finding is reusable
    # only if all of it is such evidence, since the rest was never checked alone.
    if origins <= policy.distrusted and not new.grounded:
        return (Verification.skipped("no_evidence") if new.evidence else None), verification
    return None


def _ran(finding: Finding, policy: Policy) -> bool:
    """Whether the stage ran. A failure counts, since the stage would have failed under this policy too."""
    skipped = ("not_doubtful", "has_evidence", "not_sampled" if policy.sample >= 1 else "")
    return finding.reason not in skipped


def acting_score(verdict: Verdict, policy: Policy) -> float:
    """Return the highest threshold at which the policy acts on this answer: inf if always, -inf if never."""
    if policy.acts_on(None, verdict.unchecked):
        return math.inf
    return -math.inf if verdict.score is None else verdict.score
