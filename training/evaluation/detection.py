"""Measures a detector beside its baselines: answer length, the mean logprob, the four features and WEPR."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from ...engine.answer import Answer
from ...engine.detect import TokenDetector, four_features
from ...engine.detect.probabilities import Probabilities
from ...engine.errors import ComeAgainError
from ...engine.odds import as_score
from ...engine.prompt import Prompt
from ...runtime.guard import Guard
from ...runtime.settings import Settings
from .. import statistics
from ..datasets import Answering, Case
from ..fitting import FitExample, false_alarm_threshold, fit_logistic
from ..labels import with_left_out
from ..recordings import Recording
from ..statistics import Estimate

RANKS = 15
_FOLDS = 5
_FEWEST = 5


class Graded(NamedTuple):
    prompt: Prompt
    answer: Answer
    wrong: bool


class MethodScores(NamedTuple):
    """One method's score and threshold for each answer."""

    scores: list[float]
    thresholds: list[float]

    @property
    def flags(self) -> list[bool]:
        return [score >= threshold for score, threshold in zip(*self, strict=True)]


def length(answer: Answer) -> list[float]:
    return [math.log1p(len(answer.text))]


def mean_logprob(answer: Answer) -> list[float]:
    return [fmean(Probabilities(answer.tokens).logprobs)]


def paper(answer: Answer) -> list[float]:
    """Return the four features of the token-probability paper."""
    return list(astuple(four_features(answer.tokens)))


def wepr(answer: Answer) -> list[float]:
    """Weighted entropy production rate: the mean and the maximum of -p log p at each rank."""
    entropies = []
    for token in answer.tokens:
        ranked = sorted((a.logprob for a in token.alternatives), reverse=True)[:RANKS] or [token.logprob]
        known = [-math.exp(logprob) * logprob if -1e3 < logprob < 0 else 0.0 for logprob in ranked]
        entropies.append(known + [0.0] * (RANKS - len(known)))
    by_rank = list(zip(*entropies, strict=True))
    return [*(sum(values) / len(values) for values in by_rank), *map(max, by_rank)]


Inputs = Callable[[Answer], list[float]]
BASELINES: dict[str, Inputs] = {
    "answer length": length,
    "mean logprob": mean_logprob,
    "four features": paper,
    "WEPR": wepr,
}


def score_baseline(inputs: Inputs, answers: Sequence[Graded], fit_on: Sequence[Graded]) -> MethodScores:
    """Score answers by logistic regression on `inputs`, fitted on `fit_on` or else cross-validated."""
    examples = [FitExample([inputs(graded.answer)], graded.wrong) for graded in answers]
    if fit_on:
        seen = [FitExample([inputs(graded.answer)], graded.wrong) for graded in fit_on]
        scores = _predict(seen, [*examples, *seen])
        return MethodScores(
            scores[: len(examples)], [_threshold(seen, scores[len(examples) :])] * len(examples)
        )
    scores = [0.0] * len(examples)
    folds = _folds(answers)
    for fold in set(folds):
        held = [i for i, own in enumerate(folds) if own == fold]
        rest = [example for example, own in zip(examples, folds, strict=True) if own != fold]
        for i, score in zip(held, _predict(rest, [examples[i] for i in held]), strict=True):
            scores[i] = score
    return MethodScores(scores, [_threshold(examples, scores)] * len(scores))


def _folds(answers: Sequence[Graded]) -> list[int]:
    """Assign each answer a fold, stratified by label. Answers to one question share a fold."""
    order = sorted(
        answers, key=lambda graded: (graded.wrong, zlib.crc32(ascii(graded.prompt.question).encode()))
    )
    fold_of: dict[str, int] = {}
    for graded in order:
        fold_of.setdefault(graded.prompt.question, len(fold_of) % _FOLDS)
    return [fold_of[graded.prompt.question] for graded in answers]


def _predict(seen: Sequence[FitExample], unseen: Sequence[FitExample]) -> list[float]:
    classifier = fit_logistic(seen)
    return [as_score(classifier.logit(example.inputs[0])) for example in unseen]


def _threshold(examples: Sequence[FitExample], scores: Sequence[float]) -> float:
    right = [score for example, score in zip(examples, scores, strict=True) if not example.wrong]
    return false_alarm_threshold(right)


