"""Fits the heads of the paraphrase gate, or measures how many faithful and subtly changed pairs pass it.

    python -m benchmarks.reprompting.gate [--fit] [--mistakes]

The pairs are model-written and model-labelled. Nothing was fitted or chosen on the part named `test`.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np
import torch
import typer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict

from comeagain.engine.entailment import DEFAULT_MODEL, MULTILINGUAL_MODEL, LinearProbe
from comeagain.engine.reprompt.details import keeps_details
from comeagain.engine.reprompt.gates import HEADS, gate, keeps_meaning
from comeagain.engine.text import language_of
from comeagain.models.entailment import load_entailment
from comeagain.runtime.reprompt import load_reader
from comeagain.runtime.rows import Row
from comeagain.runtime.settings import Settings
from comeagain.runtime.tables import read_records

PAIRS = Path(__file__).with_name("pairs.tsv")
LAYERS = [7, 9, 12]
PASSING = 0.88
"""The share of faithful pairs that a head lets through, in cross-validation."""


def texts(pair: Row) -> tuple[str, str]:
    return pair.text("question"), pair.text("paraphrase")


def fit_head(name: str, pairs: Sequence[Row]) -> LinearProbe:
    ways = [way for pair in pairs for way in (texts(pair), texts(pair)[::-1])]
    states = torch.stack([each.states for each in load_entailment(name).encode(ways, LAYERS)])
    rows = states.view(len(pairs), 2, -1).sum(1).numpy()
    changed = np.array([pair.text("change") != "none" for pair in pairs])
    # A value that hardly varies holds little but rounding, which differs from one machine to the next.
    centre, spread = rows.mean(0), np.maximum(rows.std(0), np.median(rows.std(0)) / 2)
    model = LogisticRegression(C=0.03, max_iter=500)
    scaled, questions = (rows - centre) / spread, [pair.text("question") for pair in pairs]
    unseen = cross_val_predict(
        model, scaled, changed, groups=questions, cv=GroupKFold(8), method="decision_function"
    )
    weights = model.fit(scaled, changed).coef_[0] / spread
    bias = model.intercept_[0] - weights @ centre - np.quantile(unseen[~changed], PASSING)
    return LinearProbe(LAYERS, [float(f"{value:.4g}") for value in (*weights, bias / 2)])


def judges() -> dict[str, Callable[[str, str], bool]]:
    read = load_reader(Settings())

    def ways(first: str, second: str) -> list:
        return read([(first, second), (second, first)], language_of(first) in ("en", None))

    def details(question: str, paraphrase: str) -> bool:
        return keeps_details(question, paraphrase, language_of(question))

    return {
        "Entailment both ways, at 0.5": lambda *pair: min(way.entailment for way in ways(*pair)) >= 0.5,
        "The exact checks": details,
        "The exact checks and the head": lambda *pair: details(*pair) and keeps_meaning(ways(*pair)),
        "Those and coverage": lambda question, paraphrase: not gate(question, [paraphrase], read)[0].rejected,
    }


def main(fit: bool = False, mistakes: bool = False) -> None:
    pairs = [pair for pair in read_records(PAIRS) if (pair.text("part") == "test") != fit]
    if fit:
        heads = {name: fit_head(name, pairs) for name in (DEFAULT_MODEL, MULTILINGUAL_MODEL)}
        HEADS.write_bytes(msgspec.json.encode(heads) + b"\n")
        return
    faithful = [pair for pair in pairs if pair.text("change") == "none"]
    changed = [pair for pair in pairs if pair.text("change") != "none"]
    print(
        f"| Gate | Faithful passed, of {len(faithful)} | Changed passed, of {len(changed)} |\n|---|---|---|"
    )
    for name, judge in judges().items():
        kept, missed = ([judge(*texts(pair)) for pair in own] for own in (faithful, changed))
        print(f"| {name} |", *(f"{sum(each)} ({fmean(each):.1%}) |" for each in (kept, missed)))
    for pair, passed in zip(faithful + changed, kept + missed, strict=True):
        if mistakes and passed != (pair in faithful):
            print(pair.text("change"), *texts(pair), sep="\t")


if __name__ == "__main__":
    typer.run(main)
