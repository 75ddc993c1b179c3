"""Measures whether an answer's words were copied from the right place in a supplied passage."""

from itertools import islice

from ...text import function_words
from ..request import SHORT, Request, Supplied

_STEM = 5
_PLACES = 16
_MOST_ANCHORS = 12
_NEAR = 65


class SourceText:
    """The tool results and long messages of a request."""

    def __init__(self, request: Request) -> None:
        question = request.prompt.question
        texts = [
            turn.text
            for turn in request.prompt.messages
            if turn.role == "tool"
            or (len(turn.text) > SHORT and turn.role != "assistant" and turn.text is not question)
        ]
        has_text = texts or (request.material and not request.lists_options)
        self._supplied = Supplied([*texts, request.material]) if has_text else None
        self._asked = request.words

    def closeness(self, claimed: list[str], leads: bool) -> float | None:
        """From 0 to 1, the largest share of the question's words that stand near a claimed word.

        For a statement after the first, its own other words are sought instead. None if the passage lacks
        most of them, as a long system prompt on another subject does.
        """
        if (supplied := self._supplied) is None:
            return None
        claimed = claimed[: _MOST_ANCHORS + 1]
        topic = [word for word in self._asked if word not in function_words()] if leads else []
        anchors = {word[:_STEM] for word in topic[:_MOST_ANCHORS] or claimed[1:] or claimed}
        if 2 * sum(map(supplied.holds, anchors)) <= len(anchors):
            return None
        stems = {word[:_STEM] for word in claimed[:2]}
        places = [place for stem in stems for place in islice(supplied.places(stem), _PLACES)]
        windows = (supplied.text[max(0, place - _NEAR) : place + _STEM + _NEAR] for place in places)
        return max((sum(map(window.__contains__, anchors)) for window in windows), default=0) / len(anchors)
