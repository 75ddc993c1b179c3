"""The path of one request, whole or streamed, through whichever API.

request ─ policy ─ reprompt ─ backend ─ score ─ verify ─ self-check ─ judge ─ decide ─ expose ─ response
                                 └────── flagged: repair, reword or escalate; keep the better answer

A stage that fails never fails the request. It leaves a finding that says so, and the policy does the rest.
"""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from msgspec import structs

from .checks import Checks, Stages, Stopwatch
from .decision import Delivery, act
from .draft import Draft
from .errors import BackendError
from .policy import Policy
from .prefix import Cleared, Prefix
from .reprompt.choice import lowest_risk
from .reprompt.report import Reason, RepromptReport
from .stages import Ask, Attempt, Backend, Segment, Turn

SLOWER = 3
"""A second answer may take this many times as long as the first: its model or its prompt may be larger."""

Release = Cleared | Delivery
Step = Callable[[Turn, Attempt, Ask], Awaitable[tuple[Attempt, RepromptReport]]]


@dataclass(slots=True)
class Shape:
    """What the form of a request allows."""

    streamed: bool = False
    rewritable: bool = True
    """The request ends in a message from the user, so it can be reworded."""
    obstacle: Reason | None = None
    """Why no other answer could take the place of the first."""
    can_stop_early: bool = False
    """The stream stays valid if generation is stopped as soon as the answer is blocked."""


