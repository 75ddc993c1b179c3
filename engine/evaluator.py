"""Evaluators give token probabilities to text that came without any."""

import asyncio
import json
from dataclasses import dataclass

from .align import align
from .answer import Answer, Call
from .errors import ComeAgainError
from .prompt import Prompt
from .scoring import Detector
from .stages import Evaluator, Job, Turn, Work

MAX_ANSWER = 50_000
"""The most characters that an evaluator reads.

Answers are never cut, and a longer one would occupy the model for minutes.
"""


async def force_answer(evaluator: Evaluator, turn: Turn, text: str, calls: list[Call] | None) -> Answer:
    """Give token probabilities to `text` and its tool calls.

    The calls are shown to the model in Hermes markup.
    """
    if not calls:
        return await evaluator.force(turn, text) if text.strip() else Answer(text)
    objects = (f'{{"name": {json.dumps(call.name)}, "arguments": {call.text}}}' for call in calls)
    written = "\n".join([text, *(f"<tool_call>\n{each}\n</tool_call>" for each in objects)])
    forced = await evaluator.force(turn, written.lstrip())
    answer = align(text, forced.tokens, "", [Call(call.text, name=call.name) for call in calls])
    answer.calls_tool = True
    return answer


@dataclass(frozen=True)
class BackendEvaluator:
    """An evaluator that has the served model force-decode the text."""

    detector: Detector

    def model_name(self, turn: Turn) -> str:
        return turn.model.name

    async def force(self, turn: Turn, text: str) -> Answer:
        check_length(text)
        return await turn.model.force(turn.prompt, text, max(1, self.detector.alternatives))


class ForceDecode(Job[Answer], frozen=True):
    """A job that gives the probability of each token of `text`, as the answer to `prompt`."""

    prompt: Prompt
    text: str
    alternatives: int = 1


@dataclass(frozen=True)
class LocalEvaluator:
    """An evaluator that force-decodes with a local model, within `deadline` seconds."""

    name: str
    detector: Detector
    work: Work
    deadline: float

    def model_name(self, turn: Turn) -> str:
        return self.name

    async def force(self, turn: Turn, text: str) -> Answer:
        check_length(text)
        try:
            async with asyncio.timeout(self.deadline):
                return await self.work(ForceDecode(turn.prompt, text, self.detector.alternatives))
        except TimeoutError:
            raise ComeAgainError(f"The evaluator did not answer in {self.deadline:g} s.") from None


def check_length(text: str) -> None:
    if len(text) > MAX_ANSWER:
        raise ComeAgainError(f"The answer has {len(text):,} characters. An evaluator reads {MAX_ANSWER:,}.")
