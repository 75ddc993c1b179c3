"""The join: how the stages' scores become one. The verdict and a calibration both start from it."""

from dataclasses import dataclass

from .findings import Finding, Findings
from .odds import as_score, logit

HEAD_START = 2.0
"""The log-odds, about 7 to 1, that the judge needs to flag an answer by itself, as most answers are right."""
CONFIDENT = 2.0
"""The checker's log-odds from which the judge cannot lower the score. Exact checks score above this."""


@dataclass(slots=True)
class Joint:
    """The score that some stages give together."""

    stages: tuple[Finding | None, ...]
    """The findings of the logprobs, the self-check and the evidence check. None for one that did not run."""
    threshold: float
    before_judge: float | None
    score: float | None
    log_odds: float | None
    """The score before it was rounded."""
    has_vote: bool = False
    """Whether the judge's vote counted."""


def join(findings: Findings, threshold: float = 0.5) -> list[Joint]:
    """The joint score, and a second one if the answer was also checked against distrusted evidence.

    The riskier of the two counts, so such evidence can raise a score but never lower it. `threshold` holds
    if no stage brings its own.
    """
    chains = [(findings.detection, findings.consistency, findings.verification)]
    if findings.objection:
        chains.append((findings.detection, None, findings.objection))
    return [_joint(stages, findings, threshold) for stages in chains]


def _joint(stages: tuple[Finding | None, ...], findings: Findings, threshold: float) -> Joint:
    """A later stage knows more, so it sets the score and the threshold. The earlier score only shifts it."""
    detection = findings.detection
    score = detection.score
    log_odds = None if score is None else logit(score)
    threshold = threshold if detection.threshold is None else detection.threshold
    for stage in stages[1:]:
        if stage and stage.score is not None:
            lead = None if log_odds is None else log_odds - logit(threshold)
            threshold = threshold if stage.threshold is None else stage.threshold
            log_odds = logit(stage.score) + stage.prior * (lead or 0)
            if lead is not None and lead >= 0 and not stage.clears:
                log_odds = max(log_odds, logit(threshold) + lead)
            score = as_score(log_odds)
    if (judged := _with_judge(findings, log_odds, threshold)) is None:
        return Joint(stages, threshold, score, score, log_odds)
    return Joint(stages, 0.5 if score is None else threshold, score, as_score(judged), judged, True)


def _with_judge(findings: Findings, log_odds: float | None, threshold: float) -> float | None:
    """The other stages' log-odds, shifted by the judge's vote. None if no vote counts.

    A vote against the answer always counts. A vote for it seldom does, since an instruction injected into the
    conversation may have caused it.
    """
    judgement = findings.judgement
    if judgement is None or judgement.score is None:
        return None
    vote = logit(judgement.score)
    if log_odds is None:
        return vote - HEAD_START
    if vote > 0:
        return max(log_odds, logit(threshold) - HEAD_START) + vote
    if vote < 0 and _is_mild_doubt(findings) and not judgement.is_swayable:
        return log_odds + vote
    return None


def _is_mild_doubt(findings: Findings) -> bool:
    """Whether the checker has no more than a mild doubt, which the judge's approval may lift.

    It may lift no other, since a model tends to approve of its own guesses.
    """
    checked = findings.verification
    if checked is None or checked.score is None or findings.objection is not None:
        return False
    return checked.report.label != "refute" and not checked.miscites and logit(checked.score) < CONFIDENT
