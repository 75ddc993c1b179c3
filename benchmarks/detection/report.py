"""Tests the default detector on questions that it was not fitted on, with the answering model left out too.

python benchmarks/detection/report.py DATA RECORDED
"""

import sys
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

from fit import examples_of, fitted
from recorded import load, split

from comeagain.engine.detect import load_detector
from comeagain.engine.detect.doubt import NAMES
from comeagain.training.evaluation.detection import BASELINES, Graded, score_baseline
from comeagain.training.recordings import Recording
from comeagain.training.statistics import auroc, estimate, false_alarm_rate, miss_rate

PAPERS = NAMES[:4]
ABLATED = ("short", "step-by-step", "trivia-360m-greedy", "trivia-360m-sampled")


def main(data: Path, recorded: Path) -> None:
    sets = load(data, recorded)
    seen, unseen = examples_of(split(sets, testing=False)), examples_of(tested := split(sets, testing=True))
    del unseen["prose"]
    tested["easy-test, sampled"] = [each for each in tested["easy-test"] if each.temperature]
    unseen["easy-test, sampled"] = [pair for pair in unseen["easy-test"] if pair[0].temperature]
    large = {each.model for each in sets["short"]}

    @cache
    def detector(left_out: str, without: Collection[str] = ()):  # noqa: ANN202
        return fitted({n: [e for r, e in own if r.model != left_out] for n, own in seen.items()}, without)

    def scores(pairs: Sequence, without: Collection[str] = ()) -> list[tuple[float, float]]:
        """SmolLM2 is never left out: it is the only source of greedy answers."""
        own = ((detector(r.model if r.model in large else "", without), e.inputs) for r, e in pairs)
        return [(each.score(rows), each.threshold_for(rows)) for each, rows in own]

    print("| Set | Answers | Skipped | default | claims | Mean | Four | WEPR | Flagged: right | wrong |")
    for name, pairs in unseen.items():
        labels, ours = [example.wrong for _, example in pairs], scores(pairs)
        flags = [score >= threshold for score, threshold in ours]
        figures = (
            baselines([recording for recording, _ in pairs]) if 5 <= sum(labels) <= len(labels) - 5 else {}
        )
        cells = [name, len(pairs), len(tested[name]) - len(pairs)]
        cells += [estimate(auroc, labels, [score for score, _ in ours]) if figures else ""]
        cells += [f"{auroc(labels, each):.2f}" for each in figures.values()]
        cells += [f"{false_alarm_rate(labels, flags):.0%}", f"{1 - miss_rate(labels, flags):.0%}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    print("\n| Inputs |", " | ".join(ABLATED), "|")
    ablations = {"all": (), **{f"without {name}": (name,) for name in PAPERS}, "without all four": PAPERS}
    for title, without in (ablations | {"the four alone": NAMES[4:]}).items():
        found = (
            auroc([e.wrong for _, e in unseen[name]], [score for score, _ in scores(unseen[name], without)])
            for name in ABLATED
        )
        print(f"| {title} |", " | ".join(f"{each:.3f}" for each in found), "|", flush=True)


def baselines(recordings: Sequence[Recording]) -> Mapping[str, Sequence[float]]:
    """The four features and WEPR are cross-validated on these very answers, which favours them."""
    old, graded = load_detector("claims"), [Graded(r.prompt, r.answer, bool(r.is_wrong)) for r in recordings]
    return {
        "claims": [old.detect(each.prompt, each.answer).score or 0 for each in graded],
        "mean logprob": [-BASELINES["mean logprob"](each.answer)[0] for each in graded],
        **{name: score_baseline(BASELINES[name], graded, ()).scores for name in ("four features", "WEPR")},
    }


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
