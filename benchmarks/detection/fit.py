"""Fits the default detector.

python benchmarks/detection/fit.py DATA RECORDED
"""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
from msgspec.structs import replace
from recorded import load, split

from comeagain.engine import detect
from comeagain.engine.align import align
from comeagain.engine.answer import Token
from comeagain.engine.detect import TokenDetector, save_detector
from comeagain.engine.detect.classifiers import Linear
from comeagain.engine.detect.doubt import NAMES
from comeagain.engine.prompt import Message, Prompt
from comeagain.training.fitting import Example, fit
from comeagain.training.recordings import Recording

WRONG_SHARE = 0.3
"""Every set is weighted to this, or the fit would learn which set an answer is from."""
MOST_WEIGHT = 2000
FALSE_ALARMS = 0.14
FEWEST = 20
GUESS = 0.05
GUESSED = {
    "sentence": "The old mill was founded by Harrowgate.",
    "prose": "The old mill was founded by Harrowgate. It stands in Kelby. It has a wheel.",
}
THRESHOLD_ONLY = "choices"
"""A single letter has one probability, which says nothing of how to weigh the inputs."""
UNFITTED = TokenDetector(
    name="default", threshold=0.5, inputs="doubt", classifier=Linear((0.0,) * len(NAMES), 0)
)

Sets = Mapping[str, Sequence[Recording]]


def as_prose(steps: Sequence[Recording]) -> Iterator[Recording]:
    """No long prose with labels may be fitted on, so steps without their conclusion stand in for it."""
    for each in steps:
        ends = np.cumsum([len(token) for token in each.tokens])
        if kept := int(np.searchsorted(ends, each.text.rfind("\nAnswer"), side="right")):
            tokens = each.tokens[:kept]
            yield replace(
                each, text="".join(tokens), tokens=tokens, logprobs=each.logprobs[:kept], top_logprobs=[]
            )


def examples_of(sets: Sets) -> dict[str, list[tuple[Recording, Example]]]:
    def read(recordings: Sequence[Recording]) -> list[tuple[Recording, Example]]:
        rows = ((each, UNFITTED.detect(each.prompt, each.answer).inputs) for each in recordings)
        return [(each, Example(inputs, bool(each.is_wrong))) for each, inputs in rows if inputs]

    found = {name: read(own) for name, own in sets.items()}
    prose = read(list(as_prose(sets["step-by-step"])))
    return found | {"prose": [pair for pair in prose if pair[1].inputs[0][NAMES.index("prose")]]}


def fitted(sets: Mapping[str, Sequence[Example]], without: Collection[str] = ()) -> TokenDetector:
    """`without` names inputs to leave out."""
    weighted = []
    for own in filter(None, (own for name, own in sets.items() if name != THRESHOLD_ONLY)):
        share, size = fmean(example.wrong for example in own), min(1, MOST_WEIGHT / len(own))
        for inputs, wrong, _ in own:
            row = [0.0 if name in without else value for name, value in zip(NAMES, inputs[0], strict=True)]
            balance = WRONG_SHARE / share if wrong else (1 - WRONG_SHARE) / (1 - share)
            weighted.append(Example([row], wrong, size * min(balance, 4)))
    detector = fit(UNFITTED, weighted, adapt=False)
    # A bound keeps a weight above zero even where its input was left out.
    weights = zip(NAMES, detector.classifier.weights, strict=True)
    kept = tuple(0.0 if name in without else weight for name, weight in weights)
    detector = replace(detector, classifier=replace(detector.classifier, weights=kept))
    return replace(detector, **_thresholds(detector, sets))


def lone_guess(detector: TokenDetector, temperature: float, text: str) -> float:
    """The score of a fluent text with one guessed name, which the threshold for its kind must flag."""
    words = re.findall(r" ?\w+|\.", text)
    tokens = [Token(word, math.log(GUESS if word == " Harrowgate" else 0.99)) for word in words]
    prompt = Prompt((Message("user", "Who founded the old mill?"),), temperature=temperature)
    return detector.score(detector.rows(prompt, align(text, tokens)))


def _thresholds(detector: TokenDetector, sets: Mapping[str, Sequence[Example]]) -> dict:
    """Within a group every set counts alike, however large it is."""
    right = defaultdict(lambda: defaultdict(list))
    for name, own in sets.items():
        for example in own:
            if not example.wrong:
                group = detector.reading.group(example.inputs[0])
                for key in (group, group.partition(",")[0], ""):
                    right[key][name].append(detector.score(example.inputs))

    def quantile(*keys: str) -> float:
        samples = next(filter(None, ([s for s in right[key].values() if len(s) >= FEWEST] for key in keys)))
        weights = np.concatenate([np.full(len(each), 1 / len(each)) for each in samples])
        found = np.quantile(np.concatenate(samples), 1 - FALSE_ALARMS, weights=weights, method="inverted_cdf")
        return round(float(found), 3)

    kinds = ("choice", "phrase", "sentence", "steps", "prose")
    groups = {f"{kind}, {how}": kind for kind in kinds for how in ("greedy", "sampled")}
    thresholds = {key: quantile(key, kind, "") for key, kind in groups.items()}
    for (kind, text), (how, temperature) in product(GUESSED.items(), (("greedy", 0), ("sampled", 1))):
        key = f"{kind}, {how}"
        thresholds[key] = min(thresholds[key], round(lone_guess(detector, temperature, text), 3))
    return {"threshold": quantile(""), "thresholds": thresholds}


if __name__ == "__main__":
    found = examples_of(split(load(Path(sys.argv[1]), Path(sys.argv[2])), testing=False))
    result = fitted({name: [example for _, example in own] for name, own in found.items()})
    made = {
        "command": "benchmarks/detection/fit.py",
        "answers": {name: len(own) for name, own in found.items()},
        "labels": "automatic",
        "thresholds": f"each flags {FALSE_ALARMS:.0%} of the right answers of its group",
        "inputs": NAMES,
    }
    save_detector(replace(result, made=made), Path(detect.__file__).parent / "weights" / "default.json")
    print(dict(zip(NAMES, result.classifier.weights, strict=True)), result.thresholds)
