"""Other layouts of a long prompt, whose middle a model tends to miss. They only add to the client's words."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import structs

from ..prompt import Origin, Passage, Prompt
from ..verify.chunks import layout_of
from ..verify.quoting import as_data, passages_on
from .message import SplitMessage
from .report import Candidate

LONG = 2000
"""The fewest characters of passages that make a prompt long."""
SHORT = 400
"""Up to this many characters beside a question, such as a label or a format, belong with it."""

PASSAGE_BESIDE = "passage_beside_the_question"
QUESTION_AROUND = "question_before_and_after"


class Rearranged(NamedTuple):
    candidate: Candidate
    """Its text shows what stands beside the question."""
    message: str
    """The whole final message."""


def layouts(prompt: Prompt, trusted: Collection[Origin], question: SplitMessage) -> list[Rearranged]:
    """The layouts that suit a prompt, the cheapest first. A short prompt has none."""
    found = (_passage_beside(prompt, trusted, question), _question_around(prompt, question))
    return [each for each in found if each]


def _passage_beside(prompt: Prompt, trusted: Collection[Origin], question: SplitMessage) -> Rearranged | None:
    """The message with its best passage repeated right before the question.

    The passage is copied and not moved, so that the prefix cache and citations by position still hold. Of
    earlier messages only those with chunks count: the others are instructions or chat.
    """
    *earlier, last = prompt.messages
    messages = (*(each for each in earlier if each.role != "assistant" and layout_of(each.text).blocks), last)
    if sum(len(each.text) for each in (*messages, *prompt.documents)) < LONG:
        return None
    passages = passages_on(
        [question.text], structs.replace(prompt, messages=messages), trusted, question.text
    )
    if not passages:
        return None
    added = _as_repeated(passages[0], last.text) + "\n\n"
    candidate = Candidate(text=added + question.text, kind=PASSAGE_BESIDE, restated=True)
    if len(question.after) > SHORT:
        return Rearranged(candidate, f"{question.reworded(question.text)}\n\n{candidate.text}")
    above, line_break, lead = question.before.rpartition("\n")
    before = above + line_break + added + lead if len(lead) <= SHORT else f"{question.before}\n\n{added}"
    return Rearranged(candidate, before + question.text + question.after)


def _as_repeated(passage: Passage, message: str) -> str:
    """Plain prose of the user's own message as it stands, and anything else as quoted data.

    A tool's text must not become the user's, and a part of a fence or a tag must not swallow the question.
    """
    is_plain = passage.text in message and not any(mark in passage.text for mark in ("<", "```", "~~~"))
    return passage.text if is_plain else as_data(passage.text)


def _question_around(prompt: Prompt, question: SplitMessage) -> Rearranged | None:
    """A long message with its question both before and after the passages."""
    message = question.reworded(question.text)
    # A paragraph more at the start would shift the text against the message's images.
    if len(message) < LONG or prompt.messages[-1].attachments:
        return None
    candidate = Candidate(text=f"{question.text} … {question.text}", kind=QUESTION_AROUND, restated=True)
    is_first = len(question.after) > len(question.before)
    return Rearranged(
        candidate, "\n\n".join([message, question.text] if is_first else [question.text, message])
    )
