"""Checks an answer's citations: each must name a chunk of the request, which must support the cited words."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..claims import is_json
from ..odds import logit
from ..text import Range, masked
from .catalog import Catalog, Chunk, Chunks
from .citations import DOUBTFUL, MOST_BACKED, OUTMATCHED, Citation, citations_in, compare, weakest
from .claims import SURE, CheckedClaim, Miscitation, Place, Strictness
from .marks import Reference, marks_in
from .reading import Risk, Risks, length_of
from .stretches import STRETCH_BYTES
from .windows import Piece, Window

MOST_READS = 8
"""The most citations that the checker reads in one audit. The most doubtful go first."""
MOST_CHUNKS = 50
"""A citation that names more chunks than this is too vague to check."""

_STRICT = Strictness(unsupported=True, outside=True)
"""A citation says that the chunk holds the claim, so even general knowledge counts as unsupported."""


class Cited(NamedTuple):
    """The citation marks in an answer."""

    blanks: Sequence[Range] = ()
    """The ranges of the marks, in order."""
    missing: Sequence[Reference] = ()
    """The references that name no chunk."""
    citations: Sequence[Citation] = ()


class Doubt(NamedTuple):
    """A doubtful citation, which the checker will read against the cited chunks alone."""

    doubt: float
    chunks: Chunks
    words: Range
    """The words of the answer that the citation is for."""
    sentence: Range
    blamed: Reference
    """The reference that is marked if the citation is wrong."""
    rival: Chunk | None
    """The chunk that should then have been cited."""


def cited_in(text: str, places: Sequence[Place], earlier: Sequence[CheckedClaim], catalog: Catalog) -> Cited:
    """Find the citations in `places` and in the last `earlier` claims.

    In a stream, a mark may arrive after the claim that it belongs to.
    """
    if is_json(text):
        ranges = [place[:2] for place in places]
    else:
        ranges = [(0 if len(earlier) <= MOST_BACKED else earlier[-2].place.start, len(text))]
    blanks: list[Range] = []
    missing: list[Reference] = []
    citations: list[Citation] = []
    for start, end in ranges:
        if marks := marks_in(text, start, end, catalog):
            blanks += (each for mark in marks for each in mark.ranges())
            missing += (each for mark in marks for each in mark.references if not each.chunks)
            citations += citations_in(text, start, end, marks)
    return Cited(blanks, missing, citations)


def apart_from(marks: Sequence[Range], risks: Sequence[Risk]) -> list[Risk]:
    """The risks of the tokens that overlap no citation mark."""
    ends = [end for _, end in marks]
    places = (bisect_right(ends, risk.start) for risk in risks)
    return [
        risk for risk, at in zip(risks, places, strict=True) if at == len(marks) or risk.end <= marks[at][0]
    ]


class Audit:
    """Checks the citations in `text[start:]`, whose claims are `new`.

    Call `doubts`, then `settle` with the checker's result for each, then `claims`.
    """

    def __init__(
        self,
        text: str,
        start: int,
        cited: Cited,
        earlier: Sequence[CheckedClaim],
        new: Sequence[CheckedClaim],
        catalog: Catalog,
    ) -> None:
        self._text, self._blanks, self._catalog, self._new = text, cited.blanks, catalog, new
        self._claims = [*earlier[-MOST_BACKED:], *new]
        self._length = length_of(text)
        self._citations = [
            citation
            for citation in cited.citations
            if citation.references[-1].end > start and all(each.chunks for each in citation.references)
        ]
        self._missing = [each for each in cited.missing if each.end > start]
        self._choices = {one: each.choices for each in cited.citations for one in each.references}
        self._wrong: dict[Reference, Miscitation] = {}

    def doubts(self) -> list[Doubt]:
        """The citations that the checker should read, the most doubtful first."""
        found = filter(None, map(self._doubt, self._citations))
        return sorted(found, key=lambda each: -each.doubt)[:MOST_READS]

    def settle(self, doubt: Doubt, read: Risks) -> None:
        """Record a doubtful citation as wrong, if the checker's risks for its sentence say so."""
        offset, (start, end) = doubt.sentence[0], doubt.words
        risks = [risk._replace(start=offset + risk.start, end=offset + risk.end) for risk in read.risks]
        own = [risk for risk in apart_from(self._blanks, risks) if start < risk.end and risk.start < end]
        if not own:
            return
        # Against a chunk on another subject, the checker may take a claim for advice. So a lack of any
        # supported token counts as risk too.
        log_odds = max(*map(_STRICT.log_odds, own), logit(1 - max(risk.supported for risk in own)))
        threshold = read.threshold.at(length_of(self._text[slice(*doubt.sentence)]))
        # A citation is seldom right if another chunk fits better. It then passes only if the checker is sure.
        margin = log_odds - (-abs(threshold) if doubt.doubt > OUTMATCHED else threshold)
        if margin >= 0:
            self._wrong[doubt.blamed] = self._miscitation(doubt.blamed, margin, doubt.rival)

    def claims(self, quote: Callable[[str, Sequence[Window], Chunks], Piece | None]) -> list[CheckedClaim]:
        """The new claims, with their wrong citations attached.

        A rightly cited claim gets its quotation from the chunk that it cites.
        """
        for reference in self._missing:
            self._wrong[reference] = self._miscitation(reference, SURE, self._meant(reference))
        miscited: dict[Place, list[Miscitation]] = {}
        for wrong in self._wrong.values():
            miscited.setdefault(_claim_at(self._new, wrong.start).place, []).append(wrong)
        cited: dict[Place, Chunks] = {}
        for citation in self._citations:
            if len(citation.choices) < 3 and self._wrong.keys().isdisjoint(citation.references):
                place = self._claim_of(citation.choices[0][0]).place
                cited[place] = (*cited.get(place, ()), *citation.chunks[:MOST_CHUNKS])

        def audited(claim: CheckedClaim) -> CheckedClaim:
            if claim.place in miscited:
                return replace(claim, miscited=miscited[claim.place])
            if claim.place in cited and claim.standing == "supported" and claim.margin(self._length) < 0:
                own = quote(self._said(claim.place[:2]), claim.windows, cited[claim.place])
                return replace(claim, quote=own or claim.quote)
            return claim

        return list(map(audited, self._new))

    def _doubt(self, citation: Citation) -> Doubt | None:
        """A `Doubt` if word overlap makes the citation doubtful, and else None.

        Of the ranges that the citation may refer to, the one that its chunks match best is used.
        """
        chunks = citation.chunks
        if len(chunks) > MOST_CHUNKS or not all(chunk.is_trusted for chunk in chunks):
            return None
        compared = [
            (compare(self._said(words), chunks, self._read_beside(claim)), words, sentence, claim)
            for words, sentence, claim in self._claimed(citation.choices)
        ]
        matched = [each for each in compared if each[0].doubt is not None]
        if matched:
            (doubt, rival), words, sentence, claim = min(matched, key=lambda each: each[0].doubt or 0)
        elif compared:
            (doubt, rival), words, sentence, claim = max(compared, key=lambda each: each[1][1] - each[1][0])
        else:
            return None
        doubt = DOUBTFUL if doubt is None else doubt
        # If the claim itself is wrong, no chunk supports it. Its citation is then wrong too only if another
        # chunk fits better.
        if doubt < DOUBTFUL or (claim.own_margin(self._length) >= 0 and doubt <= OUTMATCHED):
            return None
        if len(self._text[slice(*sentence)].encode(errors="replace")) > STRETCH_BYTES:
            sentence = max(words[0], words[1] - STRETCH_BYTES // 4), words[1]
        blamed = weakest(self._said(words), citation.references)
        return Doubt(doubt, chunks, words, sentence, blamed, rival if claim.standing == "supported" else None)

    def _claimed(self, choices: Sequence[tuple[Range, Range]]) -> Iterator[tuple[Range, Range, CheckedClaim]]:
        for words, sentence in choices:
            claim = self._claim_of(words)
            if claim.standing != "no_claim":
                yield words, sentence, claim

    def _meant(self, missing: Reference) -> Chunk | None:
        """The chunk that a reference to a missing chunk should have named, judged by the words before it."""
        for words, _, claim in self._claimed(self._choices.get(missing, ())[:1]):
            if claim.standing == "supported":
                return compare(self._said(words), (), self._read_beside(claim)).rival
        return None

    def _claim_of(self, words: Range) -> CheckedClaim:
        said = self._said(words)
        return _claim_at(self._claims, words[1] - len(said.lstrip(" \t\r\n.,;:")))

    def _read_beside(self, claim: CheckedClaim) -> Iterator[Chunk]:
        """The chunks in the windows that the checker read a claim against."""
        return (chunk for _, chunk in self._catalog.parts(claim.windows) if chunk)

    def _said(self, words: Range) -> str:
        return masked(self._text, self._blanks, " ", *words)

    def _miscitation(self, reference: Reference, margin: float, meant: Chunk | None) -> Miscitation:
        """Describe a wrong reference. If it stands alone in its brackets, the span includes them."""
        text, start, end = self._text, reference.start, reference.end
        if text[start - 1 : start] + text[end : end + 1] in ("[]", "【】") and not text.startswith("](", end):
            start, end = start - 1, end + 1
        return Miscitation(start, end, text[start:end], margin, meant and meant.piece.source)


def _claim_at(claims: Sequence[CheckedClaim], position: int) -> CheckedClaim:
    """The claim that holds a position, or else the next."""
    return claims[min(bisect_right(claims, position, key=lambda claim: claim.place.end), len(claims) - 1)]
