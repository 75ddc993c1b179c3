"""Fits the final score to labelled answers and sets its threshold, optionally with an error guarantee."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from msgspec import structs
from scipy import optimize, special, stats

from ..engine import calibration
from ..engine.calibration import Calibration
from ..engine.decision import decide
from ..engine.detect import TokenDetector
from ..engine.errors import ComeAgainError
from ..engine.verdict import Verdict
from . import fitting
from .labels import MIN_PER_CLASS, MIN_ROWS, LabelledFindings, LabelSet
from .stored import acting_score, is_readable, rescored

FOLDS = 5
MOST_HELD_OUT = 0.75
# The L2 penalty that pulls the weights towards the uncalibrated combination of the stages' scores. The loss
# is summed over answers, so more labels outweigh it.
_PENALTY = 2.0


@dataclass(frozen=True)
class Promise:
    """A guarantee that the true error rate is at most `rate`, with probability `confidence`.

    The probability is over the choice of held-out set. If the true rate at a threshold were above `rate`, the
    errors among n held-out answers would be at least binomial(n, rate). So the threshold allows only an error
    count that such a binomial would rarely stay within.
    """

    error: Literal["false alarms", "missed"]
    rate: float
    confidence: float = 0.95

    @classmethod
    def of(cls, false_alarms: float | None, missed: float | None, confidence: float) -> Self | None:
        """Build a promise from the command's flags, or return None if they ask for none."""
        shares = {"--max-false-alarms": false_alarms, "--max-missed": missed, "--confidence": confidence}
        for flag, share in shares.items():
            if share is not None and not 1e-9 < share < 1:
                raise ComeAgainError(
                    f"{flag} is a share between 0 and 1, such as 0.1 for 10%, not {share:g}."
                )
        if false_alarms and missed:
            raise ComeAgainError("One threshold keeps one promise: give --max-false-alarms or --max-missed.")
        if false_alarms:
            return cls("false alarms", false_alarms, confidence)
        return cls("missed", missed, confidence) if missed else None

    @property
    def concerns_wrong(self) -> bool:
        """Whether the rate is measured on wrong answers (misses), and not on right ones (false alarms)."""
        return self.error == "missed"

    @property
    def kind(self) -> str:
        return "wrong" if self.concerns_wrong else "right"

    @property
    def least_held_out(self) -> int:
        """The fewest held-out answers of the relevant class for which zero errors prove the promise."""
        return math.ceil(math.log1p(-self.confidence) / math.log1p(-self.rate))

    @property
    def least_labelled(self) -> int:
        return math.ceil(self.least_held_out / MOST_HELD_OUT)

    def errors_allowed(self, size: int) -> int:
        """Return the most errors among `size` held-out answers that still prove the promise, or -1."""
        tails = stats.binom.cdf(np.arange(size), size, self.rate)
        return int(np.sum(tails <= 1 - self.confidence + 1e-12)) - 1

    def enough(self, share: float = 0.6) -> int:
        """Estimate how many labels of the relevant class let the threshold use `share` of `rate`."""
        size = self.least_held_out
        while self.errors_allowed(size) + 1 < share * self.rate * (size + 1):
            size = math.ceil(1.05 * size)
        return int(float(f"{2 * size:.2g}"))

    def threshold(self, scores: Sequence[float]) -> float:
        """Return the threshold that keeps the promise, given held-out scores of the relevant class."""
        ranked = sorted(scores, reverse=not self.concerns_wrong)
        if (allowed := self.errors_allowed(len(ranked))) < 0:
            raise ComeAgainError(f"{len(ranked)} held-out answers are too few to promise that {self}.")
        edge = ranked[allowed]
        if edge >= 0 if self.concerns_wrong else edge < 1:
            return min(edge, 1.0) if self.concerns_wrong else _just_above(edge)
        cause = "score 1. Check the labels"
        if math.isinf(edge):
            fate = "so no threshold stops them" if self.concerns_wrong else "so fail_closed acts on them"
            cause = f"were not checked, {fate}. Mend the cause, and label newer answers"
        raise ComeAgainError(f"No threshold can promise that {self}: too many {self.kind} answers {cause}.")

    def __str__(self) -> str:
        outcome = "wrong answers are missed" if self.concerns_wrong else "right answers are flagged"
        return f"at most {self.rate * 100:g}% of {outcome}, with {self.confidence * 100:g}% confidence"


