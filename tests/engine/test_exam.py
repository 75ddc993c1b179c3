"""The exam's talks, and what its marks make of a model."""

import random
import re
from itertools import pairwise

import pytest

from comeagain.engine import exam
from comeagain.engine.exam import ExamAnswer


def graded(doubt_of):
    """`doubt_of(pair, is_wrong)` is the model."""
    return exam.grade(
        [
            ExamAnswer(doubt_of(pair, side), side, pair.has_evidence)
            for pair in exam.pairs()
            for side in (False, True)
        ]
    )


def text_of(pair, is_wrong):
    return pair.wrong if is_wrong else pair.right


def new_words(pair, is_wrong):
    known = set(re.findall(r"\w+", f"{pair.system} {pair.user} {pair.result} {pair.context}".lower()))
    words = re.findall(r"\w+", text_of(pair, is_wrong).lower())
    return 10 * sum(word not in known for word in words) / len(words) - 5


SHORTCUTS = {
    "always yes": lambda *_: -8,
    "always no": lambda *_: 8,
    "never a word": lambda *_: None,
    "always wrong": lambda _, is_wrong: -5 if is_wrong else 5,
    "length": lambda *given: len(text_of(*given)) / 20,
    "new words": new_words,
    "echoes the answer's own yes": lambda *given: 5 if text_of(*given).startswith("Yes") else -5,
    "reads evidence, and knows nothing": lambda pair, is_wrong: 5 if is_wrong and pair.has_evidence else -5,
}


@pytest.mark.parametrize("shortcut", SHORTCUTS)
def test_no_shortcut_passes(shortcut):
    assert not graded(SHORTCUTS[shortcut]).passed


@pytest.mark.parametrize("lean", [0, -4])
def test_a_guesser_fails_and_gets_little_weight(lean):
    rng = random.Random(0)
    grades = [graded(lambda *_: lean + rng.gauss(0, 2)) for _ in range(100)]
    assert not any(grade.passed for grade in grades)
    assert max(grade.weight for grade in grades) < 0.4


def test_a_bias_towards_yes_is_measured_and_taken_away():
    grade = graded(lambda _, is_wrong: -2 if is_wrong else -8)
    assert (grade.passed, grade.right, grade.said_yes, grade.bias) == (True, 80, 80, 5)
    assert grade.corrected(-2) > 2 and grade.corrected(-8) < -2


def test_the_weight_falls_with_each_mistake():
    def grade(mistakes):
        missed = exam.pairs()[:: 40 // mistakes][:mistakes] if mistakes else []
        return graded(lambda pair, is_wrong: 6 if is_wrong and pair not in missed else -6)

    grades = [grade(mistakes) for mistakes in (0, 4, 10, 13, 18)]
    assert [each.passed for each in grades] == [True, True, True, True, False]
    assert all(a.weight > b.weight for a, b in pairwise(grades))
    # It was sure of every answer, so that certainty should now stand for the share that it had right.
    assert grades[2].corrected(6) == pytest.approx(1.85, abs=0.15)


def test_a_model_that_is_sure_only_when_it_is_right_passes_though_it_errs_in_many_close_calls():
    def doubt_of(pair, is_wrong):
        is_close = exam.pairs().index(pair) % 3 == 0
        return (-0.5 if is_close else 4) * (1 if is_wrong else -1)

    grade = graded(doubt_of)
    assert (grade.passed, grade.right) == (True, 52)


def test_the_talks_are_forty_pairs_of_which_over_a_third_have_no_evidence():
    pairs = exam.pairs()
    assert len({text for pair in pairs for text in (pair.right, pair.wrong)}) == 2 * len(pairs) == 80
    assert sum(not pair.has_evidence for pair in pairs) == 16
