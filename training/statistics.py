"""Metrics of how well scores separate wrong from right answers, with 95% intervals. True means wrong."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

Labels = Sequence[bool] | np.ndarray
Scores = Sequence[float] | np.ndarray
Metric = Callable[[Any, Any], float]

_FEW_GROUPS = 20


class Undefined(ValueError):
    """The statistic cannot be computed, because there is no data or the labels lack a class."""


class Estimate(NamedTuple):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"

    def percent(self, sign: str = "") -> str:
        """The figure and its interval in per cent. With a `sign` of "+", a gain shows its sign."""
        return "{:{s}.1f} ({:{s}.1f} to {:{s}.1f})".format(*(100 * each for each in self), s=sign)


def auroc(labels: Labels, scores: Scores) -> float:
    """Compute AUROC from ranks. scikit-learn's input checks would make a bootstrap ten times as slow."""
    wrong = _of_both_classes(labels)
    count = int(wrong.sum())
    return float(stats.rankdata(scores)[wrong].mean() - (count + 1) / 2) / (len(wrong) - count)


def pr_auc(labels: Labels, scores: Scores) -> float:
    """Compute average precision. The trapezoid rule would overrate a constant score."""
    ranked = np.sort(np.negative(scores))
    wrong = np.sort(np.negative(scores)[_of_both_classes(labels)])
    return float(np.mean(wrong.searchsorted(wrong, "right") / ranked.searchsorted(wrong, "right")))


def accuracy(labels: Labels, scores: Scores, threshold: float = 0.5) -> float:
    return _mean(np.greater_equal(scores, threshold) == np.asarray(labels, bool))


def f1(labels: Labels, scores: Scores, threshold: float = 0.5) -> float:
    wrong, flagged = np.asarray(labels, bool), np.greater_equal(scores, threshold)
    return float(2 * (wrong & flagged).sum() / max(1, wrong.sum() + flagged.sum()))


def false_alarm_rate(labels: Labels, scores: Scores, threshold: float = 0.5) -> float:
    """The share of right answers that are flagged."""
    return _mean(np.greater_equal(scores, threshold)[~np.asarray(labels, bool)])


def miss_rate(labels: Labels, scores: Scores, threshold: float = 0.5) -> float:
    """The share of wrong answers that are not flagged."""
    return _mean(np.less(scores, threshold)[np.asarray(labels, bool)])


def reliability(labels: Labels, scores: Scores, bins: int = 10) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the size, mean score and share of wrong answers of each non-empty, equal-width score bin."""
    places = np.clip(np.multiply(scores, bins).astype(int), 0, bins - 1)
    sizes, scored, wrong = (np.bincount(places, weights) for weights in (None, scores, labels))
    held = sizes > 0
    return sizes[held], scored[held] / sizes[held], wrong[held] / sizes[held]


def calibration_error(labels: Labels, scores: Scores, bins: int = 10) -> float:
    """Expected calibration error: the mean gap between a bin's score and its share of wrong answers."""
    sizes, scored, wrong = reliability(labels, scores, bins)
    return float(np.average(abs(scored - wrong), weights=sizes))


def proportion(outcomes: Labels) -> Estimate:
    """Return the share of true values. Its exact binomial interval has width even at 0% or 100%."""
    share = _mean(outcomes)
    low, high = stats.binomtest(int(np.sum(outcomes)), len(outcomes)).proportion_ci()
    return Estimate(share, float(low), float(high))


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
    """Bootstrap a metric, or its paired difference from the `baseline` scores of the same answers."""
    wrong, ours, theirs = np.asarray(labels), np.asarray(scores), np.asarray(baseline)

    def statistic(rows: np.ndarray) -> float:
        value = metric(wrong[rows], ours[rows])
        return value if baseline is None else value - metric(wrong[rows], theirs[rows])

    return bootstrap(statistic, len(wrong), groups=groups, resamples=resamples, seed=seed)


def estimate_mean(values: Scores, *, baseline: Scores | None = None, seed: int = 0) -> Estimate:
    """Bootstrap the mean, or its paired difference from the `baseline` values of the same rows."""
    leads = np.subtract(values, 0 if baseline is None else baseline, dtype=float)
    return bootstrap(lambda rows: _mean(leads[rows]), len(leads), seed=seed)


def bootstrap(
    statistic: Callable[[np.ndarray], float],
    size: int,
    *,
    groups: Sequence[Hashable] | None = None,
    resamples: int = 1000,
    seed: int = 0,
) -> Estimate:
    """Return `statistic`, a function of row indices, with its percentile bootstrap interval.

    Rows of one group are resampled together. With few groups that understates the spread, so single rows are
    then resampled too, and the interval covers both results.
    """

    def draw(units: int, rows_of: Callable[[np.ndarray], np.ndarray]) -> list[float]:
        def value_of(drawn: np.ndarray) -> float:
            try:
                return statistic(rows_of(drawn))
            except Undefined:
                return math.nan

        if units < 2:
            return []
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            options: dict[str, Any] = {"n_resamples": resamples, "method": "percentile", "rng": seed}
            result = stats.bootstrap([np.arange(units)], value_of, vectorized=False, batch=50, **options)
            return np.nanpercentile(result.bootstrap_distribution, [2.5, 97.5]).tolist()

    value, members = statistic(np.arange(size)), dict[Hashable, list[int]]()
    for row, group in enumerate(() if groups is None else groups):
        members.setdefault(group, []).append(row)
    clusters, ends = [np.array(rows) for rows in members.values()], []
    if len(clusters) < size:
        ends += draw(len(clusters), lambda drawn: np.concatenate([clusters[each] for each in drawn]))
    if len(clusters) < _FEW_GROUPS or len(clusters) == size:
        ends += draw(size, lambda drawn: drawn)
    ends = [end for end in ends if not math.isnan(end)] or [value]
    return Estimate(value, min(ends), max(ends))


def markdown(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows))


def _mean(values: Labels | Scores) -> float:
    if not len(values):
        raise Undefined("There is nothing to average.")
    return float(np.mean(values))


def _of_both_classes(labels: Labels) -> np.ndarray:
    wrong = np.asarray(labels, bool)
    if wrong.all() or not wrong.any():
        raise Undefined("Both right and wrong answers are needed.")
    return wrong
