"""The path of one request, whole or streamed, through whichever API.

    request ─ reprompt ─ backend ─ score ─ verify ─ act ─ response
                                     └── flagged: ask again, keep the better answer

A stage that fails is skipped, and the verdict says so. It never fails the request.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from msgspec import structs

from .answer import Answer
from .draft import Draft
from .errors import ComeAgainError, MissingExtra
from .evaluator import BackendEvaluator
from .policy import Policy
from .prompt import Prompt
from .reprompt.report import RepromptReport
from .stages import Ask, Attempt, Detection, Detector, Evaluator, EvidenceMode, Reprompter, Turn, Verifier
from .verdict import COULD_NOT_CHECK, Verdict
from .verify.report import EvidenceReport

T = TypeVar("T")

log = logging.getLogger("comeagain")

NOT_INSTALLED = str(MissingExtra("Reprompting", "reprompt"))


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
    __slots__ = ("model", "policy", "report", "seconds", "stages", "turn")

    def __init__(self, stages: Stages, policy: Policy, turn: Turn) -> None:
        self.stages = stages
        self.policy = policy
        self.turn = turn
        self.model = turn.model.name
        """The model that answered, once that is known."""
        self.report: RepromptReport | None = None
        self.seconds: dict[str, float] = {}

    async def reprompt(self, is_rewritable: Callable[[], bool]) -> str | None:
        """The final message to send in place of the client's, if any."""
        if self.policy.reprompt != "always":
            return None
        reprompter, rewritable = self.stages.reprompter, is_rewritable()
        if not (rewritable and reprompter):
            self.report = RepromptReport(reason=NOT_INSTALLED if rewritable else "not_a_user_message")
            return None
        report = await self._run("reprompt", reprompter.rewrite(self.turn))
        self.report = report or RepromptReport(reason="error")
        return self.report.prompt if self.report.applied else None

    def abandon_rewrite(self) -> None:
        report = self.report or RepromptReport()
        self.report = structs.replace(report, applied=False, prompt=None, pauses=0, reason="backend_error")

    async def judge(self, draft: Draft, prompt: Prompt, passages: Sequence[str] = ()) -> Attempt:
        """Score an answer, then verify it. `passages` were retrieved by us, not given by the client."""
        attempt, start = self._score(draft, prompt)
        if self.stages.evaluator_fallback and attempt.verdict.reason in COULD_NOT_CHECK:
            attempt = await self.evaluate(attempt.answer.text, prompt)
        if mode := self.evidence_mode:
            attempt.verdict = await self._verify(attempt, prompt, tuple(passages), mode)
        return _shifted(attempt, start)

    def score(self, draft: Draft, prompt: Prompt) -> Attempt:
        """Judge an answer by its logprobs alone."""
        return _shifted(*self._score(draft, prompt))

    def _score(self, draft: Draft, prompt: Prompt) -> tuple[Attempt, int]:
        began = time.perf_counter()
        detector = self.policy.detector
        try:
            answer, start = draft.answer()
            detection = detector.read(prompt).finish(answer)
        except Exception:
            log.exception("The score stage failed.")
            answer, start, detection = Answer(draft.text), 0, Detection(reason="error")
        unreadable = draft.malformed or bool(draft.tokens and not answer.tokens)
        if unreadable and detection.reason in (None, "no_logprobs"):
            detection = Detection(reason="bad_logprobs")
        elif draft.unwritten:
            detection = Detection(reason="no_logprobs", note="Background responses are not checked.")
        self.count_time("score", began)
        return self._attempt(answer, detection, detector, self.model), start

    async def evaluate(self, text: str, prompt: Prompt) -> Attempt:
        """Score text that came without logprobs, by having the evaluator force-decode it."""
        evaluator = self.stages.evaluator or BackendEvaluator(self.policy.detector)
        detector, turn, began = evaluator.detector, replace(self.turn, prompt=prompt), time.perf_counter()
        answer = Answer(text)
        try:
            answer = await evaluator.force(turn, text) if text.strip() else answer
            detection = detector.read(prompt).finish(answer)
        except ComeAgainError as error:
            detection = Detection(reason="error", note=str(error))
        except Exception:
            log.exception("The evaluator failed.")
            detection = Detection(reason="error")
        self.count_time("evaluate", began)
        return self._attempt(answer, detection, detector, evaluator.model_name(turn))

    async def check(self, text: str, by_served_model: bool = False) -> Verdict:
        """The verdict on text from anywhere. A detector is calibrated for one author, who may be unknown."""
        attempt = await self.evaluate(text, self.turn.prompt)
        mode = "always" if self.turn.prompt.context else self.evidence_mode
        verdict = await self._verify(attempt, self.turn.prompt, (), mode) if mode else attempt.verdict
        verdict.calibrated &= by_served_model
        return verdict

    async def ask_again(self, first: Attempt, ask: Ask, obstacle: str | None) -> Attempt:
        """The attempt to deliver. `obstacle` says why the first cannot be replaced, if it cannot."""
        chosen = first
        if self.policy.reprompt == "on-flag":
            if not first.verdict.flagged:
                obstacle = "not_flagged"
            elif first.answer.calls_tool:
                obstacle = "tool_call"
            self.report = RepromptReport(reason=obstacle)
            if obstacle is None:
                chosen = await self._second_chances(first, ask)
        chosen.verdict.reprompt = self.report
        return chosen

    @property
    def evidence_mode(self) -> EvidenceMode | None:
        """None if no answer to this request is verified."""
        if self.policy.evidence is None:
            return "always" if self.turn.prompt.context else None
        return None if self.policy.evidence == "off" else self.policy.evidence

    def count_time(self, stage: str, began: float) -> None:
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - began

    async def _second_chances(self, chosen: Attempt, ask: Ask) -> Attempt:
        """Evidence can supply the right answer, so it goes before paraphrases, which can only look for it."""
        verifier, reprompter = self.stages.verifier, self.stages.reprompter
        chances = [verifier.repair] if verifier and self.evidence_mode else []
        chances += [reprompter.retry] if reprompter else []
        self.report = spent = RepromptReport(reason=NOT_INSTALLED)
        for chance in chances:
            outcome = await self._run("ask_again", chance(self.turn, chosen, ask))
            chosen, report = outcome or (chosen, RepromptReport(reason="error"))
            calls, tokens = spent.extra_calls + report.extra_calls, spent.extra_tokens + report.extra_tokens
            self.report = spent = structs.replace(report, extra_calls=calls, extra_tokens=tokens)
            if report.applied:
                break
        return chosen

    async def _verify(
        self, attempt: Attempt, prompt: Prompt, passages: tuple[str, ...], mode: EvidenceMode
    ) -> Verdict:
        verdict = await self._verify_against(attempt, prompt, prompt.context + passages, mode)
        if not prompt.context or self.policy.action != "block" or self.policy.trust_context:
            return verdict
        # A client could otherwise lift a block by supplying its own evidence.
        without = attempt.verdict
        if self.policy.evidence or passages:
            without = await self._verify_against(attempt, prompt, passages, mode)
        if verdict.flagged:
            return structs.replace(verdict, score=max(verdict.score or 0, without.score or 0))
        raised = (verdict.score or 0) >= (without.score or 0) and not self.policy.acts_on(without)
        return verdict if raised else structs.replace(without, evidence=verdict.evidence)

    async def _verify_against(
        self, attempt: Attempt, prompt: Prompt, context: tuple[str, ...], mode: EvidenceMode
    ) -> Verdict:
        verifier, turn = (
            self.stages.verifier,
            replace(self.turn, prompt=structs.replace(prompt, context=context)),
        )
        work = verifier.verify(turn, attempt.answer, attempt.verdict, mode) if verifier else None
        verdict = await self._run("verify", work) if work else None
        if verdict is None:
            return structs.replace(attempt.verdict, evidence=EvidenceReport(reason="error"))
        return self._decided(verdict)

    def _attempt(self, answer: Answer, detection: Detection, detector: Detector, model: str) -> Attempt:
        verdict = Verdict(
            score=detection.score,
            threshold=detector.threshold,
            calibrated=detector.fitted_on(model),
            reason=detection.reason,
            detector=detector.name,
            features=detection.features,
            spans=detection.spans,
            note=detection.note,
        )
        return Attempt(answer, self._decided(verdict), inputs=detection.inputs)

    def _decided(self, verdict: Verdict) -> Verdict:
        verdict.action = self.policy.action
        verdict.threshold = self.policy.limit(verdict.threshold)
        verdict.flagged = None if verdict.score is None else verdict.score >= verdict.threshold
        return verdict

    async def _run(self, stage: str, work: Awaitable[T]) -> T | None:
        began = time.perf_counter()
        try:
            return await work
        except Exception:
            log.exception("The %s stage failed.", stage)
            return None
        finally:
            self.count_time(stage, began)


def _shifted(attempt: Attempt, offset: int) -> Attempt:
    """Offsets count in the text that the client receives, where the answer starts at `offset`."""

    def shift(ranges: list[Any]) -> list[Any]:
        return [structs.replace(each, start=each.start + offset, end=each.end + offset) for each in ranges]

    if offset:
        verdict = attempt.verdict
        verdict.spans = shift(verdict.spans)
        if verdict.evidence:
            verdict.evidence = structs.replace(verdict.evidence, sentences=shift(verdict.evidence.sentences))
    return attempt
