"""Picks the passages of a conversation that bear on a question, and quotes them so that they stay text."""

import json
from collections.abc import Collection, Iterable

from msgspec import structs

from ..prompt import Origin, Passage, Prompt
from ..text import encodable, sentences
from .catalog import Catalog
from .conversation import inert, messages_of
from .corpus import Corpus
from .windows import Piece, windows_of

IN_CONVERSATION: frozenset[Origin] = frozenset({"system", "user", "tool"})
"""The parts of a request that may be quoted to the model. A `context` is for checking only."""


def pieces_on(
    queries: Iterable[str], prompt: Prompt, trusted: Collection[Origin], question: str, count: int = 1
) -> list[Piece]:
    """For each query, up to `count` of the conversation's trusted passages that match its words best.

    A passage is a chunk with its label, or a paragraph outside the chunks, cut to the size of a window. The
    user's `question` is left out of them, or it would be its own best match.
    """
    trusted = IN_CONVERSATION.intersection(trusted)
    catalog = Catalog(prompt, trusted)
    pieces = [chunk.piece for chunk in catalog.chunks if chunk.is_trusted]
    # If nothing marks the end of the last chunk, it runs on over the question.
    if question not in catalog.outside(encodable(prompt.question)):
        pieces = [_without(question, piece) if piece.origin == "user" else piece for piece in pieces]
    for message in messages_of(prompt, trusted):
        if message.origin:
            paragraphs = catalog.outside(message.text).split("\n\n")
            pieces += (_without(question, structs.replace(message, text=each)) for each in paragraphs)
    windows = [window for piece in pieces if piece.text.strip() for window in windows_of([piece])]
    corpus = Corpus(pieces, windows)
    return list(dict.fromkeys(piece for query in queries for piece in corpus.matching(query)[:count]))


def _without(words: str, piece: Piece) -> Piece:
    return structs.replace(piece, text=piece.text.replace(words, ""))


def passages_on(
    queries: Iterable[str], prompt: Prompt, trusted: Collection[Origin], question: str
) -> list[Passage]:
    """The best passage for each query, below the header that is needed to read it alone."""
    pieces = pieces_on(queries, prompt, trusted, question)
    return [Passage(f"{each.header}\n{each.text}".strip(), each.source, each.origin) for each in pieces]


def sentences_on(question: str, passages: Iterable[Passage | Piece], count: int) -> list[Passage]:
    """Up to `count` sentences of the passages that match the question's words, best first."""
    lines = [
        Piece("document", each.text[start:end], each.source, each.origin)
        for each in passages
        for start, end in sentences(each.text)
    ]
    best = Corpus(lines, [(line,) for line in lines]).matching(question)[:count]
    return [Passage(line.text, line.source, line.origin) for line in best]


def quoted(passages: Iterable[Passage]) -> str:
    """The passages as data, one a line. Their order is reversed, so the best is nearest to what follows."""
    return "\n".join(as_data(passage.text) for passage in reversed(list(passages)))


def as_data(text: str) -> str:
    """Quote text as a JSON string without "<", so it cannot close its quotes or spell a control token."""
    return json.dumps(inert(text.replace("<", "‹")), ensure_ascii=False)
