"""Other wordings of a question: paraphrases that a model writes, and restatements that hold it whole."""

import asyncio
from itertools import chain

from ..answer import Answer
from ..errors import BackendError
from ..prompt import Message, Prompt
from ..stages import Model
from .message import is_english
from .report import Candidate

TEMPERATURE = 0.7
INSTRUCTION = "Rewrite the question in other words. Keep its language and every detail. Never answer it."
EXAMPLES = {
    "In 1954, who first ran a mile in under 4 minutes?": (
        "Which runner broke 4 minutes for the mile first, in 1954?"
    ),
    "Quel fleuve traverse Lyon ?": "Comment s'appelle le fleuve qui passe par Lyon ?",
    "A cygnet is the young of which bird?": "Which bird's babies are called cygnets?",
}
"""Few-shot examples. Without them, a small model copies the question or answers it."""


async def paraphrase(model: Model, question: str, count: int) -> tuple[str, ...]:
    """Have the model write `count` paraphrases, in one call if it can.

    One that hits the token limit is returned empty, since a real paraphrase is about as long as its source.
    """
    messages = [Message("system", INSTRUCTION)]
    for example, rewrite in EXAMPLES.items():
        messages += [Message("user", f"Rewrite: {example}"), Message("assistant", rewrite)]
    # The question comes last, so that the backend's prefix cache serves all the rest.
    prompt = Prompt((*messages, Message("user", f"Rewrite: {question}")))

    async def sample(n: int) -> list[Answer]:
        longest = 20 + len(question.encode(errors="replace")) // 3
        return (
            await model.sample(prompt, n=n, temperature=TEMPERATURE, max_tokens=longest, stop=["\n"])
        ).answers

    try:
        answers = await sample(count)
    except BackendError as error:
        if error.status != 400 or count == 1:
            raise
        answers = []
    # Some servers refuse to give several samples of one call, and some give one.
    more = await asyncio.gather(*(sample(1) for _ in range(count - len(answers))))
    return tuple("" if each.truncated else each.text.strip() for each in chain(answers, *more))


FRAMES = (
    "Someone asked me this: {0} What is the right answer?",
    "Here is a factual question. {0}",
    "{0} Read the question again: {0}",
)
"""Templates that restate a question, the best first. A small model often echoes the last."""
WORDLESS_FRAMES = ("{0}\n\n{0}", "> {0}")
"""Templates for other languages, where English words around the question would draw an answer in English."""


def restate(question: str, count: int) -> list[Candidate]:
    """Up to `count` restatements, which hold the question unchanged.

    They need no model and no gate, so any question can be asked again.
    """
    frames = FRAMES if is_english(question) else WORDLESS_FRAMES
    return [Candidate(text=frame.format(question), restated=True) for frame in frames[:count]]
