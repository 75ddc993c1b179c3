"""Lines a backend's logprob entries up with the text that a client sees.

The entries spell out more than the text (reasoning, tool markup, stop strings, end tokens), and
sometimes less or something else (parts of a multi-byte character).
"""

import codecs
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from .answer import AlignedText, Answer, Call, Token
from .markup import REASONING_END

_ESCAPED_BYTE = re.compile(r"\\x([0-9a-fA-F]{2})|<0x([0-9a-fA-F]{2})>")
_END_MARKER = re.compile(r"<\|\w+\|>|</s>|<end_of_turn>|\[PAUSE\]")
_JSON_SCALAR = re.compile(r'"((?:[^"\\]|\\.)*+)"?|-?\d[\d.eE+-]*+', re.DOTALL)

# Byte-level vocabularies write printable bytes as themselves, and the others as the letters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(0x100)).difference(_PRINTABLE))
_BYTES = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}
_BYTE_LETTERS = frozenset(map(chr, [*_PRINTABLE, *_BYTES]))

# After a mismatch, the text and the entries are brought back in step at the nearest run of
# characters that both have. The limits keep that linear when nothing matches.
_ANCHOR = 6
_TEXT_SLACK = 24
_MARKUP_SLACK = 4000
_MAX_FRUITLESS_SEARCHES = 8


def align(text: str, tokens: Sequence[Token], reasoning: str = "", calls: Sequence[Call] = ()) -> Answer:
    """Match `tokens` to `text` and `reasoning`, and return the answer.

    The tokens of `calls` are filled in too.
    """
    return align_prefix(text, tokens, reasoning, calls)[0]


def align_prefix(
    text: str, tokens: Sequence[Token], reasoning: str = "", calls: Sequence[Call] = ()
) -> tuple[Answer, int]:
    """The aligned answer, and how many of `tokens` were used up by its end."""
    answer = Answer(text, calls=list(calls))
    spelling = _Spelling(tokens, [token.text for token in tokens])
    if calls or not (spelling.text.startswith(text) or text.strip() in spelling.text):
        spelling = _Spelling(tokens, _decoded(tokens, _is_byte_level(spelling.text)))
    origin = _read_reasoning(answer, spelling, reasoning)
    used = spelling.place(answer, origin)
    if used < len(tokens):
        answer.end = tokens[used]
    for call in calls:
        origin = spelling.place_arguments(call, origin)
    return answer, used


def _read_reasoning(answer: Answer, spelling: "_Spelling", reasoning: str) -> int:
    """Align the reasoning, if the entries cover it, and return the offset where the answer starts."""
    thought = reasoning.strip()
    if not thought and answer.text and spelling.text.startswith(answer.text):
        return 0
    found = spelling.text.find(thought) if thought else -1
    marker = REASONING_END.search(spelling.text, found + len(thought) if found >= 0 else 0)
    if marker and marker[0] not in answer.text:
        # What precedes the marker is reasoning, even where the backend does not show it.
        answer.reasoning = AlignedText(reasoning if found >= 0 else spelling.text[: marker.start()])
        spelling.place(answer.reasoning, max(found, 0))
        return marker.end()
    # Some backends give entries for the answer alone, and a short thought can occur in those.
    if found >= 0 and spelling.text.find(answer.text.strip()[:_ANCHOR], found + len(thought)) >= 0:
        answer.reasoning = AlignedText(reasoning)
        spelling.place(answer.reasoning, found)
        return found + len(thought)
    return 0


