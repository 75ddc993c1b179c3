"""Asks the same questions in several ways through the served pipeline, and compares the answers in pairs."""

import asyncio
import math
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self, get_args

import msgspec
from msgspec import Struct

from ...engine.errors import ComeAgainError
from ...engine.pipeline import Pipeline
from ...engine.policy import RepromptMode
from ...engine.prompt import Prompt
from ...engine.reprompt.choice import lowest_risk
from ...engine.reprompt.pauses import BANDS, Tagger, measure
from ...engine.reprompt.report import Candidate
from ...engine.reprompt.rewording import Cache, Rewording, Tools
from ...engine.reprompt.stage import Reprompting
from ...engine.text import words
from ...engine.verdict import Category
from ...runtime import reprompt
from ...runtime.guard import Guard
from ...runtime.launch import launched
from ...runtime.settings import Settings
from ..journal import ALTERNATIVES, AT_ONCE, Journal, deliver, pipeline_for
from ..recordings import Question, Recording, in_parallel
from ..statistics import estimate_mean, markdown

FORMAT = 1
BASELINE = "untuned"
RESAMPLING_TEMPERATURE = 0.7
SAMPLES = 6
"""The number of samples for the resampling baseline. They cost about as many tokens as two restatements."""
ASKING = Prompt.of("Ask me a question.")


class TrialResult(NamedTuple):
    """Whether one way of asking got a right answer, and what it cost."""

    right: bool
    extra_tokens: int = 0


@dataclass(frozen=True)
class Trial:
    """One question and a fresh pipeline. Each method that returns a `TrialResult` is a way of asking it."""

    question: Question
    pipeline: Pipeline
    tools: Tools

    async def served(self, mode: RepromptMode, **options: Any) -> TrialResult:
        """Answer as the proxy would, in this reprompting mode and with these options."""
        policy = replace(self.pipeline.policy, reprompt=mode)
        stages = replace(self.pipeline.stages, reprompter=Reprompting(self._tools(**options)))
        attempt = await deliver(replace(self.pipeline, policy=policy, stages=stages))
        report = attempt.verdict.reprompt
        if report and report.reason in ("backend_error", "error"):
            raise ComeAgainError("Reprompting failed, as the log says. Run the command again to go on.")
        return self._result(attempt.answer.text, report.pauses if report else 0)

    async def random(self) -> TrialResult:
        """Answer a randomly chosen paraphrase."""
        messages = await self.messages()
        return await self._best_of([random.Random(self.question.id).choice(messages[1:] or messages)])

    async def oracle(self) -> TrialResult:
        """Count the question as right if any wording is: the upper bound for any selection method."""
        return await self._best_of(await self.messages())

    async def likelihood(self) -> TrialResult:
        """Answer the wording whose own tokens have the highest mean logprob."""
        messages, model = await self.messages(), self.pipeline.turn.model
        if len(messages) > 1:
            forced = await asyncio.gather(*(model.force(ASKING, message) for message in messages))
            means = [fmean([token.logprob for token in each.tokens] or [-math.inf]) for each in forced]
            messages = [messages[means.index(max(means))]]
        return await self._best_of(messages)

    async def wording_matters(self) -> bool:
        """Whether some wordings get a right answer and others a wrong one."""
        drafts = await asyncio.gather(*map(self.pipeline.turn.model.ask, await self.messages()))
        return len({self.question.is_right(draft.answer()[0].text) for draft in drafts}) > 1

    async def resampling(self) -> TrialResult:
        """If the answer is flagged, sample more and keep the least risky.

        This is the baseline for rewording.
        """
        question, model = self.question, self.pipeline.turn.model
        best = await deliver(self.pipeline)
        if best.verdict.flagged:
            sampled = await model.sample(
                question.prompt,
                n=SAMPLES,
                temperature=RESAMPLING_TEMPERATURE,
                max_tokens=question.max_tokens,
                alternatives=ALTERNATIVES,
            )
            drafts = (Recording.of(question, model.name, answer).draft for answer in sampled.answers)
            _, best = lowest_risk(
                question.prompt, best, [await self.pipeline.checks.check(draft) for draft in drafts]
            )
        return self._result(best.answer.text)

    async def candidates(self) -> tuple[Rewording, list[Candidate]]:
        """Return the run and the paper's candidates: the question and paraphrases that pass the gates."""
        run = Rewording(self.pipeline.turn, self._tools())
        return run, [*await run.original(), *await run.paraphrases()]

    async def messages(self) -> list[str]:
        run, wordings = await self.candidates()
        return [run.reworded(wording) for wording in wordings or [None]]

    async def _best_of(self, messages: Sequence[str]) -> TrialResult:
        """Ask each message, and return the best result.

        The first replaces the client's call, so it costs no extra.
        """
        model = self.pipeline.turn.model
        own = [segment.draft async for batch in model.generate(messages[0]) for segment in batch]
        others = await asyncio.gather(*map(model.ask, messages[1:]))
        return max(self._result(draft.answer()[0].text) for draft in (*own, *others))

    def _result(self, answer: str, pauses: int = 0) -> TrialResult:
        return TrialResult(self.question.is_right(answer), self.pipeline.turn.model.spent.tokens + pauses)

    def _tools(self, **options: Any) -> Tools:
        """Return tools with these options and an empty cache, so each row pays for its paraphrases."""
        return replace(self.tools, options=replace(self.tools.options, **options), cache=Cache())


