"""Fits a detector's classifier and thresholds to labelled answers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.neural_network import MLPClassifier

from ..engine.detect import TokenDetector
from ..engine.detect.classifiers import WEIGHT_OFFSET, Linear, Network
from ..engine.detect.earlier.claims import discount
from ..engine.errors import ComeAgainError

USUAL_FALSE_ALARMS = 0.15
"""The default share of right answers that a threshold flags."""


# L2 penalties on standardised weights. The loss is summed over answers, so more data outweighs them.
_SHRINK = 10.0
_STAY_NEAR = 40.0
_KEEP_SCALE = 2.0
_LEAST_SPREAD = 0.05

_UNITS = 512
_BATCH = 64
_STEPS, _RATE = 1500, 1e-3
# Adapting takes a few small steps from the fitted weights, so it cannot stray far even on little data.
_ADAPTING_EPOCHS, _ADAPTING_RATE = 10, 2e-4


class FitExample(NamedTuple):
    inputs: list[list[float]]
    """`Detection.inputs`: a row for each statement of the answer."""
    wrong: float
    """True, false, or the probability that the answer is wrong."""
    weight: float = 1.0


def fit(
    base: TokenDetector, examples: Sequence[FitExample], *, adapt: bool = True, seed: int = 0
) -> TokenDetector:
    """Return `base` with a refitted classifier of the same kind, kept near the old weights if `adapt`.

    The per-kind thresholds and the calibration are dropped, since they fit the old scores. The caller must
    choose a new `threshold`.
    """
    table, old = Table(examples, base.width, base.reading.UNWEIGHED), base.classifier
    if isinstance(old, Linear):
        signs = [base.reading.SIGNS.get(name, 0) for name in base.reading.NAMES]
        classifier = _fit_linear(table, old if adapt else None, signs)
    else:
        classifier = _fit_network(table, old if adapt else None, seed)
    return replace(base, classifier=classifier, thresholds={}, calibration=None)


def fit_logistic(examples: Sequence[FitExample]) -> Linear:
    """Fit logistic regression on rows of any width, for baselines."""
    return _fit_linear(Table(examples, len(examples[0].inputs[0]) if examples else 0), None, ())


def false_alarm_threshold(right_scores: Sequence[float], rate: float = USUAL_FALSE_ALARMS) -> float:
    """Return the lowest threshold that flags at most `rate` of these right answers."""
    ranked = sorted(right_scores, reverse=True)
    return math.nextafter(ranked[min(int(rate * len(ranked)), len(ranked) - 1)], 1)


class Table:
    """The feature rows of all examples in one matrix. `starts` and `sizes` locate each example's rows."""

    def __init__(self, examples: Sequence[FitExample], width: int, unweighed: int = 0) -> None:
        _check(examples, width)
        self.rows = np.array([row for example in examples for row in example.inputs], dtype=float)
        self.rows = self.rows[:, : width - unweighed]
        self.wrong = np.array([example.wrong for example in examples], dtype=float)
        self.weights = np.array([example.weight for example in examples], dtype=float)
        self.sizes = np.array([len(example.inputs) for example in examples])
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.discounts = np.array([discount(i) for size in self.sizes for i in range(size)])
        if not np.isfinite(self.rows).all():
            raise ComeAgainError("Cannot fit a detector: some inputs are not finite numbers.")


def _check(examples: Sequence[FitExample], width: int) -> None:
    if not examples:
        raise ComeAgainError("Cannot fit a detector: there are no labelled answers.")
    if any(not example.inputs or any(len(row) != width for row in example.inputs) for example in examples):
        raise ComeAgainError(
            f"Cannot fit this detector, which reads {width} inputs, on answers that another kind scored."
        )
    if len({float(example.wrong) for example in examples}) == 1:
        label = "wrong" if examples[0].wrong >= 0.5 else "right"
        raise ComeAgainError(
            f"Cannot fit a detector: all {len(examples)} answers are {label}, and it needs some of each."
        )


