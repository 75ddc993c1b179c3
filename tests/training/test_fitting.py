import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from comeagain.engine.detect import load_detector
from comeagain.engine.errors import ComeAgainError
from comeagain.training.fitting import FitExample, _pack, false_alarm_threshold, fit, fit_logistic
from comeagain.training.statistics import auroc

FOUR = load_detector("four-feature")


def examples(count, truth, width=4, seed=0):
    chance = np.random.default_rng(seed)
    rows = chance.random((count, width))
    return [FitExample([row.tolist()], chance.random() < expit(truth(row))) for row in rows]


def skill(detector, unseen):
    return auroc([bool(e.wrong) for e in unseen], [detector.score(e.inputs) for e in unseen])


def test_it_is_logistic_regression_on_standardised_inputs():
    seen = examples(400, lambda row: 4 * row[0] - 3 * row[1])
    rows = np.array([example.inputs[0] for example in seen])
    standard = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    expected = (
        LogisticRegression(C=0.1, tol=1e-8).fit(standard, [e.wrong for e in seen]).decision_function(standard)
    )
    assert list(map(fit_logistic(seen).logit, rows)) == pytest.approx(expected, abs=1e-3)


def test_a_few_rows_move_the_rate_and_keep_the_ranking():
    def truth(row):
        return FOUR.classifier.logit(row) - 2

    adapted, unseen = fit(FOUR, examples(40, truth)), examples(2000, truth, seed=1)
    assert skill(adapted, unseen) == pytest.approx(skill(FOUR, unseen), abs=0.02)
    assert np.mean([adapted.score(e.inputs) - e.wrong for e in unseen]) == pytest.approx(0, abs=0.1)


def test_many_rows_overrule_the_shipped_weights():
    def truth(row):
        return -2 * FOUR.classifier.logit(row) + 6 * row[2] - 3

    assert skill(fit(FOUR, examples(1500, truth)), examples(500, truth, seed=1)) > 0.8


def test_an_answer_is_as_wrong_as_its_riskiest_statement():
    base = load_detector("claims")
    safe, risky = [0.0] * base.width, [0.0] * base.width
    risky[base.reading.NAMES.index("echo")] = 1.0
    seen = [FitExample([safe, safe], False), FitExample([safe, risky], True), FitExample([risky], True)] * 100
    detector = fit(base, seen, adapt=False)
    assert detector.score([safe, safe]) < 0.2 < 0.8 < detector.score([safe, risky])


def test_a_fresh_fit_never_takes_doubt_for_safety():
    base = load_detector("default")
    weights = fit(base, examples(300, lambda row: 4 - 8 * row[0], base.width), adapt=False).classifier.weights
    assert (base.reading.NAMES[0], weights[0]) == ("mean logprob", 0)


def test_soft_labels_are_probabilities():
    detector = fit(FOUR, [FitExample([[0.5] * 4], 0.2), FitExample([[0.5] * 4], 0.4)], adapt=False)
    assert detector.score([[0.5] * 4]) == pytest.approx(0.3, abs=1e-3)


@pytest.mark.parametrize("adapt", [True, False])
def test_the_network_learns(adapt):
    base = load_detector("four-feature-net")

    def truth(row):
        return 5 - 10 * row[3]

    assert skill(fit(base, examples(60, truth), adapt=adapt), examples(100, truth, seed=1)) > 0.75


def test_the_packed_network_agrees_with_plain_matrices():
    chance = np.random.default_rng(0)
    weights = [chance.normal(size=shape) / shape[0] ** 0.5 for shape in ((4, 512), (512, 512), (512, 1))]
    biases = [chance.normal(size=size) / 10 for size in (512, 512, 1)]
    rows = layer = np.vstack([chance.random((10, 4)), np.zeros(4), np.ones(4)])
    for matrix, bias in zip(weights[:2], biases, strict=False):
        layer = np.maximum(layer @ matrix + bias, 0)
    expected = (layer @ weights[2] + biases[2])[:, 0]
    assert list(map(_pack(weights, biases).logit, rows.tolist())) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("seen", "message"),
    [
        ([], "no labelled answers"),
        ([FitExample([[0.5] * 4], True)] * 3, "all 3 answers are wrong"),
        ([FitExample([[0.5] * 7], True), FitExample([[0.5] * 7], False)], "another kind"),
        ([FitExample([[np.nan] * 4], True), FitExample([[0.5] * 4], False)], "not finite"),
    ],
)
def test_unusable_examples_are_refused(seen, message):
    with pytest.raises(ComeAgainError, match=message):
        fit(FOUR, seen)


def test_the_threshold_flags_no_more_than_the_rate():
    scores = [n / 100 for n in range(100)]
    assert sum(score >= false_alarm_threshold(scores, 0.15) for score in scores) == 15
    assert false_alarm_threshold([0.5] * 10, 0.15) > 0.5
