"""Measures the evidence check on labelled answers, and how much repair improves a model's own answers."""

import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple, TypeVar, get_args

from ...engine.draft import Draft
from ...engine.errors import ComeAgainError
from ...engine.pipeline import Pipeline
from ...engine.policy import Policy, RepromptMode
from ...engine.prompt import TRUSTED, Prompt
from ...engine.stages import Attempt
from ...engine.text import Range, function_words, language_of, stem, words
from ...engine.verdict import Verdict
from ...engine.verify.conversation import pieces_of
from ...engine.verify.report import Label
from ...runtime import retrieval
from ...runtime.settings import Settings
from ...runtime.tables import CONTEXT_COLUMNS, Row, read_records
from ..datasets import question_of, read_recording
from ..journal import AT_ONCE, Journal, deliver
from ..recordings import Question, in_parallel
from ..statistics import Undefined, auroc, calibration_error, estimate, f1, markdown, proportion

CONTEXT = (*CONTEXT_COLUMNS, "passage", "document", "wiki_bio_text")
CATEGORIES = ("person", "location", "number", "time")

Item = TypeVar("Item")
Grading = Literal["right", "wrong", "declined"]


class EvidenceCase(NamedTuple):
    """An answer with its evidence and its true label."""

    group: str
    """Results are reported by group."""
    cluster: str
    """Answers that share evidence have the same cluster, and the bootstrap resamples them together."""
    prompt: Prompt
    answer: str
    wrong: bool
    marked: tuple[Range, ...] | None = None
    """The character ranges of the mistakes, if they are known."""
    recorded: Draft | None = None


class Checked(NamedTuple):
    case: EvidenceCase
    verdict: Verdict
    scores: dict[str, float]
    """Our score, and the scores of the baselines, by method."""


def read_labelled(source: str, limit: int | None = None) -> list[EvidenceCase]:
    name, rows = Path(source).name.partition(".")[0], read_records(source)
    return [case for row in (_shuffled(rows)[:limit] if limit else rows) for case in labelled_in(row, name)]


def labelled_in(row: Row, group: str) -> Iterator[EvidenceCase]:
    """Yield labelled answers from a plain row, a recording, or RAGTruth, HaluEval, Q² or WikiBio."""
    if row.column("source_info"):
        yield _ragtruth(row)
    elif row.column("logprobs") and (recording := read_recording(row)):
        if recording.is_wrong is None:
            raise row.error("the recorded answer has neither `gold` nor `wrong`.")
        prompt, draft = recording.prompt, recording.draft
        yield EvidenceCase(
            group, prompt.question[:80], prompt, recording.text, recording.is_wrong, None, draft
        )
    else:
        row.require(*CONTEXT)
        context = row.context(*CONTEXT)
        prompt = Prompt(Prompt.of(row.optional_text("question", "prompt", "message") or "").messages, context)
        for answer, wrong in _answers(row):
            yield EvidenceCase(group, "".join(each.text for each in context), prompt, answer, wrong)


def _answers(row: Row) -> Iterator[tuple[str, bool]]:
    if right := row.column("right_answer", "right_summary", "right_response"):
        yield row.text(right), False
        yield row.text(right.replace("right", "hallucinated")), True
    elif row.column("dodeca_response"):
        for system in ("dodeca", "memnet"):
            yield row.text(f"{system}_response"), row.flag(f"{system}_label")
    elif row.column("gpt3_sentences"):
        labelled = zip(row.require("gpt3_sentences"), row.require("annotation"), strict=False)
        yield from ((sentence, label != "accurate") for sentence, label in labelled)
    else:
        yield row.text("answer", "response"), row.flag("wrong", "hallucinated")


def _ragtruth(row: Row) -> EvidenceCase:
    try:
        source = row.require("source_info")
        marked = tuple((mark["start"], mark["end"]) for mark in row.get("labels") or ())
        if isinstance(source, dict) and "passages" in source:
            question, texts = source["question"], re.split(r"(?:^|\n)passage \d+:", source["passages"])
        else:
            question, texts = "", [source if isinstance(source, str) else json.dumps(source)]
    except (KeyError, TypeError):
        raise row.error("`source_info` and `labels` are not laid out as in RAGTruth.") from None
    prompt, answer = Prompt.of(question, context=texts), row.require("response")
    return EvidenceCase(row.text("task_type"), row.text("source_id"), prompt, answer, bool(marked), marked)


def _shuffled(items: Sequence[Item]) -> list[Item]:
    return random.Random(0).sample(items, len(items))


