"""Selection at the default budget, against 50 steps of each method.

python benchmarks/reprompting/attribution.py time                   # selection alone
python benchmarks/reprompting/attribution.py rewrite                # a whole rewrite, and a repeat of it
python benchmarks/reprompting/attribution.py captum                 # against a plain Captum loop: minutes
python benchmarks/reprompting/attribution.py agreement QUESTIONS    # against the same 50 steps, batched
"""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
import typer
from captum.attr import IntegratedGradients, Saliency
from torch import Tensor

from comeagain.cli.connect import served_model
from comeagain.cli.evaluation.journal import Journal, KeptModel
from comeagain.cli.evaluation.questions import read_cases
from comeagain.cli.settings import Settings
from comeagain.cli.stages import reprompt
from comeagain.engine.prompt import Prompt
from comeagain.engine.reprompt.comprehension import comprehend
from comeagain.engine.reprompt.report import WordWeight
from comeagain.engine.reprompt.rewording import Rewording
from comeagain.engine.stages import Turn
from comeagain.models.attribution.attributor import Attributor, Plan, word_weights
from comeagain.models.attribution.paths import along
from comeagain.models.attribution.reader import Passage
from comeagain.models.loading import load_for_inference
from comeagain.models.topics import topic_weights

STEPS = 50
SETTINGS = Settings()
SHORT = [
    "Who painted Guernica?",
    "Name the person who painted Guernica.",
    "Can you tell me who painted Guernica?",
]
CLAUSE = "sailed from Spain in 1519 and died before his fleet finished the first voyage around the world"
LONG = [
    f"Which Portuguese explorer {CLAUSE}?",
    f"Name the Portuguese explorer who {CLAUSE}.",
    f"Can you tell me which Portuguese explorer {CLAUSE}?",
    f"What is the name of the Portuguese explorer who {CLAUSE}?",
    f"A certain Portuguese explorer {CLAUSE}. Which explorer was it?",
    f"The Portuguese explorer who {CLAUSE} was who?",
]

Words = list[list[WordWeight]]
app = typer.Typer(help=__doc__, add_completion=False)


def scores(texts: Sequence[str], words: Words) -> list[float]:
    return [each.score for each in comprehend(texts, words, topic_weights)]


def pick(texts: Sequence[str], words: Words) -> int:
    values = scores(texts, words)
    return values.index(max(values))


def select(attributor: Attributor, texts: Sequence[str]) -> tuple[int, str, float]:
    started = time.perf_counter()
    words, methods = attributor(texts, SETTINGS.attribution_seconds)
    return pick(texts, words), "+".join(methods) or "none", time.perf_counter() - started


def batched(attributor: Attributor, texts: Sequence[str]) -> Words:
    """Evenly spread steps, as in the plain loop."""
    even = copy(attributor)
    even.straight, even.anchored = (replace(r, density=(1.0,)) for r in (even.straight, even.anchored))
    return even.weigh(texts, even.reader.read(texts), Plan(STEPS, STEPS, True)).words


def plain_loop(attributor: Attributor, model: Any, passage: Passage) -> tuple[list[Tensor], float]:
    """The three methods' shares, and the seconds that IG alone took."""
    reader, words = attributor.reader, passage.embeddings[None]
    blank = reader.embed([reader.baseline_id] * len(passage.ids))[None]

    def score(batch: Tensor) -> Tensor:
        inputs = torch.stack([reader.in_template(each) for each in batch])
        last = model.get_decoder()(inputs_embeds=inputs).last_hidden_state[:, -1]
        return model.get_output_embeddings()(last).log_softmax(-1)[:, passage.target]

    def integrate(baseline: Tensor) -> Tensor:
        return (
            IntegratedGradients(score)
            .attribute(words, baseline, n_steps=STEPS, method="riemann_middle")[0]
            .sum(-1)
        )

    started = time.perf_counter()
    ig = integrate(blank)
    ig_seconds = time.perf_counter() - started
    path = along(attributor.anchored.corners(passage.ids), torch.linspace(0, 1, 2 * STEPS + 1).tolist())
    dig = (Saliency(score).attribute(path[1::2].requires_grad_(), abs=False) * path[::2].diff(dim=0)).sum(
        (0, 2)
    )
    one_blank = [
        torch.where(row[:, None], blank, words) for row in torch.eye(len(passage.ids), dtype=torch.bool)
    ]
    sig = torch.stack([integrate(baseline).sum() for baseline in one_blank])
    return [share.detach().float() for share in (ig, dig, sig)], ig_seconds


