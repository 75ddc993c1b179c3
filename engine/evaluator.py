"""The evaluator that needs no second model."""

from dataclasses import dataclass

from .answer import Answer
from .errors import ComeAgainError
from .stages import Detector, Turn

MAX_ANSWER = 50_000
"""Characters. An answer is never cut, so a longer one would hold the model for minutes."""


@dataclass(frozen=True)
class BackendEvaluator:
    """The served model force-decodes the text."""

    detector: Detector

    def model_name(self, turn: Turn) -> str:
        return turn.model.name

    async def force(self, turn: Turn, text: str) -> Answer:
        check_length(text)
        return await turn.model.force(turn.prompt, text, max(1, self.detector.alternatives))


def check_length(text: str) -> None:
    if len(text) > MAX_ANSWER:
        raise ComeAgainError(f"The answer has {len(text):,} characters. An evaluator reads {MAX_ANSWER:,}.")
