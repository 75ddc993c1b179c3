"""Turns a request into what the checker reads: its trusted parts, unchanged, and the question."""

import re
from collections.abc import Collection, Iterable, Iterator

from ..prompt import Origin, Passage, Prompt
from ..text import encodable, sentence_ends
from .windows import Piece

SHORTEST_SYSTEM = 30
SHORTEST_USER = 80
"""The fewest bytes in which a system or a user message can hold a passage.

A shorter message starts no check, and nor does a user's single short sentence.
"""
QUESTION_BYTES = 240
EARLIER_ANSWER_CHARACTERS = 300
"""An earlier answer is no evidence. Its beginning is shown, to say what a follow-up is about."""

# Backends read `<|im_end|>`, `</think>` or `[INST]` in a message as control tokens. A space breaks them up.
_CONTROL = re.compile(r"<(?=[|｜]|/?(?:s|think|\w+_of_turn|turn\|)>)|\[(?=/?[A-Z_]{4,20}\])")


def holds_evidence(prompt: Prompt, trusted: Collection[Origin]) -> bool:
    """Whether a request may hold evidence. The checker decides whether it really does."""
    if any(passage.origin in trusted for passage in (*prompt.context, *prompt.documents)):
        return True
    return any(_may_be_evidence(each.role, each.text) for each in prompt.messages if each.role in trusted)


def _may_be_evidence(role: str, text: str) -> bool:
    size = len(encodable(text[:SHORTEST_USER]).encode())
    if role == "user":
        return size >= SHORTEST_USER and (len(text) > QUESTION_BYTES or bool(sentence_ends(text.strip())))
    return role == "tool" or size >= SHORTEST_SYSTEM


def pieces_of(prompt: Prompt, trusted: Collection[Origin], found: Iterable[Passage] = ()) -> list[Piece]:
    """The trusted evidence as pieces: the search results in `found`, the request's passages, its messages."""
    passages = [each for each in (*found, *prompt.documents, *prompt.context) if each.origin in trusted]
    return [*map(piece_of, passages), *messages_of(prompt, trusted)]


def piece_of(passage: Passage) -> Piece:
    return Piece("document", encodable(passage.text), passage.source, passage.origin)


def messages_of(prompt: Prompt, trusted: Collection[Origin]) -> Iterator[Piece]:
    """The trusted messages and tool calls as pieces, with the beginning of each earlier answer."""
    calls: dict[str, str] = {}
    for number, message in enumerate(prompt.messages, 1):
        role, text, source = message.role, encodable(message.text), f"message {number} ({message.role})"
        if role == "assistant":
            if text.strip():
                yield Piece(role, text[:EARLIER_ANSWER_CHARACTERS])
            for call in message.calls if "tool" in trusted else ():
                calls[call.id] = encodable(f"{call.name} {call.arguments}")
                yield Piece("call", calls[call.id])
        elif role == "tool" and role in trusted:
            yield Piece(role, text, source, role, header=calls.get(message.call_id, ""))
        elif (role == "system" or role == "user") and role in trusted and text.strip():
            yield Piece(role, text, source, role)


def question_of(prompt: Prompt) -> str:
    """The user's latest message, cut short if it is long."""
    return shortened(prompt.question)


def shortened(message: str) -> str:
    """Cut a long message down to its start and its end, which is where the question usually stands."""
    question = encodable(message).strip().encode()
    if len(question) > QUESTION_BYTES:
        question = question[: QUESTION_BYTES // 3] + b" ... " + question[-2 * QUESTION_BYTES // 3 :]
    return question.decode(errors="ignore")


def inert(text: str) -> str:
    """`text` with a chat template's control tokens broken up, and without lone surrogates."""
    return _CONTROL.sub(r"\g<0> ", encodable(text))
