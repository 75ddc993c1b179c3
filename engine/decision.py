"""From findings to a verdict, from a verdict to what is delivered, and what a caller may see of it.

These are pure functions. Answers, a stream's first sentences, second answers and replays all go through them.
"""

import csv
import re
from dataclasses import dataclass
from typing import Literal, cast

from msgspec import Struct, structs

from .answer import Answer
from .draft import Draft
from .findings import Finding, Findings
from .join import Joint, join
from .policy import Exposure, Policy, Wording
from .prompt import Prompt
from .stages import Attempt
from .text import language_of
from .verdict import Action, Check, Reason, Span, Stage, Unchecked, Verdict, is_in_call
from .verify.report import EvidenceReport, SentenceCheck

UNDER_THRESHOLD = (
    "The evidence contradicts a claim, but the score is under the threshold that the operator chose."
)
CLEARED_BY_JUDGE = "The checker had a mild doubt, which the judge did not share."

_CHECKS: dict[str, Check] = {
    "detection": "logprobs",
    "consistency": "self_check",
    "evidence": "evidence",
    "judge": "judge",
}
_JSON = re.compile(r"\s*(?:```(?:json)?\s*)?(?:\{|\[\s*(?:[\[{\"\]]|-?[\d.]+\s*(?:,|\]\s*\Z)|\Z))")
_MARKUP = re.compile(r"\s*(?:```|~~~|---\n|<[?!|a-zA-Z][^>\n]*>)")
_YAML_KEY = re.compile(r"(?:- )?[a-z_][\w.-]*:(?: |\Z)")


def decide(findings: Findings, policy: Policy) -> Verdict:
    """Make the verdict on an answer from the stages' findings, under a policy's threshold and calibration."""
    detection, judgement = findings.detection, findings.judgement
    joint = max(join(findings, policy.detector.threshold), key=lambda each: _margin(each, policy))
    scoring = [each for each in (*joint.stages, judgement) if each and each.score is not None]
    scored, unchecked = findings.scored, _unchecked(findings, policy)
    score, threshold, calibrated = _calibrated(joint, findings, policy, is_whole=not unchecked)

    flagged, reason = None, None if any(each is not detection for each in scoring) else detection.reason
    if score is not None and score >= threshold:
        flagged = True
    elif unchecked:
        reason = detection.reason if detection.failed and scored <= {"judge"} else "error"
    elif score is not None:
        flagged = False

    # Under a calibration another score decides, so the checker's marks may still be the reason for a flag.
    is_cleared = not policy.calibration and (joint.score or 0) < threshold <= (joint.before_judge or 0)
    spans = _with_judges_spans([] if is_cleared else _spans(joint), findings)
    evidence = _evidence(findings, spans)
    is_refuted = flagged is False and evidence is not None and evidence.label == "refute"
    notes = detection.note, CLEARED_BY_JUDGE if is_cleared else "", UNDER_THRESHOLD if is_refuted else ""
    return Verdict(
        flagged=flagged,
        score=score,
        threshold=threshold,
        calibrated=calibrated,
        reason=cast(Reason | None, reason),
        action=policy.action,
        detector="+".join(each.name for each in scoring or [detection]),
        features=detection.features,
        spans=spans,
        note=" ".join(filter(None, notes)) or None,
        evidence=evidence,
        self_check=findings.consistency and findings.consistency.report,
        judge=judgement and judgement.report,
        checks=[name for stage, name in _CHECKS.items() if stage in scored],
        unchecked=unchecked,
    )


def _margin(joint: Joint, policy: Policy) -> float:
    return -1 if joint.before_judge is None else joint.before_judge - policy.limit(joint.threshold)


def _calibrated(
    joint: Joint, findings: Findings, policy: Policy, is_whole: bool
) -> tuple[float | None, float, bool]:
    """The final score, its threshold, and whether the score is a probability."""
    calibration, detection = policy.calibration, findings.detection
    if calibration and calibration.applies(findings, policy.setup):
        lacks_judge = calibration.needs_judge and (not findings.judgement or findings.judgement.failed)
        holds = detection.calibrated and calibration.covers(policy.setup) and is_whole and not lacks_judge
        return calibration.score(findings), policy.limit(calibration.threshold), holds
    holds = detection.calibrated and calibration is None and not joint.has_vote
    holds = holds and all(each.calibrated for each in joint.stages if each and each.score is not None)
    return joint.score, policy.limit(joint.threshold), holds


