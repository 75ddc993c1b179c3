"""Reads and edits lists of messages, which are nearly the same in chat completions and Responses."""

from collections.abc import Iterator, Sequence
from typing import Any

from ...engine.prompt import Message, Passage, ToolCall
from ..errors import ApiError
from .base import VERDICT_KEY, text_or_empty
from .codec import Json, encode

MAX_MESSAGES = 20_000

_ROLES = {"developer": "system", "function": "tool"}
_PARAGRAPH = "\n\n"


def objects(value: Any) -> list[Json]:
    """Returns the JSON objects in a list. Anything malformed is skipped, for the backend to refuse."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    return _PARAGRAPH.join(part["text"] for part in _text_parts(content))


def conversation(value: Any) -> list[Json]:
    """Returns the objects in a list of messages. Raises a 400 if there are too many."""
    if isinstance(value, list) and len(value) > MAX_MESSAGES:
        raise ApiError(400, f"The request has over {MAX_MESSAGES:,} messages.", code="too_many_values")
    return objects(value)


def read_message(item: Json) -> Message:
    role, content = str(item.get("role")), item.get("content")
    role = _ROLES.get(role, role)
    if len(item) == 2 and isinstance(content, str):
        return Message(role, content)
    attachments = sum("text" not in part and "refusal" not in part for part in objects(content))
    calls = tuple(map(read_call, calls_in(item)))
    return Message(role, text_of(content), calls, text_or_empty(item.get("tool_call_id")), attachments)


def write_message(message: Message) -> Json:
    """Returns the chat message that `read_message` reads as `message`. An attachment is an empty part."""
    item: Json = {"role": message.role, "content": message.text}
    if message.attachments:
        item["content"] = [{"type": "text", "text": message.text}, *[{"type": "file"}] * message.attachments]
    if message.calls:
        item["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    if message.call_id:
        item["tool_call_id"] = message.call_id
    return item


def read_documents(value: Any) -> tuple[Passage, ...]:
    """Reads vLLM's `documents` as passages. Key names depend on the chat template, so all text is read."""
    passages = []
    for number, document in enumerate(conversation(value), 1):
        fields = {key: text for key, text in document.items() if isinstance(text, str) and text.strip()}
        if fields:
            source = fields.get("title") or fields.get("doc_id") or f"document {number}"
            own_id = document.get("doc_id", document.get("id"))
            cited_as = str(own_id)[:200] if isinstance(own_id, str | int) else ""
            passages.append(Passage("\n".join(fields.values()), source[:200], "system", cited_as))
    return tuple(passages)


def calls_in(message: Json) -> list[Json]:
    return objects(message.get("tool_calls") or [message.get("function_call")])


def read_call(call: Json) -> ToolCall:
    """Reads a tool call from a chat message, a stream's fragment or a Responses item."""
    inner = next(iter(objects([call.get("function"), call.get("custom")])), call)
    arguments = inner.get("arguments") or inner.get("input") or ""
    return ToolCall(
        text_or_empty(inner.get("name")),
        arguments if isinstance(arguments, str) else encode(arguments).decode(),
        text_or_empty(call.get("call_id") or call.get("id")),
    )


def ends_with_user_text(messages: Any) -> bool:
    last = messages[-1] if isinstance(messages, list) and messages else None
    return (
        isinstance(last, dict) and last.get("role") == "user" and bool(text_of(last.get("content")).strip())
    )


def with_final_text(messages: list[Json], text: str) -> list[Json]:
    *earlier, last = messages
    content = last["content"]
    return [*earlier, last | {"content": text if isinstance(content, str) else _with_text(content, text)}]


def clean_assistant_messages(messages: Any, notices: Sequence[str]) -> None:
    """Removes our verdicts and notices from the earlier answers that a client sends back."""
    for message in conversation(messages):
        if message.get("role") != "assistant":
            continue
        if message.pop(VERDICT_KEY, None) is not None and "type" not in message:
            message.pop("id", None)
        if isinstance(content := message.get("content"), str):
            message["content"] = _without_notice(content, notices)
        for part in _text_parts(content):
            part["text"] = _without_notice(part["text"], notices)


def _without_notice(text: str, notices: Sequence[str]) -> str:
    for notice in notices:
        # An app may have trimmed the answer or added to it, so the notice need not be at the end.
        before, found, after = text.rpartition(notice.strip())
        text = before.rstrip() + after if found else text
    return text


def _text_parts(content: Any) -> Iterator[Json]:
    return (part for part in objects(content) if isinstance(part.get("text"), str))


def _with_text(content: list[Any], text: str) -> list[Any]:
    """Spreads the paragraphs of `text` over the text parts. Images and other parts keep their places."""
    parts = [dict(part) if isinstance(part, dict) else part for part in content]
    *others, last = _text_parts(parts)
    paragraphs = text.split(_PARAGRAPH)
    for part in others:
        count = part["text"].count(_PARAGRAPH) + 1
        part["text"], paragraphs = _PARAGRAPH.join(paragraphs[:count]), paragraphs[count:]
    last["text"] = _PARAGRAPH.join(paragraphs)
    return parts
