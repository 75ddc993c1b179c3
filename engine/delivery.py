"""The act stage: what a client receives of a judged answer."""

import re
from dataclasses import dataclass
from typing import Literal

from msgspec import structs

from .policy import Policy
from .prompt import Prompt
from .stages import Attempt
from .verdict import Verdict

_JSON_START = re.compile(r"\s*(?:```json|\{|\[\s*(?:[\[{\"\d\]-]|\Z))")


@dataclass(slots=True)
class Delivery:
    verdict: Verdict
    kind: Literal["pass", "warn", "block"] = "pass"
    addition: str = ""
    """What follows the text that the client gets: the notice, or the replacement."""


def looks_like_json(text: str) -> bool:
    return _JSON_START.match(text) is not None


def act(policy: Policy, prompt: Prompt, attempt: Attempt, released: int = 0) -> Delivery:
    """`released` counts the characters that a stream has already sent."""
    answer, verdict = attempt.answer, attempt.verdict
    if policy.action == "flag" or not policy.acts_on(verdict):
        return Delivery(verdict)
    if policy.action == "block":
        gap = "\n\n" if released else ""
        return Delivery(_withheld(verdict, released), "block", gap + policy.replacement)
    if prompt.structured or answer.calls_tool or looks_like_json(answer.text):
        return Delivery(verdict)
    return Delivery(verdict, "warn", policy.notice)


def _withheld(verdict: Verdict, released: int) -> Verdict:
    return structs.replace(
        verdict,
        released=released,
        spans=[span for span in verdict.spans if span.end <= released],
        evidence=verdict.evidence and verdict.evidence.without_text(),
    )