ROWS: dict[str, Callable[[Trial], Awaitable[TrialResult]]] = {
    "as-asked": lambda trial: trial.served("off"),
    "random": Trial.random,
    "oracle": Trial.oracle,
    "optimal": lambda trial: trial.served("always", pauses="off", selection="comprehension"),
    "likelihood": Trial.likelihood,
    "confidence": lambda trial: trial.served("always", pauses="off", selection="confidence", restatements=0),
    "pauses": lambda trial: trial.served("always", pauses="force", paraphrases=0),
    "always": lambda trial: trial.served("always"),
    "restatements": lambda trial: trial.served("on-flag", paraphrases=0),
    "on-flag": lambda trial: trial.served("on-flag"),
    "resampling": Trial.resampling,
}
USUAL_ROWS = [name for name in ROWS if name != "likelihood"]
"""The default rows. `likelihood` needs prompt logprobs, which not every backend gives."""


class QuestionResult(Struct):
    """One question's saved result, with its category and its linguistic score bands."""

    right: bool
    extra_tokens: int
    category: str
    bands: dict[str, str]


class Quality(Struct):
    """The paper's measures of one question's paraphrases: coverage, correctness and diversity."""

    covering: int
    correct: int
    diversity: float | None
    """One minus the mean pairwise BLEU of the wordings that were kept."""

    @classmethod
    def of(cls, candidates: Sequence[Candidate]) -> Self:
        from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

        covering = [c for c in candidates[1:] if c.rejected not in ("too_close", "not_a_rewording")]
        kept = [words(c.text or "") for c in candidates if not c.rejected]
        smoothing = SmoothingFunction().method1
        bleu: Any = [sentence_bleu([a], b, smoothing_function=smoothing) for a, b in permutations(kept, 2)]
        return cls(len(covering), len(kept[1:]), 1 - fmean(bleu) if bleu else None)


class SavedResults(Struct):
    """The saved results of one way of asking on one model, keyed by question id."""

    label: str
    name: str
    format: int = FORMAT
    outcomes: dict[str, QuestionResult] = {}
    seconds: dict[str, float] = {}
    quality: dict[str, Quality] = {}

    @classmethod
    def open(cls, folder: Path, label: str, name: str) -> Self:
        """Load the row's saved results from `folder`, or start an empty row."""
        if name not in ROWS:
            raise ComeAgainError(f"There is no row {name!r}. Choose from {', '.join(ROWS)}.")
        if not re.fullmatch(r"\w[\w.+-]{0,60}", label):
            raise ComeAgainError("A label names files, so it may hold only letters, digits and _ . + -")
        path = folder / f"{label}.{name}.json"
        return cls.read(path) if path.exists() else cls(label, name)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            row = msgspec.json.decode(path.read_bytes(), type=cls)
        except (OSError, ValueError) as error:
            raise ComeAgainError(f"Cannot read the results in {path}: {error}.") from None
        if row.format != FORMAT:
            raise ComeAgainError(f"{path} has format {row.format}, and this version reads format {FORMAT}.")
        return row

    def save(self, folder: Path) -> None:
        draft = folder / f"{self.label}.{self.name}.part"
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(draft.with_suffix(".json"))


async def evaluate(
    settings: Settings,
    questions: Sequence[Question],
    rows: Sequence[SavedResults],
    folder: Path,
    timed: int = 0,
) -> None:
    """Add each question's outcome to the rows, saving each row when it is done."""
    reprompt.check_extras(settings)
    settings, tag = settings.model_copy(update={"reprompt": "off"}), reprompt.load_tagger(settings)
    with closing(Journal(folder / "calls.db")) as journal:
        async with journal.guard(settings) as guard:
            for row in rows:
                await _measure(row, questions, guard, journal, tag)
                row.save(folder)
    if timed:
        with launched(settings.model_copy(update={"reprompt": "always"}), serving=True) as plan:
            async with Guard(settings, plan=plan) as guard:
                for row in rows:
                    await _time(row, questions[:timed], guard)
                    row.save(folder)


async def _time(row: SavedResults, questions: Sequence[Question], guard: Guard) -> None:
    """Record each question's latency, with no cached model calls and with the normal deadlines."""
    model, tools = await guard.model_name(), reprompt.build_tools(guard.settings, guard.work)
    for question in questions:
        started = time.perf_counter()
        with suppress(TimeoutError):
            await ROWS[row.name](Trial(question, pipeline_for(guard, question, model), tools))
        row.seconds[question.id] = time.perf_counter() - started


