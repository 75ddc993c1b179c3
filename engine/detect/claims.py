"""Finds the words of an answer that claim something, and how likely the model found each."""

import math
from bisect import bisect_left, bisect_right

from msgspec import Struct

from ..answer import AlignedText, Token
from .asides import ABOUT_ANSWERING, CUES, Aside, find_asides, is_chatter
from .features import Probabilities
from .request import Request
from .words import NO_CLAIM, WORD

LEAST_LOGPROB = -12.0
"""Sentinels such as -9999 stop here, and so does the product over a long rare word."""

# Looked up as written, so that "US" and the month of May stay claims.
_PLAIN = (NO_CLAIM | {word.capitalize() for word in NO_CLAIM}) - {"May"}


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
    first: int
    last: int
    """The word's tokens are `first` up to, but not including, `last`."""


class ClaimFinder:
    """Reads one answer, a sentence at a time. A word is a claim only where it first appears."""

    def __init__(self, request: Request, probabilities: Probabilities) -> None:
        self._request = request
        self._logprobs = probabilities.logprobs
        self._known = set(request.asked)
        self._reasoning: AlignedText | None = None
        self._thought: dict[str, tuple[int, int]] = {}
        self.refused = False
        self.chatted = False

    def recall(self, reasoning: AlignedText, end: int) -> None:
        """A claim that is copied from the reasoning looks certain, so note where each word began."""
        self._reasoning = reasoning
        for match in WORD.finditer(reasoning.text, 0, end):
            self._thought.setdefault(match[1].lower(), match.span(1))

    def new_claims(self, answer: AlignedText, start: int, end: int) -> list[Claim]:
        claims = []
        known = self._known
        cued = False
        for match in WORD.finditer(answer.text, start, end):
            written = match[1]
            word = written.lower()
            if word in CUES:
                cued = True
            if written in _PLAIN or word in known:
                continue
            specific = not written.islower()
            if specific or not self._request.has_form_of(word):
                known.add(word)
                claims.append(self._claim(answer, *match.span(1), word, specific))
        return self._without_asides(answer.text, start, end, claims) if cued or self.refused else claims

    def any_words(self, answer: AlignedText, start: int, end: int) -> list[Claim]:
        """For an answer with no new word: its content words, or failing those all of them."""
        matches = list(WORD.finditer(answer.text, start, end))
        content = [match for match in matches if match[1] not in _PLAIN] or matches
        return [self._claim(answer, *m.span(1), m[1].lower(), not m[1].islower()) for m in content]

    def _claim(self, answer: AlignedText, start: int, end: int, word: str, specific: bool) -> Claim:
        first, last = bisect_right(answer.ends, start), bisect_left(answer.starts, end)
        logprob = sum(self._logprobs[first:last])
        opening = answer.tokens[first] if first < last else _UNKNOWN
        if self._reasoning and word in self._thought:
            tokens = self._reasoning.tokens[slice(*token_range(self._reasoning, *self._thought[word]))]
            if (earlier := sum(token.logprob for token in tokens)) < logprob:
                logprob, opening = earlier, tokens[0]
        if opening is _UNKNOWN:
            logprob = _UNKNOWN.logprob
        return Claim(start, end, word, specific, max(logprob, LEAST_LOGPROB), opening, first, last)

    def _without_asides(self, text: str, start: int, end: int, claims: list[Claim]) -> list[Claim]:
        """Names and numbers count even within an aside, so that no opening phrase can hide them."""
        asides = find_asides(text, start, end)
        if not (asides or self.refused):
            return claims
        chatter_from = start if self.refused else next((a.start for a in asides if a.refuses), end)
        self.refused = self.refused or chatter_from < end
        self.chatted = True
        if is_chatter(text, chatter_from, end):
            asides.append(Aside(chatter_from, end, refuses=True, about_training=False))
        kept = [claim for claim in claims if not _is_hidden(claim, asides)]
        self._known -= {claim.word for claim in claims} - {claim.word for claim in kept}
        return kept


def _is_hidden(claim: Claim, asides: list[Aside]) -> bool:
    if claim.word in ABOUT_ANSWERING and (claim.word != "no" or any(a.start <= claim.start for a in asides)):
        return True
    return any(
        aside.start <= claim.start < aside.end and (aside.about_training or not claim.specific)
        for aside in asides
    )


_UNKNOWN = Token("", math.log(0.5))
"""Stands in for a word that the backend gave no entry for."""


def token_range(text: AlignedText, start: int, end: int) -> tuple[int, int]:
    return bisect_right(text.ends, start), bisect_left(text.starts, end)
