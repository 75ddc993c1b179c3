"""The score stage: from an answer's token probabilities to a verdict. A failure becomes its `reason`."""

import logging

from .answer import Answer
from .draft import Draft
from .errors import ComeAgainError
from .policy import Policy
from .prompt import Prompt
from .stages import Attempt, Detection, Detector, Evaluator, Turn
from .verdict import Verdict

log = logging.getLogger("comeagain")


def score_answer(policy: Policy, model: str, prompt: Prompt, answer: Answer) -> Attempt:
    """For an answer that is already aligned with its tokens."""
    return _attempt(policy, policy.detector, model, answer, policy.detector.read(prompt).finish(answer))


def score_draft(policy: Policy, model: str, prompt: Prompt, draft: Draft) -> Attempt:
    try:
        answer, start = draft.answer()
        detection = policy.detector.read(prompt).finish(answer)
    except Exception:
        log.exception("The score stage failed.")
        answer, start, detection = Answer(draft.text), 0, Detection(reason="error")
    unreadable = draft.malformed or bool(draft.tokens and not answer.tokens)
    if unreadable and detection.reason in (None, "no_logprobs"):
        detection = Detection(reason="bad_logprobs")
    elif draft.unwritten:
        detection = Detection(reason="no_logprobs", note="Background responses are not checked.")
    attempt = _attempt(policy, policy.detector, model, answer, detection)
    attempt.start = start
    return attempt


async def score_text(policy: Policy, evaluator: Evaluator, turn: Turn, text: str) -> Attempt:
    """For text that came without logprobs, which the evaluator force-decodes."""
    answer = Answer(text)
    try:
        answer = await evaluator.force(turn, text) if text.strip() else answer
        detection = evaluator.detector.read(turn.prompt).finish(answer)
    except ComeAgainError as error:
        detection = Detection(reason="error", note=str(error))
    except Exception:
        log.exception("The evaluator failed.")
        detection = Detection(reason="error")
    return _attempt(policy, evaluator.detector, evaluator.model_name(turn), answer, detection)


def _attempt(policy: Policy, detector: Detector, model: str, answer: Answer, detection: Detection) -> Attempt:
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
    return Attempt(answer, policy.decide(verdict), inputs=detection.inputs)
