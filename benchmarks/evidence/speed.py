"""Times the evidence check and the document index, on SQuAD's passages.

python -m benchmarks.evidence.speed check squad.jsonl
python -m benchmarks.evidence.speed cpu squad.jsonl
python -m benchmarks.evidence.speed load squad.jsonl
python -m benchmarks.evidence.speed index squad.jsonl
"""

import asyncio
import json
import random
import time
from collections.abc import Callable, Iterable
from itertools import cycle, islice
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil
import typer

from comeagain import Guard, Settings
from comeagain.engine.answer import Answer
from comeagain.engine.findings import Detection
from comeagain.engine.prompt import Message, Passage, Prompt
from comeagain.engine.text import sentences
from comeagain.runtime.tables import read_records
from comeagain.sources.index import DocumentIndex
from comeagain.sources.indexing import Indexer
from comeagain.training.recordings import in_parallel

app = typer.Typer()


def report(name: str, run: Callable[[Any], object], jobs: Iterable[Any]) -> None:
    wall = []
    for job in jobs:
        began = time.perf_counter()
        run(job)
        wall.append(1000 * (time.perf_counter() - began))
    slow = quantiles(wall, n=20)[-1]
    print(f"{name}: median {median(wall):.1f} ms, p95 {slow:.1f} ms")


class Asked(NamedTuple):
    prompt: Prompt
    answer: Answer


def checks_of(squad: Path) -> list[Asked]:
    """A question and a two-sentence answer against 500 words. The answer is from the passage, and as long."""
    questions = {row.text("context"): row.text("question") for row in read_records(squad)}
    passages = [text for text in questions if len(sentences(text)) > 2]
    jobs = []
    for place, passage in enumerate(passages[:-9]):
        evidence = " ".join(" ".join(passages[place : place + 9]).split()[:500])
        prompt = Prompt((Message("user", questions[passage]),), (Passage(evidence, "context", "context"),))
        jobs.append(Asked(prompt, Answer(passage[: sentences(passage)[1][1]])))
    return random.Random(0).sample(jobs, len(jobs))


async def is_checked(guard: Guard, job: Asked) -> bool:
    """The evidence alone. `guard.check` would also have a language model force-decode the answer."""
    checks = guard.pipeline(job.prompt).checks
    found = (await checks.examine(job.answer, Detection())).verification
    return found is not None and not found.failed


@app.command()
def check(squad: Path, answers: int = 40) -> None:
    """One check at a time."""
    first, *jobs = checks_of(squad)[: answers + 1]
    guard = Guard(Settings(evidence="always"))
    with asyncio.Runner() as runner:

        def run(job: Asked) -> None:
            assert runner.run(is_checked(guard, job)), "A check failed, so nothing was measured."

        run(first)
        report("Check", run, jobs)
        runner.run(guard.aclose())


@app.command()
def cpu(squad: Path, answers: int = 20, evidence_words: int = 1100) -> None:
    """The CPU of all processes for 100 words against more. It also runs on earlier commits, for comparison.

    The answer is five sentences from two of the passages, each with its words reordered at a comma.
    """
    questions = {row.text("context"): row.text("question") for row in read_records(squad)}
    passages, rng, jobs = [text for text in questions if len(sentences(text)) > 3], random.Random(0), []
    for place in rng.sample(range(len(passages) - 30), answers + 2):
        own = list(islice(cycle(passages), place, place + evidence_words // 50))
        evidence = " ".join("\n\n".join(own).split(" ")[:evidence_words])
        used = rng.sample([text for text in own if text in evidence], 2)
        said = [
            " ".join(text[a : b - 1].split(", ", 1)[::-1]) + "."
            for text in used
            for a, b in sentences(text)[:3]
        ]
        prompt = Prompt((Message("user", questions[used[0]]),), (Passage(evidence, "context", "context"),))
        jobs.append(Asked(prompt, Answer(" ".join(" ".join(said).split()[:100]))))

    def seconds() -> float:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    guard = Guard(Settings(evidence="always", evidence_deadline=600))
    with asyncio.Runner() as runner:
        for number, job in enumerate(jobs):
            if number == 2:
                began = seconds()
            assert runner.run(is_checked(guard, job)), "A check failed, so nothing was measured."
        print(f"{(seconds() - began) / answers:.3f} s of CPU a check")  # pyright: ignore
        runner.run(guard.aclose())


@app.command()
def load(squad: Path, seconds: float = 30) -> None:
    """The most checks a second, and what callers get when half and twice as many arrive."""
    jobs = cycle(checks_of(squad))

    async def timed(guard: Guard, delay: float = 0) -> tuple[float, bool]:
        await asyncio.sleep(delay)
        began = time.perf_counter()
        checked = await is_checked(guard, next(jobs))
        return time.perf_counter() - began, not checked

    async def run() -> None:
        async with Guard(Settings(evidence="always")) as guard:
            await timed(guard)
            began = time.perf_counter()
            done = await in_parallel(lambda _: timed(guard), range(100), 8, "Checking")
            most = sum(not unchecked for _, unchecked in done) / (time.perf_counter() - began)
            print(f"{most:.1f} checks a second")
            for share in (0.5, 2):
                rng, count = random.Random(0), round(share * most * seconds)
                done = await asyncio.gather(*(timed(guard, rng.uniform(0, seconds)) for _ in range(count)))
                for name, wanted in (("checked", False), ("unchecked", True)):
                    if waits := [wait for wait, unchecked in done if unchecked == wanted]:
                        figures = f"median {median(waits):.2f} s, longest {max(waits):.2f} s"
                        print(f"At {share} times that, {len(waits)} of {count} {name}: {figures}")

    asyncio.run(run())


@app.command()
def index(squad: Path, passages: int = 100_000) -> None:
    """Passages of four random sentences. With so few distinct words, each is commoner than in real text."""
    rows, rng = read_records(squad), random.Random(0)
    texts = dict.fromkeys(row.text("context") for row in rows)
    pool = [text[start:end] for text in texts for start, end in sentences(text) if 50 < end - start < 250]
    with TemporaryDirectory() as folder:
        documents, place = Path(folder, "passages.jsonl"), Path(folder, "index")
        documents.write_text("\n".join(json.dumps(" ".join(rng.sample(pool, 4))) for _ in range(passages)))
        began = time.perf_counter()
        tally = Indexer(place, print).update(documents)
        size = sum(path.stat().st_size for path in place.iterdir()) / 1e6
        print(f"Indexed {tally.passages:,} passages in {time.perf_counter() - began:.0f} s: {size:.0f} MB")
        report(
            "Look-up", DocumentIndex(place).look_up, [row.text("question") for row in rng.sample(rows, 500)]
        )


if __name__ == "__main__":
    app()
