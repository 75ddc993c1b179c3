"""The dialect of OpenAI's Responses API, POST /v1/responses."""

import re
from collections.abc import Iterator, Sequence
from uuid import uuid4

from msgspec import structs

from ...engine.delivery import Delivery
from ...engine.draft import Draft
from ...engine.prompt import Message, Passage, Prompt
from ...engine.reprompt.report import Reason
from ...engine.verdict import Action
from ..errors import ReportedError, bad_response
from . import messages
from .base import Dialect, count_or_zero, drop_echoes, text_or_empty
from .codec import Json, decode_reply
from .logprobs import decode_without_logprobs, read_entries, trim_entries
from .messages import objects

_LOGPROBS = "message.output_text.logprobs"
_CLIENT_CALLS = frozenset(
    f"{tool}_call" for tool in ("function", "custom_tool", "computer", "local_shell", "shell", "apply_patch")
)
_OPAQUE_ITEMS = ("item_reference", "compaction")
"""Input items that stand for text which only the backend has."""
_AGENTS = re.compile(rb"agents/|codex", re.IGNORECASE)
"""How the `User-Agent` of the OpenAI Agents SDK and of Codex begins."""


class Responses(Dialect):
    path = "/v1/responses"
    conversation_key = "input"
    # With an id of its choosing, a client could store an answer under another answer's verdict.
    unguardable_options = (*Dialect.unguardable_options, "enable_response_messages", "request_id")
    completes_blocks = False
    """Whether a blocked response gets the status `completed` instead of `incomplete`."""

    def suit(self, user_agent: bytes) -> None:
        """Sends blocked responses as `completed` to clients that cannot handle `incomplete`.

        On that status the Agents SDK raises, and Codex repeats its request.
        """
        self.completes_blocks = bool(_AGENTS.match(user_agent))

    def unguardable_option(self, action: Action) -> str | None:
        if action != "flag" and self.body.get("background"):
            return "background"
        if action == "block" and self.body.get("include_reasoning", True) not in (True, None):
            return "include_reasoning"
        return super().unguardable_option(action)

    def with_logprobs(self, body: Json, alternatives: int) -> Json:
        # We never see a background answer being written, and the client would get our logprobs with it.
        unseen = body.get("background") and not self.streamed
        return body if unseen else super().with_logprobs(body, alternatives)

    @property
    def is_stored(self) -> bool:
        return self.body.get("store") is not False

    def obstacle(self) -> Reason | None:
        # The client already has the id under which the backend stores the first answer.
        return "stored_response" if self.streamed and self.is_stored else None

    def _included(self) -> list[object]:
        included = self.body.get("include")
        return included if isinstance(included, list) else []

    def _alternatives_wanted(self) -> int | None:
        return count_or_zero(self.body.get("top_logprobs")) if _LOGPROBS in self._included() else None

    def _logprob_options(self, alternatives: int) -> Json:
        others = [each for each in self._included() if each != _LOGPROBS]
        return {"include": [*others, _LOGPROBS], "top_logprobs": alternatives}

    def clean_history(self, notices: Sequence[str]) -> None:
        messages.clean_assistant_messages(self.body.get("input"), notices)

    def prompt(self, context: tuple[Passage, ...]) -> Prompt:
        given, instructions, text = (self.body.get(key) for key in ("input", "instructions", "text"))
        conversation = [Message("system", instructions)] if isinstance(instructions, str) else []
        conversation += [Message("user", given)] if isinstance(given, str) else _read_items(objects(given))
        shape = text.get("format") if isinstance(text, dict) else None
        formatted = isinstance(shape, dict) and shape.get("type") not in (None, "text")
        structured = formatted or bool(self.body.get("structured_outputs"))
        spliced = bool(conversation) and conversation[-1].role == "assistant"
        continues = bool(self.body.get("previous_response_id")) or self._names_stored_text()
        return Prompt(
            tuple(conversation), context, structured, spliced, self.temperature, continues=continues
        )

    def after(self, earlier: Prompt, own: Prompt) -> Prompt:
        """Returns the request's `own` prompt with the `earlier` turns of its `previous_response_id` added.

        The request's `instructions` replace the system message that opened those turns.
        """
        before, latest = earlier.messages, own.messages
        if isinstance(self.body.get("instructions"), str):
            rest = before[1:] if before[0].role == "system" else before
            before, latest = (latest[0], *rest), latest[1:]
        continues = earlier.continues or self._names_stored_text()
        return structs.replace(own, messages=(*before, *latest), continues=continues)

    def _names_stored_text(self) -> bool:
        """Whether the model reads text that the backend holds, besides any previous response."""
        if self.body.get("conversation") or self.body.get("prompt"):
            return True
        return any(item.get("type") in _OPAQUE_ITEMS for item in objects(self.body.get("input")))

    def ends_with_question(self) -> bool:
        given = self.body.get("input")
        return bool(given.strip()) if isinstance(given, str) else messages.ends_with_user_text(given)

    def with_question(self, question: str) -> Json:
        given = self.body["input"]
        return self.body | {
            "input": question if isinstance(given, str) else messages.with_final_text(given, question)
        }

    def decode(self, data: bytes) -> Json:
        return decode_reply(data) if self.trims_logprobs else decode_without_logprobs(data)

    def read(self, reply: Json) -> list[Draft]:
        if reply.get("status") == "failed" and reply.get("error"):
            raise ReportedError(reply["error"])
        if not isinstance(reply.get("output"), list):
            raise bad_response("a response without a list of output items")
        status = reply.get("status")
        draft = Draft(truncated=status == "incomplete", unwritten=status in ("queued", "in_progress"))
        for item in objects(reply["output"]):
            self._read_item(item, draft)
        self.tidy_response(reply)
        return [draft]

    def _read_item(self, item: Json, draft: Draft) -> None:
        kind = str(item.get("type"))
        if kind == "reasoning":
            draft.reasoning.append(messages.text_of(item.get("content")))
        if kind in _CLIENT_CALLS:
            draft.calls_tool = True
            draft.calls[len(draft.calls)] = messages.read_call(item)
        draft.refused |= any(part.get("type") == "refusal" for part in objects(item.get("content")))
        for part in text_parts(item):
            draft.add_text(self._filtered(part["text"]))
            read_entries(draft, part.get("logprobs") or [])

    def _filtered(self, text: str) -> str:
        return self.text_filter().feed(text, last=True) if self.text_filter else text

    def tidy_response(self, response: Json) -> None:
        """Filters a response's text, and removes the logprobs that the client did not ask for."""
        if self.asked and "top_logprobs" in response:
            response["top_logprobs"] = self.body.get("top_logprobs", 0)
        for item in objects(response.get("output")):
            self.tidy_item(item)

    def tidy_item(self, item: Json) -> None:
        for part in text_parts(item):
            self.tidy_part(part)

    def tidy_part(self, part: Json) -> None:
        if self.text_filter and isinstance(part.get("text"), str):
            part["text"] = self._filtered(part["text"])
        if self.asked and part.get("logprobs"):
            if self.wanted is None:
                part["logprobs"] = []
            trim_entries(part["logprobs"], self.wanted or 0)

    def write(self, reply: Json, deliveries: Sequence[Delivery]) -> None:
        (delivery,) = deliveries
        parts = [part for item in objects(reply["output"]) for part in text_parts(item)]
        if delivery.kind == "block":
            self.mark_blocked(reply, [message_item(text_part(delivery.addition))])
        elif delivery.kind == "warn" and parts:
            parts[-1]["text"] += delivery.addition

    def mark_blocked(self, response: Json, output: list[Json]) -> None:
        drop_echoes(response)
        if self.completes_blocks:
            response.update(output=output, status="completed", incomplete_details=None)
        else:
            details = {"reason": "content_filter"}
            response.update(output=output, status="incomplete", incomplete_details=details)


def _read_items(items: list[Json]) -> Iterator[Message]:
    for item in items:
        if "role" in item:
            yield messages.read_message(item)
        elif str(item.get("type")).endswith("_output"):
            yield Message(
                "tool", messages.text_of(item.get("output")), call_id=text_or_empty(item.get("call_id"))
            )
        elif str(item.get("type")) in _CLIENT_CALLS:
            yield Message("assistant", "", (messages.read_call(item),))


def text_parts(item: Json) -> Iterator[Json]:
    parts = objects(item.get("content")) if item.get("type") == "message" else ()
    return (part for part in parts if part.get("type") == "output_text" and isinstance(part.get("text"), str))


def text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def message_item(*parts: Json) -> Json:
    identity = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant"}
    return identity | {"status": "completed", "content": list(parts)}
