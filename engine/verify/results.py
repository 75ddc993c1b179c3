"""Turns an answer's checked claims into the evidence stage's finding: score, labels, quotations and spans."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from ..findings import Verification
from ..markup import without_markdown
from ..odds import as_score
from ..text import WORD, Range
from ..verdict import Category, Span, is_in_call
from .claims import CheckedClaim
from .figures import figures
from .report import EvidenceReport, Label, SentenceCheck

NAME = "evidence"
THRESHOLD = 0.5
"""The threshold on the score, which is shifted so that the checker's own threshold falls here."""
PRIOR = 1.0
"""The weight of the logprobs beside the checker for one supported claim, which several claims share.

Among answers that the checker passed, a logistic fit weighs the two about equally. So weak support does not
clear a wild guess. A flagged claim gives them no weight, since a model is sure of what it miscopies.
"""
CONVINCING = 0.95
"""The support that settles a guess. Below it, most of a small model's answers from an index are wrong."""
MARKED = 2.5
"""A span runs on over words whose log-odds are at most this far below the threshold."""


def verification(claims: Sequence[CheckedClaim], length: float) -> Verification:
    """The finding for an answer's claims, scored by the worst of them.

    An answer with no flagged claim gets a score only if the evidence supports every claim.
    """
    labelled: list[tuple[CheckedClaim, Label]] = [
        (claim, label) for claim in claims if (label := label_of(claim, length))
    ]
    if not labelled:
        return Verification.skipped("nothing_to_check")
    labels = {label for _, label in labelled}
    worst = max(claim.margin(length) for claim in claims)
    report = EvidenceReport(
        label=next(label for label in ("refute", "not_enough_info", "support") if label in labels),
        sentences=[_check(claim, label, length) for claim, label in labelled],
    )
    report.support = min(check.support for check in report.sentences)
    if worst < 0 and report.label != "support":
        report.reason = "no_evidence"
        return Verification(reason="no_evidence", report=report)
    flagged = [claim for claim in claims if claim.margin(length) >= 0]
    return Verification(
        score=as_score(worst) if worst >= 0 else min(as_score(worst), THRESHOLD - 1e-4),
        name=NAME,
        threshold=THRESHOLD,
        prior=0 if flagged else PRIOR / len(labelled),
        clears=not any(map(_is_in_doubt, report.sentences)),
        spans=[span for claim in flagged for span in _spans(claim, length)],
        settled=[(claim.place.start, claim.place.end) for claim, label in labelled if label == "support"],
        report=report,
    )


def _is_in_doubt(check: SentenceCheck) -> bool:
    """Whether a claim has only weak support, from a passage that a search found.

    The model did not have that passage, so an unlikely word is a guess, and a search finds near misses.
    """
    return check.origin in ("index", "web") and check.support < CONVINCING


def label_of(claim: CheckedClaim, length: float) -> Label | None:
    """A claim's label, or None if it claims nothing.

    A tool call's argument gets a label only if it is wrong.
    """
    if claim.slips:
        return "refute"
    if claim.margin(length) >= 0:
        return "refute" if claim.is_contradicted and claim.is_risky(length) else "not_enough_info"
    if claim.standing == "no_claim" or is_in_call(claim.place.path):
        return None
    return "support" if claim.standing == "supported" else "not_enough_info"


def _check(claim: CheckedClaim, label: Label, length: float) -> SentenceCheck:
    margin = claim.margin(length)
    is_open = label != "support" and margin < 0
    quote = None if is_open else claim.quote
    return SentenceCheck(
        start=claim.place.start,
        end=claim.place.end,
        path=claim.place.path,
        text=claim.text,
        label=label,
        support=0.0 if is_open else as_score(-margin),
        quote=quote and quote.text,
        source=quote and quote.source,
        origin=quote and quote.origin,
    )


def _spans(claim: CheckedClaim, length: float) -> list[Span]:
    """The spans of a flagged claim.

    An invented identifier in a wrong citation is marked once, as a citation.
    """
    cited = [
        Span(start, end, text, as_score(margin), "other", claim.place.path, "citation", source)
        for start, end, text, margin, source in claim.miscited
    ]
    own = _wrong_words(claim, length) if claim.own_margin(length) >= 0 else ()
    apart = [span for span in own if not any(a.start < span.end and span.start < a.end for a in cited)]
    return sorted([*cited, *apart], key=lambda span: span.start)


def _wrong_words(claim: CheckedClaim, length: float) -> Iterator[Span]:
    offset, score = claim.place.start, as_score(claim.own_margin(length))
    kind = "contradicted" if label_of(claim, length) == "refute" else "unsupported"
    exact = [*claim.invented, *claim.slips]
    # The checker's own marks count too, unless it would have passed the claim.
    risky = _risky_runs(claim, length) if not exact or claim.is_risky(length) else []
    apart = [(start, end) for start, end in risky if not any(a < end and start < b for a, b in exact)]
    if claim.place.path is None:
        bare = [
            (offset + a, offset + b)
            for start, end in apart
            for a, b in without_markdown(claim.text, start - offset, end - offset)
        ]
        # A flagged claim needs some span, even if it is all Markdown.
        apart = bare if bare or exact else apart[:1]
    for start, end in [*exact, *apart]:
        text = claim.text[start - offset : end - offset]
        is_cited = (start, end) in claim.invented and claim.text.endswith("](", 0, start - offset)
        yield Span(
            start, end, text, score, _category(text), claim.place.path, "citation" if is_cited else kind
        )


def _risky_runs(claim: CheckedClaim, length: float) -> list[Range]:
    """The runs of whole words around the flagged words, or the whole claim if no word stands out."""
    threshold = claim.threshold.at(length)
    words, first = [], 0
    for match in WORD.finditer(claim.text):
        start, end = claim.place.start + match.start(), claim.place.start + match.end()
        while first < len(claim.tokens) - 1 and claim.tokens[first][1] <= start:
            first += 1
        own = [log_odds for a, b, log_odds in claim.tokens[first : first + 20] if a < end and start < b]
        # The parts of a hyphenated word or identifier are marked together.
        if words and words[-1][1] == start - 1 and claim.text[match.start() - 1] == "-":
            start, _, before = words.pop()
            own.append(before)
        words.append((start, end, max(own, default=-math.inf)))
    peak = min(threshold, max((log_odds for *_, log_odds in words), default=0))
    runs = [
        list(run) for is_marked, run in groupby(words, lambda word: word[2] >= peak - MARKED) if is_marked
    ]
    marked = [(run[0][0], run[-1][1]) for run in runs if any(word[2] >= peak for word in run)]
    return marked if marked and claim.is_risky(length) else [(claim.place.start, claim.place.end)]


def _category(text: str) -> Category:
    found = figures(text)
    if not found or 3 * sum(each.end - each.start for each in found) < len(text):
        return "other"
    is_year = text[found[-1].start : found[-1].end].isdecimal() and 1000 <= found[-1].value < 2100
    return "time" if is_year or found[0].minutes else "number"
