"""The path of one request, whole or streamed, through whichever API.

                                 ┌─ whole ──────────┐
    request ─ rewrite ─ backend ─┼─ passed through ─┼─ finish: check ─ ask again ─ decide ─ act ─ response
                                 └─ held back ──────┘

A stage that fails never fails the request. It leaves a finding that says so, and the policy does the rest.
"""

import random
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Protocol

from msgspec import structs

from .answer import Call
from .checks import Checks, Stages, Stopwatch
from .delivery import Delivery, act
from .errors import BackendError
from .policy import Policy
from .prefix import Cleared, Prefix
from .reprompt.report import Reason, RepromptReport
from .retry import RetryLoop
from .stages import Attempt, Segment, Turn

Release = Cleared | Delivery


@dataclass(frozen=True, slots=True)
class Shape:
    """What the form of a request allows."""

    streamed: bool = False
    can_stop_early: bool = False
    """The stream stays valid if generation is stopped as soon as the answer is blocked."""
    rewritable: bool = True
    """The request ends in a message from the user, so it can be reworded."""
    obstacle: Reason | None = None
    """Why no other answer could take the place of the first."""


class ModelPolicies(Protocol):
    """Gives a request's policy for each model that may answer it."""

    def answered_by(self, model: str) -> Policy:
        """The policy once the backend has said which model answers, which may be behind an alias."""
        ...

    def escalated(self, first: Policy, asked: str, answering: str) -> Policy:
        """The policy for the model `answering`, after the answer of `asked` was flagged under `first`."""
        ...


