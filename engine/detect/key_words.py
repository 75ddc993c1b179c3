"""The default detector's seven inputs: an answer's mean logprob, and the logprobs of its key words.

A less probable word never lowers a value.
"""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, get_args

from ..answer import Answer
from ..odds import as_score
from ..prompt import Prompt
from ..text import fold, function_words
from .probabilities import LEAST_LOGPROB
from .reading import Fitted, Reading, Rows
from .statements import Statement, Word

Kind = Literal["choice", "phrase", "sentence", "steps", "prose"]
GROUPS = tuple(f"{kind}, {how}" for kind in get_args(Kind) for how in ("greedy", "sampled"))
"""Each group of answers has its own threshold."""

_DOUBTS = ("mean logprob", "key word probability", "key word surprisal", "conclusion")

MOST_SURPRISAL = 5.0
"""The cap on a word's surprisal, in nats. A less likely word is no more of a guess."""
_CERTAIN = 0.003
"""A logprob closer to zero than this is rounding noise."""
_PHRASE_WORDS = 6
_PROSE_STATEMENTS = 3
_LONGEST_WORD = 12
_LISTED = re.compile(r"[\s*_#]*+(?:\d|[^\W\d]++ \d)|\s*+[-*•] ")
_FOLLOWING = re.compile(r" ?(,|\w{1,12}+)")
_GREEDY = 0.3
"""Below this temperature the likeliest token is nearly always chosen."""


class KeyWordReading(Reading):
    """Scores an answer as a whole, by its mean logprob and the logprobs of its key words.

    Key words are the names and numbers of a short answer, of the conclusion of a step-by-step answer, or of
    JSON data. A row ends with the index of the answer's group, which the classifier does not weigh.
    """

    NAMES = (*_DOUBTS, "key word length", "echo", "steps")
    SIGNS = dict.fromkeys(_DOUBTS, 1)
    UNWEIGHED = 1
    ONLY_RISES = False

    def __init__(
        self, detector: Fitted, prompt: Prompt, *, check_all: bool = False, strict: bool = False
    ) -> None:
        super().__init__(detector, prompt, check_all=check_all, strict=strict)
        # A client that sets no temperature gets 1.
        self._sampled = prompt.temperature is None or prompt.temperature >= _GREEDY
        self._names, self._words = KeyWords(), KeyWords()
        self._read = 0
        self._is_data = False

    @staticmethod
    def group(row: Sequence[float]) -> str:
        return GROUPS[int(row[-1])]

    def _judge(self, answer: Answer, end: int | None) -> tuple[float, Rows]:
        for statement in self._statements[self._read :]:
            self._names.add(_names(statement) if self._read else self._leading_names(statement))
            self._words.add(statement.words)
            self._is_data = self._is_data or statement.path is not None
            self._read += 1
        row = self._row(answer, end)
        return as_score(self._detector.classifier.logit(row)), [row]

    def _row(self, answer: Answer, end: int | None) -> list[float]:
        # The last words of an answer that was cut off are no conclusion, however much they look like one.
        kind = self._kind(answer, is_finished=end is None and not answer.truncated)
        key, last = self._key_words(kind), self._statements[-1]
        # A long answer nearly always has one unlikely name, so prose is scored by its typical one.
        surprisal = key.root_mean_square if kind == "prose" else -key.least
        # The other tokens mislead in prose, whose wording is free, in data, where a grammar forces them, and
        # after reasoning, from which they are copied.
        only_key_words = kind == "prose" or self._is_data or (answer.reasoning and answer.reasoning.tokens)
        mean = key.mean if only_key_words else self._mean_logprob(answer, end)
        return [
            log_doubt(mean),
            -math.expm1(-surprisal),
            min(surprisal, MOST_SURPRISAL),
            log_doubt(self._logprob_of(answer, last)) if kind == "steps" else 0.0,
            key.mean_length,
            float(last.echo),
            float(kind == "steps"),
            GROUPS.index(f"{kind}, {'sampled' if self._sampled else 'greedy'}"),
        ]

    def _kind(self, answer: Answer, is_finished: bool) -> Kind:
        if self._is_data:
            return "sentence"
        last = self._statements[-1]
        if self._read == 1:
            if answer.text.count(" ", last.start, last.end) >= _PHRASE_WORDS:
                return "sentence"
            return "choice" if self._reader.request.lists_options else "phrase"
        if is_finished and self._concludes(last):
            return "steps"
        return "prose" if self._read >= _PROSE_STATEMENTS else "sentence"

    def _concludes(self, last: Statement) -> bool:
        """Whether the last statement is a conclusion.

        It is if it names nothing that the steps did not, or if a label such as "Answer:" sets it apart.
        """
        adds_little = len(last.repeated) > len(last.words) and not _names(last)
        if last.has_label:
            before = self._statements[-2]
            return adds_little or not before.has_label or (_is_listed(before) and not _is_listed(last))
        return adds_little and self._read >= _PROSE_STATEMENTS

    def _key_words(self, kind: Kind) -> "KeyWords":
        """The names and numbers that score the answer, or its other new words if it has none.

        A repeated word looks certain, so a conclusion's words count where they first occurred.
        """
        if kind != "steps":
            return self._names if self._names.words else self._words
        last, first = self._statements[-1], self._reader.first
        words = [*last.words, *(first[fold(match[0])] for match in last.repeated)]
        return KeyWords([word for word in words if word.specific] or words)

    def _mean_logprob(self, answer: Answer, end: int | None) -> float:
        count = None if end is None else answer.token_range(0, end)[1]
        return fmean(self._reader.probabilities.logprobs[:count] or [0.0])

    def _logprob_of(self, answer: Answer, statement: Statement) -> float:
        first, last = answer.token_range(statement.start, statement.end)
        return sum(self._reader.probabilities.logprobs[first:last])

    def _leading_names(self, lead: Statement) -> list[Word]:
        """The names and numbers of the first statement.

        Its first word may be the answer itself, so it counts unless it only leads up to the answer. Words
        that often open a sentence, as "According" does, are one token even with their capital.
        """
        names = [word for word in lead.words if word.specific]
        if len(names) < 2 or lead.path or names[0].tokens > 1 or names[1].start <= names[0].end + len(", "):
            return names
        following = _FOLLOWING.match(lead.source.text, names[0].end)
        word = following and following[1]
        leads_up = word == "," or (word in function_words() and word not in self._reader.request.asked)
        return _names(lead) if leads_up else names


