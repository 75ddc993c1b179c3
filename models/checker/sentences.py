"""Adapts a published sequence classifier, such as MiniCheck, to the checker's `Reader` protocol."""

from collections.abc import Callable, Sequence

from ...engine.claims import kind_of
from ...engine.entailment import Pair, PairScores
from ...engine.text import sentences, words
from ...engine.verify.reading import Risk, Stretch, Threshold
from ...engine.verify.windows import Window

FRAGMENT_WORDS = 3
"""An opening sentence of at most this many words means little alone, so the question is put before it."""
DOCUMENT_WORDS = 40
"""A message with fewer words is taken for a persona, not a document. The model cannot tell them apart."""


class SentenceChecker:
    """A checker that scores each sentence against each window, and keeps the best support."""

    threshold = Threshold()

    def __init__(self, classify: Callable[[Sequence[Pair]], list[PairScores]]) -> None:
        self._classify = classify

    def read(self, windows: list[Window], question: str, stretch: Stretch, owner: str = "") -> list[Risk]:
        by_window, has_passages = evidence_in(windows, question)
        premises = ["\n".join(own) for own in by_window]
        claims = {}
        for start, end in () if stretch.tool else sentences(stretch.text):
            text = stretch.text[start:end]
            # These models were not trained on courtesies or offers, and would call them unsupported.
            if kind_of(text) in ("claim", "action", "instruction", "yes", "no"):
                is_fragment = not start and len(words(text)) <= FRAGMENT_WORDS
                claims[start, end] = f"{question} {text}" if is_fragment else text
        pairs = [(premise, claim) for claim in claims.values() for premise in premises]
        readings = iter(self._classify(pairs) if pairs else ())
        return [_risk(start, end, [next(readings) for _ in premises], has_passages) for start, end in claims]


def evidence_in(windows: Sequence[Window], question: str) -> tuple[list[list[str]], bool]:
    """Return each window's evidence texts, and whether any is a document, tool result or long message."""
    evidence = [[piece for piece in window if piece.origin and piece.text != question] for window in windows]
    has_passages = any(
        piece.role in ("document", "tool") or len(words(piece.text)) >= DOCUMENT_WORDS
        for own in evidence
        for piece in own
    )
    return [[f"{each.header} {each.text}".strip() for each in own] for own in evidence if own], has_passages


def _risk(start: int, end: int, readings: Sequence[PairScores], has_passages: bool) -> Risk:
    supported = max((each.entailment for each in readings), default=0.0)
    contradicted = min(max((each.contradiction for each in readings), default=0.0), 1 - supported)
    rest = 1 - supported - contradicted
    outside, unsupported = (0.0, rest) if has_passages else (rest, 0.0)
    return Risk(start, end, supported, 0.0, outside, unsupported, contradicted)
