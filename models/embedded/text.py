"""Turns tokens into text as they come."""

from functools import cache
from typing import Any

UNFINISHED = "\ufffd"
LONGEST_CHARACTER = 4


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        # Some tokenizers drop the space before a text's first word, so there is always a word before ours.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self.spell = cache(lambda token: self.decode([token]).rstrip(UNFINISHED))

    def decode(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(self._anchor + tokens, clean_up_tokenization_spaces=False)
        return text[self._anchor_length :]


class Speller:
    """Spells each token. One that ends inside a character is empty, and a later one carries its text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._held: list[int] = []

    def spell(self, token: int) -> str:
        if token in self._vocabulary.special:
            return self._vocabulary.spell(token)
        self._held.append(token)
        text = self._vocabulary.decode(self._held)
        if text.endswith(UNFINISHED) and len(self._held) < 2 * LONGEST_CHARACTER:
            return ""
        self._held.clear()
        return text


class StopFilter:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self.hit: str | None = None

    def release(self, piece: str, last: bool) -> str:
        text = self._held + piece
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            end, self.hit = min(found)
            return text[:end]
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = len(text) if last else next(doubtful, len(text))
        self._held = text[end:]
        return text[:end]
