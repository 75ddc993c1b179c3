"""Indexes the chunks of a request: the passages that an answer can cite, and that quotations are named by."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

from msgspec import structs

from ..prompt import Origin, Passage, Prompt
from ..text import Range, between, encodable, function_words, words
from .blocks import FILE, Block
from .chunks import Layout, layout_of
from .conversation import messages_of, piece_of, shortened
from .corpus import key_of
from .windows import Piece, Window

_UNNAMED = re.compile(r"(?:context|document) \d+")
"""The source of a passage that came without one."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """One passage of a request that an answer can cite."""

    piece: Piece
    """Its text with its label. `source` is its name in the verdict."""
    block: Block
    is_trusted: bool

    @cached_property
    def terms(self) -> frozenset[str]:
        return terms_of(self.piece.text)


Chunks = tuple[Chunk, ...]
Excerpt = tuple[Piece, Chunk | None]
"""Some text of a window, and the chunk that it belongs to."""


class Catalog:
    """A request's chunks, by id, name and position.

    Untrusted chunks are included, since a citation of one is not invented.
    """

    def __init__(self, prompt: Prompt, trusted: Collection[Origin]) -> None:
        self.chunks: list[Chunk] = []
        self.words: set[str] = set()
        """The words that the request puts before chunk numbers, such as "source", in lower case."""
        self.has_files = False
        """Some chunk is named by a file or an address."""
        self._trusted, self._asked = trusted, prompt.question
        self._by_id: dict[str, list[Chunk]] = {}
        self._by_name: dict[str, list[Chunk]] = {}
        self._by_place: dict[int, list[Chunk]] = {}
        self._counted = 0
        self._wholes: dict[str, list[tuple[Piece, list[Chunk]]]] = {}
        """By source, each message or passage that has chunks, with those chunks."""
        self._parts: dict[Piece, list[Excerpt]] = {}
        messages = [piece for piece in messages_of(prompt, ("system", "user", "tool")) if piece.origin]
        self._texts = [piece.text for piece in messages]
        self._add_passages(prompt.documents)
        for piece in messages:
            layout = layout_of(piece.text)
            self._count(self._add(piece, layout), layout.is_list)
        # The model never saw the context, so its passages are numbered by position only if nothing else is.
        self._add_passages(prompt.context, is_counted=not self.is_numbered)

    @property
    def is_numbered(self) -> bool:
        """Whether chunks have numbers, so that a number which names no chunk is a wrong citation."""
        return len(self._by_place) > 1 or "1" in self._by_id or "0" in self._by_id

    def with_id(self, name: str) -> Chunks:
        return tuple(self._by_id.get(_key(name), ()))

    def at(self, place: int) -> Chunks:
        """The chunks that a number names by position, from 1, in lists that have no numbers of their own.

        With several such lists, an answer may count within one list or across all of them. Both are found.
        """
        return tuple(self._by_place.get(place, ())) if self.is_numbered else ()

    def named(self, name: str) -> Chunks:
        """The chunks with this id, title, file name or URL."""
        key = _key(name)
        found = self._by_id.get(key) or self._by_name.get(key) or self._by_name.get(_without_fragment(key))
        return tuple(found or ())

    def looks_like_id(self, name: str) -> bool:
        """Whether a name has the same pattern as some chunk's id, as `kb-12` has that of `kb-7`."""
        return _shape(_key(name)) in self._shapes

    def mentions(self, text: str) -> bool:
        """Whether the request has this text anywhere."""
        return text.casefold() in self._everything

    def quotes(self, mark: str) -> bool:
        """Whether the request has this mark inside a chunk or at the start of a line.

        An example in the instructions does not count.
        """
        return mark.casefold() in self._chunk_text or self.mentions(f"\n{mark}")

    def parts(self, windows: Sequence[Window]) -> list[Excerpt]:
        """The evidence in some windows, cut where chunks and their labels begin and end."""
        for piece in (piece for window in windows for piece in window if piece not in self._parts):
            self._parts[piece] = list(self._cut(piece)) if piece.origin else []
        return [part for window in windows for piece in window for part in self._parts[piece]]

    def outside(self, text: str) -> str:
        """The text of a message without its chunks."""
        return _without(text, self._ranges_in(text))

    @cached_property
    def question(self) -> str:
        """The user's latest message, as the checker is shown it beside an answer.

        Its chunks are left out, since scraps of them would blur what was asked. One that runs to the end of
        the message stays, as the question may be in it.
        """
        text = encodable(self._asked)
        last = len(text.rstrip())
        return shortened(_without(text, [each for each in self._ranges_in(text) if each[1] < last]))

    def _ranges_in(self, text: str) -> list[Range]:
        wholes = chain.from_iterable(self._wholes.values())
        return [chunk.block[:2] for chunk in next((own for whole, own in wholes if whole.text == text), ())]

    def _add_passages(self, passages: Sequence[Passage], is_counted: bool = True) -> None:
        """Add each passage as one chunk. A lone passage with no name is split if it is a list of chunks."""
        chunks: list[Chunk] = []
        for passage in passages:
            piece, is_unnamed = piece_of(passage), _UNNAMED.fullmatch(passage.source)
            layout = layout_of(piece.text) if is_unnamed else Layout()
            if not (layout.is_list and (len(passages) == 1 or len(layout.blocks) == 1)):
                ids = (passage.id,) if passage.id else ()
                names = () if is_unnamed or passage.source in ids else (passage.source,)
                layout = Layout([Block(0, len(piece.text), (0, len(piece.text)), ids, names)])
            self._texts += (piece.text, passage.source)
            chunks += self._add(piece, layout)
        self._count(chunks, is_counted)

    def _add(self, piece: Piece, layout: Layout) -> list[Chunk]:
        chunks = []
        for place, block in enumerate(layout.blocks, 1):
            unnamed = f"{piece.source}, passage {place}" if len(layout.blocks) > 1 else piece.source
            name = " ".join([*(f"[{each}]" for each in block.ids[:1]), *block.names[:1]]) or unnamed
            own = structs.replace(piece, text=piece.text[block.start : block.end], source=name)
            chunk = Chunk(own, block, piece.origin in self._trusted)
            chunks.append(chunk)
            self.has_files = self.has_files or any(map(FILE.fullmatch, block.names))
            for key in dict.fromkeys(map(_key, block.ids)):
                self._by_id.setdefault(key, []).append(chunk)
            for key in dict.fromkeys(alias for name in block.names for alias in _aliases(name)):
                self._by_name.setdefault(key, []).append(chunk)
        if chunks:
            self.chunks += chunks
            self._wholes.setdefault(piece.source, []).append((piece, chunks))
        if layout.word:
            self.words.add(layout.word.lower())
        return chunks

    def _count(self, chunks: Sequence[Chunk], is_list: bool) -> None:
        """Number the chunks of a list by position, unless they have numbers of their own."""
        if is_list and not any(each in ("0", "1") for chunk in chunks for each in chunk.block.ids):
            for place, chunk in enumerate(chunks, 1):
                for number in {place, self._counted + place}:
                    self._by_place.setdefault(number, []).append(chunk)
            self._counted += len(chunks)

    def _cut(self, piece: Piece) -> Iterator[Excerpt]:
        """Cut a piece of a window at the edges of its message's chunks."""
        for whole, chunks in self._wholes.get(piece.source, ()):
            if whole.origin != piece.origin or (position := whole.text.find(piece.text)) < 0:
                continue
            end = position + len(piece.text)
            first = bisect_right(chunks, position, key=lambda chunk: chunk.block.end)
            last = bisect_left(chunks, end, key=lambda chunk: chunk.block.start)
            for chunk in chunks[first:last]:
                # The text before the chunk, its label, its body and its closing tag.
                edges = (chunk.block.start, *chunk.block.body, chunk.block.end)
                for edge, owner in zip(edges, (None, chunk, chunk, chunk), strict=True):
                    if text := whole.text[position : min(edge, end)]:
                        yield structs.replace(owner.piece if owner else piece, text=text), owner
                        position += len(text)
            yield structs.replace(piece, text=whole.text[position:end]), None
            return
        yield piece, None

    @cached_property
    def _shapes(self) -> set[str]:
        return {_shape(key) for key in self._by_id if not key.isdecimal()} - {"a"}

    @cached_property
    def _everything(self) -> str:
        return "\n".join(["", *self._texts]).casefold()

    @cached_property
    def _chunk_text(self) -> str:
        return "\n".join(chunk.piece.text for chunk in self.chunks).casefold()


