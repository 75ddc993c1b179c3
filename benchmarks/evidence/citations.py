"""Tests the check of citations on talks, beside word overlap.

python -m benchmarks.evidence.citations CACHE [--talks design] [--checker-model FOLDER] [--show]

Each slot of a talk's answer is a citation. In `«!:right¦wrong»` the wrong one names a chunk that does not
support the words, and in `«+:right¦wrong»` it names none. A talk gives its right answer, and up to two
answers with one wrong citation each. `design.txt` was used to build the check, and `test.txt` was not.
CACHE keeps the checker's results, so that a stopped run resumes.
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import typer

from comeagain import Settings
from comeagain.engine.draft import Draft
from comeagain.engine.prompt import TRUSTED, Prompt
from comeagain.engine.text import Range, function_words, masked, words
from comeagain.engine.verdict import Verdict
from comeagain.engine.verify.audit import Cited, cited_in
from comeagain.engine.verify.catalog import Catalog
from comeagain.engine.verify.claims import places_in
from comeagain.training.checker.talk import Talk, read_talks
from comeagain.training.journal import Journal, patient
from comeagain.training.statistics import markdown, proportion

FOLDER = Path(__file__).with_name("talks") / "citations"
WRONG_ANSWERS = 2


class Case(NamedTuple):
    talk: Talk
    prompt: Prompt
    answer: str
    slots: Sequence[Range]
    wrong: int | None = None
    """The place of the wrong citation among the slots."""


def cases_of(talk: Talk) -> list[Case]:
    """The right answer comes first."""
    names, right = list(talk.sizes), dict.fromkeys(talk.sizes, 0)

    def case(wrong: int | None) -> Case:
        answer = talk.labelled(right, right if wrong is None else right | {names[wrong]: 1})
        slots = [label[:2] for label in answer.labels[-len(names) :]]
        return Case(talk, talk.prompt(right), answer.text, slots, wrong)

    chosen = random.Random(talk.name).sample(range(len(names)), min(WRONG_ANSWERS, len(names)))
    return [case(wrong) for wrong in (None, *sorted(chosen))]


async def verdicts(cases: Sequence[Case], settings: Settings, cache: Path) -> list[Verdict]:
    found = []
    with closing(Journal(cache / "calls.db")) as journal:
        async with journal.guard(patient(settings)) as guard:
            for case in cases:
                draft = Draft()
                draft.add_text(case.answer)
                verdict = (await guard.pipeline(case.prompt).checks.check(draft)).verdict
                assert all(each.stage == "score" for each in verdict.unchecked), "A check failed."
                found.append(verdict)
    return found


def parsed(case: Case) -> tuple[Catalog, Cited]:
    catalog = Catalog(case.prompt, TRUSTED)
    return catalog, cited_in(case.answer, places_in(case.answer, 0), (), catalog)


def by_overlap(case: Case) -> Iterator[Range]:
    """The baseline: a citation is wrong if it names no chunk, or if another chunk has more of its words."""
    catalog, cited = parsed(case)
    yield from (each[:2] for each in cited.missing)
    for citation in cited.citations:
        own = set(words(" ".join(chunk.piece.text for chunk in citation.chunks)))
        said = (masked(case.answer, cited.blanks, " ", *choice) for choice, _ in citation.choices)
        if all(
            any(
                len(wanted.intersection(words(chunk.piece.text))) > len(wanted & own)
                for chunk in catalog.chunks
            )
            for wanted in (set(words(text)) - function_words() for text in said)
        ):
            yield from (each[:2] for each in citation.references)


def touches(ranges: Sequence[Range], slot: Range) -> bool:
    return any(start < slot[1] and slot[0] < end for start, end in ranges)


def right_sources(right: Case, slot: int) -> set[str]:
    references = (each for citation in parsed(right)[1].citations for each in citation.references)
    own = (each for each in references if touches([each[:2]], right.slots[slot]))
    return {chunk.piece.source for each in own for chunk in each.chunks}


def main(cache: Path, talks: str = "test", checker_model: str | None = None, show: bool = False) -> None:
    file = FOLDER / f"{talks}.txt"
    cases = [case for talk in read_talks(file.read_text("utf-8"), file.name) for case in cases_of(talk)]
    settings = Settings(checker_model=checker_model, evidence="always", judge="off")
    rows: dict[str, tuple[list[bool], list[bool]]] = defaultdict(lambda: ([], []))

    def count(row: str, case: Case, expected: bool, ours: bool, baseline: bool | None = None) -> None:
        rows[row][0].append(ours)
        if baseline is not None:
            rows[row][1].append(baseline)
        if show and ours != expected:
            print(f"{row}: {ours}. {case.talk.name}, wrong slot {case.wrong}")

    right = cases[0]
    for case, verdict in zip(cases, asyncio.run(verdicts(cases, settings, cache)), strict=True):
        spans = [span for span in verdict.spans if span.kind == "citation"]
        marked, overlap = [(span.start, span.end) for span in spans], list(by_overlap(case))
        if case.wrong is None:
            right = case
            for slot in case.slots:
                count("Right citations flagged", case, False, touches(marked, slot), touches(overlap, slot))
            count("Right answers flagged for a citation", case, False, bool(marked), bool(overlap))
            count("Right answers flagged for any reason", case, False, bool(verdict.flagged))
            continue
        slot = case.slots[case.wrong]
        is_missing = list(case.talk.sizes)[case.wrong].startswith("+")
        caught = touches(marked, slot), touches(overlap, slot)
        count("Wrong citations caught", case, True, *caught)
        count(f"Caught, of those that name {'no' if is_missing else 'another'} chunk", case, True, *caught)
        count("Wrong answers flagged for any reason", case, True, bool(verdict.flagged))
        if caught[0]:
            named = {span.source for span in spans if touches([(span.start, span.end)], slot)}
            count(
                "Caught, and the right chunk named",
                case,
                True,
                bool(named & right_sources(right, case.wrong)),
            )
    table = (
        [row, len(ours), proportion(ours).percent(), proportion(base).percent() if base else ""]
        for row, (ours, base) in sorted(rows.items())
    )
    print(markdown(["", "Of", "The check", "Word overlap"], table))


if __name__ == "__main__":
    typer.run(main)
