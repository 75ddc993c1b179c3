"""Which of the later stages an answer needs. Serving and replay both ask here."""

from dataclasses import replace
from typing import Literal

from msgspec import structs

from .decision import decide
from .findings import Detection, Findings
from .policy import Policy

DOUBTFUL = 0.5
"""An answer counts as doubtful once its score reaches this share of the threshold."""


def reason_to_skip(
    stage: Literal["evidence", "self_check", "judge"],
    findings: Findings,
    policy: Policy,
    *,
    holds_evidence: bool = False,
    calls_tool: bool = False,
) -> str | None:
    """Why a stage that the policy turns on need not run, given the earlier findings. None if it must.

    `holds_evidence` says that the request has evidence of its own, which is always checked.
    """
    detection, verification = findings.detection, findings.verification
    if stage == "evidence":
        is_optional = policy.evidence == "doubtful" and not (policy.grounding.grounded or holds_evidence)
        return "not_doubtful" if is_optional and not _logprobs_leave_doubt(detection, policy) else None
    if stage == "judge":
        is_optional = policy.judge == "doubtful"
        return "not_doubtful" if is_optional and not _stages_leave_doubt(findings, policy) else None
    if verification and verification.score is not None:
        return "has_evidence"
    if calls_tool or (detection.score is None and not detection.failed):
        return "nothing_to_check"
    is_optional = policy.self_check == "doubtful"
    return "not_doubtful" if is_optional and not _logprobs_leave_doubt(detection, policy) else None


def _logprobs_leave_doubt(detection: Detection, policy: Policy) -> bool:
    own = detection.threshold or policy.detector.threshold
    return detection.score is None or detection.score >= DOUBTFUL * min(own, policy.uncalibrated.limit(own))


def _stages_leave_doubt(findings: Findings, policy: Policy) -> bool:
    verdict = decide(structs.replace(findings, judgement=None), replace(policy.uncalibrated, ceiling=1.0))
    return verdict.score is None or verdict.score >= DOUBTFUL * verdict.threshold
