"""Other layouts of a long prompt, which repeat its question or the sentences that answer it.

A model tends to miss the middle of a long prompt. A layout only adds to the client's words.
"""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import structs

from ..prompt import Origin, Prompt
from ..verify.chunks import layout_of
from ..verify.quoting import pieces_on, quoted, sentences_on
from .message import SplitMessage
from .report import Candidate

LONG = 2000
"""The fewest characters of passages that make a prompt long."""
SHORT = 400
"""The most characters beside a question that count as part of it, such as "Question:" or a format rule."""
REPEATED = 2
"""How many sentences are repeated, from as many passages. A whole passage helps a small model less."""

PASSAGE_BESIDE = "passage_beside_the_question"
QUESTION_AROUND = "question_before_and_after"


class Rearranged(NamedTuple):
    """A prompt in another layout."""

    candidate: Candidate
    """How the report lists it. Its text is only the question and what was added."""
    message: str
    """The whole final message."""


def layouts(prompt: Prompt, trusted: Collection[Origin], question: SplitMessage) -> list[Rearranged]:
    """The layouts that suit a prompt, the cheapest first. A short prompt has none."""
    found = (_passage_beside(prompt, trusted, question), _question_around(prompt, question))
    return [each for each in found if each]


def _passage_beside(prompt: Prompt, trusted: Collection[Origin], question: SplitMessage) -> Rearranged | None:
    """The message with the sentences that matter most quoted right before the question.

    They are copied and not moved, so that the prefix cache and citations by position still hold. An earlier
    message is searched only if it has chunks, since the others are instructions or chat.
    """
    *earlier, last = prompt.messages
    messages = (*(each for each in earlier if each.role != "assistant" and layout_of(each.text).blocks), last)
    if sum(len(each.text) for each in (*messages, *prompt.documents)) < LONG:
        return None
    searched = structs.replace(prompt, messages=messages)
    passages = pieces_on([question.text], searched, trusted, question.text, REPEATED)
    lines = sentences_on(question.text, passages, REPEATED)
    if not lines:
        return None
    added = quoted(lines) + "\n\n"
    candidate = Candidate(text=added + question.text, kind=PASSAGE_BESIDE, restated=True)
    # Images keep their places by the count of paragraphs, so none may be added before a later paragraph.
    if len(question.after) > SHORT or (last.attachments and "\n\n" in question.after):
        return Rearranged(candidate, f"{question.reworded(question.text)}\n\n{candidate.text}")
    above, line_break, lead = question.before.rpartition("\n")
    before = above + line_break + added + lead if len(lead) <= SHORT else f"{question.before}\n\n{added}"
    return Rearranged(candidate, before + question.text + question.after)


def _question_around(prompt: Prompt, question: SplitMessage) -> Rearranged | None:
    """A long message with its question both before and after the passages."""
    message = question.reworded(question.text)
    # A paragraph more at the start would shift the text against the message's images.
    if len(message) < LONG or prompt.messages[-1].attachments:
        return None
    candidate = Candidate(text=f"{question.text} … {question.text}", kind=QUESTION_AROUND, restated=True)
    if len(question.after) > len(question.before):
        return Rearranged(candidate, f"{message}\n\n{question.text}")
    return Rearranged(candidate, f"{question.text}\n\n{message}")