async def measure_check(settings: Settings, cases: Sequence[EvidenceCase], folder: Path) -> list[str]:
    """Check each case, and return two Markdown tables. `folder` caches model results, so a run can resume."""
    settings = settings.model_copy(
        update={"evidence": "always", "action": "flag", "self_check": "off", "sample": 1}
    )
    with closing(Journal(folder / "calls.db")) as journal:
        async with journal.guard(settings) as guard:
            has_judge = settings.judge in ("doubtful", "always") or guard.stages.judge.qualified
            model = await guard.model_name() if has_judge else settings.model or ""

            async def run(case: EvidenceCase) -> Checked:
                return await check(guard.pipeline(case.prompt, model), case)

            return tables(await in_parallel(run, cases, 4, "Checking"))


async def check(pipeline: Pipeline, case: EvidenceCase) -> Checked:
    draft = case.recorded or Draft()
    if not case.recorded:
        draft.add_text(case.answer)
    attempt = await pipeline.checks.check(draft)
    require_checked(attempt)
    # An answer with nothing to check is not flagged, so it ranks lowest.
    scores = {"Score": attempt.verdict.score or 0}
    if case.recorded:
        findings = attempt.findings
        scores["Evidence alone"] = (findings.verification and findings.verification.score) or 0
        scores["Logprobs alone"] = findings.detection.score or 0
    scores |= {"New words": new_words(case), "Length": len(case.answer)}
    return Checked(case, attempt.verdict, scores)


def new_words(case: EvidenceCase) -> float:
    """A strong baseline: the share of the answer's content words that do not occur in the request."""
    given = " ".join(piece.text for piece in pieces_of(case.prompt, TRUSTED))
    language = language_of(case.answer)
    known = {stem(word, language) for word in words(given)}
    own = [stem(word, language) for word in words(case.answer) if word not in function_words(language)]
    return sum(word not in known for word in own) / max(len(own), 1)


def require_checked(attempt: Attempt) -> None:
    """Raise if a check of an answer failed, since its verdict would then measure the failure."""
    for missed in attempt.verdict.unchecked:
        if missed.stage != "score":
            raise ComeAgainError(
                f"The {missed.stage} stage failed ({missed.reason}), so nothing was measured."
            )


def tables(results: Sequence[Checked]) -> list[str]:
    """Return two Markdown tables by group: each method's AUROC, and our results at the threshold."""
    groups = defaultdict(list)
    for result in results:
        groups[result.case.group].append(result)
    methods = list(dict.fromkeys(name for result in results for name in result.scores))
    flagging = ["At the threshold", "F1", "False alarms", "Caught", "Calibration error", "Span F1"]
    return [
        markdown(
            ["AUROC", "Answers", "Wrong", *methods], (_ranking(*each, methods) for each in groups.items())
        ),
        markdown(flagging, (_flagging(*each) for each in (groups | {"All": results}).items())),
    ]


def _ranking(group: str, results: Sequence[Checked], methods: Sequence[str]) -> list[str]:
    wrong, clusters = [each.case.wrong for each in results], [each.case.cluster for each in results]

    def cell(method: str) -> str:
        scores = [each.scores[method] for each in results if method in each.scores]
        if len(scores) < len(results):
            return ""
        if method == "Score":
            return _or_blank(lambda: str(estimate(auroc, wrong, scores, groups=clusters)))
        return _or_blank(lambda: f"{auroc(wrong, scores):.3f}")

    return [group, str(len(results)), f"{sum(wrong) / len(wrong):.0%}", *map(cell, methods)]


def _flagging(group: str, results: Sequence[Checked]) -> list[str]:
    wrong, flags = [each.case.wrong for each in results], [bool(each.verdict.flagged) for each in results]

    def flagged(label: bool) -> str:
        own = [flag for flag, is_wrong in zip(flags, wrong, strict=True) if is_wrong == label]
        return f"{sum(own) / len(own):.0%}" if own else ""

    error = calibration_error(wrong, [each.scores["Score"] for each in results])
    return [
        group,
        f"{f1(wrong, flags):.3f}",
        flagged(False),
        flagged(True),
        f"{error:.3f}",
        _span_f1(results),
    ]


def _span_f1(results: Sequence[Checked]) -> str:
    """Return the F1 of flagged spans, counted by character as in RAGTruth."""
    shared = total = 0
    for case, verdict, _ in results:
        if case.marked is None:
            return ""
        marked = {place for start, end in case.marked for place in range(start, end)}
        found = {place for span in verdict.spans for place in range(span.start, span.end)}
        shared, total = shared + len(marked & found), total + len(marked) + len(found)
    return f"{2 * shared / total:.3f}" if total else ""


def _or_blank(measure: Callable[[], str]) -> str:
    try:
        return measure()
    except Undefined:
        return ""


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
    if not (questions := _shuffled([question_of(text, gold) for text, gold in asked if gold])):
        raise ComeAgainError("No question has a gold answer.")
    titles = {row.text(*CONTEXT): row.optional_text("title") or "" for row in rows}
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