@app.command("time")
def time_selection() -> None:
    attributor = Attributor.load(SETTINGS.attribution_model)
    for texts in (SHORT, LONG[:4], LONG):
        runs = [select(attributor, texts) for _ in range(3)]
        seconds = median(seconds for *_, seconds in runs)
        print(f"{len(texts[0].split())} words, {len(texts)} wordings: {seconds:.2f} s, {runs[-1][1]}")


@app.command()
def rewrite(upstream: str = "") -> None:
    asyncio.run(time_rewrites(Settings(upstream=upstream or None)))


async def time_rewrites(settings: Settings) -> None:
    stage = reprompt.build(settings, partial(asyncio.to_thread, reprompt.load_worker(settings)))
    async with served_model(settings) as model:
        for name, question in (
            ("First", SHORT[0]),
            ("Short", "Which planet has the most moons?"),
            ("20 words", LONG[0]),
        ):
            report = await stage.rewrite(turn := Turn(Prompt.of(question), model))
            print(f"{name}: {report.seconds:.1f} s", *report.methods, report.prompt or report.reason)
        started = time.perf_counter()
        repeats = [await stage.rewrite(turn) for _ in range(1000 if report.reason != "deadline" else 1)]
        print(f"Repeated: {(time.perf_counter() - started) / len(repeats) * 1000:.3f} ms")


@app.command()
def captum() -> None:
    attributor = Attributor.load(SETTINGS.attribution_model)
    model = load_for_inference(transformers.AutoModelForCausalLM, SETTINGS.attribution_model, torch.float32)
    choice, methods, seconds = select(attributor, SHORT)
    print(f"Ours: {seconds:.2f} s, {methods}, picks {choice}")
    passages = attributor.reader.read(SHORT)
    started = time.perf_counter()
    shares, ig_seconds = zip(*(plain_loop(attributor, model, passage) for passage in passages), strict=True)
    slow = time.perf_counter() - started
    words = [word_weights(*each) for each in zip(SHORT, passages, shares, strict=True)]
    print(f"Plain loop: {slow:.0f} s ({slow / seconds:.0f} times), of which IG {sum(ig_seconds):.1f} s")
    print(
        "Comprehension by the loop",
        scores(SHORT, words),
        "batched",
        scores(SHORT, batched(attributor, SHORT)),
    )


@app.command()
def agreement(
    questions: str,
    upstream: str = "",
    start: int = 0,
    limit: int = 20,
    most_words: int = 60,
    out: Path = Path("reprompt-results"),
) -> None:
    """Paraphrases and the slow references are kept in `out`, so a stopped run goes on."""
    cases = read_cases(questions, start, 100 * limit, "", 0)
    prompts = [case.prompt for case in cases if len(case.question.split()) <= most_words]
    with closing(Journal(out / "calls.db")) as journal:
        asyncio.run(
            compare(Settings(upstream=upstream or None, reprompt_deadline=600), prompts, limit, journal)
        )


async def compare(settings: Settings, prompts: Sequence[Prompt], limit: int, journal: Journal) -> None:
    worker = reprompt.load_worker(settings)
    attributor, tally = worker.attribute, Counter[str]()
    assert isinstance(attributor, Attributor)
    tools = reprompt.build_tools(settings, partial(asyncio.to_thread, worker))
    async with served_model(settings) as model:
        for prompt in prompts:
            wordings = await Rewording(Turn(prompt, KeptModel(model, journal)), tools).wordings()
            # Between two wordings there is next to nothing to choose.
            if len(texts := [wording.text or "" for wording in wordings]) < 3:
                continue
            reference = partial(asyncio.to_thread, batched, attributor, texts)
            wanted = pick(texts, await journal.once("reference", texts, Words, reference))
            choice, methods, seconds = select(attributor, texts)
            unweighted = pick(
                texts, attributor.weigh(texts, attributor.reader.read(texts), Plan(0, 0, False)).words
            )
            tally.update(
                prompts=1, same=int(choice == wanted), same_with_equal_weights=int(unweighted == wanted)
            )
            print(f"{len(texts)} wordings, {methods}, {seconds:.1f} s: {dict(tally)}", flush=True)
            if tally["prompts"] == limit:
                return


if __name__ == "__main__":
    app()
