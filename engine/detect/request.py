"""Separates what a prompt asks from the text that it supplies."""

import re
from functools import cached_property

from ..prompt import Prompt
from ..text import sentences
from .words import words_of

# A message longer than this may hold a passage, and only this much of each end can hold the request.
_SHORT = 320
_EDGE = 1200
_EARLIER_QUESTIONS = 3
_STEM = 4

_INSTRUCTION = re.compile(
    r"\W*(?:question\b|q:|(?:please |now |(?:can|could|would) you )*(?:answer|check|convert|correct|debug"
    r"|describe|draft|edit|explain|extract|fix|give|identify|improve|list|make|name|paraphrase|polish"
    r"|proofread|refactor|rephrase|reword|rewrite|shorten|simplify|summari[sz]e|tell|translate|turn|write)\b)",
    re.IGNORECASE,
)
_OPTION_LIST = re.compile(r"(?<!\S)\(?[Aa1][).:] .{1,200}?\s\(?[Bb2][).:] ", re.DOTALL)
_EITHER = re.compile(r"(\w+)\W{0,3} or (?:an? |the )?\W?(\w+)")


class Request:
    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self.text, self.has_passage = split_request(prompt.question)
        """The latest message, without any passage in it."""
        self.words = words_of(self.text)
        self.asked = set(self.words)
        """Repeating one of these words claims nothing."""
        self.follows_up = False
        if len(prompt.messages) > 1:
            self._read_history()
        options = self._options()
        self.asked -= options
        self.offers_options = bool(options)

    @cached_property
    def stems(self) -> set[str]:
        return {word[:_STEM] for word in self.asked}

    def is_asked_form(self, word: str) -> bool:
        """Whether `word` looks like another form of an asked word, as "died" of "dies"."""
        return word[:_STEM] in self.stems

    @cached_property
    def supplied(self) -> set[str]:
        """The words of passages, tool results and instructions."""
        if not self.has_passage:
            return set()
        return self._words_by("system", "user", "tool")

    @cached_property
    def said_before(self) -> set[str]:
        return self._words_by("assistant")

    @cached_property
    def earlier(self) -> list[str]:
        """The user's previous requests, latest first."""
        texts = [message.text for message in self._prompt.messages if message.role == "user"]
        return [split_request(text)[0] for text in texts[-2 : -2 - _EARLIER_QUESTIONS : -1]]

    def _read_history(self) -> None:
        for message in self._prompt.messages:
            if message.role == "assistant":
                self.follows_up = True
            elif message.role == "tool" or len(message.text) > _SHORT:
                self.has_passage = True
        if self.follows_up:
            self.asked.update(words_of(" ".join(self.earlier)))

    def _options(self) -> set[str]:
        """Choosing among options is a claim, although its words are in the question."""
        if listed := ("b" in self.asked or "2" in self.asked) and _OPTION_LIST.search(self.text):
            return set(words_of(self.text[listed.start() :]))
        if "or" in self.asked:
            return {word.lower() for pair in _EITHER.findall(self.text) for word in pair}
        return set()

    def _words_by(self, *roles: str) -> set[str]:
        return set(words_of("\n".join(m.text for m in self._prompt.messages if m.role in roles)))


def split_request(message: str) -> tuple[str, bool]:
    """The questions and instructions in a message, and whether they come with a passage."""
    if len(message) <= _SHORT and "\n" not in message:
        return message, False
    if len(message) > 2 * _EDGE:
        message = f"{message[:_EDGE]}\n{message[-_EDGE:]}"
    parts = [message[start:end] for start, end in sentences(message)]
    asking = [part for part in parts if part.endswith("?") or _INSTRUCTION.match(part)] or parts[-1:]
    text = "\n".join(asking)
    if len(message) - len(text) < _SHORT // 4:
        return message, False
    return text, True