class Comparison(Struct):
    """The measurements of a detector and its baselines on one set of answers."""

    answers: int
    wrong: int
    left_out: dict[str, int]
    figures: dict[str, dict[str, Estimate]]
    """Estimates by method and then by metric. The detector comes first."""
    rival: str
    """The baseline with the best AUROC, among those that read probabilities."""
    lead: Estimate
    """The detector's AUROC minus the rival's."""
    false_alarms: float
    missed: float
    ranks: int
    """The number of top logprobs per token that were available to WEPR."""


def compare(
    detector: TokenDetector,
    threshold: float | None,
    recordings: Sequence[Recording],
    fit_on: Sequence[Recording] = (),
    resamples: int = 400,
) -> Comparison:
    """Measure a detector and the baselines. Without `threshold`, the detector's own thresholds apply."""
    answers, ours, left_out = _score(
        detector if threshold is None else detector.with_threshold(threshold), recordings
    )
    labels = [graded.wrong for graded in answers]
    _check_size(labels, left_out)
    seen = _score(detector, fit_on)[0]
    if fit_on and not seen:
        raise ComeAgainError("None of the answers to fit the baselines on has a label and a score.")
    baselines = {name: score_baseline(inputs, answers, seen) for name, inputs in BASELINES.items()}
    rival = max(
        ("mean logprob", "four features", "WEPR"),
        key=lambda name: statistics.auroc(labels, baselines[name].scores),
    )
    estimate = partial(statistics.estimate, resamples=resamples)
    methods = {f"detector {detector.name}": ours, **baselines}
    return Comparison(
        answers=len(labels),
        wrong=sum(labels),
        left_out=dict(left_out),
        figures={
            method: {
                "AUROC": estimate(statistics.auroc, labels, scored.scores),
                "PR-AUC": estimate(statistics.pr_auc, labels, scored.scores),
                "F1": estimate(statistics.f1, labels, scored.flags),
                "accuracy": estimate(statistics.accuracy, labels, scored.flags),
                "calibration error": estimate(statistics.calibration_error, labels, scored.scores),
            }
            for method, scored in methods.items()
        },
        rival=rival,
        lead=estimate(statistics.auroc, labels, ours.scores, baseline=baselines[rival].scores),
        false_alarms=statistics.false_alarm_rate(labels, ours.flags),
        missed=statistics.miss_rate(labels, ours.flags),
        ranks=min(RANKS, max(len(graded.answer.tokens[0].alternatives) for graded in answers)),
    )


def _score(
    detector: TokenDetector, recordings: Sequence[Recording]
) -> tuple[list[Graded], MethodScores, Counter[str]]:
    """Score the recordings as the proxy would. An answer left unscored is dropped for every method."""
    answers, scored, left_out = [], MethodScores([], []), Counter[str]()
    for recording in recordings:
        prompt, answer, wrong = recording.prompt, recording.answer, recording.is_wrong
        detection = detector.detect(prompt, answer)
        if wrong is None or detection.score is None or not answer.tokens:
            left_out["no label or gold answer" if wrong is None else detection.reason or "tool_call"] += 1
        else:
            answers.append(Graded(prompt, answer, wrong))
            scored.scores.append(detection.score)
            scored.thresholds.append(detection.threshold or detector.threshold)
    return answers, scored, left_out


def _check_size(labels: list[bool], left_out: Counter[str]) -> None:
    wrong, right = sum(labels), len(labels) - sum(labels)
    if min(wrong, right) < _FEWEST:
        found = f"There are {right} right and {wrong} wrong answers with a score"
        raise ComeAgainError(with_left_out(f"{found}, and measuring needs {_FEWEST} of each.", left_out))


async def answer_cases(settings: Settings, cases: Sequence[Case], kept: Path) -> list[Recording]:
    """Get the backend's answers and logprobs for the cases, caching them in the file `kept`."""
    async with Guard(settings.model_copy(update={"reprompt": "off", "evidence": "off"})) as guard:
        model = await guard.backend()
        return [case.graded for case in await Answering(kept).by_model("Answering", model, RANKS, cases)]
