"""The reprompting stage, in its two modes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from msgspec import structs

from ..errors import BackendError, Overloaded
from ..stages import Ask, Attempt, Result, Turn
from .choice import lowest_risk
from .layouts import PASSAGE_BESIDE
from .pauses import Paused
from .report import Candidate, Reason, RepromptReport
from .rewording import Rewording, Tools, finished

MAX_MESSAGE = 100_000
"""A message with more characters is sent as written."""

log = logging.getLogger("comeagain")


class Reprompting:
    """The `Reprompter`: it rewords a question before the first answer, or after a flagged one."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._admission = Admission(tools.options.concurrency)

    async def rewrite(self, turn: Turn) -> RepromptReport:
        cache = self._tools.cache
        read = turn.prompt.messages, turn.prompt.documents, sorted(turn.grounding.trusted)
        key = cache.key(turn.owner, "rewrite", turn.model.name, turn.budget, read)
        if known := await cache.get(key, RepromptReport):
            return structs.replace(known, cached=True, seconds=0.0)
        run = Rewording(turn, self._tools)
        if await self._guarded(run, self._rewrite) and run.complete:
            await cache.put(key, run.report)
        return run.report

    async def retry(self, turn: Turn, flagged: Attempt, ask: Ask) -> tuple[Attempt, RepromptReport]:
        run = Rewording(turn, self._tools)
        best = await self._guarded(run, partial(self._retry, flagged=flagged, ask=ask))
        return best or flagged, run.report

    async def _guarded(
        self, run: Rewording, steps: Callable[[Rewording], Awaitable[Result]]
    ) -> Result | None:
        """Run `steps` if there is capacity.

        If they cannot run or finish, return None with the reason in the report.
        """
        if len(run.message) > MAX_MESSAGE:
            run.report.reason = "too_long"
            return None
        started = time.perf_counter()
        try:
            with self._admission.place():
                return await steps(run)
        except Overloaded:
            run.report.reason = "overloaded"
        except TimeoutError:
            run.report.reason = "deadline"
        except BackendError as error:
            log.warning("Could not reprompt. %s", error.without_text())
            run.report.reason = "backend_error"
        finally:
            run.report.seconds = round(time.perf_counter() - started, 3)
        return None

    async def _rewrite(self, run: Rewording) -> Paused:
        """Choose the wording to send, and record it in the report."""
        report, options = run.report, self._tools.options
        # Only selection by confidence calls the backend for each wording, and tries more than paraphrases.
        by_confidence = options.selection == "confidence" and options.paraphrases > 0
        over_budget = by_confidence and run.affordable < 2
        async with asyncio.timeout(options.deadline):
            wordings = await run.original(in_chat=by_confidence)
            if by_confidence and (beside := await run.layouts(only=PASSAGE_BESIDE)):
                # An answer's first tokens do not tell when this layout helps, so it is sent without a trial.
                wordings = [*beside, *wordings]
            elif not over_budget:
                wordings = await run.rank(await self._with_others(run, wordings, restated=by_confidence))
            [prompt] = await run.prompts(wordings[:1] or [None])
        if wordings:
            wordings[0].chosen = True
        if prompt.text == run.message:
            why = "over_budget" if over_budget and wordings else _why_unchanged(wordings)
            report.reason = "original_best" if len(wordings) > 1 else why
        else:
            report.applied, report.prompt, report.pauses = True, prompt.text, prompt.pauses
        return prompt

    async def _with_others(
        self, run: Rewording, original: list[Candidate], restated: bool
    ) -> list[Candidate]:
        """The original, its paraphrases and, if `restated`, its layouts and restatements."""
        restatements = [*await run.layouts(), *run.restatements()] if restated else []
        try:
            return [*original, *restatements, *await run.paraphrases()]
        except (TimeoutError, BackendError):
            if not restatements:
                raise
            log.warning("No paraphrase came, so a wording is chosen without them.")
            run.complete = False
            return [*original, *restatements]

    async def _retry(self, run: Rewording, flagged: Attempt, ask: Ask) -> Attempt:
        """Ask again in other words, and return the best attempt.

        Layouts and restatements cost less than paraphrases, so they go first.
        """
        report, options = run.report, self._tools.options
        tries: list[_Try] = []
        # The new answers get as long again as the rewording does.
        run.expires += options.deadline

        def seconds() -> float:
            return min(options.deadline, run.expires - time.monotonic())

        async def ask_in(wordings: Awaitable[list[Candidate]]) -> tuple[int | None, Attempt]:
            """Ask in these wordings too, and return the best of all the tries so far."""
            async with asyncio.timeout(seconds()):
                others = (await wordings)[: max(1, run.affordable)]
                prompts = await run.prompts(others)
            retries = await finished([ask(prompt.text) for prompt in prompts], seconds())
            for other, retry in zip(others, retries, strict=True):
                other.risk = retry.verdict.score if retry else None
            tries.extend(map(_Try, others, prompts, retries))
            return lowest_risk(run.turn.prompt, flagged, [each.attempt for each in tries])

        index, best = await ask_in(self._restatements(run))
        if best.verdict.flagged and run.turn.may_ask_again:
            try:
                index, best = await ask_in(self._paraphrases(run))
            except (TimeoutError, BackendError, Overloaded):
                if index is None:
                    raise
        for original in report.candidates[:1]:
            original.risk, original.chosen = flagged.verdict.score, index is None
        if index is None:
            report.reason = "no_better_answer" if tries else _why_unchanged(report.candidates)
        else:
            tries[index].wording.chosen = True
            report.applied = True
            report.prompt, report.pauses = tries[index].prompt
        return best

    async def _restatements(self, run: Rewording) -> list[Candidate]:
        await run.original(in_chat=self._tools.options.selection == "confidence")
        return [*await run.layouts(), *run.restatements()]

    async def _paraphrases(self, run: Rewording) -> list[Candidate]:
        paraphrases, most = await run.paraphrases(), self._tools.options.retries
        return (await run.rank(paraphrases))[:most] if len(paraphrases) > most else paraphrases


class _Try(NamedTuple):
    wording: Candidate
    prompt: Paused
    attempt: Attempt | None


def _why_unchanged(wordings: Sequence[Candidate]) -> Reason:
    """The reason to report when there was no other wording to compare with."""
    return "no_paraphrase" if wordings else "no_question"


class Admission:
    """Limits how many requests are reprompted at once, to `most` or fewer.

    A missed deadline halves the limit, and each deadline that is met raises it by one.
    """

    def __init__(self, most: int) -> None:
        self._most = self._limit = most
        self._running = 0

    @contextmanager
    def place(self) -> Iterator[None]:
        if self._running >= self._limit:
            raise Overloaded
        self._running += 1
        try:
            yield
        except TimeoutError:
            self._limit = max(1, self._limit // 2)
            raise
        else:
            self._limit = min(self._most, self._limit + 1)
        finally:
            self._running -= 1