async def _measure(
    row: SavedResults, questions: Sequence[Question], guard: Guard, journal: Journal, tag: Tagger
) -> None:
    model = await guard.model_name()
    tools = reprompt.build_tools(guard.settings, journal.work(guard.work, guard.settings))
    variant = "" if row.label == BASELINE else row.label

    def trial_of(question: Question, **options: Any) -> Trial:
        own = replace(tools, options=replace(tools.options, **options))
        return Trial(question, journal.pipeline(guard, question, model, variant=variant), own)

    async def one(question: Question) -> None:
        # If every wording gives the same result, the choice cannot matter, so attribution is skipped.
        is_moot = row.name == "optimal" and not await trial_of(question).wording_matters()
        result = await ROWS[row.name](trial_of(question, **({"attribution_seconds": 0.0} if is_moot else {})))
        bands = measure(question.asked, tag(question.asked)).bands()
        row.outcomes[question.id] = QuestionResult(*result, question.category, dict(bands))
        if row.name in ("random", "optimal"):
            run, _ = await trial_of(question).candidates()
            row.quality[question.id] = Quality.of(run.report.candidates)

    await in_parallel(one, questions, AT_ONCE, row.name)


def tables(folder: Path) -> str:
    """Return Markdown tables of all the rows saved in `folder`."""
    rows = [SavedResults.read(path) for name in ROWS for path in folder.glob(f"*.{name}.json")]
    rows = sorted((row for row in rows if row.outcomes), key=lambda row: (row.label != BASELINE, row.label))
    if not rows:
        raise ComeAgainError(f"{folder} holds no results. Measure some with --questions FILE.")
    base = next((row for row in rows if row.name == "as-asked"), rows[0])
    return "\n\n".join([_accuracy(rows, base), _by_category(rows, base), _by_band(base), *_qualities(rows)])


def _accuracy(rows: Sequence[SavedResults], base: SavedResults) -> str:
    def cells(row: SavedResults) -> list[object]:
        outcomes = row.outcomes.values()
        right = _share([outcome.right for outcome in outcomes])
        change = "" if row is base else _change(row, base)
        tokens = f"{fmean(outcome.extra_tokens for outcome in outcomes):.0f}"
        seconds = f"{fmean(row.seconds.values()):.1f}" if row.seconds else ""
        return [row.label, row.name, len(outcomes), right, change, tokens, seconds]

    change = f"Change from {base.label} {base.name}"
    head = ["Model", "Row", "Questions", "Right, %", change, "Extra tokens", "Seconds"]
    return markdown(head, map(cells, rows))


def _by_category(rows: Sequence[SavedResults], base: SavedResults) -> str:
    def rights(category: str) -> list[bool]:
        return [outcome.right for outcome in base.outcomes.values() if outcome.category == category]

    def cell(row: SavedResults, category: str) -> str:
        return _share(rights(category)) if row is base else _change(row, base, category)

    categories = get_args(Category)
    head = ["Model", "Row", *(f"{category} ({len(rights(category))})" for category in categories)]
    return markdown(head, ([row.label, row.name, *(cell(row, each) for each in categories)] for row in rows))


def _by_band(base: SavedResults) -> str:
    def cell(measure: str, band: str) -> str:
        wrong = [not outcome.right for outcome in base.outcomes.values() if outcome.bands[measure] == band]
        return f"{_share(wrong)} of {len(wrong)}" if wrong else ""

    bands = ("low", "mid", "high")
    return markdown(["Wrong, %", *bands], ([name, *(cell(name, band) for band in bands)] for name in BANDS))


def _qualities(rows: Sequence[SavedResults]) -> Iterator[str]:
    for label, questions in {row.label: row.quality.values() for row in rows if row.quality}.items():
        covering, correct = sum(q.covering for q in questions), sum(q.correct for q in questions)
        diversity = [q.diversity for q in questions if q.diversity is not None]
        yield (
            f"Paraphrases ({label}): coverage {covering / len(questions):.2f} a question, "
            f"correctness {correct / max(1, covering):.0%}, diversity {fmean(diversity or [0]):.2f}. "
            f"{len(diversity) / len(questions):.0%} of questions keep one or more."
        )


def _share(values: Sequence[bool]) -> str:
    return estimate_mean(values).percent() if values else ""


def _change(row: SavedResults, base: SavedResults, category: str | None = None) -> str:
    shared = [id for id, o in base.outcomes.items() if id in row.outcomes and category in (None, o.category)]
    if not shared:
        return ""
    values, baseline = ([each.outcomes[id].right for id in shared] for each in (row, base))
    return estimate_mean(values, baseline=baseline).percent("+")
