"""Runs the checking stages on one answer. Each stage gives a finding, even if it fails."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from msgspec import structs

from .answer import Answer, Call
from .decision import decide
from .draft import Draft
from .errors import BackendError, ComeAgainError, NoLogprobs, Overloaded
from .evaluator import BackendEvaluator, force_answer
from .findings import Consistency, Detection, Findings, Judgement, Verification
from .gating import reason_to_skip
from .judge import Judge
from .policy import Policy
from .prompt import Passage, Prompt
from .stages import Attempt, Detector, Evaluator, Reprompter, Result, SelfChecker, Turn, Verifier
from .verdict import Unchecked

LONG_ANSWER = 4000
"""An answer with more tokens is scored in a thread, so that it does not hold up the event loop."""

log = logging.getLogger("comeagain")


@dataclass(frozen=True, slots=True)
class Stages:
    """The optional stages."""

    reprompter: Reprompter | None = None
    verifier: Verifier | None = None
    self_checker: SelfChecker | None = None
    evaluator: Evaluator | None = None
    """Gives logprobs to text that has none. With None, the backend force-decodes the text."""
    evaluator_fallback: bool = False
    """Use the evaluator on answers that come without usable logprobs."""
    retry_deadline: float = 12.0
    """The seconds that another answer may take, beyond a few times what the first took."""
    read_ahead: Callable[[Turn], None] | None = None
    """Starts the verifier on a request's evidence, and returns at once."""
    judge: Judge = field(default_factory=Judge)


class Stopwatch:
    """Times the stages of one request, and turns a stage's failure into a reason."""

    __slots__ = ("seconds",)

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def count(self, stage: str, began: float) -> None:
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - began

    async def run(self, stage: str, work: Awaitable[Result]) -> tuple[Result | None, str]:
        """Await `work` and time it. Returns its result and "", or None and the reason for its failure."""
        began = time.perf_counter()
        try:
            return await work, ""
        except TimeoutError:
            return None, "deadline"
        except Overloaded:
            return None, "overloaded"
        except BackendError as error:
            log.warning("The %s stage failed. %s", stage, error.without_text())
            return None, "error"
        except Exception:
            log.exception("The %s stage failed.", stage)
            return None, "error"
        finally:
            self.count(stage, began)


