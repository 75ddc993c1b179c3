"""The checker's training examples: a conversation, and answers to it with labelled spans."""

import random
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ...engine.prompt import Prompt

SUPPORTED = frozenset({"supported"})
NO_CLAIM = frozenset({"no_claim"})
OUTSIDE = frozenset({"outside"})
UNSUPPORTED = frozenset({"unsupported"})
CONTRADICTED = frozenset({"contradicted"})
RIGHT = SUPPORTED | NO_CLAIM | OUTSIDE
WRONG = UNSUPPORTED | CONTRADICTED
UNKNOWN = RIGHT | WRONG


class SpanLabel(NamedTuple):
    """A label on a character span of an answer."""

    start: int
    end: int
    classes: frozenset[str]
    """The classes that the span may have. Most labels narrow it to a set, and not to one class."""
    somewhere: bool = False
    """If true, the label holds for some characters of the span, and nothing is known of the others."""


class Labelled(NamedTuple):
    """An answer with its span labels."""

    text: str
    labels: Sequence[SpanLabel]
    """Where two labels overlap, the later one applies."""
    tool: str = ""
    """If the text is a call's arguments, the name of the tool."""

    @property
    def is_wrong(self) -> bool:
        return any(label.classes <= WRONG for label in self.labels)


class Example(NamedTuple):
    """A conversation with its labelled answers, grouped so that the conversation is encoded only once."""

    prompt: Prompt
    answers: Sequence[Labelled]


class ExampleSource(Protocol):
    def draw(self, rng: random.Random) -> Example:
        """Return a random example to train on."""
        ...
