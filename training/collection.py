"""Collects calibration labels from a table's label column, its gold answers or the model's consistency."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from msgspec import structs

from ..engine.decision import decide
from ..engine.detect import TokenDetector
from ..engine.errors import ComeAgainError
from ..engine.findings import Findings
from ..engine.grading import normalise
from ..engine.policy import Policy
from ..engine.text import WORD, function_words
from ..runtime.evaluator import full_name
from ..runtime.guard import Guard
from ..runtime.settings import Settings
from .datasets import Answering, Case, digest
from .journal import deliver, patient, pipeline_for
from .labels import MIN_ROWS, LabelledFindings, Labelling, LabelSet, policy_for
from .recordings import Recording, in_parallel

SAMPLING_TEMPERATURE = 0.7


@dataclass
class Collector:
    """Asks the model for any answers and logprobs that a table lacks, and runs the policy's checks."""

    settings: Settings
    answering: Answering
    team: str | None = None
    samples: int = 5

    async def collect(self, table: Sequence[Case]) -> LabelSet:
        if self.team and self.team not in self.settings.keys:
            raise ComeAgainError(
                f"There is no [keys.{self.team}] table. Name the settings file with --config."
            )
        evaluator = self.settings.evaluator and full_name(self.settings.evaluator)
        labels = LabelSet(_labelling(table), policy_for(self.settings, "", self.team), evaluator=evaluator)
        cases = _usable(table, labels)
        lacking = [case for case in cases if (case.text if evaluator else case.recorded) is None]
        async with Guard(patient(self.settings)) as guard:
            known = next((case.recorded.model for case in cases if case.recorded), "")
            asks = lacking or labels.labelling == "model-labelled"
            model = await guard.model_name() if asks else known or self.settings.model or ""
            policy = _policy_of(labels, policy_for(self.settings, model, self.team), cases)
            answered = dict(
                zip(map(id, lacking), await self._answer(guard, model, policy, lacking), strict=True)
            )
            cases = [answered.get(id(case), case) for case in cases]
            agreed = await self._disagreements(guard, cases) if labels.labelling == "model-labelled" else None
            cases = await self._evaluate(guard, evaluator, cases) if evaluator else cases
            recordings, pipeline = [case.graded for case in cases], _name_of(policy)

            async def examine(recording: Recording) -> Findings:
                if recording.findings and recording.pipeline == pipeline:
                    return recording.findings
                attempt = await pipeline_for(guard, recording, model, policy).checks.check(recording.draft)
                return attempt.findings

            found = await in_parallel(examine, recordings, self.answering.concurrency, "Checking")
        if all(each.detection.reason == "no_logprobs" and not each.scored for each in found):
            raise ComeAgainError(
                "The backend gives no logprobs. Fit a local model, as with --evaluator gpt2."
            )
        wrong = agreed or [float(bool(each.is_wrong)) for each in recordings]
        for each, findings, label in zip(recordings, found, wrong, strict=True):
            labels.add(
                LabelledFindings(
                    findings, decide(findings, policy), label, digest(each.messages), len(each.text)
                )
            )
        labels.models = tuple(sorted({each.model or self.settings.model or "" for each in recordings} - {""}))
        return labels

    async def _answer(self, guard: Guard, model: str, policy: Policy, cases: Sequence[Case]) -> list[Case]:
        """Have the model answer the cases, through the whole pipeline if the policy reprompts."""
        if not cases:
            return []
        alternatives = None if self.settings.evaluator else policy.detector.alternatives
        name = _name_of(policy)
        if policy.setup.reprompt == "off":
            return await self.answering.by_model("Answering", await guard.backend(), alternatives, cases)

        async def respond(case: Case) -> Recording:
            attempt = await deliver(pipeline_for(guard, case.question, model, policy))
            findings = attempt.findings.bare()
            return structs.replace(
                Recording.of(case.question, model, attempt.answer), findings=findings, pipeline=name
            )

        return await self.answering.each("Answering", f"{model} {name}", alternatives, cases, respond)

    async def _disagreements(self, guard: Guard, cases: Sequence[Case]) -> list[float]:
        """Sample more answers to each question, and return how much they disagree with the first."""

        def again(case: Case, number: int) -> Case:
            name = digest(case.question.id, SAMPLING_TEMPERATURE, number)
            return Case(case.where, structs.replace(case.question, id=name, temperature=SAMPLING_TEMPERATURE))

        asked = [again(case, number) for case in cases for number in range(self.samples)]
        sampled = iter(await self.answering.by_model("Sampling", await guard.backend(), None, asked))
        return [
            disagreement(
                case.question.asked, case.text or "", [next(sampled).text or "" for _ in range(self.samples)]
            )
            for case in cases
        ]

    async def _evaluate(self, guard: Guard, name: str, cases: Sequence[Case]) -> list[Case]:
        evaluator = guard.stages.evaluator
        assert evaluator is not None

        async def respond(case: Case) -> Recording:
            answer = await evaluator.force(guard.pipeline(case.question.prompt).turn, case.text or "")
            return Recording.of(case.question, name, answer)

        return await self.answering.each("Evaluating", name, evaluator.detector.alternatives, cases, respond)