class _Spelling:
    """The joined text of the logprob entries, with the offsets of each entry in that text."""

    def __init__(self, tokens: Sequence[Token], pieces: list[str]) -> None:
        self.tokens = tokens
        self.text = "".join(pieces)
        self.bounds = list(accumulate(map(len, pieces), initial=0))
        self.has_empty_pieces = "" in pieces

    def place(self, target: AlignedText, origin: int) -> int:
        """Fill in the tokens of `target`, and return the index of the first token after them."""
        used = 0
        for start, end, spelt_start, spelt_end in self._runs(target.text, origin):
            first = self._first_at(spelt_start)
            if first < used:
                # One token straddles two runs.
                target.ends[-1] = min(end, start + self.bounds[used] - spelt_start)
                first = used
            used = max(used, bisect_left(self.bounds, spelt_end))
            if first < used:
                self._add(target, first, used, (start, end), (spelt_start, spelt_end))
        return used

    def place_arguments(self, call: Call, origin: int) -> int:
        """Fill in the tokens of each key and value, and return where the spelling goes on after them.

        A server's parser writes the arguments anew, with other spaces and escapes or out of another syntax.
        """
        named = self.text.find(call.name, origin)
        if named < 0:
            return origin
        whole = self.text.find(call.text, origin) if call.text else -1
        position, used = named if whole < 0 else whole, 0
        for scalar in _JSON_SCALAR.finditer(call.text):
            start, end = scalar.span(0 if scalar[1] is None else 1)
            for form in _forms(call.text[start:end]) if start < end else ():
                if (found := self.text.find(form, position, position + len(form) + _MARKUP_SLACK)) >= 0:
                    position = found + len(form)
                    first, stop = max(used, self._first_at(found)), bisect_left(self.bounds, position)
                    if first < stop:
                        self._add(call, first, stop, (start, end), (found, position))
                        used = stop
                    break
        return position

    def _first_at(self, position: int) -> int:
        return min(bisect_left(self.bounds, position), bisect_right(self.bounds, position) - 1)

    def _add(
        self, target: AlignedText, first: int, stop: int, run: tuple[int, int], spelt: tuple[int, int]
    ) -> None:
        start, end = run
        if end - start == spelt[1] - spelt[0]:
            shift = start - spelt[0]
            cuts = self.bounds[first : stop + 1]
            if shift:
                cuts = [cut + shift for cut in cuts]
            cuts[0], cuts[-1] = max(cuts[0], start), min(cuts[-1], end)
            starts, ends = cuts[:-1], cuts[1:]
            if self.has_empty_pieces:
                # An empty entry is the first part of the character that follows.
                ends = [max(right, left + 1) for left, right in zip(starts, ends, strict=True)]
        else:
            starts, ends = [start] * (stop - first), [end] * (stop - first)
        target.tokens += self.tokens[first:stop]
        target.starts += starts
        target.ends += ends

    def _runs(self, text: str, origin: int) -> Iterator[tuple[int, int, int, int]]:
        """Ranges of `text`, each with the range of the spelling that wrote it."""
        core = text.strip()
        if not core:
            return
        if self.text.startswith(text, origin):
            yield 0, len(text), origin, origin + len(text)
        elif (found := self._locate(core, origin)) is not None:
            lead = len(text) - len(text.lstrip())
            yield lead, lead + len(core), found, found + len(core)
        else:
            yield from self._runs_around_mismatches(text, origin)

    def _locate(self, core: str, origin: int) -> int | None:
        first = self.text.find(core, origin)
        if first < 0:
            return None
        if not self.text[origin:first].strip():
            return first
        # Something unmarked came first. It may quote the answer, so the answer is the last to start a token.
        found = self.text.rfind(core, origin)
        while found > first and not self._starts_token(found):
            found = self.text.rfind(core, origin, found + len(core) - 1)
        return found

    def _starts_token(self, position: int) -> bool:
        return not self.text[self.bounds[bisect_right(self.bounds, position) - 1] : position].strip()

    def _runs_around_mismatches(self, text: str, spelt: int) -> Iterator[tuple[int, int, int, int]]:
        position = fruitless = 0
        while position < len(text) and spelt < len(self.text) and fruitless < _MAX_FRUITLESS_SEARCHES:
            if length := _common_length(text, position, self.text, spelt):
                yield position, position + length, spelt, spelt + length
                position, spelt = position + length, spelt + length
                continue
            if text[position : position + _TEXT_SLACK].lstrip().startswith(self.text[spelt]):
                position += 1  # Some servers decode each token alone, which loses its leading space.
                continue
            garbled = _run_length(self.text, spelt, "\ufffd")
            if garbled and (foreign := _foreign_length(text, position, self.text[spelt + garbled :][:1])):
                yield position, position + foreign, spelt, spelt + garbled
                position, spelt = position + foreign, spelt + garbled
            elif step := self._back_in_step(text, position, spelt):
                position, spelt = step
            else:
                position, fruitless = position + _TEXT_SLACK, fruitless + 1

    def _back_in_step(self, text: str, position: int, spelt: int) -> tuple[int, int] | None:
        if marker := _END_MARKER.match(self.text, spelt):
            return position, marker.end()
        steps = []
        for skip in range(position, min(position + _TEXT_SLACK, len(text))):
            found = self.text.find(text[skip : skip + _ANCHOR], spelt, spelt + _MARKUP_SLACK)
            if found >= 0 and (skip == position or found == spelt or skip + _ANCHOR <= len(text)):
                steps.append((skip, found))
        # Entries are left out for parts of characters alone, and such characters can come thick and fast.
        foreign = _foreign_length(text, position, self.text[spelt])
        if foreign and text.startswith(self.text[spelt], position + foreign):
            steps.append((position + foreign, spelt))
        return min(steps, key=sum, default=None)


def _common_length(text: str, position: int, other: str, other_position: int) -> int:
    limit = min(len(text) - position, len(other) - other_position)
    return next((i for i in range(limit) if text[position + i] != other[other_position + i]), limit)


def _run_length(text: str, position: int, character: str) -> int:
    return next((i for i in range(position, len(text)) if text[i] != character), len(text)) - position


def _foreign_length(text: str, position: int, until: str) -> int:
    """The length of the run of multi-byte characters at `position`, which `until` ends early."""
    end = position
    while end < len(text) and not text[end].isascii() and (end == position or text[end] != until):
        end += 1
    return end - position


def _forms(written: str) -> Iterator[str]:
    """How a model may have spelt what JSON gives as `written`."""
    yield written
    try:
        value = json.loads(f'"{written}"', strict=False)
    except ValueError:
        return
    yield from (value, json.dumps(value, ensure_ascii=False)[1:-1], json.dumps(value)[1:-1])


def _is_byte_level(spelt: str) -> bool:
    """Whether the entries are written in a byte-level vocabulary's own alphabet, as "Ġword" is."""
    if spelt.isascii() or " " in spelt:
        return False
    # The last character may be cut short.
    return "\ufffd" not in spelt.translate(_BYTES).encode("latin-1", "replace").decode(errors="replace")[:-1]


def _decoded(tokens: Sequence[Token], byte_level: bool) -> list[str]:
    """Token texts, with escaped bytes and vocabulary markers turned into their characters."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pieces = []
    for token in tokens:
        piece = token.text.replace("▁", " ")
        if byte_level and _BYTE_LETTERS.issuperset(piece):
            piece = decoder.decode(piece.translate(_BYTES).encode("latin-1"))
        elif _ESCAPED_BYTE.search(piece):
            as_bytes = piece.removeprefix("bytes:").encode(errors="replace").decode("latin-1")
            as_bytes = _ESCAPED_BYTE.sub(lambda byte: chr(int(byte[1] or byte[2], 16)), as_bytes)
            piece = decoder.decode(as_bytes.encode("latin-1"))
        pieces.append(piece)
    return pieces
