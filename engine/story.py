"""Describes what happened to one request, step by step, for the page's Ask and for `comeagain ask`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct, structs

from .answer import Answer
from .delivery import Delivery, Flag, expose
from .explanation import Explanation, Wording, counted, describe_evidence, describe_judge, explain
from .policy import Exposure, Policy
from .prompt import Prompt, ToolCall
from .reprompt.pause_token import PAUSE
from .reprompt.pauses import Linguistics, Paused
from .stages import Attempt
from .verdict import Verdict

_BAND_WORDS = {
    "readability": {"low": "hard to read", "mid": "fairly hard to read", "high": "easy to read"},
    "formality": {"low": "casual", "mid": "fairly formal", "high": "formal"},
    "concreteness": {"low": "abstract", "mid": "fairly concrete", "high": "concrete"},
}
_SCALES = {
    "readability": "Flesch reading ease: about 0 to 100, and higher is easier.",
    "formality": "From 0 to 100: nouns and their like, against pronouns and verbs.",
    "concreteness": "From 1 to 5: how tangible people rate its words.",
}
_FEATURES = {
    "mtp": ("Least likely token", "The lowest probability of any token that was written"),
    "avgtp": ("Average token", "The mean probability of the tokens"),
    "mdvtp": ("Widest gap", "The most by which a token was less likely than the model's favourite"),
    "mmdvp": ("Weakest favourite", "The lowest probability that the model's favourite had"),
}


class NamedNumber(Struct):
    """A named number, with a sentence on what it means."""

    name: str
    value: float
    meaning: str


class ShownToken(Struct):
    """A token's text and probability. Tokens that share a character form one piece."""

    text: str
    probability: float | None


class Step(Struct):
    title: str
    text: str
    """What happened, in plain words. The other fields hold the details."""
    figures: list[NamedNumber] = []
    prompt: str | None = None
    """A message as it was sent, or as it would be with pauses."""
    tokens: list[ShownToken] = []
    wordings: list[Wording] = []


class ShownAnswer(Struct):
    """An answer and its verdict, as far as the client may see them."""

    answer: str | None
    """The model's text, without what was withheld. Null if that is all of it."""
    calls: list[ToolCall]
    hallucination: Verdict | Flag | None
    addition: str = ""
    """The notice of `warn`, or the replacement of `block`."""


class Story(Struct):
    """The account of one request that a client is shown."""

    explanation: Explanation
    delivered: ShownAnswer
    first: ShownAnswer | None
    """The answer that was flagged, if another took its place."""
    steps: list[Step]


@dataclass(frozen=True)
class Journey:
    """All that happened to a request, including what the client may not see."""

    prompt: Prompt
    policy: Policy
    attempt: Attempt
    delivery: Delivery
    replaced: Attempt | None = None
    """The first answer, if another took its place."""
    replaced_exposure: Exposure = "none"
    """The `expose` level in the policy of the model that wrote the first answer."""
    linguistics: Linguistics | None = None
    paused: Paused | None = None
    """The question with the pauses that a tuned model would get."""


def tell(journey: Journey) -> Story:
    """Build the story of a request. It shows only what `expose` allows, and no text that `block` withheld."""
    policy, withheld = journey.policy, journey.delivery.kind == "block"
    delivered = _shown(journey.attempt, journey.attempt.verdict, policy.expose)
    delivered.addition = journey.delivery.addition
    explanation = explain(delivered.hallucination, withheld)
    if policy.reprompt == "off" and isinstance(delivered.hallucination, Verdict):
        explanation.reprompting = "Reprompting is off here, so the question was sent once, as written."
    if journey.prompt.context and not reads_context(policy):
        explanation.summary += " Your context was ignored: the operator has turned that check off."
    if not isinstance(verdict := delivered.hallucination, Verdict):
        return Story(explanation, delivered, None, [])
    first = None
    if replaced := journey.replaced:
        own = structs.replace(replaced.verdict, released=0) if policy.withholds else replaced.verdict
        first = _shown(replaced, own, journey.replaced_exposure)
        first = first if isinstance(first.hallucination, Verdict) else None
    steps = [*_question_steps(journey, verdict), *_answer_steps(journey, verdict, first, explanation)]
    return Story(explanation, delivered, first, steps)


def reads_context(policy: Policy) -> bool:
    return policy.evidence != "off" and "context" in policy.grounding.trusted


