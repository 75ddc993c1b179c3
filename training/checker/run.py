"""One run of `comeagain train`: reads the data, trains, fits the threshold and writes the folder."""

import random
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from msgspec import structs
from safetensors.torch import save_file

from ...engine.errors import ComeAgainError
from ...engine.text import is_foreign
from ...engine.verify.reading import Threshold
from ...models.checker.folder import ADAPTER, CARD, MULTILINGUAL, Card, folder_of, read_card
from ...models.checker.trained import TrainedChecker, load_adapter, load_base
from ...models.hub import REVISIONS
from ...runtime.outputs import check_writable
from ...runtime.tables import read_text
from .examples import Example, ExampleSource
from .loop import EXAMPLES_A_STEP, Trainer, TrainingPlan
from .tables import TableSource, read_examples
from .talk import BUILT_IN, Talk, TalkSource, pairs_of, read_talks, talks_in
from .threshold import Scored, fit_threshold, score

STATE = "training.pt"
HELD_OUT_ONE_IN = 5
PAIRS_A_TALK = 3
FEWEST_RIGHT = 30
"""The fewest held-out right answers for fitting a threshold. With fewer, built-in talks are added."""
PASSES = 3
"""The number of epochs over the given conversations, unless `steps` is set."""

Report = Callable[[str, int, int, float | None], None]


@dataclass(frozen=True)
class Recipe:
    """The data and hyperparameters of one training run."""

    files: Sequence[str]
    shares: Sequence[float] = ()
    """Each file's share of the training examples. The built-in talks get the rest."""
    held_out: Sequence[str] = ()
    start: str | None = None
    """The folder of the checker to start from. None means the shipped one for the data's language."""
    base: str | None = None
    """An entailment model to start from instead, with a new adapter."""
    steps: int | None = None
    learning_rate: float = 5e-4
    false_alarms: float = 0.08
    seed: int = 0


class Rates(NamedTuple):
    """Counts on the held-out set: `caught` of `wrong` answers, and `false_alarms` of `right` ones."""

    caught: int
    wrong: int
    false_alarms: int
    right: int


class Outcome(NamedTuple):
    """The new checker's card, and held-out results before and after. A new adapter has no `before`."""

    card: Card
    before: Rates | None
    after: Rates


def train(recipe: Recipe, out: Path, report: Report, device: str = "cpu") -> Outcome:
    """Train a checker and write it to `out`. The data and options are validated before any model loads."""
    data = [_read(file) for file in recipe.files]
    start, card = _starting_point(recipe, out, _is_english(data))
    if recipe.held_out:
        held_out = [example for file in recipe.held_out for example in _as_examples(_read(file))]
    else:
        # A file too small to divide is all trained on.
        kept = [[each for each in own if not _is_held_out(each)] for own in data]
        aside = (each for own in compress(data, kept) for each in own if _is_held_out(each))
        held_out, data = (
            _as_examples(list(aside)),
            [rest or own for rest, own in zip(kept, data, strict=True)],
        )
    if sum(not answer.is_wrong for example in held_out for answer in example.answers) < FEWEST_RIGHT:
        held_out += pairs_of(_built_in("dev", card), random.Random(0))
    plan = _plan(recipe, data, card)
    check_writable(out / CARD)

    network, tokenizer = load_base(card, device)
    torch.manual_seed(recipe.seed)
    adapter = load_adapter(start) if start else network.new_adapter()
    trainer = Trainer(network, tokenizer, adapter, plan, out / STATE)
    trainer.run(lambda step, loss: report("Training", step, plan.steps, loss))
    trained = {name: each.to("cpu", torch.float16) for name, each in trainer.adapter.items()}

    scored = score(TrainedChecker(network, tokenizer, trained, Threshold()), held_out)
    before = None
    if start:
        before = _rates(
            score(TrainedChecker(network, tokenizer, adapter, Threshold()), held_out), card.threshold
        )
    card = structs.replace(
        card, threshold=fit_threshold(scored, recipe.false_alarms), steps=card.steps + trainer.step
    )
    save_file(trained, out / ADAPTER)
    (out / CARD).write_bytes(msgspec.json.format(msgspec.json.encode(card)) + b"\n")
    (out / STATE).unlink(missing_ok=True)
    return Outcome(card, before, _rates(scored, card.threshold))


