"""Makes a verdict from the stages' findings.

`decide` is pure. Answers, a stream's first sentences, second answers and replays all go through it.
"""

from typing import cast

from msgspec import structs

from .findings import Finding, Findings
from .join import Joint, join
from .policy import Policy
from .reprompt.report import RepromptReport
from .verdict import Check, Reason, Span, Stage, Unchecked, Verdict, in_order, is_in_call
from .verify.report import EvidenceReport, SentenceCheck

UNDER_THRESHOLD = (
    "The evidence contradicts a claim, but the score is under the threshold that the operator chose."
)
CLEARED_BY_JUDGE = "The checker had a mild doubt, which the judge did not share."

_CHECKS: dict[str, Check] = {
    "detection": "logprobs",
    "consistency": "self_check",
    "evidence": "evidence",
    "judge": "judge",
}


def decide(
    findings: Findings,
    policy: Policy,
    floor: float | None = None,
    reprompt: RepromptReport | None = None,
    sent: int | None = None,
) -> Verdict:
    """Make the verdict on an answer from the stages' findings, under a policy's threshold and calibration.

    `floor`, `reprompt` and `sent` are those of an `Attempt`. A calibration was fitted on answers that were
    picked in the same way, so it needs no floor.
    """
    detection, judgement = findings.detection, findings.judgement
    joint = max(join(findings, policy.detector.threshold), key=lambda each: _margin(each, policy))
    scoring = [each for each in (*joint.stages, judgement) if each and each.score is not None]
    scored = findings.scored
    unchecked = _unchecked(findings, policy)
    score, threshold, calibrated = _calibrated(joint, findings, policy, is_whole=not unchecked)
    if floor is not None and score is not None and policy.calibration is None:
        score = max(score, floor)
    flagged, reason = _outcome(score, threshold, findings, unchecked)

    # Under a calibration another score decides, so the checker's marks may still be the reason for a flag.
    is_cleared = not policy.calibration and (joint.score or 0) < threshold <= (joint.before_judge or 0)
    spans = _with_judges_spans([] if is_cleared else _spans(joint), findings)
    evidence = _evidence(findings, spans)
    is_refuted = flagged is False and evidence is not None and evidence.label == "refute"
    notes = detection.note, CLEARED_BY_JUDGE if is_cleared else "", UNDER_THRESHOLD if is_refuted else ""
    acts = sent is not None and policy.acts_on(flagged, unchecked)
    return Verdict(
        flagged=flagged,
        score=score,
        threshold=threshold,
        calibrated=calibrated,
        reason=cast("Reason | None", reason),
        action=policy.action,
        detector="+".join(each.name for each in scoring or [detection]),
        features=detection.features,
        spans=spans,
        note=" ".join(filter(None, notes)) or None,
        released=sent if acts and policy.withholds else None,
        reprompt=reprompt,
        evidence=evidence,
        self_check=findings.consistency and findings.consistency.report,
        judge=judgement and judgement.report,
        checks=[name for stage, name in _CHECKS.items() if stage in scored],
        unchecked=unchecked,
        would=policy.action if acts and policy.shadow else None,
    )


def _margin(joint: Joint, policy: Policy) -> float:
    return -1 if joint.before_judge is None else joint.before_judge - policy.limit(joint.threshold)


def _calibrated(
    joint: Joint, findings: Findings, policy: Policy, is_whole: bool
) -> tuple[float | None, float, bool]:
    """The final score, its threshold, and whether the score is a probability."""
    calibration, detection = policy.calibration, findings.detection
    if calibration and calibration.applies(findings, policy.setup):
        lacks_judge = calibration.needs_judge and (not findings.judgement or findings.judgement.failed)
        holds = detection.calibrated and calibration.covers(policy.setup) and is_whole and not lacks_judge
        return calibration.score(findings), policy.limit(calibration.threshold), holds
    holds = detection.calibrated and calibration is None and not joint.has_vote
    holds = holds and all(each.calibrated for each in joint.stages if each and each.score is not None)
    return joint.score, policy.limit(joint.threshold), holds


def _outcome(
    score: float | None, threshold: float, findings: Findings, unchecked: list[Unchecked]
) -> tuple[bool | None, str | None]:
    """Whether the answer is flagged, or else None and the reason. Only finished checks can clear it."""
    detection = findings.detection
    if score is not None and score >= threshold:
        return True, None
    if unchecked:
        return None, detection.reason if detection.failed and findings.scored <= {"judge"} else "error"
    if score is None:
        return None, detection.reason
    return False, None


def _spans(joint: Joint) -> list[Span]:
    """The words that the stages marked. Where a later stage has read the words, its view counts."""
    detection, *later = joint.stages
    spans = detection.spans if detection else []
    for finding in later:
        if finding is None or finding.score is None:
            continue
        # Support that was too weak to clear the answer leaves the marks that flagged it.
        is_outweighed = finding.settled and finding.score < joint.threshold <= (joint.before_judge or 0)
        if not is_outweighed:
            spans = in_order([*finding.spans, *(each for each in spans if not _covers(finding, each))])
    return spans


def _covers(finding: Finding, span: Span) -> bool:
    """Whether a stage supported or marked the words of an earlier stage's span."""
    if is_in_call(span.path):
        return any(span.path == other.path for other in finding.spans)
    marked = ((other.start, other.end) for other in finding.spans if not is_in_call(other.path))
    return any(span.start < end and start < span.end for start, end in (*marked, *finding.settled))


def _with_judges_spans(spans: list[Span], findings: Findings) -> list[Span]:
    quoted = findings.judgement.spans if findings.judgement else ()
    new = [span for span in quoted if not any(_overlap(span, each) for each in spans)]
    return in_order([*spans, *new]) if new else spans


def _evidence(findings: Findings, spans: list[Span]) -> EvidenceReport | None:
    """The report of the evidence check, with the judge's explanation at the sentences that it is about."""
    checked, judgement = findings.objection or findings.verification, findings.judgement
    if not (checked and judgement and judgement.report.explanation):
        return checked and checked.report
    sentences = [
        structs.replace(check, explanation=judgement.report.explanation)
        if any(_overlap(check, span) for span in judgement.spans or spans)
        else check
        for check in checked.report.sentences
    ]
    return structs.replace(checked.report, sentences=sentences)


def _overlap(one: Span | SentenceCheck, other: Span) -> bool:
    """Whether two spans overlap. Both must be in the answer's text, or in the arguments of the same call."""
    first, second = (
        (each.path or "").split("/")[:2] if is_in_call(each.path) else [] for each in (one, other)
    )
    return first == second and one.start < other.end and other.start < one.end


def _unchecked(findings: Findings, policy: Policy) -> list[Unchecked]:
    """The stages that should have run and did not finish, each with its reason."""
    stages: tuple[tuple[Stage, Finding | None], ...] = (
        ("score", findings.detection),
        ("self_check", findings.consistency),
        ("evidence", findings.verification),
        ("evidence", findings.objection),
        # Nobody asked for a judge under `auto`, so the other checks' verdict stands if it fails.
        ("judge", None if policy.judge == "auto" else findings.judgement),
    )
    # Trusted evidence is enough to decide, so that a backend without logprobs can still be guarded.
    verified = findings.verification is not None and findings.verification.score is not None
    missed: list[Unchecked] = []
    for stage, finding in stages:
        if finding is None or (verified and finding.reason == "no_logprobs"):
            continue
        if finding.failed:
            missed.append(Unchecked(stage, finding.reason or "error"))
        missed += finding.unchecked
    return list(dict.fromkeys(missed)) if missed else missed
