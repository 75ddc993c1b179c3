"""What a client gets of a checked answer: `act` passes, warns or blocks, and `expose` trims the verdict."""

import csv
import re
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, structs

from .answer import Answer
from .draft import Draft
from .policy import Exposure, LocalizedText, Policy
from .prompt import Prompt
from .stages import Attempt, Segment
from .text import language_of
from .verdict import Action, Verdict, is_in_call

_JSON = re.compile(r"\s*(?:```(?:json)?\s*)?(?:\{|\[\s*(?:[\[{\"\]]|-?[\d.]+\s*(?:,|\]\s*\Z)|\Z))")
_MARKUP = re.compile(r"\s*(?:```|~~~|---\n|<[?!|a-zA-Z][^>\n]*>)")
_YAML_KEY = re.compile(r"(?:- )?[a-z_][\w.-]*:(?: |\Z)")


@dataclass(slots=True)
class Delivery:
    """What a client gets of a checked answer. It holds nothing that the client may not see."""

    shown: "Verdict | Flag | None" = None
    kind: Literal["pass", "warn", "block"] = "pass"
    addition: str = ""
    """What follows the text that the client gets: the notice, or the replacement."""
    risk: tuple[bool, bool, float] = (False, False, -1)
    choice: int = 0
    swapped: Draft | None = None
    """The answer to deliver in place of the first, if asking again gave a better one."""


def act(attempt: Attempt, segment: Segment, prompt: Prompt) -> Delivery:
    """Pass, warn about or block the attempt that takes the place of `segment` in the answer to `prompt`."""
    assert attempt.sent is not None
    answer, verdict, policy = attempt.answer, attempt.verdict, attempt.policy
    prompt = segment.prompt or prompt
    delivery = Delivery(risk=verdict.risk, choice=segment.choice)
    if policy.shadow:
        return delivery
    delivery.shown = expose(verdict, policy.expose)
    delivery.swapped = None if attempt.draft is segment.draft else attempt.draft
    warns = policy.action == "warn" and policy.acts_on(verdict.flagged, verdict.unchecked)
    if verdict.released is not None:
        delivery.kind = "block"
        delivery.addition = _replacement(policy, prompt, answer, verdict.released)
    elif warns and not _is_for_a_program(prompt, answer):
        delivery.kind = "warn"
        delivery.addition = _in_language(policy.notice, prompt)
    return delivery


def _replacement(policy: Policy, prompt: Prompt, answer: Answer, released: int) -> str:
    """What stands in for a blocked answer, or for the rest of one whose beginning has gone out."""
    if released:
        return "\n\n" + _in_language(policy.replacement, prompt)
    if policy.replacement_json and (prompt.structured or _JSON.match(answer.text)):
        return policy.replacement_json
    return _in_language(policy.replacement, prompt)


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


def _in_language(wording: LocalizedText, prompt: Prompt) -> str:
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