def _spans(joint: Joint) -> list[Span]:
    """The words that the stages marked. Where a later stage has read the words, its view counts."""
    detection, *later = joint.stages
    spans = detection.spans if detection else []
    for finding in later:
        if finding and finding.score is not None:
            spans = _in_order([*finding.spans, *(each for each in spans if not _covers(finding, each))])
    return spans


def _covers(finding: Finding, span: Span) -> bool:
    """Whether a stage supported or marked the words of an earlier stage's span."""
    if is_in_call(span.path):
        return any(span.path == other.path for other in finding.spans)
    marked = ((other.start, other.end) for other in finding.spans if not is_in_call(other.path))
    return any(span.start < end and start < span.end for start, end in (*marked, *finding.settled))


def _with_judges_spans(spans: list[Span], findings: Findings) -> list[Span]:
    quoted = findings.judgement.spans if findings.judgement else ()
    new = [span for span in quoted if not any(_overlap(span, each) for each in spans)]
    return _in_order([*spans, *new]) if new else spans


def _evidence(findings: Findings, spans: list[Span]) -> EvidenceReport | None:
    """The report of the evidence check, with the judge's explanation at the sentences that it is about."""
    checked, judgement = findings.objection or findings.verification, findings.judgement
    if not (checked and judgement and judgement.report.explanation):
        return checked and checked.report
    sentences = [
        structs.replace(check, explanation=judgement.report.explanation)
        if any(_overlap(check, span) for span in judgement.spans or spans)
        else check
        for check in checked.report.sentences
    ]
    return structs.replace(checked.report, sentences=sentences)