def _shown(attempt: Attempt, verdict: Verdict, level: Exposure) -> ShownAnswer:
    # Span offsets count in the whole text, which includes any inline reasoning.
    text = attempt.draft.text if attempt.draft else attempt.answer.text
    if verdict.released is not None:
        return ShownAnswer(text[: verdict.released] or None, [], expose(verdict, level))
    calls = [ToolCall(call.name, call.text) for call in attempt.answer.calls]
    return ShownAnswer(text, calls, expose(verdict, level))


def _question_steps(journey: Journey, verdict: Verdict) -> Iterator[Step]:
    if scores := journey.linguistics:
        words = [_BAND_WORDS[name][band] for name, band in scores.bands().items()]
        figures = [
            NamedNumber(name.capitalize(), getattr(scores, name), each) for name, each in _SCALES.items()
        ]
        yield Step("Your question", f"It is {words[0]}, {words[1]} and {words[2]}.", figures)
    report, paused = verdict.reprompt, journey.paused
    if report and report.pauses:
        text = f"The model was sent {counted(report.pauses, f'{PAUSE} token')}, which give it time to read."
        yield Step("Pauses", text, prompt=report.prompt)
    elif paused and paused.pauses:
        text = (
            f"A model that is tuned for {PAUSE} tokens could get them here, as time to read. None were sent."
        )
        yield Step("Pauses", text, prompt=paused.text)
    elif paused:
        yield Step(
            "Pauses", f"It has no place for a {PAUSE} token, which follows a word such as “of” or “and”."
        )


def _answer_steps(
    journey: Journey, verdict: Verdict, first: ShownAnswer | None, explanation: Explanation
) -> Iterator[Step]:
    """The steps of answering, checking and reprompting, in the order in which they happened."""
    report, is_ahead = verdict.reprompt, journey.policy.reprompt == "always"
    title = "Rewording" if is_ahead else "Asking again"
    sent = report.prompt if report and not report.pauses else None
    reprompting = [Step(title, explanation.reprompting or "", prompt=sent, wordings=explanation.wordings)]
    if explanation.reprompting is None:
        reprompting = []
    if journey.replaced and first and isinstance(first.hallucination, Verdict):
        yield from _checking("The first answer", journey.replaced.answer, first.hallucination, journey.prompt)
    if journey.replaced or is_ahead:
        yield from reprompting
        title = "The answer" if is_ahead else "The new answer"
        yield from _checking(title, journey.attempt.answer, verdict, journey.prompt)
    else:
        yield from _checking("The answer", journey.attempt.answer, verdict, journey.prompt)
        yield from reprompting


def _checking(title: str, answer: Answer, verdict: Verdict, prompt: Prompt) -> Iterator[Step]:
    """The steps that show an answer's token probabilities, and what the evidence and the judge say of it."""
    pieces = pieces_of(answer) if verdict.released is None else []
    written = [(each.probability, each.text.strip()) for each in pieces if each.probability is not None]
    if verdict.released is not None:
        text = "Its words were withheld, and are not shown to the key that asked."
    elif least := min((each for each in written if any(map(str.isalnum, each[1]))), default=None):
        text = f"Of its words, the model was least sure of “{least[1]}”, with a chance of {least[0]:.0%}."
    else:
        text = "There are no probabilities of its words to show."
    if answer.truncated:
        text += " It was cut off at the limit on tokens."
    figures = []
    if verdict.features:
        for code, (name, meaning) in _FEATURES.items():
            figures.append(NamedNumber(name, getattr(verdict.features, code), f"{meaning} ({code})."))
    yield Step(title, text, figures, tokens=pieces)
    if verdict.evidence:
        yield Step("The evidence", describe_evidence(verdict.evidence))
    else:
        yield Step(
            "The evidence",
            "Your context was ignored." if prompt.context else "It was not checked against any source.",
        )
    if verdict.judge and verdict.judge.reason != "failed_exam":
        yield Step("The judge", describe_judge(verdict.judge))


def pieces_of(answer: Answer) -> list[ShownToken]:
    """The answer's text, cut where its tokens end. Text that no token wrote has no probability."""
    pieces: list[ShownToken] = []
    done = 0
    for token, start, end in zip(answer.tokens, answer.starts, answer.ends, strict=True):
        probability = math.exp(min(token.logprob, 0.0))
        if math.isnan(probability):
            return []
        if start > done:
            pieces.append(ShownToken(answer.text[done:start], None))
        if start < done:
            pieces[-1].text += answer.text[done:end]
            pieces[-1].probability = (pieces[-1].probability or 0.0) * probability
        elif end > start:
            pieces.append(ShownToken(answer.text[start:end], probability))
        done = max(done, end)
    if pieces and done < len(answer.text):
        pieces.append(ShownToken(answer.text[done:], None))
    return pieces
