"""The evidence stage: gathers what may be trusted, runs the checker, and reports."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ..answer import Answer
from ..errors import ComeAgainError
from ..findings import Verification
from ..policy import Grounding
from ..prompt import TRUSTED
from ..reprompt.report import RepromptReport
from ..stages import Ask, Attempt, Turn
from ..verdict import Unchecked
from .checker import Checker
from .claims import CheckedClaim
from .conversation import holds_evidence
from .inquiry import Inquiry, Released
from .reading import length_of
from .repair import repair
from .results import label_of, verification
from .search import Found, Search, SearchSession

AHEAD_SECONDS = 1.0
"""The deadline for encoding evidence ahead.

It is short, so that a busy checker serves finished answers first.
"""
NOT_INSTALLED = "The evidence was not checked: that needs the `evidence` extra."


@dataclass
class EvidenceStage:
    """The search for evidence and the checker, which all requests share. A check has `deadline` seconds."""

    checker: Checker | None
    """None if the `evidence` extra is not installed."""
    search: Search
    deadline: float
    _reading_ahead: set[asyncio.Task[None]] = field(default_factory=set)

    def open(self) -> "EvidenceSession":
        return EvidenceSession(self.checker, self.search.open(), self.deadline)

    def read_ahead(self, turn: Turn) -> None:
        if self.checker is not None:
            task = asyncio.create_task(_read_ahead(turn, self.checker))
            self._reading_ahead.add(task)
            task.add_done_callback(self._reading_ahead.discard)

    async def aclose(self) -> None:
        for task in self._reading_ahead:
            task.cancel()
        await asyncio.gather(*self._reading_ahead, return_exceptions=True)
        await self.search.aclose()


@dataclass(slots=True)
class EvidenceSession:
    """The `Verifier` of one request. A stream's next sentence, or a second answer, repeats no search."""

    checker: Checker | None
    search: SearchSession
    deadline: float
    _inquiries: dict[tuple[int, Grounding], Inquiry] = field(default_factory=dict)
    """By prompt and grounding. The prompt's `id` stands for it, since a long conversation is slow to hash."""

    def has_evidence(self, turn: Turn) -> bool:
        return holds_evidence(turn.prompt, turn.grounding.trusted)

    async def verify(self, turn: Turn, answer: Answer, end: int | None = None) -> Verification:
        if self.checker is None:
            finding = Verification.skipped("not_installed")
            finding.report.note = NOT_INSTALLED
            return finding
        text = answer.text[:end]
        length = length_of(text)
        async with asyncio.timeout(self.deadline) as timer:
            inquiry = await self._inquiry(turn, self.checker)
            if inquiry.failures and not (inquiry.found or self.has_evidence(turn)):
                return _failed(inquiry)
            steps = inquiry.released(text)
            unread, earlier = text[steps[-1].end :], [claim for step in steps for claim in step.claims]
            if end is not None and _opens_block(unread):
                return Verification(reason="unfinished")
            new = await inquiry.read_text(
                text, steps[-1].end, earlier, timer, answer.truncated and end is None
            )
            # A number that looks like a wrong citation may still be defined by a footnote at the answer's
            # end.
            if end is not None and any(claim.miscited for claim in new):
                return Verification(reason="unfinished")
            for number, call in enumerate(answer.calls if end is None else ()):
                new += await inquiry.read_call(call, number, timer)
        unchecked = [Unchecked("evidence", "source_failed")] if inquiry.failures else []
        if end is None:
            finding = await _whole(inquiry, [*earlier, *new], length)
        else:
            if unread and not unchecked:
                steps[-1].following[unread] = Released(len(text), new)
            finding = verification([*_deciding(earlier, length), *new], length)
        if inquiry.failures and finding.score is None:
            return _failed(inquiry)
        finding.report.note = " ".join(filter(None, [*inquiry.failures, finding.report.note])) or None
        finding.unchecked, finding.passages = unchecked, inquiry.found
        finding.miscites = any(span.kind == "citation" for span in finding.spans)
        return finding

    async def repair(self, turn: Turn, flagged: Attempt, ask: Ask) -> tuple[Attempt, RepromptReport]:
        if self.checker is None:
            return flagged, RepromptReport(reason="not_installed")
        return await repair(turn, await self._inquiry(turn, self.checker), flagged, ask, self.verify)

    async def _inquiry(self, turn: Turn, checker: Checker) -> Inquiry:
        key = id(turn.prompt), turn.grounding
        if key not in self._inquiries:
            # The search gets half of the deadline, so that a slow source leaves time to check the others'
            # results.
            found = await self.search(turn, self.deadline / 2)
            has_index = turn.grounding.index and "index" in turn.grounding.trusted
            search = partial(self.search, turn, self.deadline / 4) if has_index else None
            self._inquiries.setdefault(key, Inquiry(turn, checker, found, search))
        return self._inquiries[key]


async def _read_ahead(turn: Turn, checker: Checker) -> None:
    # Failures are ignored here. The check itself will meet them again, and report them.
    with suppress(ComeAgainError, TimeoutError):
        async with asyncio.timeout(AHEAD_SECONDS) as timer:
            await Inquiry(turn, checker, Found([], []), None).read_ahead(timer)


async def _whole(inquiry: Inquiry, claims: Sequence[CheckedClaim], length: float) -> Verification:
    """The finding for a whole answer, with the evidence's origins."""

    def report() -> Verification:
        finding, corpus = verification(claims, length), inquiry.corpus
        read = (piece for claim in claims for window in claim.windows for piece in window)
        origins = {piece.origin for piece in (*corpus.pieces, *read)}
        if not inquiry.has_material:
            origins.discard("user")
        finding.report.origins = [origin for origin in TRUSTED if origin in origins]
        return finding

    return await inquiry.off_loop(report)


def _failed(inquiry: Inquiry) -> Verification:
    finding = Verification.skipped("source_failed")
    finding.report.note = " ".join(inquiry.failures)
    return finding


def _deciding(claims: Sequence[CheckedClaim], length: float) -> list[CheckedClaim]:
    """The worst claim of each label.

    They give the same score and label as all claims do, and keep a stream's reports small.
    """
    by_label = {}
    for claim in sorted(claims, key=lambda claim: claim.margin(length)):
        by_label[label_of(claim, length)] = claim
    return list(by_label.values())


def _opens_block(text: str) -> bool:
    """Whether the text starts a code fence or a table, which is of no use unless it is whole."""
    return text.lstrip().startswith(("```", "~~~", "|"))
