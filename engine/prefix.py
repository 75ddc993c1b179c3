"""Checks a stream's finished sentences as a whole answer is checked, to say how much may go out."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter

from msgspec import Struct, structs

from .align import align_prefix
from .answer import Answer
from .checks import Checks, signed
from .decision import decide
from .delivery import opens_as_data
from .draft import Draft
from .stages import Segment
from .text import sentence_ends
from .verify.marks import MARK_OPENERS

log = logging.getLogger("comeagain")

# A sentence end is known only once the next sentence has begun, so a search looks this far back.
_LOOK_BACK = 16


class Cleared(Struct, gc=False):
    """How much of a choice may go out: characters of its text, and logprob entries."""

    choice: int
    text: int
    tokens: int
    reasoning: bool


class Prefix:
    """Checks one choice of a stream, sentence by sentence.

    Once a sentence fails to clear, the rest waits for the verdict on the whole answer.
    """

    def __init__(self, checks: Checks, choice: int) -> None:
        self._checks = checks
        policy = checks.policy
        self._scoring = checks.scoring(policy.detector)
        self._answer = Answer()
        self._pending = ""
        self._parts_read = 0
        self._checked = Cleared(choice, 0, 0, policy.stream_reasoning)
        """How much has passed its checks."""
        self._cleared = self._checked
        """The same, or a sentence less while a citation of that sentence may still follow."""
        self._may_cite = checks.uses_evidence
        self._tripped = False
        # The self-check needs the whole answer, so nothing goes out early when it is on.
        self._shut = policy.hold == "whole" or checks.turn.prompt.structured or policy.self_check != "off"
        self.released = 0
        """Characters that have gone out."""

    async def advance(self, segment: Segment) -> Cleared:
        """Check the sentences that this segment finished, and return how much may now go out."""
        if self._shut:
            return self._cleared
        draft, searched = segment.draft, max(0, len(self._pending) - _LOOK_BACK)
        self._pending += "".join(draft.parts[self._parts_read :])
        self._parts_read = len(draft.parts)
        if ends := sentence_ends(self._pending, searched):
            start = self._checked.text
            self._answer.text = self._answer.text[:start] + self._pending
            self._pending = self._pending[ends[-1] :]
            self._shut = self._is_of_use_only_whole(draft)
            for end in ends:
                self._shut = self._shut or not await self._passes(start + end, draft)
        if not self._shut:
            self._clear_before(self._pending)
        self._note_released(segment.cuts)
        return self._cleared

    def has_just_tripped(self) -> bool:
        """Whether a sentence has been flagged, since the last call, in a way that later text cannot undo."""
        tripped, self._tripped = self._tripped, False
        return tripped

    def _clear_before(self, following: str) -> None:
        """Clear the checked text, unless the text that follows it is or may become a citation mark."""
        if not self._may_cite or following.lstrip()[:1] not in ("", *MARK_OPENERS):
            self._cleared = self._checked

    def _note_released(self, cuts: Sequence[tuple[int, int]]) -> None:
        """Set `released` to the end of the last stream event whose text and tokens are both cleared.

        An event can carry tokens ahead of its text.
        """
        by_text = bisect_right(cuts, self._cleared.text, key=itemgetter(0))
        by_tokens = bisect_right(cuts, self._cleared.tokens, key=itemgetter(1))
        count = min(by_text, by_tokens)
        self.released = cuts[count - 1][0] if count else 0

    def _is_of_use_only_whole(self, draft: Draft) -> bool:
        held_reasoning = draft.reasoning and not self._cleared.reasoning
        if held_reasoning or draft.echo or draft.malformed or draft.calls_tool:
            return True
        return opens_as_data(self._answer.text)

    async def _passes(self, end: int, draft: Draft) -> bool:
        checks, policy, checked = self._checks, self._checks.policy, self._checked
        sentence = self._answer.text[checked.text : end]
        self._clear_before(sentence)
        try:
            used = self._align(sentence, draft)
            if not used and sentence.strip():
                # Its logprobs may yet come, at the end.
                return False
            detection = signed(self._scoring.so_far(self._answer, end), policy.detector, draft.model)
        except Exception:
            log.exception("The score stage failed.")
            return False
        findings = await checks.examine(self._answer, detection, end)
        verdict = decide(findings, policy)
        # Later text may outweigh low logprobs. A flag from evidence is final: sentences are not read again.
        is_settled = any(span.kind != "improbable" for span in verdict.spans)
        self._tripped = bool(verdict.flagged) and (is_settled or self._scoring.ONLY_RISES)
        if self._tripped and findings.judgement:
            # The judge may think better of the whole answer than of its beginning.
            self._tripped = bool(decide(structs.replace(findings, judgement=None), policy).flagged)
        # A check that failed now may still succeed on the whole answer.
        if verdict.flagged or verdict.unchecked:
            return False
        if sentence.strip():
            # Any marks that this sentence opens with have now been checked.
            self._cleared = checked
        self._checked = structs.replace(checked, text=end, tokens=checked.tokens + used)
        return True

    def _align(self, sentence: str, draft: Draft) -> int:
        """Add the sentence's tokens to the answer, and return how many of the draft's that took."""
        answer, offset, first = self._answer, self._checked.text, self._checked.tokens
        reasoning = "" if answer.tokens else "".join(draft.reasoning)
        # A character takes four tokens at most. The bound keeps a burst of sentences linear.
        window = first + 4 * len(sentence) + 64 if answer.tokens else None
        part, used = align_prefix(sentence, draft.tokens[first:window], reasoning)
        answer.tokens += part.tokens
        answer.starts += [start + offset for start in part.starts]
        answer.ends += [end + offset for end in part.ends]
        answer.reasoning = answer.reasoning or part.reasoning
        return used
