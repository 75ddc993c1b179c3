"""Measures how much repair from an index, and reprompting, improve a model's own answers."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple, get_args

from ...engine.errors import ComeAgainError
from ...engine.policy import Policy, RepromptMode
from ...engine.stages import Attempt
from ...engine.verify.report import Label
from ...runtime import retrieval
from ...runtime.rows import Row
from ...runtime.settings import Settings
from ..datasets import EVIDENCE, question_of
from ..journal import AT_ONCE, Journal, deliver
from ..recordings import Question, in_parallel
from ..statistics import markdown, proportion
from .evidence import require_checked, shuffled

CATEGORIES = ("person", "location", "number", "time")

Grading = Literal["right", "wrong", "declined"]


def outcome_of(question: Question, attempt: Attempt) -> Grading:
    """Grade an answer. It declines if it says that it cannot answer, and claims nothing besides."""
    if question.is_right(attempt.answer.text):
        return "right"
    return "declined" if attempt.findings.detection.reason == "refusal" else "wrong"


class Retry(NamedTuple):
    """A question's plain answer, and its answer with repair or reprompting turned on."""

    question: Question
    first: Attempt
    second: Attempt


class Retried(NamedTuple):
    """The results of `measure_repair`."""

    policy: Policy
    repaired: list[Retry]
    reworded: list[Retry]

    def tables(self) -> list[str]:
        found = [_deliveries(self.repaired), _labels("Repaired", self.repaired)]
        return [*found, _labels("Reprompted", self.reworded)] if self.reworded else found


async def measure_repair(
    settings: Settings, rows: Sequence[Row], limit: int | None, reprompted: int, folder: Path
) -> Retried:
    """Compare answers with and without repair. The passages are indexed, and left out of the prompts."""
    asked = ((row.text("question"), row.texts("answers", "answer", "gold")) for row in rows)
    if not (questions := shuffled([question_of(text, gold) for text, gold in asked if gold])):
        raise ComeAgainError("No question has a gold answer.")
    titles = {row.text(*EVIDENCE): row.optional_text("title") or "" for row in rows}
    with TemporaryDirectory() as scratch, closing(Journal(folder / "calls.db")) as journal:
        chosen = {
            "index": indexed(titles, Path(scratch), settings.device),
            "evidence": "always",
            "action": "flag",
        }
        chosen["reprompt"] = "always" if reprompted else "on-flag"
        async with journal.guard(settings.model_copy(update=chosen)) as guard:
            model = await guard.model_name()

            async def answer(question: Question, mode: RepromptMode) -> Attempt:
                policy = replace(guard.policies.of(model), reprompt=mode)
                pipeline = journal.pipeline(guard, question, model, policy)
                if mode == "on-flag":
                    pipeline = replace(pipeline, stages=replace(pipeline.stages, reprompter=None))
                require_checked(attempt := await deliver(pipeline))
                return attempt

            async def retries(some: Sequence[Question], mode: RepromptMode, title: str) -> list[Retry]:
                async def retry(question: Question) -> Retry:
                    return Retry(question, await answer(question, "off"), await answer(question, mode))

                return await in_parallel(retry, some, AT_ONCE, title)

            repaired = await retries(questions[:limit], "on-flag", "Repairing")
            reworded = await retries(_balanced(questions)[:reprompted], "always", "Reprompting")
            return Retried(replace(guard.policies.of(model), reprompt="on-flag"), repaired, reworded)


def indexed(titles: dict[str, str], scratch: Path, device: str) -> Path:
    """Build an index in `scratch`, and return its folder. `titles` maps each passage's text to its title."""
    lines = (json.dumps({"title": title.replace("_", " "), "text": text}) for text, title in titles.items())
    documents, index = scratch / "passages.jsonl", scratch / "index"
    documents.write_text("\n".join(lines))
    retrieval.open_indexer(index, None, device, print).update(documents)
    return index


def _balanced(questions: Sequence[Question]) -> list[Question]:
    """Interleave the paper's four categories, so that any prefix is nearly balanced. Others are dropped."""
    columns = ([each for each in questions if each.category == category] for category in CATEGORIES)
    return [question for row in zip_longest(*columns) for question in row if question]


def _deliveries(retries: Sequence[Retry]) -> str:
    """Tabulate right, wrong, declined and withheld answers, with and without blocking and repair."""

    def row(name: str, repaired: bool, blocks: bool) -> list[str]:
        attempts = ((each.question, each.second if repaired else each.first) for each in retries)
        outcomes = [
            None if blocks and attempt.verdict.flagged else outcome_of(question, attempt)
            for question, attempt in attempts
        ]
        kinds = (*get_args(Grading), None)
        return [name, *(str(proportion([each == kind for each in outcomes])) for kind in kinds)]

    ways = [
        ("Bare model", False, False),
        ("Block", False, True),
        ("Repair", True, False),
        ("Repair and block", True, True),
    ]
    heading = [f"Of {len(retries)} questions", "Right, delivered", "Wrong, delivered", "Declined", "Withheld"]
    return markdown(heading, (row(*way) for way in ways))


def _labels(title: str, retries: Sequence[Retry]) -> str:
    """Reproduce the SCA paper's Table 5. An answer for which no evidence was found counts as neutral."""

    def cell(attempts: Sequence[Attempt]) -> str:
        reports = (attempt.verdict.evidence for attempt in attempts)
        counts = Counter((report and report.label) or "not_enough_info" for report in reports)
        return " / ".join(f"{counts[label] / len(attempts):.2f}" for label in get_args(Label) if attempts)

    columns = {name: [each for each in retries if each.question.category == name] for name in CATEGORIES}
    changed = sum(
        each.first.answer.text != each.second.answer.text for own in columns.values() for each in own
    )
    return markdown(
        ["Support / refute / neutral", *(f"{name} ({len(own)})" for name, own in columns.items())],
        [
            ["Original prompt", *(cell([each.first for each in own]) for own in columns.values())],
            [
                f"{title} ({changed} changed)",
                *(cell([each.second for each in own]) for own in columns.values()),
            ],
        ],
    )
