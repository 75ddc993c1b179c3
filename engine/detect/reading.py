"""Scores one answer, whole or as it grows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Protocol

from msgspec.structs import astuple

from ..answer import Answer
from ..findings import Detection
from ..odds import as_score
from ..prompt import Prompt
from ..verdict import Features, Reason, Unchecked
from .classifiers import Linear, Network
from .spans import doubtful_spans
from .statements import Statement, StatementReader

Rows = list[list[float]]

_LEAST_COVERAGE = 0.6
_REPEATS = (
    "The answer repeats the turn before it, so it looks more certain than it is. See that turn's verdict."
)
_UNREAD = (
    "A call holds an identifier that is not in the conversation, and the backend gave no logprobs for it."
)


class Fitted(Protocol):
    """What a `Reading` needs from a fitted detector."""

    @property
    def inputs(self) -> str: ...

    @property
    def classifier(self) -> Linear | Network: ...

    def threshold_for(self, rows: Rows) -> float: ...


class Reading(ABC):
    """The base class for scoring one answer.

    It handles answers with nothing to score, and finds the spans.
    """

    NAMES: ClassVar[tuple[str, ...]]
    """The names of the values in a row that the classifier weighs."""
    UNWEIGHED: ClassVar[int] = 0
    """How many more values end a row. They only choose the threshold."""
    SIGNS: ClassVar[dict[str, int]] = {}
    """The sign that an input's weight must have, so that no fit to a few labels takes doubt for safety."""
    ONLY_RISES: ClassVar[bool] = True
    """Whether an answer that is flagged half way would be flagged whole, so that a stream may stop."""

    def __init__(
        self, detector: Fitted, prompt: Prompt, *, check_all: bool = False, strict: bool = False
    ) -> None:
        self._detector = detector
        self._reader = StatementReader(prompt, check_all=check_all, strict=strict)
        self._statements: list[Statement] = []
        self._covered = self._counted = 0

    @staticmethod
    def group(row: Sequence[float]) -> str:
        """The name of this row's group. Answers of one group share a threshold."""
        return ""

    def so_far(self, answer: Answer, end: int) -> Detection:
        self._statements += self._reader.read(answer, end)
        if not self._statements:
            return Detection(reason="not_factual")
        if fault := self._fault(answer, end):
            return Detection(reason=fault)
        score, rows = self._judge(answer, end)
        return Detection(score=score, threshold=self._detector.threshold_for(rows))

    def finish(self, answer: Answer) -> Detection:
        if answer.refused:
            return Detection(reason="refusal")
        has_text = bool(answer.text) and not answer.text.isspace()
        if not (has_text or answer.calls):
            return Detection(reason="tool_call" if answer.calls_tool else "empty")
        reader, statements = self._reader, self._statements
        statements += reader.read(answer)
        fault = self._fault(answer, len(answer.text)) if has_text else None
        features = reader.probabilities.features() if has_text and not fault else None
        if fault and statements and statements[0].source is answer:
            return Detection(reason=fault)
        if not statements:
            if reader.unread:
                return Detection(reason="no_logprobs", features=features, note=_UNREAD)
            reason = "tool_call" if answer.calls_tool else "refusal" if reader.abstained else "not_factual"
            return Detection(reason=reason, features=features)
        score, rows = self._judge(answer, None)
        threshold = self._detector.threshold_for(rows)
        found = Detection(
            score=score, threshold=threshold, features=features, inputs=rows, input_set=self._detector.inputs
        )
        if score >= min(threshold, 0.5):
            found.spans = doubtful_spans(self._blamed(score, min(threshold, 0.5)), reader.request.asked)
        if reader.unread:
            found.note, found.unchecked = _UNREAD, [Unchecked("score", "no_logprobs")]
        elif reader.request.follows_up and reader.request.has_heard(
            [w.text for w in statements[0].words if w.specific]
        ):
            found.note = _REPEATS
        return found

    @abstractmethod
    def _judge(self, answer: Answer, end: int | None) -> tuple[float, Rows]:
        """The score and the input rows of the statements so far."""

    def _blamed(self, score: float, least: float) -> list[tuple[list[Statement], float]]:
        """The groups of statements in which to mark spans, each with its score."""
        return [(self._statements, score)]

    def _fault(self, answer: Answer, end: int) -> Reason | None:
        """Why the logprobs of `answer.text[:end]` cannot be used, or None if they can."""
        if not answer.tokens:
            return "bad_logprobs" if answer.end else "no_logprobs"
        self._covered += sum(answer.ends[self._counted :]) - sum(answer.starts[self._counted :])
        self._counted = len(answer.tokens)
        # White space is left out of the count only if needed. A tool call taken out of the text leaves much.
        covers = self._covered >= _LEAST_COVERAGE * end or self._covered >= _LEAST_COVERAGE * sum(
            map(len, answer.text[:end].split())
        )
        return None if covers and self._reader.probabilities.usable else "bad_logprobs"


class FourFeatureReading(Reading):
    """The paper's detector: one score from all the tokens."""

    NAMES = Features.__struct_fields__

    def _judge(self, answer: Answer, end: int | None) -> tuple[float, Rows]:
        row = list(astuple(self._reader.features(answer, end)))
        return as_score(self._detector.classifier.logit(row)), [row]
