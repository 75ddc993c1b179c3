"""Picks the answer to deliver, from a flagged one and its retries."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from msgspec import structs

from ..odds import as_score, logit
from ..stages import Attempt

TRUST = 0.5
"""How much of the best answer's lead over the others, in log-odds, is real rather than luck."""


def lowest_risk(flagged: Attempt, retries: Sequence[Attempt | None]) -> tuple[int | None, Attempt]:
    """The index of the retry that wins, if one does, and the attempt with its fair score.

    The least of several noisy scores is too low. It is drawn back towards their mean, and must still
    beat the first answer, whose score nobody picked.
    """
    risks = {
        index: (retry.verdict.score, retry)
        for index, retry in enumerate(retries)
        if retry and retry.verdict.score is not None and retry.answer.truncated <= flagged.answer.truncated
    }
    if not risks or flagged.verdict.score is None:
        return None, flagged
    index = min(risks, key=lambda index: risks[index][0])
    least, best = risks[index]
    mean = fmean(map(logit, [flagged.verdict.score, *(risk for risk, _ in risks.values())]))
    score = as_score(mean + TRUST * (logit(least) - mean))
    if max(score, least) >= flagged.verdict.score or best.answer.text == flagged.answer.text:
        return None, flagged
    verdict = structs.replace(best.verdict, score=score, flagged=score >= best.verdict.threshold)
    return index, replace(best, verdict=verdict)
