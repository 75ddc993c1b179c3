"""The self-check: samples more answers, and measures how far they agree with each claim of the first."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from .answer import Answer
from .claims import Claim, find_claims, standalone_question
from .claims.kinds import request_kind
from .detect.spans import span_of
from .draft import Draft
from .entailment import Inference, Pair
from .findings import Consistency
from .markup import without_markdown
from .odds import as_score
from .prompt import Prompt
from .reprompt.message import whole_as_question
from .reprompt.paraphrase import restate
from .stages import Job, Turn, Work
from .text import WORD, fold, function_words, language_of, stem, words
from .verdict import SelfCheckReport, Span, is_in_call

SLOPE, EVEN, PRIOR = 2.0, 0.5, 1.0
"""Log-odds for each unit of agreement, the agreement that changes nothing, and the logprob score's weight."""
PHRASE_SLOPE, PHRASE_WORDS = 1.0, 5
"""The slope for answers of up to `PHRASE_WORDS` words.

It is lower because the logprobs of a short phrase already say how often a sample would repeat it.
"""
WORDS = 2 / 3
"""The weight of key-word overlap in a claim's agreement.

The entailment model gets the rest, since the question that both answers share inflates its score.
"""
MOST_CLAIMS = 12
_LONGEST_PREMISE = 1500


class Compare(Job[list[tuple[float, float, float]]], frozen=True):
    """A job that runs the entailment model on pairs of premise and hypothesis."""

    pairs: list[Pair]
    is_english: bool


@dataclass
class SelfCheck:
    """The self-check stage, which compares an answer with `answers` others within `deadline` seconds."""

    work: Work
    answers: int
    deadline: float

    def open(self, turn: Turn) -> "SelfCheckSession":
        return SelfCheckSession(self, turn)

    async def support(self, prompt: Prompt, claims: Sequence[Claim], others: Sequence[Draft]) -> list[float]:
        """For each claim, how far the other answers agree with it, from 0 to 1."""
        question = standalone_question(prompt)
        texts = [draft.answer()[0].text.strip()[:_LONGEST_PREMISE] for draft in others]
        pairs = {
            (claim, text): (f"{question} {text}".strip(), claim.text)
            for claim in claims
            for text in texts
            if text != claim.said
        }
        language = language_of(f"{question} {claims[0].text}")
        found = await self.work(Compare(list(pairs.values()), language in ("en", None))) if pairs else []
        is_polar = bool(question) and request_kind(question) == "polar"

        def share(claim: Claim, text: str, inference: Inference) -> float:
            meant = inference.contradiction if claim.denied else inference.entailment
            return meant if is_polar else meant + WORDS * (_repeated(claim, text, question, language) - meant)

        shares = {key: share(*key, Inference(*each)) for key, each in zip(pairs, found, strict=True)}
        return [fmean(shares.get((claim, text), 1.0) for text in texts) for claim in claims]


@dataclass(slots=True)
class SelfCheckSession:
    """The self-check of one request. It draws the other answers once, and compares each answer with them."""

    stage: SelfCheck
    turn: Turn
    samples: list[Draft] = field(default_factory=list)
    """The other answers. Asking again tries them before it spends more."""

    async def check(self, answer: Answer) -> Consistency:
        turn = self.turn
        claims = [claim for claim in find_claims(turn.prompt, answer) if not is_in_call(claim.path)]
        if not (claims := claims[:MOST_CLAIMS]):
            return Consistency.skipped("nothing_to_check")
        async with asyncio.timeout(self.stage.deadline):
            if not self.samples:
                self.samples += await self._ask(turn)
            support = await self.stage.support(turn.prompt, claims, self.samples)
        agreement = fmean(support)
        score = as_score(log_odds(answer, agreement))
        doubted = [claim for claim, share in zip(claims, support, strict=True) if share < EVEN]
        return Consistency(
            score=score,
            threshold=0.5,
            prior=PRIOR,
            name="self-check",
            spans=[span for claim in doubted if score >= 0.5 for span in _spans(answer.text, claim, score)],
            report=SelfCheckReport(agreement=round(agreement, 4), answers=len(self.samples)),
        )

    async def _ask(self, turn: Turn) -> list[Draft]:
        """Sample the other answers, which share the prompt's prefix.

        For a plain question, one of them answers a restatement instead.
        """
        is_last = [message.role for message in turn.prompt.messages[-1:]] == ["user"]
        is_plain = self.stage.answers > 1 and is_last and whole_as_question(turn.prompt.question)
        reworded = [
            turn.model.ask(each.text, 0) for each in restate(turn.prompt.question, int(bool(is_plain)))
        ]
        own = turn.prompt.question if turn.is_of_batch else None
        samples = [turn.model.ask(own, 1.0) for _ in range(self.stage.answers - len(reworded))]
        return await asyncio.gather(*reworded, *samples)


def log_odds(answer: Answer, agreement: float) -> float:
    """The log-odds that the self-check adds to those of the logprob score."""
    return (PHRASE_SLOPE if len(words(answer.text)) <= PHRASE_WORDS else SLOPE) * (EVEN - agreement)


def _repeated(claim: Claim, other: str, question: str, language: str | None) -> float:
    """The share of the names and numbers that the claim adds, or else of its new words, that `other` has."""
    known = {stem(word, language) for word in (*words(question), *function_words(language))}
    new = [
        (word, root) for word in WORD.findall(claim.said) if (root := stem(fold(word), language)) not in known
    ]
    keys = {root for word, root in new if word[0].isupper() or word[0].isdigit()} or {root for _, root in new}
    return len(keys & {stem(word, language) for word in words(other)}) / max(1, len(keys))


def _spans(text: str, claim: Claim, score: float) -> list[Span]:
    whole = claim.start, claim.end
    places = without_markdown(text, *whole) if claim.path is None else [whole]
    return [span_of(text, place, score, claim.path, "improbable") for place in places]
