"""The `claims` detector's inputs, in files of format 1: 26 signals for each statement of an answer."""

import math
import re
from typing import ClassVar

from msgspec.structs import astuple

from ...answer import Answer, Token
from ...odds import as_score
from ...prompt import Prompt
from ...text import words as words_in
from ..probabilities import LEAST_LOGPROB, Probabilities
from ..reading import Fitted, Reading, Rows
from ..request import Request
from ..statements import Statement, Word
from .passage import SourceText

_OF_TOKENS = (
    *("mtp", "avgtp", "mdvtp", "mmdvp"),
    "mmdvp after the first token",
    "mean log of the highest probability",
    "mean of the highest probability",
    "lead of a rival over a name or number",
    "lead of rivals over the other tokens",
)
_OF_CLAIMS = (
    "least word probability",
    "certainty of the least word",
    "first word probability",
    "least probability of finishing a word",
    "tokens of the longest fluent word",
    "mass beyond a word and its rival",
)
_OF_KEY_WORDS = (
    "first key phrase probability",
    "probability of the token before it",
    "least key word log-probability",
    "key word length",
)
_OF_REQUEST = ("echo", "names in the question", "no name or number where one was asked for")
_OF_PASSAGE = (
    "from a passage",
    "least word probability, from a passage",
    "echo, from a passage",
    "question beside the claim in the passage",
)

_CAPITAL = re.compile(r" [A-ZÀ-ÞА-Я]")
_ASKS_FOR_NAME = frozenset(
    words_in("who when where year many country city state capital river continent island")
)
_DISCOUNT = 0.7
_FLUENT = -0.1
_HOPELESS = -5.0
_ORDINARY_WORD = 0.5
_NOISY = 0.2
_TYPICAL_TOKEN = 0.7
_LEAST = math.exp(LEAST_LOGPROB)
_LONGEST_WORD = 12
_MOST_NAMES = 8
_CLOSED_BOOK = (0.0,) * len(_OF_PASSAGE)
# An answer that only repeats the question claims nothing, so it is scored as one word of middling logprob.
_NO_CLAIMS = [Word(0, 4, "none", False, -1.0, Token("", -1.0), 0, 1)]


def discount(position: int) -> float:
    """The log-odds taken off a later sentence, since each sentence is another chance of a false alarm."""
    return _DISCOUNT * math.log1p(position)


class ClaimReading(Reading):
    """Scores each statement of an answer, and gives the answer the highest of those scores."""

    NAMES = (*_OF_TOKENS, *_OF_CLAIMS, *_OF_KEY_WORDS, *_OF_REQUEST, *_OF_PASSAGE)
    SIGNS: ClassVar = {
        **dict.fromkeys(("mtp", "avgtp", *_OF_CLAIMS[:4], *_OF_KEY_WORDS[:3]), -1),
        **dict.fromkeys(("mdvtp", "lead of a rival over a name or number"), 1),
    }

    def __init__(
        self, detector: Fitted, prompt: Prompt, *, check_all: bool = False, strict: bool = False
    ) -> None:
        super().__init__(detector, prompt, check_all=check_all, strict=strict)
        self._passage = SourceText(self._reader.request)
        self._rows: Rows = []
        self._scored: list[tuple[list[Statement], float]] = []
        self._read, self._highest = 0, 0.0

    def _judge(self, answer: Answer, end: int | None) -> tuple[float, Rows]:
        for statement in self._statements[self._read :]:
            if statement.words:
                own = statement.source is answer
                probabilities = self._reader.probabilities if own else Probabilities(statement.source.tokens)
                row = _signals(
                    statement, probabilities, self._reader.request, self._passage, leads=not self._rows
                )
                score = as_score(self._detector.classifier.logit(row) - discount(len(self._rows)))
                self._rows.append(row)
                self._scored.append(([statement], score))
                self._highest = max(self._highest, score)
        self._read = len(self._statements)
        return self._highest, self._rows

    def _blamed(self, score: float, least: float) -> list[tuple[list[Statement], float]]:
        return [each for each in self._scored if each[1] >= least]


