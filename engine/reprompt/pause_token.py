"""The `[PAUSE]` token, and how to take it out of an answer that repeats it from the prompt."""

import re

PAUSE = "[PAUSE]"

_ECHOED = re.compile(r" ?\[PAUSE\]")
_UNFINISHED = re.compile(r" ?(?:\[(?:P(?:A(?:U(?:SE?)?)?)?)?)?\Z")


def without_pauses(text: str) -> str:
    return _ECHOED.sub("", text)


class PauseFilter:
    """Removes `[PAUSE]` tokens from text that arrives in pieces, even if a token is split between them."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, piece: str, last: bool = False) -> str:
        text = self._held + piece
        unfinished = _UNFINISHED.search(text, max(0, len(text) - len(PAUSE)))
        cut = unfinished.start() if unfinished and not last else len(text)
        self._held = text[cut:]
        return without_pauses(text[:cut])


def echo_filter(original: str, sent: str | None) -> type[PauseFilter] | None:
    """The filter that an answer needs if the question `sent` took the place of `original`, or None."""
    return PauseFilter if sent is not None and sent.count(PAUSE) > original.count(PAUSE) else None
