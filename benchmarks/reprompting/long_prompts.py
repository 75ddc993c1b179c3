"""What `on-flag` and `always` gain on questions whose passage stands among distractors, a third unanswerable.

python -m benchmarks.reprompting.long_prompts SQUAD OUT --upstream URL [--split design] [--rows always]

Every call of the model and the checker is kept in OUT, so a stopped run resumes, and a new checker repeats
only what it changes. Choose nothing on the test split.
"""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple, get_args

import typer

from comeagain import Settings
from comeagain.engine.prompt import TRUSTED
from comeagain.engine.reprompt.layouts import layouts
from comeagain.engine.reprompt.message import rewordable_question
from comeagain.runtime import reprompt
from comeagain.runtime.guard import Guard
from comeagain.runtime.tables import read_records
from comeagain.training.evaluation.evidence import require_checked
from comeagain.training.evaluation.repair import Grading, outcome_of
from comeagain.training.journal import Journal, deliver
from comeagain.training.recordings import Question, in_parallel
from comeagain.training.statistics import estimate_mean, markdown

from .squad import LongPrompt, Split, among_distractors

Way = Literal["as-asked", "on-flag", "always", "question_before_and_after"]
"""The last is the layout that `always` does not prefer. It shares no prefix, so it costs the most."""
AT_ONCE = 24
"""Few enough that a small prefix cache holds their passages from one way of asking to the next."""


class Answered(NamedTuple):
    outcome: Grading
    is_flagged: bool
    is_cut_off: bool
    tokens: int


def rearranged(question: Question, kind: str) -> Question:
    """The question in the layout of this kind, or as it is if there is no such layout."""
    prompt, found = question.prompt, rewordable_question(question.prompt.question)
    for candidate, message in layouts(prompt, TRUSTED, found) if found else ():
        if candidate.kind == kind:
            messages = [*question.messages[:-1], {"role": "user", "content": message}]
            return Question(id=question.id, messages=messages, gold=question.gold)
    return question


async def answer(guard: Guard, journal: Journal, model: str, question: Question, way: Way) -> Answered:
    """Ask as the proxy would. Only `on-flag` needs the checker, so the other ways do without it."""
    policy = replace(
        guard.policies.of(model), reprompt="always" if way == "always" else "off", evidence="off"
    )
    if way == "on-flag":
        policy = replace(guard.policies.of(model), reprompt="on-flag")
    asked = rearranged(question, way)
    require_checked(attempt := await deliver(journal.pipeline(guard, asked, model, policy)))
    flagged, given = bool(attempt.verdict.flagged), attempt.answer
    return Answered(outcome_of(question, attempt), flagged, given.truncated, len(given.tokens))


async def measure(
    settings: Settings, cases: Sequence[LongPrompt], ways: Sequence[Way], out: Path, paraphrases: bool
) -> dict[Way, list[Answered]]:
    with closing(Journal(out / "calls.db")) as journal:
        async with journal.guard(settings) as guard:
            model, work = await guard.model_name(), journal.work(guard.work, guard.settings)
            reprompter = reprompt.build(guard.settings, work, has_models=paraphrases)
            stages = replace(guard.stages, reprompter=reprompter, read_ahead=None)
            guard.exchanges = replace(guard.exchanges, stages=stages)

            async def every_way(case: LongPrompt) -> list[Answered]:
                return [await answer(guard, journal, model, case.question, way) for way in ways]

            results = await in_parallel(every_way, cases, AT_ONCE, "Asking")
    return {way: [each[place] for each in results] for place, way in enumerate(ways)}


def table(title: str, results: dict[Way, list[Answered]]) -> str:
    """Each way's shares in per cent, with their paired change from the answers as asked.

    An answer that copies a passage may hold the gold words by luck. Most such answers are cut off at the
    limit on tokens, so one column counts only those that ended.
    """
    columns = {
        "Right": lambda each: each.outcome == "right",
        "Right, and not cut off": lambda each: each.outcome == "right" and not each.is_cut_off,
        "Wrong": lambda each: each.outcome == "wrong",
        "Declined": lambda each: each.outcome == "declined",
    }

    def cells(way: Way) -> list[str]:
        row = [way]
        for counts in columns.values():
            values, baseline = ([counts(each) for each in results[name]] for name in (way, "as-asked"))
            change = estimate_mean(values, baseline=baseline)
            paired = "" if way == "as-asked" else f", {change.percent('+')}"
            row.append(f"{100 * fmean(values):.1f}{paired}")
        unflagged = fmean(each.outcome == "wrong" and not each.is_flagged for each in results[way])
        tokens = fmean(each.tokens for each in results[way])
        return [*row, f"{100 * unflagged:.1f}" if way == "on-flag" else "", f"{tokens:.0f}"]

    head = [f"{title} ({len(results['as-asked'])})", *columns, "Wrong, and not flagged", "Tokens an answer"]
    return markdown(head, map(cells, results))


def main(
    squad: Path,
    out: Path,
    upstream: str | None = None,
    split: Split = "test",
    limit: int = 402,
    rows: str = "on-flag,always",
    paraphrases: bool = typer.Option(False, help="Let on-flag paraphrase too, as it does with its extra."),
) -> None:
    if unknown := set(rows.split(",")) - set(get_args(Way)):
        raise typer.BadParameter(f"There is no row {min(unknown)!r}. Choose from {', '.join(get_args(Way))}.")
    ways = [way for way in get_args(Way) if way in ("as-asked", *rows.split(","))]
    cases = among_distractors(read_records(squad), split, limit)
    settings = Settings(upstream=upstream, judge="off", reprompt="off")
    results = asyncio.run(measure(settings, cases, ways, out, paraphrases))
    print(table("All questions", results))
    for kind in dict.fromkeys(case.kind for case in cases):
        own = {
            way: [each for each, case in zip(found, cases, strict=True) if case.kind == kind]
            for way, found in results.items()
        }
        print(f"\n{table(kind.capitalize(), own)}")


if __name__ == "__main__":
    typer.run(main)