def _in_order(spans: list[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: (is_in_call(span.path), span.start))


def _overlap(one: Span | SentenceCheck, other: Span) -> bool:
    """Whether two spans overlap. Both must be in the answer's text, or in the arguments of the same call."""
    first, second = (
        (each.path or "").split("/")[:2] if is_in_call(each.path) else [] for each in (one, other)
    )
    return first == second and one.start < other.end and other.start < one.end


def _unchecked(findings: Findings, policy: Policy) -> list[Unchecked]:
    """The stages that should have run and did not finish, each with its reason."""
    stages: tuple[tuple[Stage, Finding | None], ...] = (
        ("score", findings.detection),
        ("self_check", findings.consistency),
        ("evidence", findings.verification),
        ("evidence", findings.objection),
        # Nobody asked for a judge under `auto`, so the other checks' verdict stands if it fails.
        ("judge", None if policy.judge == "auto" else findings.judgement),
    )
    # Trusted evidence is enough to decide, so that a backend without logprobs can still be guarded.
    verified = findings.verification is not None and findings.verification.score is not None
    missed: list[Unchecked] = []
    for stage, finding in stages:
        if finding is None or (verified and finding.reason == "no_logprobs"):
            continue
        if finding.failed:
            missed.append(Unchecked(stage, finding.reason or "error"))
        missed += finding.unchecked
    return list(dict.fromkeys(missed)) if missed else missed


@dataclass(slots=True)
class Delivery:
    """What a client gets of a judged answer. It holds nothing that the client may not see."""

    shown: "Verdict | Flag | None" = None
    kind: Literal["pass", "warn", "block"] = "pass"
    addition: str = ""
    """What follows the text that the client gets: the notice, or the replacement."""
    risk: tuple[bool, bool, float] = (False, False, -1)
    choice: int = 0
    swapped: Draft | None = None
    """The answer to deliver in place of the first, if asking again gave a better one."""


def act(policy: Policy, prompt: Prompt, attempt: Attempt, released: int = 0) -> Delivery:
    """Choose whether to pass, warn about or block an answer.

    `released` counts the characters that a stream has already sent.
    """
    answer, verdict = attempt.answer, attempt.verdict
    delivery, acts = Delivery(risk=verdict.risk), policy.acts_on(verdict)
    if policy.shadow:
        verdict.would = policy.action if acts else None
        return delivery
    if acts and policy.action == "block":
        verdict.released, delivery.kind = released, "block"
        wants_json = not released and (prompt.structured or _JSON.match(answer.text))
        as_json = policy.replacement_json if wants_json else None
        delivery.addition = as_json or "\n\n" * bool(released) + _in_language(policy.replacement, prompt)
    elif acts and policy.action == "warn" and not _is_for_a_program(prompt, answer):
        delivery.kind, delivery.addition = "warn", _in_language(policy.notice, prompt)
    delivery.shown = expose(verdict, policy.expose)
    return delivery


def opens_as_data(text: str) -> bool:
    """Whether a text starts like JSON, a code fence or markup, which is of no use unless it is whole."""
    return bool(_JSON.match(text) or _MARKUP.match(text))


def _is_for_a_program(prompt: Prompt, answer: Answer) -> bool:
    """Whether an answer will be parsed or pasted, which a notice after it would break."""
    if prompt.structured or prompt.spliced or answer.calls_tool:
        return True
    text = answer.text.strip()
    if text.startswith(("```", "~~~")):
        return text.endswith(text[:3]) or answer.truncated
    lines = [line for line in text.splitlines() if line.strip()]
    return opens_as_data(text) or (len(lines) > 1 and (_is_yaml(lines) or _is_table(lines)))


def _is_yaml(lines: list[str]) -> bool:
    nested = (line.startswith((" ", "- ", "#")) or _YAML_KEY.match(line) for line in lines)
    return bool(_YAML_KEY.match(lines[0])) and all(nested)


def _is_table(lines: list[str]) -> bool:
    """Whether the lines look like CSV or TSV. Prose differs by having a space after each comma."""
    widths = (
        {len(row) for row in csv.reader((line[:9999] for line in lines[:20]), delimiter=mark)}
        for mark in ",;\t"
    )
    return not re.search("[,;] ", lines[0]) and any(len(width) == 1 and width != {1} for width in widths)


def _in_language(wording: Wording, prompt: Prompt) -> str:
    if isinstance(wording, str):
        return wording
    return wording.get(language_of(prompt.question, among=wording) or "") or next(iter(wording.values()))


class Flag(Struct):
    """The short form of a verdict, which a client gets under `expose = "flag"`."""

    flagged: bool | None
    score: float | None
    threshold: float
    action: Action


def expose(verdict: Verdict, level: Exposure) -> Verdict | Flag | None:
    """The part of a verdict that a client may see at this level. No level shows withheld text."""
    if level == "none":
        return None
    if level == "flag":
        return Flag(verdict.flagged, verdict.score, verdict.threshold, verdict.action)
    if verdict.released is not None:
        sent = [span for span in verdict.spans if span.end <= verdict.released and not is_in_call(span.path)]
        return structs.replace(verdict.without_text(), spans=sent)
    if level == "full":
        return verdict
    if verdict.judge and "index" in verdict.judge.origins:
        verdict = structs.replace(verdict, judge=structs.replace(verdict.judge, explanation=None))
    return verdict if verdict.evidence is None else _without_index(verdict)


def _without_index(verdict: Verdict) -> Verdict:
    """The verdict without the text of the operator's documents.

    A passage of unknown origin may be one of them, and a judge that has read one may repeat it, so both are
    removed too.
    """
    evidence, reprompt = verdict.evidence, verdict.reprompt
    assert evidence is not None
    judge_read = verdict.judge.origins if verdict.judge else []
    private = "index" in (*evidence.origins, *judge_read) or not evidence.origins
    sentences = [
        structs.replace(check, explanation=None if private else check.explanation)
        if check.origin not in ("index", None)
        else structs.replace(
            check, quote=None, source=None, explanation=None if private else check.explanation
        )
        for check in evidence.sentences
    ]
    citations = [passage for passage in evidence.citations if passage.origin not in ("index", None)]
    if reprompt and evidence.repaired and private:
        reprompt = structs.replace(reprompt, prompt=None)
    evidence = structs.replace(evidence, sentences=sentences, citations=citations)
    return structs.replace(verdict, evidence=evidence, reprompt=reprompt)