@dataclass(frozen=True)
class Fit:
    """The result of calibration: the new detector, and its verdicts on held-out answers."""

    detector: TokenDetector
    unseen: list[LabelledFindings]
    verdicts: list[Verdict]
    """The verdict on each of `unseen` at the new threshold, from a fit that did not include that answer."""
    promise: Promise | None


def calibrate(labels: LabelSet, promise: Promise | None = None, name: str = "detector", seed: int = 0) -> Fit:
    """Fit a detector and its threshold to labelled answers.

    Without a promise, the threshold is cross-validated and the detector is then fitted on all the answers.
    With a promise there is one held-out set and no refit, since the guarantee would not hold for other
    weights.
    """
    _check_classes(labels)
    if promise and labels.flaw:
        raise labels.error(f"No promise can be made: {labels.flaw}.")
    # Start from the old weights only if they were fitted to the same model's or evaluator's probabilities.
    adapt = labels.evaluator == labels.detector.made.get("evaluator")
    answers, places = labels.answers, _places(labels.answers, seed)
    ranges = [(fold / FOLDS, (fold + 1) / FOLDS) for fold in range(FOLDS)]
    folds: list[tuple[TokenDetector, LabelledFindings]] = []
    for low, high in [(0, _share_to_hold(labels, places, promise))] if promise else ranges:
        held = [low <= place < high for place in places]
        detector = _fit(labels, [each for each, out in zip(answers, held, strict=True) if not out], adapt)
        folds += [(detector, each) for each, out in zip(answers, held, strict=True) if out]

    def judged(threshold: float) -> list[Verdict]:
        policies = {id(each): replace(labels.policy, detector=each, threshold=threshold) for each, _ in folds}
        return [decide(rescored(answer.findings, each), policies[id(each)]) for each, answer in folds]

    concerned = bool(promise and promise.concerns_wrong)
    pairs = zip(folds, judged(1.0), strict=True)
    scores = [
        acting_score(verdict, labels.policy) for (_, each), verdict in pairs if each.is_wrong == concerned
    ]
    if promise:
        detector, threshold = folds[0][0], promise.threshold(scores)
    else:
        checked = [score for score in scores if math.isfinite(score)] or [0.5]
        detector = _fit(labels, answers, adapt)
        threshold = _just_above(fitting.false_alarm_threshold(checked))
    if detector.calibration:
        detector = structs.replace(
            detector, calibration=structs.replace(detector.calibration, threshold=threshold)
        )
    else:
        detector = detector.with_threshold(threshold)
    made = {"from": labels.detector.name, "labels": labels.labelling, "answers": len(answers)}
    more = {"promise": promise and str(promise), "evaluator": labels.evaluator, "until": labels.until}
    made |= {key: value for key, value in more.items() if value}
    name = labels.detector.name if labels.evaluator else name
    detector = structs.replace(detector, name=name, models=labels.models, made=made)
    return Fit(detector, [answer for _, answer in folds], judged(threshold), promise)


def _fit(labels: LabelSet, answers: Sequence[LabelledFindings], adapt: bool) -> TokenDetector:
    """Fit the logprob classifier, and the calibration that combines it with later stages if there are any.

    If the logprob score decides which stages run, its classifier is kept, so that the same stages still run.
    """
    detector = structs.replace(labels.detector, calibration=None)
    examples = [
        fitting.FitExample(each.findings.detection.inputs, each.wrong)
        for each in answers
        if is_readable(each.findings.detection, detector)
    ]
    if not labels.is_joined:
        return fitting.fit(detector, examples, adapt=adapt)
    classes = Counter(example.wrong >= 0.5 for example in examples)
    if not labels.policy.setup.is_steered and min(classes[True], classes[False]) >= MIN_PER_CLASS:
        detector = fitting.fit(detector, examples, adapt=adapt)
        right = [detector.score(example.inputs) for example in examples if example.wrong < 0.5]
        detector = detector.with_threshold(_just_above(fitting.false_alarm_threshold(right)))
    rows = [(calibration.inputs(rescored(each.findings, detector)), each.wrong) for each in answers]
    *weights, bias = _fit_join([(inputs, wrong) for inputs, wrong in rows if inputs])
    stages = frozenset().union(*(each.findings.scored for each in labels.answers))
    return structs.replace(
        detector, calibration=Calibration(labels.setups, stages, tuple(weights), bias, 0.5)
    )


