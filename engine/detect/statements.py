"""Reads an answer's claims into words, each with the probability that the model gave it."""

import math
import re
from bisect import bisect_left, bisect_right
from itertools import islice

from msgspec import Struct

from ..answer import AlignedText, Answer, Token
from ..claims import Claim, ClaimReader, find_question, is_factual
from ..claims.kinds import request_kind
from ..prompt import Prompt
from ..text import WORD, fold, function_words, language_of, words
from ..verdict import Features, is_in_call
from .probabilities import LEAST_LOGPROB, Probabilities
from .request import Request

_LEAD_UP = 12
_LONGEST_ECHO = 400
_LONGEST_VALUE = 80
_LABEL = re.compile(r"[*_]*+[^\W\d_]++(?: [^\W\d_]++){0,2}(?: \d{1,2})?[*_]*+[:：][*_]*+\s*+(?=\S)")
_ITEM_MARK = re.compile(r"\s*+(?:[-*•]|\d++[.)]) [\s*_]*+")
_WITHIN_NAME = re.compile(r"[ '’.,:/@_–-]?|[.,] | [a-z]{1,3} ")
_FREE_TEXT = re.compile(r"[\n;=(){}|]|(?<!\S)[a-z]{4,}+ | [a-z]{4,}+(?!\S)|[a-z]/[A-Za-z]")
_IDENTIFIER = re.compile(r"\S*?\d{3}\S*+")
_CHOICE = re.compile(r"\b(?:or|oder|ou|o|или)\b|还是|それとも")
_ANYTHING = re.compile(r"\S+|")
_UNKNOWN = Token("", math.log(0.5))
"""Stands in for a word that the backend gave no entry for."""


class Word(Struct, gc=False):
    """A word of an answer, with the logprob of the tokens that wrote it."""

    start: int
    end: int
    text: str
    """In lower case."""
    specific: bool
    """A name or a number."""
    logprob: float
    """The sum over all of the word's tokens."""
    opening: Token
    """The word's first token, where the model chose between it and its rivals."""
    position: int
    """The index of that token in the answer."""
    tokens: int
    finishing: float = 0.0
    """The logprob of its tokens after the first. It is near zero if the model knows the word."""
    lead_up: list[Token] | None = None
    """If it was copied from the reasoning: the tokens there up to its end, which `position` then indexes."""


class Phrase(Struct, gc=False):
    """A name or a number, of one word or several."""

    start: int
    end: int
    logprob: float


class Statement(Struct, gc=False):
    """One claim of an answer, as the words that the detector scores."""

    source: AlignedText
    """The answer, or one of its calls."""
    start: int
    end: int
    words: list[Word]
    """The content words that are neither in the question nor earlier in the answer."""
    repeated: list[re.Match[str]] = []
    """The content words that came earlier in the answer."""
    has_label: bool = False
    """It opens with a few words and a colon, such as "Answer:". Only a list item has them among `words`."""
    path: str | None = None
    echo: bool = False
    """It only repeats the question, and `words` holds the repeated words."""

    def phrases(self) -> list[Phrase]:
        """Neighbouring names and numbers join, as in "Rio de Janeiro" and "4 July 1776"."""
        found: list[Phrase] = []
        last = None
        for word in self.words:
            if not word.specific:
                continue
            if last and _WITHIN_NAME.fullmatch(self.source.text, last.end, word.start):
                last.end, last.logprob = word.end, last.logprob + word.logprob
            else:
                found.append(last := Phrase(word.start, word.end, word.logprob))
        return found