@dataclass(slots=True)
class Pipeline:
    """Takes one request through reprompting, generation, the checks and the action."""

    stages: Stages
    policy: Policy
    turn: Turn
    shape: Shape = field(default_factory=Shape)
    policy_for: Callable[[str], Policy] | None = None
    """Gives the policy once the backend has said which model answers."""
    escalation_policy: Callable[[Policy, str, str], Policy] | None = None
    """Gives an escalated answer's policy, from the first one's policy and the models that wrote the two."""

    model: str = ""
    """The model that wrote the answer. After an escalation, this and `policy` are the stronger model's."""
    concluded: list[tuple[Attempt, Delivery]] = field(default_factory=list)
    deferred: list[Segment] = field(default_factory=list)
    """The answers that were delivered and are still to be judged: in shadow, or when a stream broke off."""
    report: RepromptReport | None = None
    flagged_first: Attempt | None = None
    """The first answer, if it was flagged and the question was then asked again."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    checks: Checks = field(init=False)
    _unconcluded: dict[int, Segment] = field(default_factory=dict)
    _prefixes: dict[int, Prefix] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.model = self.turn.model.name
        self._adopt(self.policy)

    async def run(self) -> AsyncGenerator[Sequence[Release]]:
        """Run the request, and yield what may go to the client.

        That is a `Cleared` as a held stream's sentences pass their checks, and a `Delivery` at the end of
        each answer.
        """
        self.checks.read_ahead()
        question = await self._reprompt() if self.policy.reprompt == "always" else None
        async with aclosing(self._generate(question)) as generation:
            async for segments in generation:
                releases: list[Release] = []
                for segment in segments:
                    self._unconcluded[segment.choice] = segment
                for segment in segments:
                    draft, attempt = segment.draft, None
                    if self.holds_stream:
                        prefix = self._prefix(segment)
                        releases.append(await prefix.advance(segment))
                        attempt = None if segment.last else await self._hopeless(prefix, draft)
                    if not (segment.last or attempt):
                        continue
                    if self.policy.shadow:
                        self.deferred.append(self._unconcluded.pop(segment.choice))
                        releases.append(Delivery(choice=segment.choice))
                        continue
                    if self.shape.streamed and self.takes_time:
                        yield releases
                        releases = []
                    attempt = attempt or await self.checks.judge(draft, segment.prompt)
                    if self.policy.reprompt == "on-flag":
                        attempt = self.checks.redecide(attempt, steering=True)
                        attempt = await self._ask_again(attempt, self._released(segment))
                        attempt = self.checks.redecide(attempt, steering=False)
                    releases.append(self._conclude(segment, attempt))
                    if not segment.last:
                        yield releases
                        return
                yield releases

    async def judge(self, draft: Draft) -> Attempt:
        """Run the checks on an answer that the backend gave earlier."""
        return await self.checks.judge(draft)

    def defer_rest(self) -> bool:
        """Queue the unjudged answers of a stream that ended early.

        Returns whether any of them was cut short.
        """
        rest = list(self._unconcluded.values())
        self._unconcluded.clear()
        self.deferred += rest
        for segment in rest:
            segment.draft.truncated |= not segment.last
        return not all(segment.last for segment in rest)

    async def judge_deferred(self, shed: bool = False) -> None:
        """Judge the queued answers.

        With `shed`, the server is overloaded, so only the logprob score runs and the other stages count as
        unchecked.
        """
        if shed:
            self.checks.skipping = self.checks.skipping or "overloaded"
        while self.deferred:
            segment = self.deferred[0]
            self._conclude(segment, await self.checks.judge(segment.draft, segment.prompt))
            del self.deferred[0]

    @property
    def holds_stream(self) -> bool:
        """Whether streamed text is held back until it has been checked."""
        return self.shape.streamed and self.policy.withholds

    @property
    def takes_time(self) -> bool:
        """Whether a verdict may wait for another model."""
        return self.checks.take_time or (self.holds_stream and self.policy.reprompt == "on-flag")

    def _adopt(self, policy: Policy) -> None:
        self.policy, self.turn.grounding, self.turn.budget = policy, policy.grounding, policy.max_extra_tokens
        sampled = policy.sample >= 1 or random.random() < policy.sample
        self.checks = Checks(
            self.stages, policy, self.turn, self.stopwatch, None if sampled else "not_sampled"
        )

    async def _generate(self, question: str | None) -> AsyncGenerator[Sequence[Segment]]:
        begun, began = False, time.perf_counter()
        try:
            async with aclosing(self.turn.model.generate(question)) as generation:
                async for segments in generation:
                    self.stopwatch.count("backend", began)
                    if segments and self.policy_for:
                        self._identify(segments[0].draft.model, self.policy_for)
                    begun = True
                    yield segments
                    began = time.perf_counter()
        except BackendError as error:
            if begun or question is None or error.status != 400:
                raise
            # The rewritten prompt may be too long for the context window, so send the original.
            self.report = structs.replace(
                self.report or RepromptReport(), applied=False, prompt=None, pauses=0, reason="backend_error"
            )
            async with aclosing(self._generate(None)) as generation:
                async for segments in generation:
                    yield segments

    def _identify(self, model: str, policy_for: Callable[[str], Policy]) -> None:
        """Note which model the backend says is answering, and switch to that model's policy."""
        self.model, self.policy_for = model or self.model, None
        if (policy := policy_for(self.model)) is not self.policy:
            self._adopt(policy)

    def _prefix(self, segment: Segment) -> Prefix:
        if segment.choice not in self._prefixes:
            self._prefixes[segment.choice] = Prefix(self.checks, segment.choice, segment.prompt)
        return self._prefixes[segment.choice]

    async def _hopeless(self, prefix: Prefix, draft: Draft) -> Attempt | None:
        """The judged answer so far, if it is sure to be blocked, so that generation can stop.

        Otherwise None.
        """
        if not (prefix.has_just_tripped() and self.shape.can_stop_early):
            return None
        attempt = await self.checks.judge(draft)
        return attempt if attempt.verdict.flagged else None

    def _released(self, segment: Segment) -> int:
        if prefix := self._prefixes.get(segment.choice):
            return prefix.released
        return segment.draft.length if self.shape.streamed else 0

    def _conclude(self, segment: Segment, attempt: Attempt) -> Delivery:
        attempt.verdict.reprompt = self.report
        delivery = act(self.policy, segment.prompt or self.turn.prompt, attempt, self._released(segment))
        delivery.choice = segment.choice
        delivery.swapped = None if attempt.draft is segment.draft else attempt.draft
        self._unconcluded.pop(segment.choice, None)
        self.concluded.append((attempt, delivery))
        return delivery

    async def _reprompt(self) -> str | None:
        """The final message to send in place of the client's, if any."""
        reprompter = self.stages.reprompter
        if self.policy.shadow:
            return None
        if self.checks.skipping or not self.shape.rewritable:
            self.report = RepromptReport(reason=self.checks.skipping or "not_a_user_message")
        elif reprompter is None:
            self.report = RepromptReport(reason="not_installed")
        else:
            report, _ = await self.stopwatch.run("reprompt", reprompter.rewrite(self.turn))
            spent = self.turn.model.spent
            self.report = structs.replace(
                report or RepromptReport(reason="error"), extra_calls=spent.calls, extra_tokens=spent.tokens
            )
        return self.report.prompt if self.report.applied else None

    async def _ask_again(self, attempt: Attempt, released: int) -> Attempt:
        """Try to replace a flagged answer, until an answer is clear or the token budget is spent.

        The methods are tried in order of their gain per token.
        """
        if reason := self._reason_to_keep(attempt, released):
            self.report = RepromptReport(reason=reason)
            return attempt
        self.flagged_first = attempt
        turn, verifier, reprompter = self.turn, self.stages.verifier, self.stages.reprompter
        steps: list[Step] = [self._reuse_samples] if turn.samples else []
        steps += [verifier.repair] if verifier and self.checks.has_evidence(turn) else []
        if self.shape.rewritable:
            steps += [self._escalate] if self.policy.escalate_model else []
            steps += [reprompter.retry] if reprompter else []
        report, before, began = (
            RepromptReport(reason="not_installed"),
            structs.replace(turn.model.spent),
            time.perf_counter(),
        )
        for step in steps:
            if not (turn.may_ask_again or step == self._reuse_samples):
                report = report if report.applied else RepromptReport(reason="over_budget")
                break
            outcome, _ = await self.stopwatch.run("ask_again", step(turn, attempt, self._ask))
            attempt, latest = outcome or (attempt, RepromptReport(reason="error"))
            if latest.applied or not report.applied:
                report = structs.replace(latest, candidates=latest.candidates or report.candidates)
            if latest.model or not attempt.verdict.flagged:
                break
        self.report = structs.replace(
            report,
            extra_calls=turn.model.spent.calls - before.calls,
            extra_tokens=turn.model.spent.tokens - before.tokens,
            seconds=round(time.perf_counter() - began, 3),
        )
        return attempt

    def _reason_to_keep(self, attempt: Attempt, released: int) -> Reason | None:
        if not attempt.verdict.flagged:
            return "not_flagged"
        if attempt.answer.calls_tool:
            return "tool_call"
        # A tool's result cannot be reworded, but the conversation can go on after it with the evidence.
        may_go_on = self.turn.prompt.ends_with_tool_result and self.checks.has_evidence(self.turn)
        if not (self.shape.rewritable or may_go_on):
            return "not_a_user_message"
        return self.checks.skipping or ("already_streamed" if released else self.shape.obstacle)

    async def _ask(self, question: str, after: str | None = None) -> Attempt | None:
        draft = await self._draft(self.turn.model, question, after)
        return draft and await _judge_another(self.checks, draft)

    async def _draft(
        self, model: Backend, question: str | None = None, after: str | None = None
    ) -> Draft | None:
        """Another answer to the request. None if the call failed, or the model called a tool."""
        seconds = self.stages.retry_deadline + SLOWER * self.stopwatch.seconds.get("backend", 0)
        try:
            draft = await asyncio.wait_for(model.ask(question, after=after), seconds)
        except (BackendError, TimeoutError):
            return None
        return None if draft.calls_tool else draft

    async def _reuse_samples(self, turn: Turn, flagged: Attempt, _: Ask) -> tuple[Attempt, RepromptReport]:
        """Look for a better answer among the samples that the self-check has already drawn."""
        drafts = [draft for draft in turn.samples if not (draft.calls_tool or draft.truncated)]
        others = [await _judge_another(self.checks, draft) for draft in drafts]
        index, best = lowest_risk(turn.prompt, flagged, others)
        return best, RepromptReport(
            applied=index is not None, reason="no_better_answer" if index is None else None
        )

    async def _escalate(self, turn: Turn, flagged: Attempt, _: Ask) -> tuple[Attempt, RepromptReport]:
        """Ask the stronger model.

        Its answer is likelier to be right even if it is flagged, so the two scores are not compared.
        """
        name = self.policy.escalate_model or ""
        model = self.turn.model.named(name)
        draft = await self._draft(model)
        if draft is None:
            return flagged, RepromptReport(reason="backend_error")
        draft.model = draft.model or name
        checks = self._checks_of(model, draft.model)
        attempt = await _judge_another(checks, draft)
        if attempt.verdict.unchecked or not attempt.answer.text.strip():
            return flagged, RepromptReport(reason="no_better_answer")
        self.model = draft.model
        self.policy = checks.policy
        self.checks = checks
        return attempt, RepromptReport(applied=True, model=name)

    def _checks_of(self, model: Backend, writer: str) -> Checks:
        """The checks for the stronger model's answer.

        The first model's samples say nothing about it, and are dropped.
        """
        policy = self.policy
        if self.escalation_policy:
            policy = self.escalation_policy(policy, self.model, writer)
        turn = replace(self.turn, model=model, samples=[], grounding=policy.grounding)
        if policy.grounding != self.policy.grounding:
            turn.memo = {}
        return replace(self.checks, policy=policy, turn=turn)


async def _judge_another(checks: Checks, draft: Draft) -> Attempt:
    return checks.redecide(await checks.judge(draft), steering=True)
