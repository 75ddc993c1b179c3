"""Separates what a prompt asks from the text that it supplies."""

import re
from functools import cached_property

from ..english import QUESTION_WORDS, word_set
from ..prompt import Prompt
from ..text import sentences
from .passage import Passage
from .words import NO_CLAIM, words_of

# A message longer than this may hold a passage, and only this much of each end can hold the request.
_SHORT = 320
_EDGE = 1200
_SHORTEST_PASSAGE = 80
_EARLIER_REQUESTS = 3
_STEM = 4

_SUMMARY = word_set("summarise summarize summary tldr tl gist extract")
_SOURCE_WORDS = _SUMMARY | word_set("passage context text document excerpt paragraph note")
_SOURCE = re.compile(
    r"\b(?:this|following|(?:on|to|from|in|read) the) "
    r"(?:passage|context|text|document|excerpt|paragraph|note)\b"
    r"(?! of)|^\W*(?:passage|context|text|document):|summari[sz]e|tl;?dr|the gist|^extract",
    re.IGNORECASE,
)
_SPECIFIC = word_set("who when where year many country city state capital river continent island")
_YES_OR_NO = word_set("is are was were do does did can has have will true")
_OPEN_QUESTION = QUESTION_WORDS | {"name"}
_INSTRUCTION = re.compile(
    r"\W*(?:q(?:uestion)?:|tl;?dr|(?:please |now |(?:can|could|would) you )*(?:answer|check|compose|convert"
    r"|correct|create|debug|describe|draft|edit|explain|extract|fix|give|identify|improve|list|make|name"
    r"|paraphrase|polish|proofread|refactor|rephrase|reword|rewrite|shorten|simplify|summari[sz]e|tell"
    r"|translate|turn|write)\b)",
    re.IGNORECASE,
)
_AFTER_COLON = re.compile(r"(?<=:) +")
_NAME = re.compile(r" [A-Z]")
_OPTION_LIST = re.compile(r"(?<!\S)\(?[Aa1][).:] .{1,200}?\s\(?[Bb2][).:] ", re.DOTALL)
_CHOICE = re.compile(r"[,?:;-] ((?:[^,?:;]{1,30}[,;] ){0,3}[^,?:;]{0,30}\bor [^,?:;]{1,30})\W*$")
_EITHER = re.compile(r"\b(\w+ or .*)")


class Request:
    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self.text, self.words, has_passage = split_request(prompt.question)
        """The latest message, without any passage in it."""
        self.asked = set(self.words)
        """Repeating one of these words claims nothing."""
        self.names = len(_NAME.findall(self.text))
        self.wants_specific = not _SPECIFIC.isdisjoint(self.asked)
        self._options = self._find_options()
        self.follows_up = "assistant" in [message.role for message in prompt.messages]
        if self.follows_up:
            self.asked.update(words_of(" ".join(self.earlier)))
        self.asked -= self._options
        self._joined = " ".join(["", *self.asked])
        self.passage = self._find_passage(has_passage)

    @property
    def may_hide_question(self) -> bool:
        """Whether there is a question mark in the middle of a long message, which is not read."""
        return self._prompt.question.find("?", _EDGE // 2, -_EDGE // 2) >= 0

    def has_form_of(self, word: str) -> bool:
        """Whether an asked word starts as `word` does, as "discovers" for "discovered"."""
        return len(word) >= _STEM and f" {word[:_STEM]}" in self._joined

    @property
    def can_be_restated(self) -> bool:
        """Whether an answer with no new word can still be an answer."""
        return not _YES_OR_NO.isdisjoint(self.words[:1]) and _OPEN_QUESTION.isdisjoint(self.words)

    @cached_property
    def topic(self) -> list[str]:
        """The words by which to find the answer in a passage. A summary has none."""
        if not _SUMMARY.isdisjoint(self.words):
            return []
        return [word for word in self.words if len(word) > 1 and word not in NO_CLAIM]

    @cached_property
    def earlier(self) -> list[str]:
        """The user's previous requests, latest first."""
        texts = [message.text for message in self._prompt.messages if message.role == "user"]
        return [split_request(text)[0] for text in texts[-2 : -2 - _EARLIER_REQUESTS : -1]]

    def has_heard(self, words: list[str]) -> bool:
        """Whether the assistant's last turn held all of these words."""
        said = [message.text for message in self._prompt.messages if message.role == "assistant"]
        return bool(words and said) and set(words_of(said[-1])).issuperset(words)

    def _find_options(self) -> set[str]:
        """Choosing among options is a claim, although its words are in the question."""
        if listed := ("b" in self.asked or "2" in self.asked) and _OPTION_LIST.search(self.text):
            return set(words_of(self.text[listed.start() :]))
        if "or" not in self.words[-5:]:
            return set()
        ending = self.text[-_SHORT:]
        choice = (_EITHER if _OPEN_QUESTION.isdisjoint(self.words) else _CHOICE).search(ending)
        options = set(words_of(choice[1])) if choice else set()
        return options if _OPEN_QUESTION.isdisjoint(options) else set()

    def _find_passage(self, in_question: bool) -> Passage | None:
        texts = [
            message.text
            for message in self._prompt.messages
            if message.role == "tool" or (len(message.text) > _SHORT and message.role != "assistant")
        ]
        if in_question:
            question = self._prompt.question
            texts = [text for text in texts if text is not question]
            texts.append(_without(question, self.text))
        return Passage("\n".join(texts)) if texts else None


def split_request(message: str) -> tuple[str, list[str], bool]:
    """The questions and instructions in a message, their words, and whether a passage comes with them."""
    short = len(message) <= _SHORT
    words = words_of(message) if short else []
    names_source = not _SOURCE_WORDS.isdisjoint(words) and bool(_SOURCE.search(message))
    if short and not names_source and "\n" not in message:
        return message, words, False
    if len(message) > 2 * _EDGE:
        message = f"{message[:_EDGE]}\n{message[-_EDGE:]}"
    parts = [part for start, end in sentences(message) for part in _AFTER_COLON.split(message[start:end])]
    asking = [part for part in parts if part.endswith("?") or _INSTRUCTION.match(part)] or parts[-1:]
    text = "\n".join(asking)
    if len(message) - len(text) < _SHORTEST_PASSAGE // (4 if names_source else 1):
        return message, words_of(message), False
    return text, words_of(text), True


def _without(message: str, request: str) -> str:
    """The question's own words must not count as found in the passage."""
    for line in request.split("\n")[-3:]:
        before, _, after = message.rpartition(line) if line else ("", "", message)
        message = before + after
    return message
