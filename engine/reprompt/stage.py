"""The reprompting stage, in its two modes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec import structs

from ..errors import BackendError
from ..stages import Ask, Attempt, Turn
from .admission import Admission, Overloaded
from .choice import lowest_risk
from .pauses import Paused
from .report import Candidate, RepromptReport
from .rewording import Result, Rewording, Tools, finished

MAX_MESSAGE = 100_000
"""In characters. A longer message goes as written."""

log = logging.getLogger("comeagain")


class Reprompting:
    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._admission = Admission(tools.options.concurrency)

    async def rewrite(self, turn: Turn) -> RepromptReport:
        cache = self._tools.cache
        key = cache.key(turn.owner, "rewrite", turn.model.name, turn.prompt.messages)
        if known := await cache.get(key, RepromptReport):
            return structs.replace(known, cached=True, extra_calls=0, extra_tokens=0, seconds=0.0)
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
        """None if the steps could not run, with the reason in the report."""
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
            log.warning("Could not reprompt. %s", error)
            run.report.reason = "backend_error"
        finally:
            run.report.seconds = round(time.perf_counter() - started, 3)
        return None

    async def _rewrite(self, run: Rewording) -> Paused:
        report = run.report
        async with asyncio.timeout(self._tools.options.deadline):
            wordings = await run.wordings()
            if len(wordings) > 1:
                wordings = await run.rank(wordings)
            prompt = await run.prompt(wordings[0] if wordings else None)
        if wordings:
            wordings[0].chosen = True
        if prompt.text == run.message:
            report.reason = "original_best" if len(wordings) > 1 else _why_unchanged(wordings)
        else:
            report.applied, report.prompt, report.pauses = True, prompt.text, prompt.pauses
        return prompt

    async def _retry(self, run: Rewording, flagged: Attempt, ask: Ask) -> Attempt:
        report, options = run.report, self._tools.options
        async with asyncio.timeout(options.deadline):
            wordings = await run.wordings()
            if len(wordings[1:]) > options.retries:
                wordings = await run.rank(wordings)
            paraphrases = [wording for wording in wordings if not wording.original][: options.retries]
            others = [*paraphrases, *run.restatements()]
            prompts = [await run.prompt(other) for other in others]
        report.extra_calls += len(prompts)
        retries = await finished([ask(prompt.text) for prompt in prompts], options.deadline)
        report.extra_tokens += sum(retry.tokens for retry in retries if retry)
        index, best = lowest_risk(flagged, retries)
        for original in report.candidates[:1]:
            original.risk, original.chosen = flagged.verdict.score, index is None
        for other, retry in zip(others, retries, strict=True):
            other.risk = retry.verdict.score if retry else None
        if index is None:
            report.reason = "no_better_answer" if others else _why_unchanged(wordings)
        else:
            others[index].chosen = True
            report.applied, (report.prompt, report.pauses) = True, prompts[index]
        return best


def _why_unchanged(wordings: Sequence[Candidate]) -> str:
    """When there was no other wording to compare with."""
    return "no_paraphrase" if wordings else "no_question"
