"""Finds the one sentence of a message that may be paraphrased."""

import re
from typing import NamedTuple

from ..english import QUESTION_WORDS
from ..text import WORD, Range, sentences
from .protect import is_about_wording, is_english, literal_ranges, mask

MIN_WORDS = 3
MAX_CHARACTERS = 400
EDGE = 3
"""A question further than this many sentences from both ends belongs to a pasted document."""

QUESTION_WORD = re.compile(rf"\b(?:{'|'.join(sorted(QUESTION_WORDS))})\b", re.IGNORECASE)
YES_OR_NO = re.compile(
    r"(?:is|are|was|were|do|does|did|has|have|had|can|could|will|would|should)(?:n['’]t)?\b", re.IGNORECASE
)
_REQUEST = re.compile(r"(?:please )?(?:name|tell me|explain|identify)\b", re.IGNORECASE)
_SUMMARY = re.compile(r"\bsummari[sz]e\b", re.IGNORECASE)
_LABEL = re.compile(r"(?:q|question|query): +", re.IGNORECASE)


class Question(NamedTuple):
    before: str
    text: str
    after: str

    def reworded(self, wording: str) -> str:
        """The whole message."""
        return self.before + wording + self.after


def find_question(message: str) -> Question | None:
    prose = mask(message, literal_ranges(message))
    if is_about_wording(prose):
        return None
    for start, end in _places(prose):
        if label := _LABEL.match(prose, start, end):
            start = label.end()
        text = message[start:end]
        if _asks(prose[start:end], alone=text == message.strip()) and "\n" not in text:
            return Question(message[:start], text, message[end:])
    return None


def whole_as_question(message: str) -> Question | None:
    """A one-line message that asks something, though none of its sentences may be paraphrased."""
    text = message.strip()
    if len(text) > MAX_CHARACTERS or "\n" in text or not is_english(text) or is_about_wording(text):
        return None
    asks = text.rstrip("\"'”’").endswith("?") or QUESTION_WORD.search(text)
    return Question(*message.partition(text)) if asks else None


def _places(prose: str) -> list[Range]:
    """Where people put their question: at the end, or else at the start."""
    ranges = sentences(prose)
    if not ranges:
        return []
    # What follows an opening such as "Summarise this:" is the document, up to the last blank line.
    if prose[ranges[0][1] - 1] == ":" or _SUMMARY.search(prose, *ranges[0]):
        last_paragraph = prose.rstrip().replace("\r", "\n").rfind("\n\n")
        return [span for span in ranges[:1:-1][:EDGE] if span[0] > last_paragraph > ranges[1][0]]
    return [*ranges[::-1][:EDGE], ranges[0]]


def _asks(sentence: str, alone: bool) -> bool:
    if len(sentence) > MAX_CHARACTERS or len(WORD.findall(sentence)) < MIN_WORDS:
        return False
    if ": " in sentence or not is_english(sentence):
        return False
    if sentence.endswith("?"):
        return bool(QUESTION_WORD.search(sentence) or YES_OR_NO.match(sentence))
    return alone and bool(QUESTION_WORD.match(sentence) or _REQUEST.match(sentence))
