"""Separates what a prompt asks from the text that it supplies."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from ..claims import find_question
from ..prompt import Prompt
from ..text import fold, words

SHORT = 320
"""A message with more characters than this may hold a passage."""
_SHORTEST_PASSAGE = 160
_EARLIER_REQUESTS = 3
_FORM = 4
_MOST_TRIES = 64
# Past this many characters searched, nothing more is found, so that a huge prompt takes bounded time.
_SEARCH_LIMIT = 50_000_000

_OPTION_LIST = re.compile(r"(?<!\S)\(?[Aa1][).:] .{1,600}?\s\(?[Bb2][).:] ", re.DOTALL)
_OPTION_REACH = 2400


class Supplied:
    """Text that the prompt supplies. It is searched as one string, which is far quicker than splitting it."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.text = fold("\n".join(texts))
        self._searched = 0

    def holds(self, value: str) -> bool:
        return next(self.places(fold(value)), None) is not None

    def places(self, start: str) -> Iterator[int]:
        """The offsets of the words that begin with `start`.

        In a script without spaces, any offset can be one.
        """
        text, place = self.text, -1
        self._searched += len(text)
        for _ in range(_MOST_TRIES if self._searched <= _SEARCH_LIMIT else 0):
            if (place := text.find(start, place + 1)) < 0:
                return
            if not (text[place - 1 : place].isalnum() and text[place - 1].isascii()):
                yield place


class Request:
    """A prompt as the detector sees it: the words of the question, and any passage that comes with it."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        message = prompt.question
        self.text, self.material = _split(message)
        """The latest message without any passage in it, and that passage."""
        self.words = words(self.text)
        self.asked = set(self.words)
        """The words that the user wrote. An answer that repeats one of them claims nothing by it."""
        self.follows_up = len(prompt.messages) > 2 and any(m.role == "assistant" for m in prompt.messages)
        if self.follows_up:
            turns = [turn.text for turn in prompt.messages if turn.role == "user"]
            self.asked.update(*(words(_split(turn)[0]) for turn in turns[-1 - _EARLIER_REQUESTS : -1]))
        options = _OPTION_LIST.search(message[-_OPTION_REACH:])
        self.lists_options = options is not None
        if options:
            # Choosing among options is a claim, although its words are in the question.
            self.asked.difference_update(words(options.string[options.start() :]))
        self.asked.update([word[:-2] for word in self.asked if word.endswith("'s")])
        self._joined = " ".join(["", *self.asked])

    def has_form_of(self, word: str) -> bool:
        """Whether a word of the question starts as `word` does, as "discovers" does for "discovered"."""
        return len(word) >= _FORM and f" {word[:_FORM]}" in self._joined

    @cached_property
    def conversation(self) -> Supplied:
        turns = self.prompt.messages
        return Supplied(
            [*(turn.text for turn in turns), *(call.arguments for turn in turns for call in turn.calls)]
        )

    def has_heard(self, said: list[str]) -> bool:
        """Whether the assistant's last turn held all of these words."""
        turns = [turn.text for turn in self.prompt.messages if turn.role == "assistant"]
        return bool(said and turns) and all(map(Supplied(turns[-1:]).holds, said))


def _split(message: str) -> tuple[str, str]:
    """What a message asks, and any passage that comes with that."""
    message = message.strip()
    if len(message) <= SHORT and (len(message) < _SHORTEST_PASSAGE or "\n" not in message):
        return message, ""
    if place := find_question(message):
        start, end = place
    else:
        # An instruction stands on a line of its own, before or after its material.
        first, last = message.find("\n", 0, SHORT), message.rfind("\n", -SHORT)
        start, end = (0, first) if first >= 0 else (last, len(message)) if last >= 0 else (0, 0)
    if len(message) - (end - start) < _SHORTEST_PASSAGE:
        return message, ""
    return message[start:end], message[:start] + message[end:]
