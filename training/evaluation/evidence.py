"""Measures the evidence check on labelled answers, beside two baselines: new words and length."""

import json
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, TypeVar

from ...engine.draft import Draft
from ...engine.errors import ComeAgainError
from ...engine.pipeline import Pipeline
from ...engine.prompt import TRUSTED, Prompt
from ...engine.stages import Attempt
from ...engine.text import Range, function_words, language_of, stem, words
from ...engine.verdict import Verdict
from ...engine.verify.conversation import pieces_of
from ...runtime.rows import Row
from ...runtime.settings import Settings
from ...runtime.tables import read_records
from ..datasets import answer_columns, read_evidence, read_recording, require_label
from ..journal import Journal
from ..recordings import in_parallel
from ..statistics import Undefined, auroc, calibration_error, estimate, f1, markdown

Item = TypeVar("Item")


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
    return [case for row in (shuffled(rows)[:limit] if limit else rows) for case in labelled_in(row, name)]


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
        prompt = read_evidence(row)
        if not prompt.messages:
            # The judge continues a conversation, and a chat template needs a user's turn in it.
            prompt = prompt.asking("")
        cluster = "".join(each.text for each in prompt.context or prompt.messages)
        for answer, wrong in _answers(row):
            yield EvidenceCase(group, cluster, prompt, answer, wrong)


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
        yield row.text(*answer_columns(row)), require_label(row)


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


def shuffled(items: Sequence[Item]) -> list[Item]:
    """The items in a random order that is the same in every run."""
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
