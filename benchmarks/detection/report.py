"""Tests the default detector on questions that it was not fitted on, beside earlier ones and plain baselines.

python -m benchmarks.detection.report DATA RECORDED
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from comeagain.engine.detect import load_detector
from comeagain.training.evaluation.detection import BASELINES, Graded, score_baseline
from comeagain.training.recordings import Recording
from comeagain.training.statistics import auroc, estimate, false_alarm_rate, miss_rate

from .recorded import load

DETECTORS = {name: load_detector(name) for name in ("default", "doubt", "claims")}


def report(name: str, recordings: Sequence[Recording]) -> None:
    """Print one row. The four features are cross-validated on these very answers, which favours them."""
    graded, found = [], []
    for each in recordings:
        prompt, answer = each.prompt, each.answer
        detections = [detector.detect(prompt, answer) for detector in DETECTORS.values()]
        if detections[0].score is not None:
            graded.append(Graded(prompt, answer, bool(each.is_wrong)))
            found.append(detections)
    labels, by_detector = [each.wrong for each in graded], list(zip(*found, strict=True))
    ours, *others = [[each.score or 0 for each in own] for own in by_detector]
    others.append([-BASELINES["mean logprob"](each.answer)[0] for each in graded])
    others.append(score_baseline(BASELINES["four features"], graded, ()).scores)
    cells = [name, f"{len(graded)} of {len(recordings)}", estimate(auroc, labels, ours)]
    cells += [f"{auroc(labels, scores):.3f}" for scores in (ours, *others)]
    for own in by_detector[:2]:
        flags = [(each.score or 0) >= (each.threshold or 1) for each in own]
        cells.append(f"{false_alarm_rate(labels, flags):.0%}, {1 - miss_rate(labels, flags):.0%}")
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    sets = load(Path(sys.argv[1]), Path(sys.argv[2]), testing=True)
    sets["easy-test"] = [each for each in sets["easy-test"] if each.temperature]
    print(
        "| Set | Scored | AUROC |", " | ".join(DETECTORS), "| Mean | Four | Right, wrong flagged | By doubt |"
    )
    for name, own in sets.items():
        report(name, own)
