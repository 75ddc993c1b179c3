"""Runs the checker on the answers to one request, and remembers the sentences that it has already read."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import TypeVar

from ..answer import Call
from ..stages import Turn
from ..text import Range, encodable, masked
from .audit import Audit, Cited, Doubt, apart_from, cited_in
from .catalog import Catalog, Chunks
from .checker import Checker
from .claims import CheckedClaim, Place, Strictness, claim_of, places_in, risks_by_place
from .conversation import holds_evidence, piece_of, pieces_of, shortened
from .corpus import Corpus
from .identifiers import References
from .reading import Risk, Shown, Stretch, Threshold
from .search import Found
from .stretches import parts_of
from .windows import Piece, Window

LARGE = 50_000
"""Requests with more characters of evidence share one thread, so that they cannot hold up the others."""
MOST_SEARCHES = 8
"""The most searches for single claims that one call of `read_text` makes."""

T = TypeVar("T")
_large_requests = ThreadPoolExecutor(1, "large-evidence")


@dataclass
class Released:
    """A part of a stream that has been checked, up to a sentence's end. Its claims are not read again.

    The parts form a tree, since a request's choices may start alike and then differ.
    """

    end: int = 0
    claims: Sequence[CheckedClaim] = ()
    """The claims since the previous part."""
    following: dict[str, "Released"] = field(default_factory=dict)
    """The parts that come next, by their text."""


class Inquiry:
    """One request's evidence, and the checks of its answers against that evidence."""

    def __init__(
        self, turn: Turn, checker: Checker, found: Found, search: Callable[[str], Awaitable[Found]] | None
    ) -> None:
        """`found` is what a search gave for the question. `search` looks for one claim."""
        prompt, trusted = turn.prompt, turn.grounding.trusted
        self.found, self.failures = found.passages, [*found.failures]
        self._turn, self._checker, self._search = turn, checker, search
        self._in_request = holds_evidence(prompt, trusted)
        self.has_material = holds_evidence(prompt, trusted & {"user"})
        """Whether the user's messages may hold passages, and not only questions."""
        self._is_partial = prompt.continues or any(message.attachments for message in prompt.messages)
        """Whether the model saw input that the proxy cannot: images, files or earlier turns."""
        passages = (*prompt.context, *prompt.documents, *self.found)
        given = [each.text for each in (*prompt.messages, *passages)]
        self._is_large = sum(map(len, given)) > LARGE
        arguments = (call.arguments for message in prompt.messages for call in message.calls)
        self._references = References([*given, *arguments, *(passage.source for passage in passages)])
        self._released = Released()

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(pieces_of(self._turn.prompt, self._turn.grounding.trusted, self.found))

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self._turn.prompt, self._turn.grounding.trusted)

    async def off_loop(self, work: Callable[[], T]) -> T:
        """Run CPU-bound work in a thread, off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(
            _large_requests if self._is_large else None, work
        )

    async def read_ahead(self, timer: asyncio.Timeout) -> None:
        """Have the checker encode and cache the windows that match the question, ahead of the answer."""
        shown = await self.off_loop(lambda: self.corpus.prepare(self.catalog.question, ""))
        await self._checker.read(shown._replace(stretch=Stretch("")), self._turn.owner, timer)

    def released(self, text: str) -> list[Released]:
        """The parts of the beginning of `text` that were checked before, in order. The first is empty."""
        steps = [self._released]
        while True:
            last = steps[-1]
            step = next(
                (each for piece, each in last.following.items() if text.startswith(piece, last.end)), None
            )
            if step is None:
                return steps
            steps.append(step)

    async def read_text(
        self,
        text: str,
        start: int,
        earlier: Sequence[CheckedClaim],
        timer: asyncio.Timeout,
        is_cut_off: bool = False,
    ) -> list[CheckedClaim]:
        """Check `text[start:]` and its citations, and return its claims.

        `earlier` are the claims before `start`. With `is_cut_off`, the text may end in the middle of a word.
        """
        places = places_in(text, start)
        cited = await self.off_loop(lambda: self._cited(text, places, earlier))
        claims = await self._read(lambda: self.corpus, text, places, "", timer, cited.blanks)
        if self._search and not self.failures:
            claims = await self._searched(self._search, text, claims, timer, cited.blanks)
        is_bound = self._turn.grounding.grounded or any(
            claim.standing == "supported" for claim in chain(claims, earlier)
        )
        cut = len(text) if is_cut_off else None
        claims = await self.off_loop(lambda: [self._with_references(each, is_bound, cut) for each in claims])
        if not cited.blanks:
            return claims
        audit = Audit(text, start, cited, earlier, claims, self.catalog)
        for doubt in await self.off_loop(audit.doubts):
            shown = await self.off_loop(partial(self._beside_cited, doubt, text))
            audit.settle(doubt, await self._checker.read(shown, self._turn.owner, timer))
        return await self.off_loop(lambda: audit.claims(self._quote))

    async def read_call(self, call: Call, number: int, timer: asyncio.Timeout) -> list[CheckedClaim]:
        """Check a tool call's arguments, and return their claims.

        Most arguments are the model's to choose, so only contradictions and unknown identifiers count.
        """
        places = places_in(call.text, 0, f"tool_calls/{number}")
        claims = await self._read(lambda: self.corpus, call.text, places, call.name or "call", timer)

        def looked_up(claim: CheckedClaim) -> CheckedClaim:
            is_invented = not self._is_partial and self._references.lacks_argument(claim.text)
            return replace(claim, invented=[claim.place[:2]]) if is_invented else claim

        return await self.off_loop(lambda: list(map(looked_up, claims)))

    def _cited(self, text: str, places: Sequence[Place], earlier: Sequence[CheckedClaim]) -> Cited:
        """The answer's citations.

        There are none to check if the model saw input that the proxy cannot see, since a mark may then name
        an unknown chunk.
        """
        return Cited() if self._is_partial or not places else cited_in(text, places, earlier, self.catalog)

    def _beside_cited(self, doubt: Doubt, text: str) -> Shown:
        """The checker's input for a doubtful citation.

        The cited chunks must be the only passages, so all chunks are cut out of the question too.
        """
        pieces = [chunk.piece for chunk in doubt.chunks]
        if "user" in self._turn.grounding.trusted:
            pieces.append(Piece("user", self.bare_question, origin="user"))
        return Corpus(pieces).prepare(encodable(text[slice(*doubt.sentence)]), self.bare_question)

    @cached_property
    def bare_question(self) -> str:
        """The user's latest message without its chunks, and cut short if it is still long."""
        return shortened(self.catalog.outside(encodable(self._turn.prompt.question)))

    def _quote(self, said: str, windows: Sequence[Window], among: Chunks = ()) -> Piece | None:
        """The line of evidence that best matches `said`, with its chunk's name as the source."""
        parts = [(piece,) for piece, chunk in self.catalog.parts(windows) if not among or chunk in among]
        return self.corpus.nearest(said, self.bare_question, parts)

    async def _read(
        self,
        corpus_of: Callable[[], Corpus],
        text: str,
        places: Sequence[Place],
        tool: str,
        timer: asyncio.Timeout,
        marks: Sequence[Range] = (),
    ) -> list[CheckedClaim]:
        """Run the checker on `places`, and return a claim for each.

        Risks within the citation `marks` are dropped, since citations are checked separately.
        """
        if not places:
            return []
        corpus, question = await self.off_loop(lambda: (corpus_of(), self.catalog.question))
        risks: list[Risk] = []
        slips: list[Range] = []
        read: dict[Place, tuple[list[Window], Threshold]] = {}
        # A JSON answer's first key comes before its first place.
        first = places[0].start if places[0].path is None else text.rfind("\n", 0, places[0].start) + 1
        for lead, start, end in parts_of(text, first):
            stretch = encodable(text[lead:end])
            shown = await self.off_loop(partial(corpus.prepare, stretch, question, tool))
            found, threshold = await self._checker.read(shown, self._turn.owner, timer)
            risks += [Risk(lead + a, lead + b, *shares) for a, b, *shares in found if lead + b > start]
            slips += [(lead + a, lead + b) for a, b in corpus.slips(shown) if lead + a >= start]
            read |= {place: (shown.windows, threshold) for place in places if start <= place.start < end}

        def claim(place: Place, own: Sequence[Risk]) -> CheckedClaim:
            windows, threshold = read[place]
            strictness = Strictness(False, False) if tool else self._strictness(windows)
            made = claim_of(text, place, own, strictness, threshold)
            if made.standing == "supported" and not self._can_support(windows):
                made = replace(made, standing="open")
            if made.standing == "supported":
                made = replace(made, slips=[(a, b) for a, b in slips if place.start <= a and b <= place.end])
            quote = self._quote(masked(text, marks, " ", place.start, place.end), windows)
            return replace(made, windows=windows, quote=quote)

        return await self.off_loop(
            lambda: list(map(claim, places, risks_by_place(places, apart_from(marks, risks))))
        )

    def _strictness(self, windows: Sequence[Window]) -> Strictness:
        """Which kinds of unsupported claim count against the answer.

        Unless the policy is grounded, none does if the model saw input that the proxy cannot see, or if the
        web is the only source.
        """
        if self._turn.grounding.grounded:
            return Strictness(True, True)
        origins = {piece.origin for window in windows for piece in window}
        is_web_alone = "web" in origins and "index" not in origins and not self._in_request
        if self._is_partial or is_web_alone:
            return Strictness(False, False)
        return Strictness(True, bool(self._turn.prompt.context) and "context" in self._turn.grounding.trusted)

    def _can_support(self, windows: Sequence[Window]) -> bool:
        """Whether there is any real evidence. A bare question supports nothing, whatever it suggests."""
        return self._in_request or any(piece.role == "document" for window in windows for piece in window)

    async def _searched(
        self,
        search: Callable[[str], Awaitable[Found]],
        text: str,
        claims: list[CheckedClaim],
        timer: asyncio.Timeout,
        marks: Sequence[Range],
    ) -> list[CheckedClaim]:
        """Search for each claim that is not supported, and read those again if that finds anything new."""
        wanting = [claim for claim in claims if claim.standing == "open" or claim.margin(0) >= 0]
        results = await asyncio.gather(*(search(claim.text) for claim in wanting[:MOST_SEARCHES]))
        self.failures += dict.fromkeys(failure for found in results for failure in found.failures)
        fresh = dict.fromkeys(each for found in results for each in found.passages if each not in self.found)
        if not fresh:
            return claims
        before = dict.fromkeys(piece for claim in wanting for window in claim.windows for piece in window)
        pieces = [*map(piece_of, fresh), *before]
        places = [claim.place for claim in claims]
        again = await self._read(lambda: Corpus(pieces), text, places, "", timer, marks)
        return [new if old in wanting else old for old, new in zip(claims, again, strict=True)]

    def _with_references(self, claim: CheckedClaim, is_bound: bool, cut: int | None) -> CheckedClaim:
        """The claim, with its invented links and identifiers marked.

        A link to an unknown host counts only if `is_bound`, when the answer rests on the evidence: general
        knowledge may bring its own links. One that ends at `cut` need only be the start of a known one.
        """
        if self._is_partial:
            return claim
        read = References(f"{piece.source}\n{piece.text}" for window in claim.windows for piece in window)
        counts = {"local link": True, "link": is_bound, "identifier": claim.standing == "supported"}
        invented = [
            (claim.place.start + start, claim.place.start + end)
            for start, end, kind in self._references.invented(claim.text)
            if counts[kind] and any(read.invented(claim.text[start:end]))
            if not (claim.place.start + end == cut and self._references.has_start(claim.text[start:end]))
        ]
        return replace(claim, invented=invented) if invented else claim
