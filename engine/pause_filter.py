"""Takes `[PAUSE]` out of an answer, where a model repeats it from its prompt."""

import re

_TOKEN = "[PAUSE]"
_PAUSE = re.compile(r" ?\[PAUSE\]")
_UNFINISHED = re.compile(r" ?(?:\[(?:P(?:A(?:U(?:SE?)?)?)?)?)?\Z")


def without_pauses(text: str) -> str:
    return _PAUSE.sub("", text)


class PauseFilter:
    """The same, for text that arrives in pieces."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, piece: str, last: bool = False) -> str:
        text = self._held + piece
        unfinished = _UNFINISHED.search(text, max(0, len(text) - len(_TOKEN)))
        cut = unfinished.start() if unfinished and not last else len(text)
        self._held = text[cut:]
        return without_pauses(text[:cut])