def _fit_join(examples: Sequence[tuple[list[list[float]], float]]) -> list[float]:
    """Fit the logistic regression that joins the stages' scores, and return its weights, then its bias.

    An answer has one or two rows of inputs, and is scored by the riskier. The weights are regularised
    towards the uncalibrated combination of the stages' scores.
    """
    rows = np.array([[[*inputs[0], 1.0], [*inputs[-1], 1.0]] for inputs, _ in examples])
    wrong = np.array([label for _, label in examples])
    start = np.array([float(name == "joined") for name in calibration.INPUTS] + [0.0])
    penalties = np.array([_PENALTY] * len(calibration.INPUTS) + [0.01])

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        riskier = rows[np.arange(len(rows)), (rows @ weights).argmax(axis=1)]
        odds, pull = riskier @ weights, penalties * (weights - start)
        value = np.sum(np.logaddexp(0, odds) - wrong * odds) + pull @ (weights - start) / 2
        return float(value), (special.expit(odds) - wrong) @ riskier + pull

    bounds = [(0 if name in calibration.RISING else None, None) for name in (*calibration.INPUTS, "bias")]
    return optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x.round(6).tolist()


def _just_above(score: float) -> float:
    """Return the next score above `score`, within 0 to 1. Scores have four decimals."""
    return min(1.0, round(max(score, 0.0) + 0.0001, 4))


def _places(answers: Sequence[LabelledFindings], seed: int) -> list[float]:
    """Give each answer a random position from 0 to 1, stratified by class, for choosing held-out sets.

    Answers to one question share a position. Answers that are not a fair sample get infinity, so they are
    used for fitting and never held out.
    """
    classes: dict[str, set[bool]] = defaultdict(set)
    for answer in filter(lambda answer: answer.fair, answers):
        classes[answer.question].add(answer.is_wrong)
    strata: dict[frozenset[bool], list[str]] = defaultdict(list)
    for question, seen in classes.items():
        strata[frozenset(seen)].append(question)
    generator, places = random.Random(seed), {}
    for questions in strata.values():
        generator.shuffle(questions)
        places |= {question: (rank + 0.5) / len(questions) for rank, question in enumerate(questions)}
    return [places[answer.question] if answer.fair else math.inf for answer in answers]


def _share_to_hold(labels: LabelSet, places: Sequence[float], promise: Promise) -> float:
    """Return the share of answers to hold out: half, or more if the promise needs it."""
    pairs = zip(labels.answers, places, strict=True)
    own = sorted(place for each, place in pairs if each.fair and each.is_wrong == promise.concerns_wrong)
    if len(own) < promise.least_labelled:
        in_all = promise.least_labelled * sum(map(math.isfinite, places)) / len(own)
        raise labels.error(
            f"To promise that {promise}, {promise.least_labelled} {promise.kind} answers are needed, "
            f"and there are {len(own)}. At this mix that takes about {math.ceil(in_all)} labels in all. "
            "Add labels, allow a higher rate, or lower --confidence."
        )
    return max(0.5, math.nextafter(own[promise.least_held_out - 1], 1))


def _check_classes(labels: LabelSet) -> None:
    scored = [each for each in labels.answers if each.fair and each.findings.scored]
    if len(scored) < MIN_ROWS:
        raise labels.error(f"Too few answers: {len(scored)} can be used, and {MIN_ROWS} are needed.")
    counts = Counter(wrong for _, wrong in {(each.question, each.is_wrong) for each in scored})
    for wrong, kind, other, remedy in (
        (True, "wrong", "right", "harder"),
        (False, "right", "wrong", "easier"),
    ):
        if counts[wrong] < MIN_PER_CLASS:
            found = (
                f"Too few {kind} answers: {counts[wrong]}" if counts[wrong] else f"All answers are {other}"
            )
            raise labels.error(
                f"{found}. Both classes are needed, with {MIN_PER_CLASS} or more questions in each. "
                f"Check the labels, or add {remedy} questions."
            )