class StatementReader:
    """Reads one answer, which may grow. A word is new only where it first appears."""

    def __init__(self, prompt: Prompt, *, check_all: bool = False, strict: bool = False) -> None:
        self.request = Request(prompt)
        self.probabilities = Probabilities()
        self.first: dict[str, Word] = {}
        """Each word, as it was first written."""
        self.unread = False
        """A call holds an identifier that is not in the conversation, and has no usable logprobs."""
        self._claims = ClaimReader(prompt)
        self._check_all = check_all
        self._factual = check_all or is_factual(prompt, strict)
        self._skipped = function_words()
        self._reasoning: AlignedText | None = None
        self._thought: dict[str, tuple[int, int]] = {}
        self._earliest: Claim | None = None
        self._arguments: list[Token] = []

    @property
    def abstained(self) -> bool:
        return self._claims.abstained

    def read(self, answer: Answer, end: int | None = None) -> list[Statement]:
        """The statements that earlier calls did not give. Without `end` the answer is whole."""
        self.probabilities.catch_up(answer.tokens)
        if answer.reasoning and answer.reasoning.tokens and not self._reasoning:
            self._note_reasoning(answer.reasoning)
        if not (self._factual or answer.calls or (end is None and len(answer.text) <= _LONGEST_ECHO)):
            return []
        statements = []
        for claim in self._claims.read(answer, end):
            if is_in_call(claim.path):
                statements += self._argument(answer, claim)
            elif self._factual:
                statement = self._statement(answer, claim)
                if not answer.calls_tool or _names_something(statement):
                    self._earliest = self._earliest or claim
                    if statement.words or statement.repeated or (statement.has_label and self.first):
                        statements.append(statement)
        # An answer that was cut off while it restated the question has said nothing yet.
        if end is None and not (statements or self.first or answer.calls_tool or answer.truncated):
            return self._echo(answer)
        return statements

    def features(self, answer: Answer, end: int | None) -> Features:
        """The four features of the text so far or, if the text has no claim, of the tool calls' arguments."""
        if self._earliest is None and self._arguments:
            return Probabilities(self._arguments).features()
        if end is None:
            return self.probabilities.features()
        return self.probabilities.features_up_to(answer.token_range(0, end)[1])

    def word(self, source: AlignedText, match: re.Match[str], text: str, specific: bool) -> Word:
        """Build the `Word` for a match in `source`, from the tokens that wrote it."""
        start, end = match.span()
        first, last = bisect_right(source.ends, start), bisect_left(source.starts, end)
        if first >= last:
            return Word(start, end, text, specific, _UNKNOWN.logprob, _UNKNOWN, 0, 1)
        opening = source.tokens[first]
        rest = 0.0 if last - first == 1 else sum([t.logprob for t in source.tokens[first + 1 : last]])
        logprob = opening.logprob + rest
        logprob = LEAST_LOGPROB if logprob < LEAST_LOGPROB else logprob if logprob < 0 else 0.0
        word = Word(start, end, text, specific, logprob, opening, first, last - first, min(rest, 0.0))
        if text in self._thought:
            self._recall(word)
        return word

    def _note_reasoning(self, reasoning: AlignedText) -> None:
        """Note where each word first occurs in the reasoning. A word copied from there looks certain."""
        self._reasoning = reasoning
        found = list(WORD.finditer(reasoning.text))
        self._thought = {fold(match[0]): match.span() for match in reversed(found)}

    def _recall(self, word: Word) -> None:
        """Give a word the logprob that it had in the reasoning, if that is lower."""
        assert self._reasoning
        first, last = self._reasoning.token_range(*self._thought[word.text])
        lead_up = self._reasoning.tokens[max(0, first - _LEAD_UP) : last]
        logprob = max(sum(token.logprob for token in self._reasoning.tokens[first:last]), LEAST_LOGPROB)
        if logprob < word.logprob and all(token.logprob <= 0 for token in lead_up):
            word.position = len(lead_up) - (last - first)
            word.logprob, word.opening, word.lead_up = logprob, lead_up[word.position], lead_up

    def _statement(self, answer: Answer, claim: Claim) -> Statement:
        text, start = answer.text, claim.start
        statement = Statement(answer, start, claim.end, [], [], path=claim.path)
        if ":" in claim.said[:48] and (label := _LABEL.match(text, start, claim.end)):
            statement.has_label = True
            # The label of a list item is often the very thing that was asked for.
            if not _ITEM_MARK.fullmatch(text, text.rfind("\n", 0, start) + 1, start):
                start = label.end()
        matches = WORD.finditer(text, start, claim.end)
        if claim.silent:
            matches = (m for m in matches if not any(low <= m.start() < high for low, high in claim.silent))
        asked, first, skipped = self.request.asked, self.first, self._skipped
        for match in matches:
            written = match[0]
            if written in skipped or (word := fold(written)) in asked:
                continue
            if word in first:
                statement.repeated.append(match)
                continue
            if written.islower() or word == written:
                if not (specific := word[0].isdigit()) and self.request.has_form_of(word):
                    continue
            elif (
                word in skipped
                and (match.start() - start < 2 or word == "i")
                and (len(word) < 2 or not written.isupper())
            ) or (word.endswith("'s") and word[:-2] in asked):
                continue
            else:
                specific = True
            first[word] = new = self.word(answer, match, word, specific)
            statement.words.append(new)
        return statement

    def _argument(self, answer: Answer, claim: Claim) -> list[Statement]:
        """The statement for a call's argument, if it is a name or a number that the conversation lacks."""
        assert claim.path
        call, value = answer.calls[int(claim.path.split("/")[1])], claim.said
        is_specific = (
            value != value.lower() or "@" in value or any(map(str.isdigit, value)) or not value.isascii()
        )
        if not is_specific or len(value) > _LONGEST_VALUE or _FREE_TEXT.search(value):
            return []
        if self.request.conversation.holds(value):
            return []
        tokens = call.tokens[slice(*call.token_range(claim.start, claim.end))]
        if not Probabilities(tokens).usable:
            self.unread = self.unread or _IDENTIFIER.fullmatch(value) is not None
            return []
        self._arguments += tokens
        found = [
            self.word(call, m, fold(m[0]), True) for m in WORD.finditer(call.text, claim.start, claim.end)
        ]
        return [Statement(call, claim.start, claim.end, found, path=claim.path)] if found else []

    def _echo(self, answer: Answer) -> list[Statement]:
        """The statement for an answer that adds no word to a factual question.

        Such an answer is usually wrong, so it is still scored.
        """
        claim = self._earliest
        if claim is None and not self._check_all:
            return []
        start, end = (claim.start, claim.end) if claim else (0, min(len(answer.text), _LONGEST_ECHO))
        # A function word of one language, such as "war" or "sea", is an answer in another.
        skipped = function_words(language_of(self.request.text) or "en")
        every = [
            self.word(answer, m, fold(m[0]), m[0] != m[0].lower())
            for m in WORD.finditer(answer.text, start, end)
        ]
        content = [word for word in every if word.text not in skipped]
        request = self.request
        new = [w for w in content if not (w.text in request.asked or request.has_form_of(w.text))]
        symbols = islice(_ANYTHING.finditer(answer.text, start), 1)
        found = new or content or every or [self.word(answer, match, "", False) for match in symbols]
        echo = bool(content) and not new and self._is_open_question(content, claim)
        return [Statement(answer, start, end, found, path=claim and claim.path, echo=echo)]

    def _is_open_question(self, said: list[Word], claim: Claim | None) -> bool:
        """Whether the question needs new words in its answer.

        A choice, a yes-or-no question and a task about given words do not.
        """
        request = self.request
        if request.lists_options or (claim and claim.path) or _CHOICE.search(request.text):
            return False
        question = request.text[slice(*find_question(request.text) or (0, 0))]
        return bool(question) and said[0].text in words(request.text) and request_kind(question) != "polar"


def _names_something(statement: Statement) -> bool:
    """Whether a statement has a name or a number after its first word, which is capitalised in any case.

    Without one, text beside a tool call only announces the call.
    """
    return any(word.specific and word.start > statement.start for word in statement.words)
