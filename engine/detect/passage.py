"""Where an answer's words stand in the text that the prompt supplied."""

from collections.abc import Iterable, Iterator
from itertools import islice

_STEM = 5
_PLACES = 16
_NEAR = 65
# Past this many characters searched, a very long answer to a very long prompt is scored without its passage.
_SEARCH_LIMIT = 50_000_000


def stems(words: Iterable[str]) -> set[str]:
    return {word[:_STEM] for word in words}


class Passage:
    """Searched as plain text, which is far quicker than splitting it into words."""

    def __init__(self, text: str) -> None:
        self._text = text.lower()
        self._searched = 0

    def is_about(self, anchors: set[str]) -> bool:
        """A long system prompt is rarely the source of an answer."""
        if self._searched > _SEARCH_LIMIT:
            return False
        return 2 * sum(next(self._places(stem), None) is not None for stem in anchors) > len(anchors)

    def closeness(self, claimed: set[str], anchors: set[str]) -> float:
        """The largest share of `anchors` that lie within a few words of a claim."""
        places = [place for stem in claimed for place in islice(self._places(stem), _PLACES)]
        windows = (self._text[max(0, place - _NEAR) : place + _STEM + _NEAR] for place in places)
        return max((sum(map(window.__contains__, anchors)) for window in windows), default=0) / len(anchors)

    def _places(self, stem: str) -> Iterator[int]:
        text, place = self._text, -1
        self._searched += len(text)
        for _ in range(4 * _PLACES):
            if (place := text.find(stem, place + 1)) < 0:
                return
            if not text[place - 1 : place].isalnum():
                yield place
