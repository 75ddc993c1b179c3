"""Tests the served evidence check, with no logprobs and no judge.

python -m benchmarks.evidence.report DATA CACHE [SET ...] [--checker-model FOLDER]

CACHE keeps the checker's results, so that a stopped run resumes.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from comeagain import Settings
from comeagain.training.evaluation.evidence import Checked, EvidenceCase, check, tables
from comeagain.training.journal import Journal
from comeagain.training.statistics import markdown, proportion

from .sets import for_testing


async def checked(cases: Sequence[EvidenceCase], settings: Settings, cache: Path) -> list[Checked]:
    with closing(Journal(cache / "calls.db")) as journal:
        async with journal.guard(settings) as guard:
            return [await check(guard.pipeline(case.prompt), case) for case in cases]


def told_apart(results: Sequence[Checked]) -> str:
    """A pair is told apart if only its wrong twin is flagged."""
    groups = defaultdict(list)
    for right, wrong in zip(results[::2], results[1::2], strict=True):
        for group in (right.case.group, "All"):
            groups[group].append(bool(wrong.verdict.flagged and not right.verdict.flagged))
    rows = ([group, str(len(pairs)), str(proportion(pairs))] for group, pairs in groups.items())
    return markdown(["Talks", "Pairs", "Told apart"], rows)


def main(
    data: Path,
    cache: Path,
    names: Annotated[list[str] | None, typer.Argument()] = None,
    checker_model: str | None = None,
) -> None:
    sets = for_testing(data)
    for name in names or sets:
        results = asyncio.run(
            checked(sets[name](), Settings(checker_model=checker_model, evidence_deadline=900), cache)
        )
        print(*tables(results), sep="\n\n", end="\n\n", flush=True)
        if name in ("talks", "languages"):
            print(told_apart(results), end="\n\n", flush=True)


if __name__ == "__main__":
    typer.run(main)
