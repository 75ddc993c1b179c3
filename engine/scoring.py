"""The protocol of a detector, which scores an answer from its token probabilities."""

from typing import ClassVar, Protocol

from .answer import Answer
from .calibration import Calibration
from .findings import Detection
from .prompt import Prompt


class Scoring(Protocol):
    """The scoring of one answer, which may grow between calls. No call repeats earlier work."""

    ONLY_RISES: ClassVar[bool]

    def so_far(self, answer: Answer, end: int) -> Detection:
        """The score and threshold of `answer.text[:end]`, which stops at a sentence end."""
        ...

    def finish(self, answer: Answer) -> Detection:
        """The same result, whether or not `so_far` was called on the way."""
        ...


class Detector(Protocol):
    """A classifier that scores an answer from its token probabilities."""

    @property
    def name(self) -> str: ...

    @property
    def threshold(self) -> float:
        """The default threshold, for a detection that has none of its own."""
        ...

    @property
    def alternatives(self) -> int:
        """How many alternatives to ask the backend for at each token."""
        ...

    @property
    def calibration(self) -> Calibration | None: ...

    def fitted_on(self, model: str) -> bool: ...

    def suits(self, model: str) -> bool: ...

    def read(self, prompt: Prompt, strict: bool = False) -> Scoring: ...
