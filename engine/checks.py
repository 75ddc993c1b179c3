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
from .prompt import Origin, Passage, Prompt
from .scoring import Detector, Scoring
from .self_check import SelfCheck
from .stages import Attempt, Backend, Evaluator, Reprompter, Result, Turn, Verifier
from .verdict import Unchecked

LONG_ANSWER = 4000
"""An answer with more tokens is scored in a thread, so that it does not hold up the event loop."""

log = logging.getLogger("comeagain")


@dataclass(frozen=True, slots=True)
class Stages:
    """The stages that all requests share."""

    open_verifier: Callable[[], Verifier]
    """Gives the verifier's session for one request."""
    self_check: SelfCheck
    reprompter: Reprompter | None = None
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


class Checks:
    """Runs the checks that a policy asks for on the answers to one prompt. It holds the stages' sessions."""

    def __init__(
        self,
        stages: Stages,
        policy: Policy,
        turn: Turn,
        stopwatch: Stopwatch,
        is_sampled: bool = True,
        verifier: Verifier | None = None,
    ) -> None:
        self.stages = stages
        self.policy = policy
        self.stopwatch = stopwatch
        self.turn = replace(turn, grounding=policy.grounding, budget=policy.max_extra_tokens)
        self.skipping: Literal["not_sampled", "overloaded"] | None = None if is_sampled else "not_sampled"
        """Why this request gets no stage beyond logprobs."""
        self.verifier = verifier or stages.open_verifier()
        self.self_check = stages.self_check.open(self.turn)
        self._turns = {policy.grounding.trusted: self.turn}
        self._holds: dict[frozenset[Origin], bool] = {}
        self._judge_failure = ""

    def of_prompt(self, prompt: Prompt | None) -> "Checks":
        """The checks for a later prompt of a batch. With None, these checks."""
        if prompt is None:
            return self
        return self._for(replace(self.turn, prompt=prompt, is_of_batch=True), self.policy)

    def of_model(self, model: Backend, policy: Policy) -> "Checks":
        """The checks for another model's answer, about which the first model's samples say nothing."""
        return self._for(replace(self.turn, model=model), policy)

    def shed(self) -> None:
        """Skip every stage beyond logprobs from now on, since the server is overloaded."""
        self.skipping = self.skipping or "overloaded"

    async def check(self, draft: Draft, prompt: Prompt | None = None) -> Attempt:
        """Run all checks on a draft. In a batch, `prompt` is this choice's prompt."""
        if prompt:
            return replace(await self.of_prompt(prompt).check(draft), prompt=prompt)
        if len(draft.tokens) > LONG_ANSWER:
            answer, start, detection = await asyncio.to_thread(self._score, draft)
        else:
            answer, start, detection = self._score(draft)
        if detection.failed and self.stages.evaluator_fallback and not (self.skipping or draft.unwritten):
            detection = await self._evaluate(answer.text)
        findings = await self.examine(answer, detection)
        return Attempt(answer, findings.shifted(start) if start else findings, self.policy, draft)

    async def check_text(self, text: str, by_served_model: bool, calls: list[Call] | None = None) -> Attempt:
        """Run all checks on text that came without logprobs.

        A detector is calibrated for one model, so the score counts as calibrated only if `by_served_model`.
        """
        detection = await self._evaluate(text, calls)
        detection.calibrated &= by_served_model
        answer = Answer(text, calls=calls or [], calls_tool=bool(calls))
        return Attempt(answer, await self.examine(answer, detection), self.policy)

    async def examine(self, answer: Answer, detection: Detection, end: int | None = None) -> Findings:
        """Run the stages after the logprob score. With `end`, only on a stream's text up to there."""
        findings = Findings(detection)
        findings.verification, findings.objection = await self.verify(answer, findings, end)
        if self.policy.self_check != "off":
            findings.consistency = await self.compare_samples(answer, findings)
        if self._has_judge:
            findings.judgement = await self.ask_judge(answer, findings, end)
        return findings

    def read_ahead(self) -> None:
        """Start the checker on the request's own evidence while the backend is still generating."""
        wanted = self.policy.evidence != "off" and not (self.skipping or self.policy.shadow)
        if wanted and self.stages.read_ahead and self._holds_evidence(self.turn.grounding.trusted):
            self.stages.read_ahead(self.turn)

    @property
    def uses_evidence(self) -> bool:
        """Whether answers are checked against evidence at all."""
        mode = self.policy.evidence
        return mode != "off" and (mode is not None or self._holds_evidence(self.turn.grounding.trusted))

    @property
    def take_time(self) -> bool:
        """Whether the checks may have to wait for a model."""
        asks = self.stages.evaluator_fallback or self.policy.self_check != "off"
        return not self.skipping and (asks or self._has_judge or self.uses_evidence)

    async def verify(
        self, answer: Answer, findings: Findings, end: int | None = None
    ) -> tuple[Verification | None, Verification | None]:
        """Check the answer against trusted evidence, and against all evidence if some is distrusted."""
        mode, distrusted, origins = self.policy.evidence, self.policy.distrusted, self.turn.grounding.trusted
        verification = objection = None
        if mode == "off":
            return None, None
        trusted = origins - distrusted if distrusted else origins
        if mode is not None or self._holds_evidence(trusted):
            verification = await self._verify(trusted, answer, findings, end)
        if distrusted and self._holds_evidence(origins & distrusted):
            objection = await self._verify(origins, answer, findings, end)
        return verification, objection

    async def compare_samples(self, answer: Answer, findings: Findings) -> Consistency:
        """Run the self-check, unless the earlier findings make it needless."""
        reason = reason_to_skip("self_check", findings, self.policy, calls_tool=answer.calls_tool)
        if reason := reason or self.skipping:
            return Consistency.skipped(reason)
        spent = self.turn.model.spent
        before = structs.replace(spent)
        finding, reason = await self.stopwatch.run("self_check", self.self_check.check(answer))
        finding = finding or Consistency.skipped(reason)
        finding.report.extra_calls = spent.calls - before.calls
        finding.report.extra_tokens = spent.tokens - before.tokens
        return finding

    async def ask_judge(self, answer: Answer, findings: Findings, end: int | None = None) -> Judgement:
        """Ask the judge for its score.

        If its doubt helps to flag a whole answer, a second call asks for the wrong words and the reason.
        """
        if not (answer.text.strip() or answer.calls):
            return Judgement.skipped("nothing_to_check")
        if reason := reason_to_skip("judge", findings, self.policy) or self.skipping:
            return Judgement.skipped(reason)
        # After the judge has failed once, a stream does not wait for it at each sentence, only at the end.
        if end is not None and self._judge_failure:
            return Judgement.skipped(self._judge_failure)
        judge, spent = self.stages.judge, self.turn.model.spent
        before = structs.replace(spent)
        heard, self._judge_failure = await self.stopwatch.run(
            "judge", judge.hear(self.turn, answer, self._passages(findings), end)
        )
        judgement, hearing = heard or (Judgement.skipped(self._judge_failure), None)
        if hearing and end is None and (judgement.score or 0) > 0.5:
            verdict = decide(structs.replace(findings, judgement=judgement), self.policy)
            if verdict.flagged:
                await self.stopwatch.run("judge", judge.explain(hearing, answer, judgement))
        judgement.report.extra_calls = spent.calls - before.calls
        judgement.report.extra_tokens = spent.tokens - before.tokens
        spent.judge_tokens += judgement.report.extra_tokens
        return judgement

    def _for(self, turn: Turn, policy: Policy) -> "Checks":
        other = Checks(self.stages, policy, turn, self.stopwatch, verifier=self.verifier)
        other.skipping = self.skipping
        return other

    @property
    def _has_judge(self) -> bool:
        mode = self.policy.judge
        return mode != "off" and (mode != "auto" or self.stages.judge.qualifies(self.turn))

    def _reading_only(self, origins: frozenset[Origin]) -> Turn:
        """The turn in which only these origins are evidence."""
        if origins not in self._turns:
            grounding = structs.replace(self.turn.grounding, trusted=origins)
            self._turns[origins] = replace(self.turn, grounding=grounding)
        return self._turns[origins]

    def _has_context(self, origins: frozenset[Origin]) -> bool:
        return bool(self.turn.prompt.context) and "context" in origins

    def _holds_evidence(self, origins: frozenset[Origin]) -> bool:
        """Whether the request itself holds evidence of these origins."""
        if self._has_context(origins):
            return True
        if origins not in self._holds:
            try:
                self._holds[origins] = self.verifier.has_evidence(self._reading_only(origins))
            except Exception:
                log.exception("The verify stage failed.")
                self._holds[origins] = True
        return self._holds[origins]

    def _score(self, draft: Draft) -> tuple[Answer, int, Detection]:
        """Align a draft and score it. Returns the answer, where it starts in the text, and the finding."""
        began, detector = time.perf_counter(), self.policy.detector
        try:
            answer, start = draft.answer()
            detection = self.scoring(detector).finish(answer)
        except Exception:
            log.exception("The score stage failed.")
            answer, start = Answer(draft.text, calls_tool=draft.calls_tool), 0
            detection = Detection(reason="error")
        unreadable = draft.malformed or bool(draft.tokens and answer.text.strip() and not answer.tokens)
        if unreadable and detection.reason in (None, "no_logprobs"):
            detection = Detection(reason="bad_logprobs")
        elif draft.unwritten:
            detection = Detection(reason="no_logprobs", note="Background responses are not checked.")
        self.stopwatch.count("score", began)
        return answer, start, signed(detection, detector, draft.model or self.turn.model.name)

    def scoring(self, detector: Detector) -> Scoring:
        """Open a detector's session for one answer."""
        return detector.read(self.turn.prompt, strict=self.policy.action == "block")

    async def _evaluate(self, text: str, calls: list[Call] | None = None) -> Detection:
        """Score text that has no logprobs, by having the evaluator force-decode it."""
        began = time.perf_counter()
        evaluator = self.stages.evaluator or BackendEvaluator(self.policy.detector)
        try:
            answer = await force_answer(evaluator, self.turn, text, calls)
            detection = self.scoring(evaluator.detector).finish(answer)
        except ComeAgainError as error:
            reason = "no_logprobs" if isinstance(error, NoLogprobs) else "error"
            detection = Detection(reason=reason, note=error.without_text())
        except Exception:
            log.exception("The evaluate stage failed.")
            detection = Detection(reason="error")
        self.stopwatch.count("evaluate", began)
        return signed(detection, evaluator.detector, evaluator.model_name(self.turn))

    async def _verify(
        self, origins: frozenset[Origin], answer: Answer, findings: Findings, end: int | None
    ) -> Verification:
        """Check the answer against evidence, even if the detector guessed that it states no facts."""
        if not (answer.text.strip() or answer.calls):
            return Verification.skipped("nothing_to_check")
        holds = self._holds_evidence(origins)
        if reason := reason_to_skip("evidence", findings, self.policy, holds_evidence=holds) or self.skipping:
            return Verification.skipped(reason)
        turn = self._reading_only(origins)
        finding, reason = await self.stopwatch.run("verify", self.verifier.verify(turn, answer, end))
        if finding is None:
            return Verification.skipped(reason or "error")
        if finding.reason == "not_installed" and (self.policy.evidence or self._has_context(origins)):
            finding.unchecked = [Unchecked("evidence", "not_installed")]
        return finding

    def _passages(self, findings: Findings) -> list[Passage]:
        """The evidence for the judge that is not in the conversation. A distrusted context is left out."""
        if self.policy.evidence == "off":
            return []
        passages = [] if "context" in self.policy.distrusted else list(self.turn.prompt.context)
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
