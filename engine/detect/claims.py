"""Finds the words of an answer that claim something, and how likely the model found each."""

import math
from bisect import bisect_left, bisect_right

from msgspec import Struct
from msgspec.structs import replace

from ..answer import AlignedText, Token
from .asides import ABOUT_ANSWERING, CUES, Aside, find_asides, is_about_speaker, is_chatter
from .features import Probabilities
from .request import Request
from .words import NO_CLAIM_AS_WRITTEN, locate_words, words_of

LEAST_LOGPROB = -12.0
"""Sentinels such as -9999 stop here, and so does the product over a long rare word."""
_LEAD_UP = 12


class Claim(Struct, gc=False):
    start: int
    end: int
    word: str
    """In lower case."""
    specific: bool
    """A name or a number."""
    logprob: float
    """Of the whole word."""
    opening: Token
    """The word's first token, where the model chose between it and its rivals."""
    position: int
    """Of that token in the answer."""
    tokens: int
    lead_up: list[Token] | None = None
    """If it was copied from the reasoning: the tokens there up to its end, which `position` then indexes."""


class ClaimFinder:
    """Reads one answer, a sentence at a time. A word is a claim only where it first appears."""

    def __init__(self, request: Request, probabilities: Probabilities) -> None:
        self._request = request
        self._logprobs = probabilities.logprobs
        self._known = set(request.asked)
        self._reasoning: AlignedText | None = None
        self._thought: dict[str, int] = {}
        self.refused = False
        self.chatted = False

    def recall(self, reasoning: AlignedText, end: int) -> None:
        """A claim that is copied from the reasoning looks certain, so note where each word began."""
        self._reasoning = reasoning
        located = locate_words(reasoning.text[:end], NO_CLAIM_AS_WRITTEN)
        self._thought = {word.lower(): offset for word, offset in reversed(located)}

    def new_claims(self, answer: AlignedText, start: int, end: int) -> list[Claim]:
        sentence = answer.text[start:end]
        known, has_form_of = self._known, self._request.has_form_of
        claims = []
        for written, offset in locate_words(sentence, NO_CLAIM_AS_WRITTEN):
            word = written.lower()
            if word in known:
                continue
            specific = not written.islower()
            if specific or not has_form_of(word):
                known.add(word)
                claims.append(
                    self._claim(answer, start + offset, start + offset + len(written), word, specific)
                )
        if self.refused or not CUES.isdisjoint(words_of(sentence)):
            return self._without_asides(answer.text, start, end, claims)
        return claims

    def any_words(self, answer: AlignedText, start: int, end: int) -> list[Claim]:
        """For an answer with no new word: its content words, or failing those all of them."""
        text = answer.text[start:end]
        return [
            self._claim(answer, start + offset, start + offset + len(word), word.lower(), not word.islower())
            for word, offset in locate_words(text, NO_CLAIM_AS_WRITTEN) or locate_words(text) or [(text, 0)]
        ]

    def _claim(self, answer: AlignedText, start: int, end: int, word: str, specific: bool) -> Claim:
        first, last = bisect_right(answer.ends, start), bisect_left(answer.starts, end)
        if first >= last:
            return Claim(start, end, word, specific, _UNKNOWN.logprob, _UNKNOWN, 0, 1)
        logprob = max(sum(self._logprobs[first:last]), LEAST_LOGPROB)
        claim = Claim(start, end, word, specific, logprob, answer.tokens[first], first, last - first)
        if self._reasoning and (offset := self._thought.get(word)) is not None:
            return _as_first_thought(claim, self._reasoning, offset)
        return claim

    def _without_asides(self, text: str, start: int, end: int, claims: list[Claim]) -> list[Claim]:
        """Names and numbers count even within an aside, so that no opening phrase can hide them."""
        asides = find_asides(text, start, end)
        if not (asides or self.refused):
            # The first word has a capital in any case.
            named = any(claim.specific and claim.start > start for claim in claims)
            if named or not is_about_speaker(text[start:end]):
                return claims
            asides = [Aside(start, end, refuses=False, hides_names=True)]
        chatter_from = start if self.refused else next((a.start for a in asides if a.refuses), end)
        self.refused = self.refused or chatter_from < end
        self.chatted = True
        if is_chatter(text, chatter_from, end):
            asides.append(Aside(chatter_from, end, refuses=True, hides_names=False))
        kept = [claim for claim in claims if not _is_hidden(claim, asides)]
        self._known -= {claim.word for claim in claims} - {claim.word for claim in kept}
        return kept


def _as_first_thought(claim: Claim, reasoning: AlignedText, offset: int) -> Claim:
    first, last = token_range(reasoning, offset, offset + len(claim.word))
    lead_up, count = reasoning.tokens[max(0, first - _LEAD_UP) : last], last - first
    logprob = max(sum(token.logprob for token in reasoning.tokens[first:last]), LEAST_LOGPROB)
    if logprob >= claim.logprob or not all(token.logprob <= 0 for token in lead_up):
        return claim
    position = len(lead_up) - count
    return replace(claim, logprob=logprob, opening=lead_up[position], position=position, lead_up=lead_up)


def _is_hidden(claim: Claim, asides: list[Aside]) -> bool:
    if claim.word in ABOUT_ANSWERING and (claim.word != "no" or any(a.start <= claim.start for a in asides)):
        return True
    return any(
        aside.start <= claim.start < aside.end and (aside.hides_names or not claim.specific)
        for aside in asides
    )


_UNKNOWN = Token("", math.log(0.5))
"""Stands in for a word that the backend gave no entry for."""


def token_range(text: AlignedText, start: int, end: int) -> tuple[int, int]:
    return bisect_right(text.ends, start), bisect_left(text.starts, end)
