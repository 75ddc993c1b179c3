"""The path of one request, whole or streamed, through whichever API.

    request ─ reprompt ─ backend ─ score ─ verify ─ act ─ response
                                     └── flagged: ask again, keep the better answer

The caller goes to the backend, between `reprompt` and `conclude`. A stage that fails is skipped, and the
verdict says so. It never fails the request.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from .delivery import Delivery, act
from .draft import Draft
from .errors import MissingExtra
from .evaluator import BackendEvaluator
from .policy import Policy
from .prompt import Prompt
from .reprompt.report import RepromptReport
from .scoring import score_draft, score_text
from .stages import Ask, Attempt, Evaluator, EvidenceMode, Reprompter, Turn, Verifier
from .stopwatch import Stopwatch
from .verdict import COULD_NOT_CHECK, Verdict
from .verify.report import EvidenceReport

NOT_INSTALLED = str(MissingExtra("Reprompting", "reprompt"))

Obstacle = Callable[[], str | None]
"""Says why a request cannot be asked in other words, if it cannot."""


@dataclass(frozen=True, slots=True)
class Stages:
    """The optional stages."""

    reprompter: Reprompter | None = None
    verifier: Verifier | None = None
    evaluator: Evaluator | None = None
    """None: the backend force-decodes."""
    evaluator_fallback: bool = False
    """Use the evaluator on answers that come without usable logprobs."""


class Pipeline:
    __slots__ = ("model", "policy", "report", "stages", "stopwatch", "turn")

    def __init__(self, stages: Stages, policy: Policy, turn: Turn) -> None:
        self.stages = stages
        self.policy = policy
        self.turn = turn
        self.model = turn.model.name
        """The model that answered, once that is known."""
        self.report: RepromptReport | None = None
        self.stopwatch = Stopwatch()

    async def reprompt(self, is_rewritable: Callable[[], bool]) -> str | None:
        """The final message to send in place of the client's, if any."""
        if self.policy.reprompt != "always":
            return None
        reprompter, rewritable = self.stages.reprompter, is_rewritable()
        if not (rewritable and reprompter):
            self.report = RepromptReport(reason=NOT_INSTALLED if rewritable else "not_a_user_message")
            return None
        report = await self.stopwatch.run("reprompt", reprompter.rewrite(self.turn))
        self.report = report or RepromptReport(reason="error")
        return self.report.prompt if self.report.applied else None

    def abandon_rewrite(self) -> None:
        report = self.report or RepromptReport()
        self.report = structs.replace(report, applied=False, prompt=None, pauses=0, reason="backend_error")

    async def conclude(
        self, draft: Draft, prompt: Prompt, ask: Ask, obstacle: Obstacle, released: int = 0
    ) -> tuple[Attempt, Delivery]:
        """From the backend's answer to what the client gets. `released` counts text already streamed."""
        attempt = await self.judge(draft, prompt)
        if self.policy.reprompt == "on-flag":
            attempt = await self._ask_again(attempt, ask, obstacle)
        attempt.verdict.reprompt = self.report
        return attempt, act(self.policy, prompt, attempt, released)

    async def judge(self, draft: Draft, prompt: Prompt, passages: Sequence[str] = ()) -> Attempt:
        """Score an answer, then verify it. `passages` were retrieved by us, not given by the client."""
        attempt = self.score(draft, prompt)
        if self.stages.evaluator_fallback and attempt.verdict.reason in COULD_NOT_CHECK:
            attempt = replace(await self._evaluate(attempt.answer.text, prompt), start=attempt.start)
        if mode := self.evidence_mode:
            attempt.verdict = await self._verify(attempt, prompt, tuple(passages), mode)
        if attempt.start:
            attempt.verdict.shift(attempt.start)
        return attempt

    async def check(self, text: str, by_served_model: bool = False) -> Verdict:
        """The verdict on text from anywhere. A detector is calibrated for one author, who may be unknown."""
        attempt = await self._evaluate(text, self.turn.prompt)
        mode = "always" if self.turn.prompt.context else self.evidence_mode
        verdict = await self._verify(attempt, self.turn.prompt, (), mode) if mode else attempt.verdict
        verdict.calibrated &= by_served_model
        return verdict

    def score(self, draft: Draft, prompt: Prompt) -> Attempt:
        began = time.perf_counter()
        attempt = score_draft(self.policy, self.model, prompt, draft)
        self.stopwatch.count("score", began)
        return attempt

    @property
    def evidence_mode(self) -> EvidenceMode | None:
        """None if no answer to this request is verified."""
        if self.policy.evidence is None:
            return "always" if self.turn.prompt.context else None
        return None if self.policy.evidence == "off" else self.policy.evidence

    async def _evaluate(self, text: str, prompt: Prompt) -> Attempt:
        began = time.perf_counter()
        evaluator = self.stages.evaluator or BackendEvaluator(self.policy.detector)
        attempt = await score_text(self.policy, evaluator, replace(self.turn, prompt=prompt), text)
        self.stopwatch.count("evaluate", began)
        return attempt

    async def _verify(
        self, attempt: Attempt, prompt: Prompt, passages: tuple[str, ...], mode: EvidenceMode
    ) -> Verdict:
        async def against(context: tuple[str, ...]) -> Verdict:
            turn, verdict = replace(self.turn, prompt=structs.replace(prompt, context=context)), None
            if verifier := self.stages.verifier:
                checking = verifier.verify(turn, attempt.answer, attempt.verdict, mode)
                verdict = await self.stopwatch.run("verify", checking)
            if verdict is None:
                return structs.replace(attempt.verdict, evidence=EvidenceReport(reason="error"))
            return self.policy.decide(verdict)

        verdict = await against(prompt.context + passages)
        if not (prompt.context and self.policy.distrusts_context):
            return verdict
        without = await against(passages) if self.policy.evidence or passages else attempt.verdict
        return self.policy.stricter(verdict, without)

    async def _ask_again(self, attempt: Attempt, ask: Ask, obstacle: Obstacle) -> Attempt:
        """Evidence can supply the right answer, so it goes before paraphrases, which can only look for it."""
        if reason := _reason_to_keep(attempt) or obstacle():
            self.report = RepromptReport(reason=reason)
            return attempt
        verifier, reprompter = self.stages.verifier, self.stages.reprompter
        chances = [verifier.repair] if verifier and self.evidence_mode else []
        chances += [reprompter.retry] if reprompter else []
        self.report = RepromptReport(reason=NOT_INSTALLED)
        for chance in chances:
            outcome = await self.stopwatch.run("ask_again", chance(self.turn, attempt, ask))
            attempt, report = outcome or (attempt, RepromptReport(reason="error"))
            self.report = report.after(self.report)
            if report.applied:
                break
        return attempt


def _reason_to_keep(attempt: Attempt) -> str | None:
    if not attempt.verdict.flagged:
        return "not_flagged"
    return "tool_call" if attempt.answer.calls_tool else None