def _fit_linear(table: Table, prior: Linear | None, signs: Sequence[int]) -> Linear:
    """Fit logistic regression in which an answer's log-odds are those of its riskiest row.

    With a `prior`, the weights are regularised towards a multiple of the prior's. The bias is free, and the
    multiple is only lightly penalised.
    """
    centre, spread = table.rows.mean(axis=0), np.maximum(table.rows.std(axis=0), _LEAST_SPREAD)
    known = np.array(prior.weights) if prior else np.zeros(len(centre))
    centred = table.rows - centre
    along = known * spread
    design = np.column_stack([centred / spread, np.ones(len(centred))])
    # With the prior's scale set to its optimum for any weights, the penalty is a quadratic form in them.
    penalty = np.zeros((design.shape[1],) * 2)
    penalty[:-1, :-1] = (_STAY_NEAR if prior else _SHRINK) * np.eye(len(centre))
    penalty[:-1, :-1] -= np.outer(along, along) * _STAY_NEAR**2 / (_KEEP_SCALE + _STAY_NEAR * along @ along)
    start = np.append(along, 0.0)

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ parameters - table.discounts
        highest = np.maximum.reduceat(logits, table.starts)
        decides = logits == np.repeat(highest, table.sizes)
        errors = (
            table.weights * (expit(highest) - table.wrong) / np.add.reduceat(decides, table.starts, dtype=int)
        )
        value = table.weights @ (np.logaddexp(0, highest) - table.wrong * highest)
        gradient, pull = (decides * np.repeat(errors, table.sizes)) @ design, penalty @ (parameters - start)
        return float(value + pull @ (parameters - start) / 2), gradient + pull

    bounds = [(0 if sign > 0 else None, 0 if sign < 0 else None) for sign in signs]
    bounds += [(None, None)] * (design.shape[1] - len(bounds))
    *scaled, bias = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    weights = np.array(scaled) / spread
    return Linear(tuple(round(float(w), 6) for w in weights), round(float(bias - weights @ centre), 6))


def _fit_network(table: Table, prior: Network | None, seed: int) -> Network:
    """Train the paper's 4-512-512-1 network with Adam. Its middle layer is stored at one byte per weight."""
    # A soft label becomes two weighted copies of the row, one for each class.
    rows = np.tile(table.rows[table.starts], (2, 1))
    labels = np.repeat([1, 0], len(table.wrong))
    weights = np.concatenate([table.weights * table.wrong, table.weights * (1 - table.wrong)])
    rows, labels, weights = rows[weights > 0], labels[weights > 0], weights[weights > 0]

    model = MLPClassifier(
        (prior.output.width if prior else _UNITS,) * 2,
        batch_size=min(_BATCH, len(rows)),  # pyright: ignore[reportArgumentType]
        learning_rate_init=_ADAPTING_RATE if prior else _RATE,
        random_state=np.random.RandomState(seed),
    )
    model.partial_fit(rows[:_BATCH], labels[:_BATCH], classes=[0, 1])
    if prior:
        model.coefs_ = [matrix.astype(float) for matrix, _ in prior.layers]
        model.intercepts_ = [biases.astype(float) for _, biases in prior.layers]
    for _ in range(_ADAPTING_EPOCHS if prior else min(100, -(-_STEPS * _BATCH // len(rows)))):
        model.partial_fit(rows, labels, sample_weight=weights)
    return _pack(model.coefs_, model.intercepts_)


def _pack(weights: list[np.ndarray], biases: list[np.ndarray]) -> Network:
    scales = np.maximum(np.abs(weights[1]).max(axis=0), 1e-12) / 127
    return Network(
        first=tuple(map(Linear, map(_short, weights[0].T), _short(biases[0]))),
        second=(np.rint(weights[1] / scales) + WEIGHT_OFFSET).astype(np.uint8).tobytes(),
        second_scales=_short(scales),
        second_biases=_short(biases[1]),
        output=Linear(_short(weights[2][:, 0]), float(biases[2][0])),
    )


def _short(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.4g}") for value in values)
