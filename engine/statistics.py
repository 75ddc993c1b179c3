"""How well scores tell wrong answers from right ones. A true label means that the answer is wrong."""

import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

Labels = Sequence[bool]
Scores = Sequence[float]
Metric = Callable[[Labels, Scores], float]


class Undefined(ValueError):
    """The statistic needs a class that the labels lack."""


class Estimate(NamedTuple):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


class Cut(NamedTuple):
    """How many wrong and right answers score `threshold` or more."""

    threshold: float
    caught: int
    false_alarms: int


class Bin(NamedTuple):
    size: int
    mean_score: float
    share_wrong: float


def cuts(labels: Labels, scores: Scores) -> Iterator[Cut]:
    """One cut for each distinct score, highest first."""
    caught = seen = 0
    for score, tied in groupby(sorted(zip(scores, labels, strict=True), reverse=True), itemgetter(0)):
        for _, wrong in tied:
            caught += wrong
            seen += 1
        yield Cut(score, caught, seen - caught)


def roc_curve(labels: Labels, scores: Scores) -> list[tuple[float, float]]:
    """Points of (share of right answers flagged, share of wrong answers flagged)."""
    wrong, right = _class_sizes(labels)
    return [(0.0, 0.0), *((cut.false_alarms / right, cut.caught / wrong) for cut in cuts(labels, scores))]


def auroc(labels: Labels, scores: Scores) -> float:
    """The chance that a wrong answer outscores a right one. Ties count half."""
    wrong, right = _class_sizes(labels)
    doubled_area = caught = false_alarms = 0
    for cut in cuts(labels, scores):
        doubled_area += (cut.false_alarms - false_alarms) * (cut.caught + caught)
        _, caught, false_alarms = cut
    return doubled_area / (2 * wrong * right)


def pr_auc(labels: Labels, scores: Scores) -> float:
    """Average precision. The trapezoid rule would reward a score that is the same for all."""
    wrong, _ = _class_sizes(labels)
    area, caught = 0.0, 0
    for cut in cuts(labels, scores):
        area += (cut.caught - caught) * cut.caught / (cut.caught + cut.false_alarms)
        caught = cut.caught
    return area / wrong


def accuracy(labels: Labels, scores: Scores, threshold: float = 0.5) -> float:
    return _mean([(score >= threshold) == wrong for wrong, score in zip(labels, scores, strict=True)])


def f1(labels: Labels, scores: Scores, threshold: float = 0.5) -> float:
    flagged = [wrong for wrong, score in zip(labels, scores, strict=True) if score >= threshold]
    return 2 * sum(flagged) / (len(flagged) + sum(labels)) if any(flagged) else 0.0


def false_alarm_rate(labels: Labels, scores: Scores, threshold: float) -> float:
    """The share of right answers that are flagged."""
    return _mean([score >= threshold for wrong, score in zip(labels, scores, strict=True) if not wrong])


def miss_rate(labels: Labels, scores: Scores, threshold: float) -> float:
    """The share of wrong answers that are not flagged."""
    return _mean([score < threshold for wrong, score in zip(labels, scores, strict=True) if wrong])


def reliability(labels: Labels, scores: Scores, bins: int = 10) -> list[Bin]:
    """Answers grouped into bins of equal width on 0-1, without the empty ones."""
    members: list[list[tuple[bool, float]]] = [[] for _ in range(bins)]
    for wrong, score in zip(labels, scores, strict=True):
        members[max(0, min(bins - 1, int(score * bins)))].append((wrong, score))
    return [
        Bin(len(held), _mean([score for _, score in held]), _mean([wrong for wrong, _ in held]))
        for held in members
        if held
    ]


def calibration_error(labels: Labels, scores: Scores, bins: int = 10) -> float:
    """Expected calibration error: the mean gap between a bin's score and its share of wrong answers."""
    gaps = (b.size * abs(b.mean_score - b.share_wrong) for b in reliability(labels, scores, bins))
    return sum(gaps) / len(labels)


def risk_coverage(labels: Labels, scores: Scores) -> list[tuple[float, float]]:
    """Points of (share of answers kept, share of those that are wrong), keeping the lowest scores."""
    lowest_first = cuts(labels, [-score for score in scores])
    return [((wrong + right) / len(labels), wrong / (wrong + right)) for _, wrong, right in lowest_first]


def bootstrap(
    statistic: Callable[[Sequence[int]], float],
    size: int,
    *,
    groups: Sequence[Hashable] | None = None,
    resamples: int = 1000,
    seed: int = 0,
) -> Estimate:
    """The percentile interval of a statistic of row indices. Rows of one group are drawn together."""
    value = statistic(range(size))
    members: dict[Hashable, list[int]] = {}
    for row, group in enumerate(range(size) if groups is None else groups):
        members.setdefault(group, []).append(row)
    clusters, generator, values = list(members.values()), random.Random(seed), []
    for _ in range(resamples):
        rows = [row for cluster in generator.choices(clusters, k=len(clusters)) for row in cluster]
        try:
            values.append(statistic(rows))
        except Undefined:
            continue
    values = sorted(values or [value])
    tail = round(0.025 * (len(values) - 1))
    return Estimate(value, values[tail], values[-1 - tail])


def estimate(
    metric: Metric,
    labels: Labels,
    scores: Scores,
    *,
    baseline: Scores | None = None,
    groups: Sequence[Hashable] | None = None,
    resamples: int = 1000,
    seed: int = 0,
) -> Estimate:
    """The metric, or its lead over the `baseline` scores of the same answers (a paired bootstrap)."""

    def statistic(rows: Sequence[int]) -> float:
        drawn = [labels[row] for row in rows]
        value = metric(drawn, [scores[row] for row in rows])
        return value if baseline is None else value - metric(drawn, [baseline[row] for row in rows])

    return bootstrap(statistic, len(labels), groups=groups, resamples=resamples, seed=seed)


def estimate_mean(
    values: Sequence[float], *, baseline: Sequence[float] | None = None, seed: int = 0
) -> Estimate:
    """The mean, or its lead over the `baseline` values of the same rows (a paired bootstrap)."""
    if baseline is not None:
        values = [value - base for value, base in zip(values, baseline, strict=True)]
    return bootstrap(lambda rows: _mean([values[row] for row in rows]), len(values), seed=seed)


def _mean(values: Sequence[float]) -> float:
    if not values:
        raise Undefined("There is nothing to average.")
    return sum(values) / len(values)


def _class_sizes(labels: Labels) -> tuple[int, int]:
    wrong = sum(labels)
    if not 0 < wrong < len(labels):
        raise Undefined("Both right and wrong answers are needed.")
    return wrong, len(labels) - wrong
