"""Reads logprob entries into tokens, and cuts them back to what the client asked for."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import msgspec

from ...engine.answer import Alternative, Token
from ...engine.draft import Draft
from . import codec
from .codec import Json

TOKEN_ID = re.compile(r"token_id:[0-9]{1,10}")
"""A token's name under vLLM's `--return-tokens-as-token-ids`."""

_OPENING = 256


class _Entries(msgspec.Struct):
    """Wraps a list of tokens, since msgspec caches conversions to a struct but not to `list[Token]`."""

    content: list[Token]


class _RawEntries(msgspec.Struct):
    content: list[msgspec.Raw]


class _Holder(msgspec.Struct):
    """An object of a reply or an event, with only the fields that lead to logprobs."""

    logprobs: msgspec.Raw = msgspec.Raw()
    choices: "Sequence[_Holder] | None" = None
    response: "_Holder | None" = None
    output: "Sequence[_Holder] | None" = None
    item: "_Holder | None" = None
    content: "Sequence[_Holder] | None" = None
    part: "_Holder | None" = None

    def spans(self, *path: str | int) -> Iterator[tuple[tuple[str | int, ...], msgspec.Raw]]:
        """Yields the JSON of each `logprobs` that lists tokens, after the path of the object that has it."""
        if b'"token"' in bytes(memoryview(self.logprobs)[:_OPENING]):
            yield path, self.logprobs
        for name in self.__struct_fields__[1:]:
            if isinstance(inner := getattr(self, name), _Holder):
                yield from inner.spans(*path, name)
            elif inner:
                for index, each in enumerate(inner):
                    yield from each.spans(*path, name, index)


_decode_holder = msgspec.json.Decoder(_Holder).decode
_decode_entries = msgspec.json.Decoder(_Entries).decode
_decode_token = msgspec.json.Decoder(Token).decode


def decode_without_logprobs(data: bytes) -> Json:
    """Decodes a reply or an event, and leaves its logprobs as `msgspec.Raw`, which is encoded unchanged.

    Logprobs are most of a response and we use few of their fields, so this saves decoding them all.
    """
    rest, position = [], 0
    try:
        spans = list(_decode_holder(data).spans())
        for _, span in spans:
            # A span does not know its offset. Searching for all of it would cost as much as decoding it.
            start = data.index(memoryview(span)[:_OPENING], position)
            if not data.startswith(span, start):
                raise ValueError("Something else opens as these logprobs do.")
            rest.append(data[position:start])
            position = start + len(span)
    except (ValueError, RecursionError):
        return codec.decode_reply(data)
    reply = codec.decode_reply(b"null".join((*rest, data[position:])))
    for path, span in spans:
        holder: Any = reply
        for step in path:
            holder = holder[step]
        if holder["logprobs"] is not None:
            # What was cut out was a copy of them, in another field.
            return codec.decode_reply(data)
        holder["logprobs"] = span
    return reply


def tokens_in(logprobs: msgspec.Raw | bytes) -> list[Token] | None:
    """Decodes the tokens of a chat choice's logprobs. None if they are not in the usual form."""
    try:
        if len(logprobs) <= codec.LONG_REPLY:
            tokens = _decode_entries(logprobs).content
        else:
            # Decode token by token, since one long call would hold the GIL and stall the event loop.
            tokens = list(map(_decode_token, msgspec.json.decode(logprobs, type=_RawEntries).content))
    except ValueError:
        return None
    return None if tokens and TOKEN_ID.fullmatch(tokens[0].text) else tokens


def _spell_out(tokens: list[Token], entries: list[Json]) -> None:
    """Gives tokens that are named by id their text, which chat responses carry in `bytes`."""
    for token, entry in zip(tokens, entries, strict=True):
        spelling = entry.get("bytes")
        if isinstance(spelling, list) and all(byte in range(256) for byte in spelling):
            give_text(token, bytes(map(int, spelling)).decode(errors="replace"))


def give_text(token: Token, text: str) -> None:
    """Replaces a token's id with its text, also where it is among its own alternatives."""
    for alternative in token.alternatives:
        if alternative.text == token.text:
            alternative.text = text
    token.text = text


def read_entries(draft: Draft, entries: Any) -> None:
    """Adds logprob entries in the chat and Responses format to a draft, or marks it as malformed."""
    if isinstance(entries, msgspec.Raw):
        if (tokens := tokens_in(b'{"content":%b}' % entries)) is not None:
            draft.tokens += tokens
            return
        entries = codec.decode_raw(entries)
    try:
        tokens = msgspec.convert({"content": entries}, _Entries).content
        if tokens and TOKEN_ID.fullmatch(tokens[0].text):
            _spell_out(tokens, entries)
        draft.tokens += tokens
    except (msgspec.ValidationError, UnicodeEncodeError):
        try:
            draft.tokens += [_token(entry) for entry in entries]
        except (TypeError, KeyError, AttributeError, ValueError, OverflowError):
            draft.malformed = True


def read_columns(draft: Draft, logprobs: Json) -> None:
    """Adds logprobs in the legacy format of parallel arrays to a draft. Some servers use it for chat too."""
    try:
        texts, values = logprobs["tokens"], list(logprobs["token_logprobs"])
        if len(texts) != len(values):
            raise ValueError("Each token needs a logprob.")
        if values and values[0] is None and not draft.tokens:
            values[0] = 0.0  # The first token of an echoed prompt has no probability.
        draft.tokens += [
            Token(_text(text), _logprob(value), _alternatives(top))
            for text, value, top in zip_longest(texts, values, logprobs.get("top_logprobs") or ())
        ]
    except (TypeError, KeyError, AttributeError, ValueError, OverflowError):
        draft.malformed = True


def trim_entries(entries: Any, alternatives: int) -> None:
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and isinstance(top := entry.get("top_logprobs"), list):
            del top[alternatives:]


def trim_columns(logprobs: Json, alternatives: int) -> None:
    """Keep the best alternatives, and the sampled token, which this API always lists."""
    for sampled, top in zip(logprobs.get("tokens") or (), logprobs.get("top_logprobs") or (), strict=False):
        if isinstance(top, list):
            del top[alternatives:]
            continue
        for text in sorted(top or (), key=lambda text: -_logprob(top[text]))[alternatives:]:
            if text != sampled:
                del top[text]


def _token(entry: Json) -> Token:
    return Token(_text(entry["token"]), _logprob(entry["logprob"]), _alternatives(entry.get("top_logprobs")))


def _alternatives(top: Any) -> list[Alternative]:
    pairs = top.items() if isinstance(top, dict) else ((each["token"], each["logprob"]) for each in top or ())
    return [Alternative(_text(text), _logprob(value)) for text, value in pairs]


def _logprob(value: Any) -> float:
    # Servers that cannot write minus infinity write null.
    return float("-inf") if value is None else float(value)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("A token must be text.")
    return value
