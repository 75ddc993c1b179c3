"""Asks a question again letter for letter, inside other words.

No model writes these and no gate has to judge them, so even a question with no faithful paraphrase gets a
second chance.
"""

from .report import Candidate

FRAMES = (
    "Someone asked me this: {0} What is the right answer?",
    "Here is a factual question. {0}",
    "{0} Read the question again: {0}",
)


def restate(question: str, count: int) -> list[Candidate]:
    return [Candidate(text=frame.format(question), restated=True) for frame in FRAMES[:count]]
