"""Prepares the trial of [PAUSE]: splits SQuAD by article, and tries counts and placements on the design part.

    python -m benchmarks.reprompting.pauses DATA WORK

Each layout tunes SmolLM2-135M on the same examples. The measure is the loss on the gold answers of other
articles, which is far steadier than the share that is right.
"""

import json
import random
import sys
import time
from pathlib import Path

import torch
from accelerate import Accelerator

from comeagain.engine.reprompt.pauses import Pauser
from comeagain.models.language import load_language
from comeagain.models.tuned import TuningRecipe
from comeagain.training.statistics import estimate_mean, markdown
from comeagain.training.tuning.data import read_squad, shorten
from comeagain.training.tuning.model import PauseModel, Vocabulary
from comeagain.training.tuning.training import TuningLoop, Workspace, divergence, gold_sample

from ..data import read_rows

ARTICLES = {"tune": slice(8), "design": slice(8, 10), "test": slice(10, None)}
LAYOUTS = [("end", 0), ("question", 32), ("question", 5), ("end", 10), ("end", 3), ("throughout", 32)]
"""The first is the control."""
RECIPE = TuningRecipe(model="HuggingFaceTB/SmolLM2-135M-Instruct", passage_words=70)
EXAMPLES, QUESTIONS = 320, 200


def split(data: Path, work: Path) -> None:
    rows = read_rows(data / "squad_v2_dev_half.jsonl")
    titles = sorted({row["title"] for row in rows})
    for name, articles in ARTICLES.items():
        passages = sorted({row["context"] for row in rows if row["title"] in titles[articles]})
        random.Random(0).shuffle(passages)
        kept = (row for passage in passages for row in rows if row["context"] == passage and row["answers"])
        (work / f"squad-{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))


def losses(work: Path, pauser: Pauser) -> list[float]:
    vocabulary = Vocabulary(RECIPE.model)

    def samples(name: str, count: int) -> list:
        examples = random.Random(0).sample(read_squad(str(work / f"squad-{name}.jsonl")), count)
        return [gold_sample(shorten(each, RECIPE.passage_words), vocabulary, pauser) for each in examples]

    model = PauseModel(RECIPE.model, vocabulary, torch.device("cpu"))
    model.unfreeze("reverse-proxy")
    (work / "unfinished").mkdir(exist_ok=True)
    trainer = TuningLoop(
        RECIPE, Accelerator(cpu=True, device_placement=False), Workspace(work), lambda *_: None
    )
    trainer.train(f"{pauser.placement} {pauser.cap}", model, samples("tune", EXAMPLES))
    with torch.no_grad():
        return [
            divergence(model([each.prompt], [each.answer]), [each]).item()
            for each in samples("design", QUESTIONS)
        ]


def main(data: Path, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    split(data, work)
    tag, found, rows = load_language(None), [], []
    for placement, cap in LAYOUTS:
        began = time.perf_counter()
        found.append(losses(work, Pauser(tag, cap=cap, placement=placement)))
        change = estimate_mean(found[-1], baseline=found[0])
        interval = f"{change.value:+.2f} ({change.low:+.2f} to {change.high:+.2f})"
        rows.append([placement, cap, f"{sum(found[-1]) / QUESTIONS:.2f}", interval])
        print(*rows[-1], f"{time.perf_counter() - began:.0f} s", file=sys.stderr, flush=True)
    print(markdown(["Placement", "Most pauses", "Loss", "Change"], rows))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