class KeyWords:
    """Words, with running statistics of their logprobs, so that a growing answer is read once."""

    __slots__ = ("_characters", "_squares", "_sum", "least", "words")

    def __init__(self, words: Sequence[Word] = ()) -> None:
        self.words: list[Word] = []
        self.least = 0.0
        self._sum = 0.0
        self._squares = 0.0
        self._characters = 0
        self.add(words)

    def add(self, words: Sequence[Word]) -> None:
        self.words += words
        for word in words:
            if word.logprob < self.least:
                self.least = word.logprob
            self._sum += word.logprob
            self._squares += word.logprob**2
            self._characters += word.end - word.start

    @property
    def mean(self) -> float:
        return self._sum / max(len(self.words), 1)

    @property
    def root_mean_square(self) -> float:
        return math.sqrt(self._squares / max(len(self.words), 1))

    @property
    def mean_length(self) -> float:
        """In characters. A short key word, such as a number, is more often a guess."""
        return min(self._characters / max(len(self.words), 1), _LONGEST_WORD)


def log_doubt(logprob: float) -> float:
    """Map a logprob to a log scale of doubt, on which a certain token is zero.

    A large model's doubt lies between probabilities of 0.9 and 0.9999, which a linear scale would blur.
    """
    return math.log1p(-max(logprob, LEAST_LOGPROB) / _CERTAIN)


def _is_listed(statement: Statement) -> bool:
    """Whether the statement's line opens with a bullet, a number, or a word and a number."""
    text = statement.source.text
    return _LISTED.match(text, text.rfind("\n", 0, statement.start) + 1) is not None


def _names(statement: Statement) -> list[Word]:
    """A statement's names and numbers. A lone capitalised first word is left out, as any sentence has one."""
    names = [word for word in statement.words if word.specific]
    if statement.path or not names or names[0].start > statement.start or names[0].text[0].isdigit():
        return names
    return names if len(names) > 1 and names[1].start == names[0].end + 1 else names[1:]