@dataclass(slots=True)
class Pipeline:
    """Takes one request through reprompting, generation, the checks and the action."""

    stages: Stages
    policy: Policy
    turn: Turn
    shape: Shape = field(default_factory=Shape)
    policies: ModelPolicies | None = None
    """With None, `policy` holds whichever model answers."""

    model: str = ""
    """The model that wrote the answer. After an escalation, this and `policy` are the stronger model's."""
    knows_model: bool = field(init=False, default=False)
    """Whether the backend has said which model answers, so that `policy` is settled."""
    concluded: list[tuple[Attempt, Delivery]] = field(init=False, default_factory=list)
    deferred: list[Segment] = field(init=False, default_factory=list)
    """The answers that were delivered and are still to be checked: in shadow, or when a stream broke off."""
    report: RepromptReport | None = field(init=False, default=None)
    flagged_first: Attempt | None = field(init=False, default=None)
    """The first answer, if it was flagged and the question was then asked again."""
    stopwatch: Stopwatch = field(init=False, default_factory=Stopwatch)
    checks: Checks = field(init=False)
    _unfinished: dict[int, Segment] = field(init=False, default_factory=dict)
    _prefixes: dict[int, Prefix] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.model = self.model or self.turn.model.name
        self._adopt(self.policy)

    async def run(self) -> AsyncGenerator[Sequence[Release]]:
        """Run the request, and yield what may go to the client.

        That is a `Cleared` as a held stream's sentences pass their checks, and a `Delivery` at the end of
        each answer. An empty list lets the caller send what it has.
        """
        self.checks.read_ahead()
        question = await self._rewrite()
        async with aclosing(self._generate(question)) as generation:
            async for segments in generation:
                ended = [each for each in segments if each.last]
                if not self.shape.streamed:
                    # Whole: nothing goes out before the verdicts.
                    yield [await self._finish(each) for each in ended]
                elif not self.policy.withholds:
                    # Passed through: the text goes out as it comes, and the verdict follows it.
                    if not ended or self.takes_time:
                        yield []
                    for each in ended:
                        yield [await self._finish(each)]
                else:
                    # Held back: a sentence goes out once it has passed its checks.
                    yield [await self._prefix(each).advance(each) for each in segments]
                    for each in segments:
                        if each.last:
                            yield [await self._finish(each)]
                        elif blocked := await self._sure_to_be_blocked(each):
                            yield [await self._finish(each, blocked)]
                            return

    async def _finish(self, segment: Segment, attempt: Attempt | None = None) -> Delivery:
        """Check one answer unless `attempt` has its checks, ask again if it is flagged, and act on it."""
        if self.policy.shadow:
            self.deferred.append(self._unfinished.pop(segment.choice))
            return Delivery(choice=segment.choice)
        attempt = attempt or await self._check(segment)
        if self.policy.reprompt == "on-flag":
            attempt = await self._ask_again(attempt, self._sent(segment))
        return self._conclude(segment, attempt)

    def defer_rest(self) -> bool:
        """Queue the unchecked answers of a stream that ended early. Returns whether any was cut short."""
        rest = list(self._unfinished.values())
        self._unfinished.clear()
        self.deferred += rest
        for segment in rest:
            segment.draft.truncated |= not segment.last
        return not all(segment.last for segment in rest)

    async def check_deferred(self, shed: bool = False) -> None:
        """Check the queued answers.

        With `shed`, the server is overloaded, so only the logprob score runs and the other stages count as
        unchecked.
        """
        if shed:
            self.checks.shed()
        while self.deferred:
            segment = self.deferred[0]
            self._conclude(segment, await self._check(segment))
            del self.deferred[0]

    async def check_text(self, text: str, by_served_model: bool, calls: list[Call]) -> Attempt:
        """Check a given answer in place of generating one. No action applies to it."""
        attempt = await self.checks.check_text(text, by_served_model, calls)
        self.concluded.append((attempt, Delivery()))
        return attempt

    @property
    def holds_stream(self) -> bool:
        """Whether streamed text is held back until it has been checked."""
        return self.shape.streamed and self.policy.withholds

    @property
    def takes_time(self) -> bool:
        """Whether a verdict may wait for another model."""
        return self.checks.take_time or (self.holds_stream and self.policy.reprompt == "on-flag")

    async def _rewrite(self) -> str | None:
        """The final message to send in place of the client's, if any."""
        if self.policy.reprompt != "always" or self.policy.shadow:
            return None
        if self.checks.skipping or not self.shape.rewritable:
            self.report = RepromptReport(reason=self.checks.skipping or "not_a_user_message")
        elif self.stages.reprompter is None:
            self.report = RepromptReport(reason="not_installed")
        else:
            report, _ = await self.stopwatch.run("reprompt", self.stages.reprompter.rewrite(self.checks.turn))
            spent = self.turn.model.spent
            self.report = structs.replace(
                report or RepromptReport(reason="error"), extra_calls=spent.calls, extra_tokens=spent.tokens
            )
        return self.report.prompt if self.report.applied else None

    async def _generate(self, question: str | None) -> AsyncGenerator[Sequence[Segment]]:
        """Yield the backend's answer as it arrives, and time the waits for it."""
        begun = False
        began = time.perf_counter()
        try:
            async with aclosing(self.turn.model.generate(question)) as generation:
                async for segments in generation:
                    self.stopwatch.count("backend", began)
                    for segment in segments:
                        self._unfinished[segment.choice] = segment
                    if segments and not self.knows_model:
                        self._identify(segments[0].draft.model)
                    begun = True
                    yield segments
                    began = time.perf_counter()
        except BackendError as error:
            if begun or question is None or error.status != 400:
                raise
            # The rewritten prompt may be too long for the context window, so send the original.
            self.report = (self.report or RepromptReport()).withdrawn("backend_error")
            async with aclosing(self._generate(None)) as generation:
                async for segments in generation:
                    yield segments

    def _identify(self, model: str) -> None:
        """Note which model the backend says is answering, and switch to that model's policy."""
        self.knows_model = True
        if self.policies:
            self.model = model or self.model
            if (policy := self.policies.answered_by(self.model)) is not self.policy:
                self._adopt(policy)

    def _adopt(self, policy: Policy) -> None:
        is_sampled = policy.sample >= 1 or random.random() < policy.sample
        self.policy = policy
        self.checks = Checks(self.stages, policy, self.turn, self.stopwatch, is_sampled)

    def _prefix(self, segment: Segment) -> Prefix:
        if segment.choice not in self._prefixes:
            self._prefixes[segment.choice] = Prefix(self.checks.of_prompt(segment.prompt), segment.choice)
        return self._prefixes[segment.choice]

    async def _sure_to_be_blocked(self, segment: Segment) -> Attempt | None:
        """The checked beginning of an answer, if no later text can save it and generation can stop."""
        if not (self._prefix(segment).has_just_tripped() and self.shape.can_stop_early):
            return None
        attempt = await self._check(segment)
        return attempt if attempt.verdict.flagged else None

    async def _check(self, segment: Segment) -> Attempt:
        return await self.checks.check(segment.draft, segment.prompt)

    async def _ask_again(self, first: Attempt, sent: int) -> Attempt:
        obstacle = "already_streamed" if sent else self.shape.obstacle
        retry = RetryLoop(self.checks, first, self.shape.rewritable, obstacle, self._escalation_policy)
        best, self.report = await retry.run()
        self.flagged_first = retry.flagged
        if self.report.model and best.draft:
            self.model = best.draft.model
            self.policy = best.policy
        return best

    def _escalation_policy(self, answering: str) -> Policy:
        return self.policies.escalated(self.policy, self.model, answering) if self.policies else self.policy

    def _sent(self, segment: Segment) -> int:
        """How many characters of an answer the client already has."""
        if prefix := self._prefixes.get(segment.choice):
            return prefix.released
        return segment.draft.length if self.shape.streamed else 0

    def _conclude(self, segment: Segment, attempt: Attempt) -> Delivery:
        attempt = replace(attempt, reprompt=self.report, sent=self._sent(segment))
        delivery = act(attempt, segment, self.turn.prompt)
        self._unfinished.pop(segment.choice, None)
        self.concluded.append((attempt, delivery))
        return delivery
