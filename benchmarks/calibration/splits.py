"""Calibrates on 500 random questions, again and again, and tests on the rest.

python benchmarks/calibration/splits.py RECORDINGS [RECORDINGS ...]
"""

import random
import sys
from pathlib import Path
from statistics import fmean

from comeagain.cli.calibration.fitting import calibrate
from comeagain.cli.calibration.items import Item
from comeagain.cli.calibration.thresholds import Promise
from comeagain.cli.recordings import Recording, read_recordings
from comeagain.engine.detect import TokenDetector, load_detector
from comeagain.engine.statistics import calibration_error, false_alarm_rate, miss_rate

QUESTIONS = 500
SPLITS = 200
RATE = 0.1


def items_of(detector: TokenDetector, recordings: list[Recording]) -> list[Item]:
    return [
        Item(detection.inputs, bool(recording.is_wrong), recording.prompt.question)
        for recording in recordings
        if (detection := detector.detect(recording.prompt, recording.answer)).score is not None
    ]


def one_split(base: TokenDetector, items: list[Item], seed: int) -> dict[str, float]:
    generator = random.Random(seed)
    shuffled = generator.sample(items, len(items))
    given, rest = shuffled[:QUESTIONS], shuffled[QUESTIONS:]
    labels = [item.is_wrong for item in rest]

    def scores(detector: TokenDetector) -> list[float]:
        return [detector.score(item.inputs) for item in rest]

    plain = scores(calibrate(base, given).detector)
    by_chance = [generator.random() < score for score in plain]
    figures = {
        "Calibration error before": calibration_error(labels, scores(base)),
        "Calibration error after": calibration_error(labels, plain),
        "Calibration error of true probabilities on as many answers": calibration_error(by_chance, plain),
    }
    for promise, rate in (
        (Promise("false alarms", RATE), false_alarm_rate),
        (Promise("missed", RATE), miss_rate),
    ):
        detector = calibrate(base, given, promise).detector
        promised = scores(detector)
        observed = rate(labels, promised, detector.threshold)
        figures[f"Promising {promise.error}: calibration error"] = calibration_error(labels, promised)
        figures[f"Promising {promise.error}: rate"] = observed
        figures[f"Promising {promise.error}: splits within {RATE}"] = observed <= RATE
    return figures


def main(paths: list[Path]) -> None:
    base = load_detector("default")
    items = items_of(base, [recording for path in paths for recording in read_recordings(path)])
    splits = [one_split(base, items, seed) for seed in range(SPLITS)]
    print(f"Means of {SPLITS} splits, each tested on {len(items) - QUESTIONS} answers")
    for name in splits[0]:
        print(f"{fmean(split[name] for split in splits):.3f}  {name}")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
