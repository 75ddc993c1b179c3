"""Asks again after a flagged answer: by the self-check's samples, repair, escalation and rewording."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from msgspec import structs

from .checks import Checks
from .draft import Draft
from .errors import BackendError
from .policy import Policy
from .reprompt.choice import lowest_risk
from .reprompt.report import Reason, RepromptReport
from .stages import Ask, Attempt, Backend, Turn

SLOWER = 3
"""A second answer may take this many times as long as the first: its model or its prompt may be larger."""

Remedy = Callable[[Turn, Attempt, Ask], Awaitable[tuple[Attempt, RepromptReport]]]


class RetryLoop:
    """The search for an answer that can replace `first`, if that is flagged.

    Answers are compared without the calibration, which applies only to the one that is delivered.
    """

    def __init__(
        self,
        checks: Checks,
        first: Attempt,
        rewritable: bool,
        obstacle: Reason | None,
        policy_of: Callable[[str], Policy],
    ) -> None:
        """`rewritable` and `obstacle` are as in `Shape`. `policy_of` gives a stronger model's policy."""
        self._checks = checks
        self._first = first
        self._rewritable = rewritable
        self._obstacle: Reason | None = obstacle
        self._policy_of = policy_of
        self._final_policy = checks.policy
        self.flagged: Attempt | None = None
        """The first answer, once the question is asked again."""

    async def run(self) -> tuple[Attempt, RepromptReport]:
        """Try each remedy until an answer is clear or the token budget is spent. Returns the best answer."""
        best = _uncalibrated(self._first)
        if reason := self._reason_to_keep(best):
            return self._first, RepromptReport(reason=reason)
        self.flagged = best
        turn, stopwatch = self._checks.turn, self._checks.stopwatch
        before = structs.replace(turn.model.spent)
        began = time.perf_counter()
        report = RepromptReport(reason="not_installed")
        for remedy in self._remedies():
            if not (turn.may_ask_again or remedy == self._reuse_samples):
                report = report if report.applied else RepromptReport(reason="over_budget")
                break
            outcome, _ = await stopwatch.run("ask_again", remedy(turn, best, self._ask))
            best, latest = outcome or (best, RepromptReport(reason="error"))
            report = _joined(report, latest)
            if latest.model or not best.verdict.flagged:
                break
        return replace(best, policy=self._final_policy), structs.replace(
            report,
            extra_calls=turn.model.spent.calls - before.calls,
            extra_tokens=turn.model.spent.tokens - before.tokens,
            seconds=round(time.perf_counter() - began, 3),
        )

    def _reason_to_keep(self, attempt: Attempt) -> Reason | None:
        checks = self._checks
        if not attempt.verdict.flagged:
            return "not_flagged"
        if attempt.answer.calls_tool:
            return "tool_call"
        # A tool's result cannot be reworded, but the conversation can go on after it with the evidence.
        if not (self._rewritable or (checks.turn.prompt.ends_with_tool_result and checks.uses_evidence)):
            return "not_a_user_message"
        return checks.skipping or self._obstacle

    def _remedies(self) -> Iterator[Remedy]:
        """The ways of getting another answer, in order of their gain per token."""
        checks = self._checks
        if checks.self_check.samples:
            yield self._reuse_samples
        if checks.uses_evidence:
            yield checks.verifier.repair
        if self._rewritable and checks.policy.escalate_model:
            yield self._escalate
        if self._rewritable and checks.stages.reprompter:
            yield checks.stages.reprompter.retry

    async def _reuse_samples(self, turn: Turn, flagged: Attempt, _: Ask) -> tuple[Attempt, RepromptReport]:
        """Look for a better answer among the samples that the self-check has already drawn."""
        drafts = [each for each in self._checks.self_check.samples if not (each.calls_tool or each.truncated)]
        others = [_uncalibrated(await self._checks.check(draft)) for draft in drafts]
        index, best = lowest_risk(turn.prompt, flagged, others)
        if index is None:
            return flagged, RepromptReport(reason="no_better_answer")
        return best, RepromptReport(applied=True)

    async def _escalate(self, turn: Turn, flagged: Attempt, _: Ask) -> tuple[Attempt, RepromptReport]:
        """Ask the stronger model.

        Its answer is likelier to be right even if it is flagged, so the two scores are not compared.
        """
        name = self._checks.policy.escalate_model or ""
        model = turn.model.named(name)
        draft = await self._draft(model)
        if draft is None:
            return flagged, RepromptReport(reason="backend_error")
        draft.model = draft.model or name
        attempt = await self._checks.of_model(model, self._policy_of(draft.model)).check(draft)
        if attempt.verdict.unchecked or not attempt.answer.text.strip():
            return flagged, RepromptReport(reason="no_better_answer")
        self._final_policy = attempt.policy
        return attempt, RepromptReport(applied=True, model=name)

    async def _ask(self, question: str, after: str | None = None) -> Attempt | None:
        checks = self._checks
        if checks.policy.evidence == "doubtful":
            # The first answer was flagged, so the next is doubtful however sure the model is of it.
            checks = checks.of_model(checks.turn.model, replace(checks.policy, evidence="always"))
        draft = await self._draft(checks.turn.model, question, after)
        return draft and _uncalibrated(await checks.check(draft))

    async def _draft(
        self, model: Backend, question: str | None = None, after: str | None = None
    ) -> Draft | None:
        """Another answer to the request. None if the call failed, or the model called a tool."""
        first_took = self._checks.stopwatch.seconds.get("backend", 0)
        try:
            async with asyncio.timeout(self._checks.stages.retry_deadline + SLOWER * first_took):
                draft = await model.ask(question, after=after)
        except (BackendError, TimeoutError):
            return None
        return None if draft.calls_tool else draft


def _joined(earlier: RepromptReport, latest: RepromptReport) -> RepromptReport:
    """The report of the remedy whose answer stands. If that lists no candidates, the earlier ones stay."""
    if earlier.applied and not latest.applied:
        return earlier
    beaten = [structs.replace(each, chosen=False) for each in earlier.candidates]
    return structs.replace(latest, candidates=latest.candidates or beaten)


def _uncalibrated(attempt: Attempt) -> Attempt:
    return replace(attempt, policy=attempt.policy.uncalibrated)
