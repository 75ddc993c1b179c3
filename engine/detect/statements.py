"""Reads a growing answer into statements: the sentences that have something to check."""

from collections import deque
from typing import Literal

from msgspec import Struct

from ..answer import Answer
from ..prompt import Prompt
from ..text import sentence_ends
from .asides import opens_with_refusal
from .claims import Claim, ClaimFinder
from .features import Probabilities
from .intent import Intent, read_intent
from .request import Request
from .segments import after_markup, inline_reasoning_end, is_json, json_values

_ECHO_LENGTH = 400


class Statement(Struct, gc=False):
    start: int
    end: int
    claims: list[Claim]
    echo: bool = False
    """It only repeats the question, and `claims` holds the repeated words."""


class StatementReader:
    def __init__(self, prompt: Prompt, *, check_all: bool = False) -> None:
        self.request = Request(prompt)
        self.probabilities = Probabilities()
        self._finder = ClaimFinder(self.request, self.probabilities)
        self._structured = prompt.structured
        self._check_all = check_all
        self._intent = Intent.FACTUAL if check_all else read_intent(self.request)
        if self._intent is Intent.FREE and prompt.structured:
            self._intent = Intent.UNSURE  # A request for JSON reads much like one for code.
        self._opening: int | None = None
        """Where the answer proper begins."""
        self._position = 0
        self._ends: deque[int] = deque()
        self._found = False

    def excuse(self, answer: Answer) -> Literal["refusal", "not_factual"]:
        """Why the whole answer gave no statement."""
        refused = self._finder.refused if self._intent is Intent.FACTUAL else opens_with_refusal(answer.text)
        return "refusal" if refused else "not_factual"

    def up_to(self, answer: Answer, end: int) -> list[Statement]:
        """The statements that earlier calls did not give. JSON is only read once it is whole."""
        if not self._open(answer) or is_json(answer.text, self._opening or 0, self._structured):
            return []
        return self._statements(answer, self._sentences(answer.text, end))

    def rest(self, answer: Answer) -> list[Statement]:
        text = answer.text
        self._open(answer)
        opening = self._opening or 0
        if is_json(text, opening, self._structured):
            ranges = json_values(text, opening)
        else:
            ranges = self._sentences(text, len(text))
            ranges.append((after_markup(text, self._position, len(text)), len(text)))
        return self._statements(answer, ranges) or self._echo(answer, opening)

    def _open(self, answer: Answer) -> bool:
        self.probabilities.catch_up(answer.tokens)
        if self._opening is None and answer.text.strip():
            self._opening = inline_reasoning_end(answer.text)
            if self._opening:
                self._position = self._opening
                self._finder.recall(answer, self._opening)
            elif answer.reasoning:
                self._finder.recall(answer.reasoning, len(answer.reasoning.text))
        return self._opening is not None

    def _sentences(self, text: str, end: int) -> list[tuple[int, int]]:
        if not self._ends or self._ends[-1] < end:
            self._ends += sentence_ends(text, self._ends[-1] if self._ends else self._position)
        ranges = []
        while self._ends and self._ends[0] <= end:
            stop = self._ends.popleft()
            ranges.append((after_markup(text, self._position, stop), stop))
            self._position = stop
        return ranges

    def _statements(self, answer: Answer, ranges: list[tuple[int, int]]) -> list[Statement]:
        statements = [
            Statement(start, end, claims)
            for start, end in ranges
            if start < end
            and self._intent.covers(answer.text, start, end)
            and (claims := self._finder.new_claims(answer, start, end))
        ]
        self._found = self._found or bool(statements)
        return statements

    def _echo(self, answer: Answer, start: int) -> list[Statement]:
        """An answer that adds no word to a factual question is still an answer, and usually a wrong one."""
        if (
            self._found
            or self._intent is not Intent.FACTUAL
            or (self._finder.chatted and not self._check_all)
        ):
            return []
        end = min(len(answer.text), start + _ECHO_LENGTH)
        words = self._finder.any_words(answer, start, end)
        return [Statement(start, end, words, echo=not (words and self.request.can_be_restated))]
