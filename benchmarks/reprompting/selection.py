"""How long choosing a wording takes, and how often it picks what 50 even steps of IG, DIG and SIG pick.

python -m benchmarks.reprompting.selection triviaqa.jsonl --start 2400 --limit 30 --most-words 12
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean

import typer

from comeagain.engine.prompt import Prompt
from comeagain.engine.reprompt.rewording import Rewording
from comeagain.engine.reprompt.worker import Attribution, Worker, comprehend
from comeagain.models.attribution import Attributor, CaptumAttributor, Path, PathPoints, load_attributor
from comeagain.runtime import reprompt
from comeagain.runtime.guard import backend_guard
from comeagain.runtime.settings import Settings
from comeagain.runtime.tables import read_records

STEPS = 50
REFERENCE = f"Packed, {STEPS} even steps"
FEWEST_WORDINGS = 3
"""Between two there is next to nothing to choose."""
PLANS = {
    "All three methods, 32 points": PathPoints(32, 32, True),
    "All three methods, 4 points": PathPoints(4, 4, True),
    "SIG alone": PathPoints(0, 0, True),
    "DIG alone, 1 point": PathPoints(0, 1, False),
    "Equal word weights": PathPoints(0, 0, False),
}


async def wordings_of(
    questions: Iterable[str], limit: int, settings: Settings, worker: Worker
) -> list[list[str]]:
    tools, sets = reprompt.build_tools(settings, partial(asyncio.to_thread, worker)), []
    async with backend_guard(settings) as guard:
        model = await guard.model_name()
        for question in questions:
            run = Rewording(guard.pipeline(Prompt.of(question), model).turn, tools)
            wordings = [*await run.original(), *await run.paraphrases()]
            if len(wordings) >= FEWEST_WORDINGS:
                sets.append([wording.text or "" for wording in wordings])
            if len(sets) == limit:
                break
    return sets


def ways(
    packed: Attributor, seconds: float, captum: bool
) -> dict[str, Callable[[Sequence[str]], Attribution]]:
    reader, even = packed.reader, Attributor(packed.reader)
    even.straight, even.anchored = Path(even.straight.corners), Path(even.anchored.corners)

    def planned(attributor: Attributor, plan: PathPoints, texts: Sequence[str]) -> Attribution:
        return attributor.weigh(texts, reader.read(texts), plan)

    return {
        REFERENCE: partial(planned, even, PathPoints(STEPS, STEPS, True)),
        **({"Captum": partial(CaptumAttributor(reader, STEPS), seconds=0)} if captum else {}),
        **{name: partial(planned, packed, plan) for name, plan in PLANS.items()},
        "The default budget": partial(packed, seconds=seconds),
    }


def main(
    questions: str,
    upstream: str = "",
    start: int = 0,
    limit: int = 20,
    most_words: int = 60,
    captum: bool = typer.Option(False, help="Also run Captum, which takes minutes for each question."),
) -> None:
    settings = Settings(upstream=upstream or None, reprompt_deadline=600)
    worker = reprompt.load_worker(settings)
    packed = load_attributor(settings.attribution_model, settings.device)
    assert isinstance(packed, Attributor)
    asked = [row.text("question") for row in read_records(questions)[start:]]
    sets = asyncio.run(
        wordings_of((q for q in asked if len(q.split()) <= most_words), limit, settings, worker)
    )
    seconds, scores = defaultdict(list), defaultdict(list)
    for name, weigh in ways(packed, settings.attribution_seconds, captum).items():
        for texts in sets:
            started = time.perf_counter()
            scores[name].append([each.score for each in comprehend(texts, weigh(texts).words, worker.topics)])
            seconds[name].append(time.perf_counter() - started)
    print(f"| Selection | Seconds | Same pick, of {len(sets)} | Comprehension lost |\n|---|---|---|---|")
    for name, own in scores.items():
        pairs = zip(scores[REFERENCE], own, strict=True)
        lost = [max(wanted) - wanted[given.index(max(given))] for wanted, given in pairs]
        print(f"| {name} | {fmean(seconds[name]):.2f} | {lost.count(0)} | {fmean(lost):.3f} |")


if __name__ == "__main__":
    typer.run(main)
