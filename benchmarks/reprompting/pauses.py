"""A trial of [PAUSE] that an answer's length cannot sway, against a control that is tuned alike.

    python -m benchmarks.reprompting.pauses SQUAD OUT [--placement throughout --max-pauses 32]

Both arms tune LoRA adapters on the same SQuAD questions, and are asked about other articles. A third of the
questions cannot be answered. Each arm learns to reply with the bare phrase or to decline, so an exact match
can grade it. A stopped run resumes from OUT.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import msgspec
import torch
import typer
from accelerate import Accelerator

from comeagain.engine.grading import normalise
from comeagain.engine.prompt import Prompt
from comeagain.engine.reprompt.pauses import Pauser, Placement, fit_cuts
from comeagain.models.checker.folder import ENGLISH
from comeagain.models.checker.trained import TrainedChecker
from comeagain.models.language import load_language
from comeagain.models.tuned import TuningRecipe
from comeagain.runtime.rows import Row
from comeagain.runtime.tables import read_records
from comeagain.training.checker.examples import Example, Labelled
from comeagain.training.checker.threshold import score
from comeagain.training.statistics import estimate_mean, markdown
from comeagain.training.tuning.data import TuningExample, shorten
from comeagain.training.tuning.model import PauseModel, Vocabulary
from comeagain.training.tuning.training import Sample, TuningLoop, Workspace, divergence

from .squad import Split, titles_of

CONTROL = "No pauses"
INSTRUCTION = "Answer from the passage, or say so if you cannot."
DECLINE = "Not stated"
PASSAGE_WORDS, ANSWER_TOKENS, AT_ONCE = 60, 16, 20


class Reply(NamedTuple):
    text: str
    loss: float
    """The gold reply's negative log-probability, which does not depend on what the model writes."""


def questions(rows: Sequence[Row], split: Split, count: int) -> list[TuningExample]:
    """Questions with their passages cut short. Every third has `DECLINE` for its gold answer."""
    titles, shuffled = titles_of(rows, split), random.Random(0).sample(rows, len(rows))

    def of_kind(column: str) -> Iterator[TuningExample]:
        for row in shuffled:
            if row.text("title") in titles and (phrases := tuple(row.texts(column))):
                whole = TuningExample(row.text("question").strip(), phrases, row.text("context"))
                # An impossible question keeps the words that seem to answer it, so that no cut gives it away.
                short = shorten(whole, PASSAGE_WORDS)
                yield short if column == "answers" else msgspec.structs.replace(short, gold=(DECLINE,))

    answerable = of_kind("answers")
    threes = zip(answerable, answerable, of_kind("plausible_answers"), strict=False)
    return list(islice((each for three in threes for each in three), count))


def replies(
    recipe: TuningRecipe,
    pauser: Pauser,
    tuning: Sequence[TuningExample],
    test: Sequence[TuningExample],
    folder: Path,
) -> list[Reply]:
    """Tune one arm, and return its greedy replies to the test questions."""
    vocabulary = Vocabulary(recipe.model)

    def sample(example: TuningExample) -> Sample:
        answer = [*vocabulary.encode(example.gold[0]), vocabulary.tokenizer.eos_token_id]
        prompt = vocabulary.prompt(INSTRUCTION, pauser(example.text).text)
        return Sample(prompt, answer, torch.tensor(answer)[:, None], torch.ones(len(answer), 1))

    model = PauseModel(recipe.model, vocabulary, torch.device("cpu"))
    torch.manual_seed(recipe.seed)
    model.unfreeze(recipe.method)
    (folder / "unfinished").mkdir(parents=True, exist_ok=True)
    loop = TuningLoop(recipe, Accelerator(cpu=True, device_placement=False), Workspace(folder), _progress)
    loop.train("model", model, list(map(sample, tuning)))
    model.merge()
    found = []
    for start in range(0, len(test), AT_ONCE):
        samples = list(map(sample, test[start : start + AT_ONCE]))
        answers, logits = model.answer([each.prompt for each in samples], ANSWER_TOKENS)
        for each, answer, own in zip(samples, answers, logits.split(list(map(len, answers))), strict=True):
            with torch.no_grad():
                along_gold = own if answer == each.answer else model([each.prompt], [each.answer])
            found.append(Reply(vocabulary.decode(answer).strip(), divergence(along_gold, [each]).item()))
        _progress("Asking", len(found), len(test), None)
    return found


def _progress(title: str, done: int, total: int, loss: float | None) -> None:
    if done % 20 == 0:
        typer.echo(f"{title}: {done} of {total}" + (f", loss {loss:.2f}" if loss else ""), err=True)


def measures(
    test: Sequence[TuningExample], given: Sequence[Reply], checker: TrainedChecker
) -> dict[str, list[float]]:
    """Each question's value under each measure. Shares are in per cent, and the loss is in nats."""
    pairs = list(zip(test, (each.text for each in given), strict=True))
    right = [normalise(text) in map(normalise, example.gold) for example, text in pairs]
    asked = [
        Example(Prompt.of(each.question, context=[each.passage]), [Labelled(text, [])])
        for each, text in pairs
    ]
    flagged = [each.is_flagged(checker.threshold) for each in score(checker, asked)]
    answers = [text != DECLINE for _, text in pairs]
    return {
        "Unsupported": [100 * (a and b) for a, b in zip(answers, flagged, strict=True)],
        "Wrong": [100 * (a and not b) for a, b in zip(answers, right, strict=True)],
        "Exactly right": [100 * each for each in right],
        "Declined": [100 * (not each) for each in answers],
        "Loss": [each.loss for each in given],
        "Words": [len(text.split()) for _, text in pairs],
    }


def table(results: dict[str, dict[str, list[float]]]) -> str:
    """The control's means, and the paused arm's paired change from them."""

    def cell(arm: str, measure: str) -> str:
        digits = 2 if measure == "Loss" else 1
        if arm == CONTROL:
            return f"{fmean(results[arm][measure]):.{digits}f}"
        change = estimate_mean(results[arm][measure], baseline=results[CONTROL][measure])
        return "{:+.{d}f} ({:+.{d}f} to {:+.{d}f})".format(*change, d=digits)

    names = list(results[CONTROL])
    return markdown(["Tuned with", *names], ([arm, *(cell(arm, name) for name in names)] for arm in results))


def main(
    squad: Path,
    out: Path,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    examples: int = 1200,
    limit: int = 600,
    seed: int = 0,
    placement: Placement = "end",
    max_pauses: int = 10,
) -> None:
    rows, tag = read_records(squad), load_language(None)
    tuning, test = questions(rows, "design", examples), questions(rows, "test", limit)
    test.sort(key=lambda example: len(example.text))
    recipe = TuningRecipe(model=model, method="lora", learning_rate=2e-4, batch_size=8, seed=seed)
    pauser = Pauser(tag, fit_cuts((example.text for example in tuning), tag))
    results = {}
    for arm, place, cap in ((CONTROL, "end", 0), ("Pauses", placement, max_pauses)):
        folder = out / f"{Path(model).name} {examples} {seed} {place} {cap}"
        if not (kept := folder / f"replies {limit}.json").exists():
            found = replies(recipe, replace(pauser, placement=place, cap=cap), tuning, test, folder)
            kept.write_bytes(msgspec.json.encode(found))
        given = msgspec.json.decode(kept.read_bytes(), type=list[Reply])
        results[arm] = measures(test, given, TrainedChecker.load(ENGLISH))
    print(table(results))


if __name__ == "__main__":
    typer.run(main)