def _signals(
    statement: Statement, probabilities: Probabilities, request: Request, passage: SourceText, *, leads: bool
) -> list[float]:
    """One row of inputs. The statement that `leads` is the one that answers the question."""
    claims = _NO_CLAIMS if statement.echo else statement.words
    specific = [claim for claim in claims if claim.specific]
    least = math.exp(min([claim.logprob for claim in claims]))
    key = specific or claims
    first, last = statement.source.token_range(statement.start, statement.end)
    if lead_up := key[0].lead_up:
        # The model made up its mind in the reasoning, so that is where its doubt shows.
        probabilities, first, last = Probabilities(lead_up), 0, len(lead_up)
    chosen = [claim.position for claim in specific if claim.lead_up is lead_up]
    return [
        *_of_tokens(probabilities, first, last, chosen),
        least,
        -math.log(1.005 - least),
        math.exp(claims[0].logprob),
        *_hesitation(claims),
        *_of_key_words(key, probabilities),
        float(statement.echo),
        math.log1p(min(len(_CAPITAL.findall(request.text)), _MOST_NAMES)),
        float(leads and not specific and not _ASKS_FOR_NAME.isdisjoint(request.words)),
        *_of_passage(statement, least, passage, leads),
    ]


def _of_tokens(probabilities: Probabilities, first: int, last: int, chosen: list[int]) -> tuple[float, ...]:
    """The signals in `_OF_TOKENS`, for the tokens from `first` to `last`.

    Names and numbers begin at the `chosen` positions. Sampling often passes over the likeliest token, and
    that is a warning sign only at those positions.
    """
    if first >= last:
        first, last = 0, len(probabilities.own)
    four, best = probabilities.features(first, last), probabilities.best[first:last]
    logs = map(math.log, best) if four.mmdvp > _LEAST else (math.log(max(p, _LEAST)) for p in best)
    later = min(best[1:] or best)  # The first token mostly chooses a wording.
    mean = sum(best) / len(best)
    gaps = [probabilities.best[position] - probabilities.own[position] for position in chosen]
    noise = min(max(0.0, mean - four.avgtp - sum(gaps) / len(best)), _NOISY)
    return *astuple(four), later, sum(logs) / len(best), mean, max(gaps, default=0.0), noise


def _hesitation(claims: list[Word]) -> tuple[float, float, float]:
    """The last three signals in `_OF_CLAIMS`, which measure hesitation within words.

    A model that knows a rare word is sure of its later tokens, and gives little probability to rivals.
    """
    finishing, fluent, listed = 0.0, 1, 1.0
    for claim in claims:
        opening = claim.opening.logprob
        rest = claim.logprob - opening
        if rest < finishing:
            finishing = rest
        if _FLUENT < rest <= -_FLUENT and claim.tokens > fluent and claim.text.isalpha():
            fluent = claim.tokens
        if opening < 0 and math.exp(opening) < listed and (mass := _with_rival(claim.opening)) < listed:
            listed = mass
    return math.exp(finishing), math.sqrt(min(fluent, _LONGEST_WORD // 2) - 1), 1 - listed


def _with_rival(token: Token) -> float:
    """The probability of the token plus that of its strongest rival, which any two alternatives reveal."""
    own, rival, met_own = token.logprob, -math.inf, False
    for alternative in token.alternatives:
        if alternative.logprob == own and not met_own:
            met_own = True
        elif rival < alternative.logprob <= 0:
            rival = alternative.logprob
    p = math.exp(own)
    if rival == -math.inf:
        return p + min(p / 2, (1 - p) / 2.5)  # About what a rival usually has.
    return min(1.0, p + math.exp(rival))


def _of_key_words(words: list[Word], probabilities: Probabilities) -> tuple[float, ...]:
    """The signals in `_OF_KEY_WORDS`.

    Key words are the names and numbers, if there are any, and short ones are more often guesses.
    """
    first = words[0]
    least = length = phrase = 0.0
    phrase_end = first.start
    for claim in words:
        length += claim.end - claim.start
        if claim.logprob < least:
            least = claim.logprob
        if claim.start <= phrase_end + 1:
            phrase, phrase_end = phrase + claim.logprob, claim.end
    before = probabilities.own[first.position - 1] if first.position else _TYPICAL_TOKEN
    least = max(least, _HOPELESS) * (1 if first.specific else _ORDINARY_WORD)
    return math.exp(phrase), before, least, min(length / len(words), _LONGEST_WORD)


def _of_passage(statement: Statement, least: float, passage: SourceText, leads: bool) -> tuple[float, ...]:
    closeness = passage.closeness([claim.text for claim in statement.words], leads)
    if closeness is None:
        return _CLOSED_BOOK
    return (1.0, least, 1.0, 0.0) if statement.echo else (1.0, least, 0.0, closeness)