@dataclass(slots=True)
class Checks:
    """Runs the checks that a policy asks for on the answers to one request."""

    stages: Stages
    policy: Policy
    turn: Turn
    stopwatch: Stopwatch
    skipping: Literal["not_sampled", "overloaded"] | None = None
    """Why this request gets no stage beyond logprobs."""

    async def judge(self, draft: Draft, prompt: Prompt | None = None) -> Attempt:
        """Run all checks on a draft, and decide its verdict. In a batch, `prompt` is this choice's prompt."""
        turn = self.turn_for(prompt)
        if len(draft.tokens) > LONG_ANSWER:
            answer, start, detection = await asyncio.to_thread(self._score, turn, draft)
        else:
            answer, start, detection = self._score(turn, draft)
        if detection.failed and self.stages.evaluator_fallback and not (self.skipping or draft.unwritten):
            detection = await self._evaluate(turn, answer.text)
        findings = await self.examine(turn, answer, detection)
        attempt = Attempt(answer, decide(findings, self.policy), findings, draft, prompt)
        if start:
            attempt.verdict.shift(start)
        return attempt

    async def judge_text(self, text: str, by_served_model: bool, calls: list[Call] | None = None) -> Attempt:
        """Run all checks on text that came without logprobs.

        A detector is calibrated for one model, so the score counts as calibrated only if `by_served_model`.
        """
        detection = await self._evaluate(self.turn, text, calls)
        detection.calibrated &= by_served_model
        answer = Answer(text, calls=calls or [], calls_tool=bool(calls))
        findings = await self.examine(self.turn, answer, detection)
        return Attempt(answer, decide(findings, self.policy), findings)

    async def examine(
        self, turn: Turn, answer: Answer, detection: Detection, end: int | None = None
    ) -> Findings:
        """Run the stages after the logprob score. With `end`, only on a stream's text up to there."""
        findings, trusted = Findings(detection), self.trusted(turn)
        if self.has_evidence(trusted):
            findings.verification = await self._verify(trusted, answer, detection, end)
        if trusted is not turn and self._holds_more(turn):
            findings.objection = await self._verify(turn, answer, detection, end)
        if self.policy.self_check != "off":
            findings.consistency = await self._self_check(turn, answer, findings)
        if self._has_judge():
            findings.judgement = await self.ask_judge(turn, answer, findings, end)
        return findings

    def read_ahead(self) -> None:
        """Start the checker on the request's own evidence while the backend is still generating."""
        wanted = self.policy.evidence != "off" and not (self.skipping or self.policy.shadow)
        if wanted and self.stages.read_ahead and self._holds_evidence(self.turn):
            self.stages.read_ahead(self.turn)

    def redecide(self, attempt: Attempt, steering: bool) -> Attempt:
        """Decide an attempt's verdict again: without the calibration if `steering`, and else with it.

        The uncalibrated score chooses among answers, and the calibrated score decides the action.
        """
        if self.policy.calibration and attempt.findings:
            decided = decide(attempt.findings, self.policy.uncalibrated if steering else self.policy)
            for name in ("flagged", "score", "threshold", "calibrated", "reason", "note"):
                setattr(attempt.verdict, name, getattr(decided, name))
        return attempt

    def turn_for(self, prompt: Prompt | None) -> Turn:
        """The turn for one prompt of a batch, or the request's own turn if `prompt` is None."""
        return (
            replace(self.turn, prompt=prompt, samples=[], memo={}, is_of_batch=True) if prompt else self.turn
        )

    def trusted(self, turn: Turn) -> Turn:
        """The turn without the evidence that the policy distrusts. Its memo and samples are shared."""
        if not (distrusted := self.policy.distrusted):
            return turn
        grounding = structs.replace(turn.grounding, trusted=turn.grounding.trusted - distrusted)
        return replace(turn, grounding=grounding)

    def has_evidence(self, turn: Turn) -> bool:
        """Whether answers are checked against evidence at all."""
        return self.policy.evidence != "off" and (
            self.policy.evidence is not None or self._holds_evidence(turn)
        )

    @property
    def take_time(self) -> bool:
        """Whether the checks may have to wait for a model."""
        asks = self.stages.evaluator_fallback or self.policy.self_check != "off"
        return not self.skipping and (asks or self._has_judge() or self.has_evidence(self.turn))

    def _has_judge(self) -> bool:
        mode = self.policy.judge
        return mode != "off" and (mode != "auto" or self.stages.judge.qualifies(self.turn))

    def _holds_evidence(self, turn: Turn) -> bool:
        if turn.prompt.context and "context" in turn.grounding.trusted:
            return True
        key = "holds evidence", turn.grounding.trusted
        if key not in turn.memo:
            try:
                turn.memo[key] = self.stages.verifier is not None and self.stages.verifier.has_evidence(turn)
            except Exception:
                log.exception("The verify stage failed.")
                turn.memo[key] = True
        return turn.memo[key]

    def _holds_more(self, turn: Turn) -> bool:
        """Whether the request holds evidence of a kind that is distrusted."""
        only = structs.replace(turn.grounding, trusted=turn.grounding.trusted & self.policy.distrusted)
        return self.policy.evidence != "off" and self._holds_evidence(replace(turn, grounding=only))

    def _score(self, turn: Turn, draft: Draft) -> tuple[Answer, int, Detection]:
        began, detector = time.perf_counter(), self.policy.detector
        try:
            answer, start = draft.answer()
            detection = detector.read(turn.prompt, strict=self.policy.action == "block").finish(answer)
        except Exception:
            log.exception("The score stage failed.")
            answer, start, detection = (
                Answer(draft.text, calls_tool=draft.calls_tool),
                0,
                Detection(reason="error"),
            )
        unreadable = draft.malformed or bool(draft.tokens and answer.text.strip() and not answer.tokens)
        if unreadable and detection.reason in (None, "no_logprobs"):
            detection = Detection(reason="bad_logprobs")
        elif draft.unwritten:
            detection = Detection(reason="no_logprobs", note="Background responses are not checked.")
        self.stopwatch.count("score", began)
        return answer, start, signed(detection, detector, draft.model or turn.model.name)

    async def _evaluate(self, turn: Turn, text: str, calls: list[Call] | None = None) -> Detection:
        """Score text that has no logprobs, by having the evaluator force-decode it."""
        began, evaluator = (
            time.perf_counter(),
            self.stages.evaluator or BackendEvaluator(self.policy.detector),
        )
        try:
            answer = await force_answer(evaluator, turn, text, calls)
            detection = evaluator.detector.read(turn.prompt, strict=self.policy.action == "block").finish(
                answer
            )
        except ComeAgainError as error:
            detection = Detection(
                reason="no_logprobs" if isinstance(error, NoLogprobs) else "error", note=error.without_text()
            )
        except Exception:
            log.exception("The evaluate stage failed.")
            detection = Detection(reason="error")
        self.stopwatch.count("evaluate", began)
        return signed(detection, evaluator.detector, evaluator.model_name(turn))

    async def _verify(
        self, turn: Turn, answer: Answer, detection: Detection, end: int | None
    ) -> Verification:
        """Check the answer against evidence, even if the detector guessed that it states no facts."""
        if not (answer.text.strip() or answer.calls):
            return Verification.skipped("nothing_to_check")
        holds = self._holds_evidence(turn)
        if reason := reason_to_skip("evidence", Findings(detection), self.policy, holds_evidence=holds):
            return Verification.skipped(reason)
        if self.skipping or self.stages.verifier is None:
            return Verification.skipped(self.skipping or "error")
        finding, reason = await self.stopwatch.run("verify", self.stages.verifier.verify(turn, answer, end))
        if finding is None:
            return Verification.skipped(reason or "error")
        has_context = turn.prompt.context and "context" in turn.grounding.trusted
        if finding.reason == "not_installed" and (self.policy.evidence or has_context):
            finding.unchecked = [Unchecked("evidence", "not_installed")]
        return finding

    async def _self_check(self, turn: Turn, answer: Answer, findings: Findings) -> Consistency:
        reason = reason_to_skip("self_check", findings, self.policy, calls_tool=answer.calls_tool)
        checker = self.stages.self_checker
        if reason or self.skipping or checker is None:
            return Consistency.skipped(reason or self.skipping or "error")
        spent, before = turn.model.spent, structs.replace(turn.model.spent)
        finding, reason = await self.stopwatch.run("self_check", checker.check(turn, answer))
        finding = finding or Consistency.skipped(reason)
        finding.report.extra_calls = spent.calls - before.calls
        finding.report.extra_tokens = spent.tokens - before.tokens
        return finding

    async def ask_judge(
        self, turn: Turn, answer: Answer, findings: Findings, end: int | None = None
    ) -> Judgement:
        """Ask the judge for its score.

        If its doubt helps to flag a whole answer, a second call asks for the wrong words and the reason.
        """
        judge, spent = self.stages.judge, turn.model.spent
        if not (answer.text.strip() or answer.calls):
            return Judgement.skipped("nothing_to_check")
        if reason := reason_to_skip("judge", findings, self.policy):
            return Judgement.skipped(reason)
        # After the judge has failed once, a stream does not wait for it at each sentence, only at the end.
        if reason := self.skipping or (end is not None and turn.memo.get("judge failed")):
            return Judgement.skipped(reason)
        before = structs.replace(spent)
        heard, reason = await self.stopwatch.run(
            "judge", judge.hear(turn, answer, self._passages(turn, findings), end)
        )
        turn.memo["judge failed"] = reason
        judgement, hearing = heard or (Judgement.skipped(reason), None)
        if hearing and end is None and (judgement.score or 0) > 0.5:
            verdict = decide(structs.replace(findings, judgement=judgement), self.policy)
            if verdict.flagged:
                await self.stopwatch.run("judge", judge.explain(hearing, answer, judgement))
        judgement.report.extra_calls = spent.calls - before.calls
        judgement.report.extra_tokens = spent.tokens - before.tokens
        spent.judge_tokens += judgement.report.extra_tokens
        return judgement

    def _passages(self, turn: Turn, findings: Findings) -> list[Passage]:
        """The evidence for the judge that is not in the conversation. A distrusted context is left out."""
        if self.policy.evidence == "off":
            return []
        passages = [] if "context" in self.policy.distrusted else list(turn.prompt.context)
        if checked := findings.verification:
            passages += checked.passages
            # Of a search for a single claim, only the quotation is kept.
            passages += (
                Passage(check.quote, check.source or "", check.origin)
                for check in checked.report.sentences
                if check.quote and check.origin in ("index", "web")
                if not any(check.quote in each.text for each in checked.passages)
            )
        return passages


def signed(detection: Detection, detector: Detector, model: str) -> Detection:
    """Fill in the detector's name and default threshold, and whether it is calibrated for `model`."""
    detection.name, detection.calibrated = detector.name, detector.fitted_on(model)
    if detection.threshold is None:
        detection.threshold = detector.threshold
    return detection