def _starting_point(recipe: Recipe, out: Path, is_english: bool) -> tuple[Path | None, Card]:
    if (out / CARD).exists():
        raise ComeAgainError(
            f"{out} already holds a checker. To carry on, give it as --checker-model, with a new --out."
        )
    if recipe.base:
        return None, Card(base=recipe.base, revision=REVISIONS.get(recipe.base), english_only=is_english)
    start = folder_of(recipe.start) if recipe.start or is_english else MULTILINGUAL
    if start is None:
        raise ComeAgainError(
            f"{recipe.start} is not a folder that `comeagain train` wrote: it has no {CARD}."
        )
    card = read_card(start)
    if card.english_only and not is_english:
        raise ComeAgainError(
            f"{recipe.start} reads only English, and these answers are in other languages too. Leave out "
            "--checker-model, to start from the shipped multilingual checker."
        )
    return start, card


def _is_english(data: Sequence[Sequence[Talk | Example]]) -> bool:
    """Whether at least nine in ten of a sample of each file's answers are in English."""
    for own in data:
        sample = _as_examples(own[:: len(own) // 200 + 1])
        if 10 * sum(is_foreign(f"{each.answers[0].text} {each.prompt.question}") for each in sample) > len(
            sample
        ):
            return False
    return True


def _built_in(folder: str, card: Card) -> list[Talk]:
    return [talk for talk in talks_in(BUILT_IN / folder) if talk.language == "en" or not card.english_only]


def _read(file: str) -> Sequence[Talk | Example]:
    """Read talks from a `.txt` file or a folder of them, and any other file as a table."""
    path = Path(file).expanduser()
    if not (path.is_dir() or path.suffix.lower() == ".txt"):
        return read_examples(file)
    files = sorted(path.glob("*.txt")) if path.is_dir() else [path]
    talks = [talk for each in files for talk in read_talks(read_text(each), each.name)]
    if not talks:
        raise ComeAgainError(f"{file} has no talk. Each begins with a line `=== id | kind | language`.")
    return talks


def _is_held_out(each: Talk | Example) -> bool:
    """Decide by a hash of the conversation, so that a resumed run holds out the same examples."""
    conversation = each.parts if isinstance(each, Talk) else each.prompt
    return zlib.crc32(ascii(conversation).encode()) % HELD_OUT_ONE_IN == 0


def _as_examples(data: Sequence[Talk | Example]) -> list[Example]:
    talks = [each for each in data if isinstance(each, Talk)]
    return [
        *pairs_of(talks * PAIRS_A_TALK, random.Random(0)),
        *(each for each in data if isinstance(each, Example)),
    ]


def _plan(recipe: Recipe, data: Sequence[Sequence[Talk | Example]], card: Card) -> TrainingPlan:
    """Plan the data mix and the steps. Built-in talks fill the remaining share, against forgetting."""
    sources: list[ExampleSource] = []
    for own in data:
        talks = [each for each in own if isinstance(each, Talk)]
        sources.append(TalkSource(talks) if talks else TableSource(_as_examples(own)))
    count = sum(map(len, data))
    shares = recipe.shares or [0.75 * len(own) / count for own in data]
    if len(shares) != len(data) or min(shares) <= 0 or sum(shares) > 1:
        raise ComeAgainError("Give one --share for each file. Each must be above 0, and together at most 1.")
    steps = recipe.steps or max(20, round(PASSES * count / sum(shares) / EXAMPLES_A_STEP))
    sources.append(TalkSource(_built_in("train", card)))
    return TrainingPlan(
        sources, [*shares, 1 - sum(shares)], steps, recipe.learning_rate, torch.get_num_threads(), recipe.seed
    )


def _rates(scored: Sequence[Scored], threshold: Threshold) -> Rates:
    wrong = [each.is_flagged(threshold) for each in scored if each.answer.is_wrong]
    right = [each.is_flagged(threshold) for each in scored if not each.answer.is_wrong]
    return Rates(sum(wrong), len(wrong), sum(right), len(right))
