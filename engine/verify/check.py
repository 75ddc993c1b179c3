"""The check itself. It is slow and synchronous, so it runs in the model process."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from msgspec import Struct

from ..detect.categories import categorise
from ..entailment import Entailment
from ..prompt import Prompt
from ..verdict import Span
from .claims import claims
from .deadline import until
from .evidence import Evidence
from .features import Features, describe, genre_of
from .gather import Origin, gather
from .inference import entailment_features
from .matching import Match, keys_of
from .report import EvidenceReport, Label, Passage, SentenceCheck
from .request import question_of
from .weights import Genre, Method, Scale, Weights

ON_TOPIC = 0.4
"""Evidence must hold this share of a claim and its question before it can refute it."""


class Check(Struct):
    prompt: Prompt
    answer: str
    found: Sequence[Passage] = ()
    """What the sources returned."""
    expires: float = math.inf


class Finding(Struct, kw_only=True):
    report: EvidenceReport
    spans: list[Span] = []
    method: Method = "words"
    conclusive: bool = False
    genre: Genre = "reply"


@dataclass
class Checker:
    weights: Weights
    entailment: Entailment | None

    def __call__(self, job: Check) -> Finding:
        try:
            return self._check(job)
        except TimeoutError:
            return Finding(report=EvidenceReport(reason="deadline"))

    def _check(self, job: Check) -> Finding:
        passages, origin = gather(job.prompt, job.answer, job.found, job.expires)
        if not passages:
            return Finding(report=EvidenceReport(reason="no_evidence"))
        evidence = Evidence(passages, job.expires)
        matches = match_claims(job.answer, question_of(job.prompt), evidence, job.expires)
        if not matches:
            return Finding(report=EvidenceReport(reason="nothing_to_check"))
        return self._judge(job.answer, matches, self._features(matches, job.expires), origin)

    def _features(self, matches: Sequence[Match], expires: float) -> list[Features]:
        rows = describe(until(expires, matches), self.weights.filler)
        if self.entailment is None:
            return rows
        inferred = entailment_features(self.entailment, matches, expires)
        return [row | more for row, more in zip(rows, inferred, strict=True)]

    def _judge(self, answer: str, matches: list[Match], rows: list[Features], origin: Origin) -> Finding:
        method, genre = "words" if self.entailment is None else "entailment", genre_of(matches)
        scale = self.weights.scales[method][genre]
        report = report_on(matches, rows, scale)
        spans = [
            Span(start, end, answer[start:end], round(1 - check.support, 4), categorise(answer, start, end))
            for match, check in zip(matches, report.sentences, strict=True)
            if check.label != "support"
            for start, end in self._unsupported(match)
        ]
        return Finding(
            report=report, spans=spans, method=method, conclusive=is_conclusive(origin, report), genre=genre
        )

    def _unsupported(self, match: Match) -> Iterator[tuple[int, int]]:
        """Runs of the terms to blame, or the whole claim if no term stands out."""
        claim = match.claim
        blamed = {*match.replaced, *(term for term, _ in match.switches)}
        blamed |= {t for t in match.unseen if t.kind != "word" or t.key not in self.weights.filler}
        blamed = blamed or {*match.unseen, *match.misplaced}
        if not blamed:
            yield claim.start, claim.end
        for is_blamed, group in groupby(claim.terms, blamed.__contains__):
            if is_blamed:
                run = list(group)
                yield claim.start + run[0].start, claim.start + run[-1].end


def match_claims(answer: str, question: str, evidence: Evidence, expires: float = math.inf) -> list[Match]:
    return [Match(claim, evidence) for claim in until(expires, claims(answer, question))]


def report_on(matches: Sequence[Match], rows: Sequence[Features], scale: Scale) -> EvidenceReport:
    checks = [_check_claim(match, row, scale) for match, row in zip(matches, rows, strict=True)]
    labels = {check.label for check in checks}
    return EvidenceReport(
        label=next(label for label in ("refute", "not_enough_info", "support") if label in labels),
        support=round(1 - scale.answer_risk([1 - check.support for check in checks]), 4),
        sentences=checks,
    )


def is_conclusive(origin: Origin, report: EvidenceReport) -> bool:
    """A request's evidence is taken to be complete. A search may simply have missed the fact."""
    return origin == "request" or report.label != "not_enough_info"


def _check_claim(match: Match, row: Features, scale: Scale) -> SentenceCheck:
    claim, (label, risk) = match.claim, _weigh(match, row, scale)
    lines = [line for _, line in match.switches if label != "support"]
    lines = lines or [line for line in match.near if line.keys & (match.keys | keys_of(match.asked))]
    quoted = sorted({line.place: line for line in lines if line.source == lines[0].source}.values())
    return SentenceCheck(
        start=claim.start,
        end=claim.end,
        text=claim.text,
        label=label,
        support=round(1 - risk, 4),
        quote=" … ".join(line.text for line in quoted) or None,
        source=lines[0].source if lines else None,
    )


def _weigh(match: Match, row: Features, scale: Scale) -> tuple[Label, float]:
    risk, denies = scale.claim_risk(row), match.claim.denies
    if risk < scale.doubt and match.near:
        return ("refute", 1 - risk) if denies else ("support", risk)
    if _conflicts(match, row):
        risk = max(risk, 0.5)
        return ("support", 1 - risk) if denies else ("refute", risk)
    return "not_enough_info", max(risk, 1 - risk) if denies else risk


def _conflicts(match: Match, row: Features) -> bool:
    """Entailment models call unrelated text a contradiction, and missing evidence is not refutation."""
    if row["field_opposed"] or row["hours_differ"]:
        return True
    if "contradiction" in row:
        return match.on_topic >= ON_TOPIC and row["contradiction"] > 0
    negated = row["negation_added"] or row["negation_dropped"]
    return match.on_topic >= ON_TOPIC and bool(match.replaced or (negated and not match.unseen))
