"""What the default detector measures in one statement."""

import math
from itertools import islice

from ..answer import Answer, Token
from .claims import LEAST_LOGPROB, Claim, token_range
from .features import Probabilities
from .passage import stems
from .request import Request
from .statements import Statement

NAMES = (
    "mtp",
    "avgtp",
    "mdvtp",
    "mmdvp",
    "echo",
    "least word probability",
    "least word log-probability",
    "certainty of the least word",
    "first word probability",
    "first key word probability",
    "mean key word log-probability",
    "key word length",
    "least probability of finishing a word",
    "tokens of the longest fluent word",
    "mass beyond the two likeliest tokens",
    "names in the question",
    "no name or number where one was asked for",
    "from a passage",
    "least word probability, from a passage",
    "echo, from a passage",
    "share of words in the passage",
    "question beside the claim in the passage",
    "question around the claim in the passage",
)

_FLUENT = -0.1
_LONGEST_WORD = 12
_MOST_ANCHORS = 12
_CLOSED_BOOK = (0.0,) * 6
# An echo claims nothing, so the classifier sees one middling word in place of its claims.
_NO_CLAIMS = [Claim(0, 0, "none", False, -1.0, Token("", -1.0), 1)]


def signals(
    statement: Statement, answer: Answer, probabilities: Probabilities, request: Request, *, leads: bool
) -> list[float]:
    """One value for each of `NAMES`. The statement that `leads` is the one that answers the question."""
    first, last = token_range(answer, statement.start, statement.end)
    four = probabilities.features(first, last) if first < last else probabilities.features()
    claims = _NO_CLAIMS if statement.echo else statement.claims
    specific = [claim for claim in claims if claim.specific]
    least = min([claim.logprob for claim in claims])
    least_probability = math.exp(least)
    return [
        four.mtp,
        four.avgtp,
        four.mdvtp,
        four.mmdvp,
        float(statement.echo),
        least_probability,
        least,
        -math.log(1.005 - least_probability),
        math.exp(claims[0].logprob),
        *_key_words(specific or claims),
        *_hesitation(claims),
        math.log1p(request.names),
        float(leads and not specific and request.wants_specific),
        *(_reading(statement, least_probability, request, leads) if request.passage else _CLOSED_BOOK),
    ]


def _key_words(words: list[Claim]) -> tuple[float, float, float]:
    """The key words are the names and numbers, if there are any. Short ones are more often guesses."""
    logprob = length = 0.0
    for claim in words:
        logprob += claim.logprob
        length += claim.end - claim.start
    return math.exp(words[0].logprob), logprob / len(words), min(length / len(words), _LONGEST_WORD)


def _hesitation(claims: list[Claim]) -> tuple[float, float, float]:
    """A model that knows a rare word finishes it without a pause, and weighs few rivals for it."""
    finishing, fluent, listed = 0.0, 1, 1.0
    for claim in claims:
        opening = claim.opening.logprob
        rest = claim.logprob - opening
        if rest < finishing:
            finishing = rest
        if rest > _FLUENT and claim.tokens > fluent and claim.word.isalpha():
            fluent = claim.tokens
        if opening < 0 and math.exp(opening) < listed and (mass := _two_likeliest(claim.opening)) < listed:
            listed = mass
    return math.exp(max(finishing, LEAST_LOGPROB)), math.sqrt(fluent - 1), 1 - listed


def _two_likeliest(token: Token) -> float:
    """The mass of the token and its strongest rival, which any two or more alternatives reveal."""
    own, rival, met_own = token.logprob, -math.inf, False
    for alternative in token.alternatives:
        if alternative.logprob == own and not met_own:
            met_own = True
        elif rival < alternative.logprob <= 0:
            rival = alternative.logprob
    p = math.exp(own)
    if rival == -math.inf:
        return p + min(p / 2, (1 - p) / 2.5)  # What the rival typically has.
    return min(1.0, p + math.exp(rival))


def _reading(statement: Statement, least: float, request: Request, leads: bool) -> tuple[float, ...]:
    """A copied word looks certain, so what counts is whether it was copied from the right place.

    The anchors that mark that place are the question's words, or else the statement's other words.
    """
    words = [claim.word for claim in statement.claims]
    anchors = request.topic if leads and request.topic else words[1:] or words
    anchors = stems(islice(anchors, _MOST_ANCHORS))
    if not request.passage or not request.passage.is_about(anchors):
        return _CLOSED_BOOK
    if statement.echo:
        return 1.0, least, 1.0, 0.0, 0.0, 0.0
    found = request.passage.share_of(stems(words[:_MOST_ANCHORS]))
    return 1.0, least, 0.0, found, *request.passage.closeness(stems(words[:2]), anchors)
