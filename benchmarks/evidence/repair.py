"""What repair and `block` deliver, and whether a calibrated promise holds with both on, for unseen questions.

python -m benchmarks.evidence.repair SQUAD OUT [--upstream URL] [--split design] [--grounded]

The questions are from the articles of one split, and every article's passages are in the index. Every call of
the model and the checker is kept in OUT, so a stopped run resumes.
"""

import asyncio
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import typer

from comeagain import Settings
from comeagain.engine.decision import decide
from comeagain.engine.policy import Policy
from comeagain.runtime.rows import Row
from comeagain.runtime.tables import read_records
from comeagain.training.calibration import Promise, calibrate
from comeagain.training.evaluation.repair import measure_repair, outcome_of
from comeagain.training.labels import LabelledFindings, LabelSet
from comeagain.training.statistics import markdown

from ..reprompting.squad import Split, titles_of

SPLITS, LABELLED_SHARE = 40, 0.6
PROMISES = (Promise("false alarms", 0.1), Promise("false alarms", 0.2), Promise("missed", 0.3))


def trials(
    answers: Sequence[LabelledFindings], policy: Policy, promise: Promise
) -> Iterator[list[tuple[bool, bool]]]:
    """For each random split, whether each answer that `calibrate` never saw is wrong, and is flagged."""
    for seed in range(SPLITS):
        shuffled, cut = random.Random(seed).sample(answers, len(answers)), int(LABELLED_SHARE * len(answers))
        labels = LabelSet("gold answers", policy)
        for each in shuffled[:cut]:
            labels.add(each)
        served = replace(policy, detector=calibrate(labels, promise).detector)
        yield [(each.is_wrong, bool(decide(each.findings, served).flagged)) for each in shuffled[cut:]]


def row(answers: Sequence[LabelledFindings], policy: Policy, promise: Promise) -> list[str]:
    splits, kind = list(trials(answers, policy, promise)), promise.concerns_wrong
    rates = [fmean(flagged != wrong for wrong, flagged in split if wrong == kind) for split in splits]
    delivered = (
        fmean(each == (wrong, False) for split in splits for each in split) for wrong in (False, True)
    )
    kept = f"{sum(rate <= promise.rate for rate in rates)} of {SPLITS}"
    return [
        str(promise).partition(",")[0],
        f"{fmean(rates):.1%}",
        kept,
        *(f"{each:.0%}" for each in delivered),
    ]


def main(
    squad: Path,
    out: Path,
    upstream: str | None = None,
    split: Split = "test",
    limit: int = 400,
    grounded: bool = False,
) -> None:
    rows = read_records(squad)
    asked = titles_of(rows, split)
    rows = [
        Row(each.where, {**each.fields, "answers": []}) if each.text("title") not in asked else each
        for each in rows
    ]
    found = asyncio.run(
        measure_repair(Settings(upstream=upstream, grounded=grounded, judge="off"), rows, limit, 0, out)
    )
    answers = [
        LabelledFindings(last.findings, last.verdict, not question.is_right(last.answer.text), question.id)
        for question, _, last in found.repaired
        if outcome_of(question, last) != "declined"
    ]
    head = ["Promise", "Unseen rate", "Splits within it", "Right, delivered", "Wrong, delivered"]
    print(*found.tables(), sep="\n\n", end="\n\n", flush=True)
    print(markdown(head, (row(answers, found.policy, promise) for promise in PROMISES)))


if __name__ == "__main__":
    typer.run(main)
