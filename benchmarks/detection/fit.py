"""Fits the default detector.

python -m benchmarks.detection.fit DATA RECORDED
"""

import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from comeagain.engine import detect
from comeagain.engine.align import align
from comeagain.engine.answer import Token
from comeagain.engine.detect import TokenDetector, save_detector
from comeagain.engine.detect.classifiers import Linear
from comeagain.engine.detect.key_words import GROUPS, KeyWordReading
from comeagain.engine.prompt import Prompt
from comeagain.training.fitting import FitExample, false_alarm_threshold, fit
from comeagain.training.recordings import Recording

from .recorded import load

WRONG_SHARE = 0.3
"""Every set is weighted to this, or the fit would learn which set an answer is from."""
MOST_WEIGHT = 2000
FALSE_ALARMS = 0.14
FEWEST = 20
MILL = "Who founded the old mill?"
GUESSES = {
    "choice": (f"{MILL} A) Kelby B) Harrowgate", "*B", 0.65),
    "sentence": (MILL, "The old mill was founded by *Harrowgate.", 0.05),
    "prose": (MILL, "The old mill was founded by *Harrowgate. It stands in Kelby. It has a wheel.", 0.05),
}
"""By kind: a question, an answer that the threshold must flag, and the starred word's probability.

A small model doubts so much that a rate of false alarms alone would pass a large model's lone guess. No
multiple choices and little prose may be fitted on, so the guess alone sets their thresholds.
"""
NAMES = KeyWordReading.NAMES
UNFITTED = TokenDetector(
    name="default", threshold=0.5, inputs="key-words", classifier=Linear((0.0,) * len(NAMES), 0)
)

Sets = Mapping[str, Sequence[FitExample]]


def examples_of(recordings: Sequence[Recording]) -> list[FitExample]:
    rows = ((each, UNFITTED.detect(each.prompt, each.answer).inputs) for each in recordings)
    return [FitExample(inputs, bool(each.is_wrong)) for each, inputs in rows if inputs]


def group_of(example: FitExample) -> str:
    return KeyWordReading.group(example.inputs[0])


def balanced(examples: Sequence[FitExample]) -> Iterator[FitExample]:
    share, size = fmean(example.wrong for example in examples), min(1, MOST_WEIGHT / len(examples))
    for inputs, wrong, _ in examples:
        balance = WRONG_SHARE / share if wrong else (1 - WRONG_SHARE) / (1 - share)
        yield FitExample(inputs, wrong, size * min(balance, 4))


def score_of_guess(detector: TokenDetector, question: str, marked: str, probability: float) -> float:
    words = re.findall(r" ?\*?\w+|\.", marked)
    tokens = [Token(word.replace("*", ""), math.log(probability if "*" in word else 0.99)) for word in words]
    return detector.score(detector.rows(Prompt.of(question), align(marked.replace("*", ""), tokens)))


def with_thresholds(detector: TokenDetector, sets: Sets) -> TokenDetector:
    right = [example for own in sets.values() for example in own if not example.wrong]

    def usual(*groups: str) -> float:
        """The threshold for the first of `groups` that has enough right answers. A kind names two groups."""
        samples = ([each for each in right if group_of(each).startswith(group)] for group in groups)
        scores = [detector.score(each.inputs) for each in next(own for own in samples if len(own) >= FEWEST)]
        return round(false_alarm_threshold(scores, FALSE_ALARMS), 3)

    thresholds = {}
    for group in GROUPS:
        kind = group.partition(",")[0]
        most = score_of_guess(detector, *GUESSES[kind]) if kind in GUESSES else 1
        by_rate = 1 if kind in ("choice", "prose") else usual(group, kind)
        thresholds[group] = min(by_rate, math.floor(1000 * most) / 1000)
    return replace(detector, threshold=usual(""), thresholds=thresholds)


if __name__ == "__main__":
    recordings = load(Path(sys.argv[1]), Path(sys.argv[2]), testing=False)
    sets = {name: examples_of(own) for name, own in recordings.items()}
    result = fit(UNFITTED, [each for own in sets.values() for each in balanced(own)], adapt=False)
    made = {
        "command": "benchmarks/detection/fit.py",
        "answers": {name: len(own) for name, own in sets.items()},
        "labels": "automatic, and model-labelled for the easy questions",
        "thresholds": f"each flags {FALSE_ALARMS:.0%} of its group's right answers, or else a lone guess",
        "inputs": NAMES,
    }
    result = replace(with_thresholds(result, sets), made=made)
    save_detector(result, Path(detect.__file__).parent / "weights" / "default.json")
    print(result.classifier, result.threshold, result.thresholds)