def _name_of(policy: Policy) -> str:
    """Return a digest of the policy's stages and detector, which tells whether saved findings still apply."""
    return digest(policy.setup, structs.replace(cast(TokenDetector, policy.detector), made={}))


def _policy_of(labels: LabelSet, given: Policy, cases: Sequence[Case]) -> Policy:
    """Set and return the policy that these labels can calibrate.

    Reprompting is turned off if the table brings its own answers, because the labels are for those answers.
    """
    labels.policy, name = given, _name_of(given)
    foreign = [
        case.recorded
        for case in cases
        if case.text and not (case.recorded and case.recorded.pipeline == name)
    ]
    if foreign and given.setup.reprompt != "off":
        labels.policy = replace(given, reprompt="off", escalate_model=None)
        labels.unlike = labels.policy.setup.differences(given.setup)
    if any(recording and recording.pipeline for recording in foreign):
        labels.flaw = "these answers were reprompted under other settings, or with another detector"
    return labels.policy


def _labelling(table: Sequence[Case]) -> Labelling:
    if any(case.question.wrong is not None for case in table):
        return "given labels"
    return "gold answers" if any(case.has_truth for case in table) else "model-labelled"


def _usable(table: Sequence[Case], labels: LabelSet) -> list[Case]:
    """Drop unlabelled and repeated rows, and raise if too few remain, before the model is asked anything."""
    cases: dict[object, Case] = {}
    for case in table:
        if not case.has_truth and labels.labelling != "model-labelled":
            labels.left_out["without a label or gold answer"] += 1
        elif cases.setdefault((case.question.id, case.question.wrong), case) is not case:
            labels.left_out["repeated"] += 1
    if len(cases) < MIN_ROWS:
        raise labels.error(f"Too few rows: {len(cases)} can be used, and {MIN_ROWS} are needed.")
    return list(cases.values())


def disagreement(question: str, answer: str, samples: Sequence[str]) -> float:
    """Return a soft label for an answer: 0 if every sample repeats its claim, and 1 if none does.

    A model that knows a fact tends to repeat it. The claim is the names and numbers that the answer adds to
    the question, or else its other new words. A model echoes a question as consistently as it states a fact,
    so words from the question count only where it offers a choice.
    """

    def words(text: str) -> set[str]:
        return set(normalise(text).split())

    added = words(answer) - function_words("en") - words(question)
    specific = words(" ".join(word for word in WORD.findall(answer) if not word.islower()))
    claim = (added & specific) or added or (words(answer) if "or" in words(question) else set())
    return (
        1 - sum(len(claim & words(each)) for each in samples) / (len(claim) * len(samples)) if claim else 1.0
    )
