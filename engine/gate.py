"""Decides, sentence by sentence, how much of a stream under `block` may be released."""

import logging

from .align import align_prefix
from .answer import Answer
from .delivery import looks_like_json
from .draft import Draft
from .pipeline import Pipeline
from .prompt import Prompt
from .text import sentence_ends

log = logging.getLogger("comeagain")

# A sentence end is known only once the next sentence has begun, so a search looks this far back.
_LOOK_BACK = 16


class Gate:
    """What it has not cleared by the end of the stream is decided by the final verdict."""

    def __init__(self, pipeline: Pipeline, prompt: Prompt) -> None:
        self._policy = policy = pipeline.policy
        self._reading = policy.detector.read(prompt)
        self._answer = Answer()
        self._pending = ""
        self._parts_read = 0
        self._needs_score = policy.fail_closed or pipeline.stages.evaluator_fallback
        # Evidence may condemn any sentence, and it is only weighed on the whole answer.
        self._shut = policy.hold == "whole" or prompt.structured or pipeline.evidence_mode is not None
        self.cleared_text = 0
        self.cleared_tokens = 0
        self.tripped = False
        """The running score has reached the threshold."""

    def advance(self, draft: Draft) -> None:
        if self._shut:
            return
        searched = max(0, len(self._pending) - _LOOK_BACK)
        self._pending += "".join(draft.parts[self._parts_read :])
        self._parts_read = len(draft.parts)
        start = self.cleared_text
        if ends := sentence_ends(self._pending, searched):
            self._answer.text = self._answer.text[:start] + self._pending
            self._shut = self._must_hold_whole(draft) or not all(
                self._clears(start + end, draft) for end in ends
            )
            self._pending = self._pending[ends[-1] :]

    def _must_hold_whole(self, draft: Draft) -> bool:
        held_reasoning = draft.reasoning and not self._policy.stream_reasoning
        if held_reasoning or draft.echo or draft.malformed or draft.calls_tool:
            return True
        text = self._answer.text
        return looks_like_json(text) or text[:32].lstrip().startswith("<think>")

    def _clears(self, end: int, draft: Draft) -> bool:
        sentence = self._answer.text[self.cleared_text : end]
        try:
            used = self._align(sentence, draft)
            if not used and sentence.strip():
                # Its logprobs may yet come, at the end.
                return False
            score = self._reading.so_far(self._answer, end)
        except Exception:
            log.exception("The score stage failed.")
            return False
        self.tripped = score is not None and score >= self._policy.limit(self._policy.detector.threshold)
        if self.tripped or (self._needs_score and score is None):
            return False
        self.cleared_text, self.cleared_tokens = end, self.cleared_tokens + used
        return True

    def _align(self, sentence: str, draft: Draft) -> int:
        """Add the sentence's tokens to the answer, and return how many of the draft's that took."""
        answer, offset = self._answer, self.cleared_text
        reasoning = "" if answer.tokens else "".join(draft.reasoning)
        # A character takes four tokens at most. The bound keeps a burst of sentences linear.
        window = self.cleared_tokens + 4 * len(sentence) + 64 if answer.tokens else None
        part, used = align_prefix(sentence, draft.tokens[self.cleared_tokens : window], reasoning)
        answer.tokens += part.tokens
        answer.starts += [start + offset for start in part.starts]
        answer.ends += [end + offset for end in part.ends]
        answer.reasoning = answer.reasoning or part.reasoning
        return used
