"""Where an answer's words stand in the text that the prompt supplied."""

from collections.abc import Iterable, Iterator
from itertools import islice

_STEM = 5
_PLACES = 16
_NEAR, _AROUND = 65, 160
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
        return self._searched < _SEARCH_LIMIT and self.share_of(anchors) > 0.5

    def share_of(self, wanted: set[str]) -> float:
        return sum(next(self._places(stem), None) is not None for stem in wanted) / max(1, len(wanted))

    def closeness(self, claimed: set[str], anchors: set[str]) -> tuple[float, float]:
        """The largest share of `anchors` within a few words of a claim, and within about a sentence."""
        places = [place for stem in claimed for place in islice(self._places(stem), _PLACES)]
        return self._best_share(places, anchors, _NEAR), self._best_share(places, anchors, _AROUND)

    def _best_share(self, places: list[int], anchors: set[str], reach: int) -> float:
        windows = (self._text[max(0, place - reach) : place + reach + _STEM] for place in places)
        return max((sum(map(window.__contains__, anchors)) for window in windows), default=0) / len(anchors)

    def _places(self, stem: str) -> Iterator[int]:
        text, place = self._text, -1
        self._searched += len(text)
        for _ in range(4 * _PLACES):
            if (place := text.find(stem, place + 1)) < 0:
                return
            if not text[place - 1 : place].isalnum():
                yield place