def terms_of(text: str) -> frozenset[str]:
    """The content words of a text and their adjacent pairs.

    The pairs tell apart chunks with the same words.
    """
    telling = [key_of(word) for word in words(text) if word not in function_words()]
    return frozenset([*telling, *map(" ".join, pairwise(telling))])


def _without(text: str, ranges: Sequence[Range]) -> str:
    return "".join(text[start:end] for start, end in between(ranges, 0, len(text)))


def _key(name: str) -> str:
    """A name in the form in which it is looked up: without case, quotation marks or a URL's scheme."""
    bare = name.casefold().strip(" \t\r*_`\"'“”‘’<>.")
    return bare.removeprefix("https://").removeprefix("http://").removeprefix("www.").rstrip("/")


def _without_fragment(key: str) -> str:
    return key.partition("#")[0].rstrip("/")


def _aliases(name: str) -> Iterator[str]:
    """The names by which an answer may cite this one.

    It may leave out a file's folder or extension, or a URL's fragment.
    """
    key = _key(name)
    yield key
    if "://" in name:
        yield _without_fragment(key)
    elif FILE.fullmatch(name):
        file = key.replace("\\", "/").rpartition("/")[2]
        yield from (file, file.rpartition(".")[0])


def _shape(name: str) -> str:
    """The pattern of a name: `kb-12` and `faq-7` both have `a-0`."""
    return re.sub(r"[^\W_]+", lambda run: "a" if run[0].isalpha() else "0", name)
