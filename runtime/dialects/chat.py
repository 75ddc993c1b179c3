"""The dialects of POST /v1/chat/completions and the legacy POST /v1/completions."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

from msgspec import Raw, structs

from ...engine.prompt import Message, Passage, Prompt, ToolCall
from ..errors import bad_response
from . import messages
from .base import Dialect, count_or_zero
from .choices import ChoicesDialect
from .codec import Json, decode_raw, decode_reply
from .logprobs import (
    decode_without_logprobs,
    read_columns,
    read_entries,
    tokens_in,
    trim_columns,
    trim_entries,
)
from .stream import ChoiceState

REASONING_KEYS = ("reasoning", "reasoning_content")
_GRAMMAR_KEYS = frozenset(
    (
        "structured_outputs",
        "guided_json",
        "guided_regex",
        "guided_choice",
        "guided_grammar",
        "grammar",
        "json_schema",
    )
)


def is_structured(body: Json) -> bool:
    """Whether the request constrains the answer to JSON, a grammar or a list of choices."""
    shape = body.get("response_format")
    if isinstance(shape, dict) and shape.get("type") not in (None, "text"):
        return True
    return any(body[key] for key in _GRAMMAR_KEYS.intersection(body))


class Chat(ChoicesDialect):
    path = "/v1/chat/completions"
    conversation_key = "messages"
    unguardable_options = (*Dialect.unguardable_options, "audio", "echo")

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        # vLLM drops the logprobs with the reasoning, so we ask for both and drop them ourselves.
        self._hides_reasoning = body.get("include_reasoning", True) not in (True, None)
        if self._hides_reasoning:
            body["include_reasoning"] = True

    def _alternatives_wanted(self) -> int | None:
        return count_or_zero(self.body.get("top_logprobs")) if self.body.get("logprobs") is True else None

    def _logprob_options(self, alternatives: int) -> Json:
        return {"logprobs": True, "top_logprobs": alternatives}

    def clean_history(self, notices: Sequence[str]) -> None:
        messages.clean_assistant_messages(self.body.get("messages"), notices)

    def prompt(self, context: tuple[Passage, ...]) -> Prompt:
        said = tuple(map(messages.read_message, messages.conversation(self.body.get("messages"))))
        # Some backends take a final message from the assistant as the start of the answer, unasked.
        spliced = bool(self.body.get("continue_final_message") or (said and said[-1].role == "assistant"))
        documents = messages.read_documents(self.body["documents"]) if "documents" in self.body else ()
        return Prompt(said, context, is_structured(self.body), spliced, self.temperature, documents)

    def ends_with_question(self) -> bool:
        continued = self.body.get("continue_final_message")
        return not continued and messages.ends_with_user_text(self.body.get("messages"))

    def with_question(self, question: str) -> Json:
        return self.body | {"messages": messages.with_final_text(self.body["messages"], question)}

    def decode(self, data: bytes) -> Json:
        return decode_reply(data) if self.trims_logprobs else decode_without_logprobs(data)

    def read_choice(self, choice: Json, lane: ChoiceState, key: str) -> None:
        message = choice.get(key)
        if message is None and key == "delta":
            message = choice[key] = {}
        if not isinstance(message, dict):
            raise bad_response(f"a choice without a {key}")
        content = message.get("content")
        if content and not isinstance(content, str):
            content = messages.text_of(content)
        elif lane.text_filter:
            kept = lane.text_filter.feed(content or "", lane.finished)
            if content or kept:
                content = message["content"] = kept
        if content:
            lane.draft.add_text(content)
        if len(message) > 1 or not content:
            self._read_extras(message, lane)
        if (logprobs := choice.get("logprobs")) or (content and logprobs == 0):
            self._read_logprobs(choice, logprobs, lane)
        if lane.finished:
            lane.draft.truncated = choice.get("finish_reason") == "length"
            for index, (name, arguments) in lane.calls.items():
                lane.draft.calls[index] = ToolCall(next(filter(None, name), ""), "".join(arguments))
            if self._hides_reasoning and lane.draft.reasoning and choice.get("token_ids"):
                choice["token_ids"] = None

    def _read_extras(self, message: Json, lane: ChoiceState) -> None:
        draft = lane.draft
        if message.get("tool_calls") or message.get("function_call"):
            draft.calls_tool = True
            for position, piece in enumerate(messages.calls_in(message)):
                call, index = messages.read_call(piece), piece.get("index")
                name, arguments = lane.calls.setdefault(
                    index if isinstance(index, int) else position, ([], [])
                )
                name.append(call.name)
                arguments.append(call.arguments)
        draft.refused |= bool(message.get("refusal"))
        thoughts = [key for key in REASONING_KEYS if message.get(key) and isinstance(message[key], str)]
        if thoughts:
            draft.reasoning.append(message[thoughts[0]])
            message.update(dict.fromkeys(thoughts) if self._hides_reasoning else {})

    def _read_logprobs(self, choice: Json, logprobs: object, lane: ChoiceState) -> None:
        if isinstance(logprobs, Raw):
            if (tokens := tokens_in(logprobs)) is None:
                self._read_logprobs(choice, decode_raw(logprobs), lane)
            else:
                lane.draft.tokens += tokens
        elif isinstance(logprobs, int | float) and isinstance(delta := choice.get("delta"), dict):
            # Together streams each token with a bare number.
            read_entries(lane.draft, [{"token": delta.get("content"), "logprob": logprobs}])
        elif not isinstance(logprobs, dict):
            lane.draft.malformed = True
        elif entries := logprobs.get("content"):
            read_entries(lane.draft, entries)
            if self.trims_logprobs:
                trim_entries(entries, self.wanted or 0)
        elif logprobs.get("tokens"):
            # Together answers this API in the legacy format.
            read_columns(lane.draft, logprobs)
        if self.wanted is None or (self._hides_reasoning and lane.draft.reasoning):
            choice["logprobs"] = None

    def append_text(self, choice: Json, key: str, text: str) -> None:
        message = choice.setdefault(key, {"role": "assistant"} if key == "message" else {})
        if isinstance(content := message.get("content"), list):
            content.append({"type": "text", "text": text})
        else:
            message["content"] = (content or "") + text

    def as_chunk(self, choice: Json) -> Json:
        delta = {name: value for name, value in choice["message"].items() if value and name != "role"}
        return {name: value for name, value in choice.items() if name != "message"} | {"delta": delta}


class Completions(ChoicesDialect):
    path = "/v1/completions"
    conversation_key = "prompt"

    def _alternatives_wanted(self) -> int | None:
        wanted = self.body.get("logprobs")
        return wanted if isinstance(wanted, int) and wanted is not False else None

    def _logprob_options(self, alternatives: int) -> Json:
        return {"logprobs": alternatives}

    @cached_property
    def _prompts(self) -> list[str]:
        """The text of each prompt in the batch. It is empty for a prompt given as token ids."""
        prompt = self.body.get("prompt")
        batch = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
        return [each if isinstance(each, str) else "" for each in batch]

    def _prompt_of(self, choice: int) -> str:
        prompts = self._prompts
        return prompts[min(max(choice // super().choice_count, 0), len(prompts) - 1)]

    @property
    def choice_count(self) -> int:
        return super().choice_count * len(self._prompts)

    def clean_history(self, notices: Sequence[str]) -> None:
        for notice in notices if isinstance(self.body.get("prompt"), str) else ():
            self.body["prompt"] = self.body["prompt"].replace(notice, "")

    def prompt(self, context: tuple[Passage, ...]) -> Prompt:
        said = (Message("user", self._prompts[0]),)
        return Prompt(
            said, context, is_structured(self.body), bool(self.body.get("suffix")), self.temperature
        )

    def prompt_of(self, choice: int, first: Prompt) -> Prompt | None:
        own = self._prompt_of(choice)
        return None if own is self._prompts[0] else structs.replace(first, messages=(Message("user", own),))

    def ends_with_question(self) -> bool:
        # A raw prompt is text to continue, and its exact form matters.
        return False

    def with_question(self, question: str) -> Json:
        return self.body | {"prompt": question}

    def unstreamed(self) -> Self:
        """Returns a copy that asks for one whole answer, to the first prompt only of a batch."""
        twin = super().unstreamed()
        if len(self._prompts) > 1:
            twin.body["prompt"], twin._prompts = self.body["prompt"][0], self._prompts[:1]
        return twin

    def new_lane(self, index: int) -> ChoiceState:
        lane = super().new_lane(index)
        lane.draft.echo = self._prompt_of(index) if self.body.get("echo") else ""
        return lane

    def read_choice(self, choice: Json, lane: ChoiceState, key: str) -> None:
        text = choice.get("text")
        if not isinstance(text, str) and (text is not None or key == "message"):
            raise bad_response("a choice without text")
        if text:
            lane.draft.add_text(text)
        lane.draft.truncated = choice.get("finish_reason") == "length"
        if logprobs := choice.get("logprobs"):
            self._read_logprobs(logprobs, lane)
        if self.wanted is None:
            added = (
                ["logprobs"]
                if self.body.get("prompt_logprobs") is not None
                else ["logprobs", "prompt_logprobs"]
            )
            choice.update({name: None for name in added if name in choice})

    def _read_logprobs(self, logprobs: object, lane: ChoiceState) -> None:
        surplus = self.wanted if self.asked else None
        if not isinstance(logprobs, dict):
            lane.draft.malformed = True
        elif "content" in logprobs:
            # llama.cpp answers this API in the chat format.
            read_entries(lane.draft, logprobs["content"] or [])
            if surplus is not None:
                trim_entries(logprobs["content"], surplus)
        else:
            read_columns(lane.draft, logprobs)
            if surplus is not None and not lane.draft.malformed:
                trim_columns(logprobs, surplus)

    def append_text(self, choice: Json, key: str, text: str) -> None:
        choice["text"] = (choice.get("text") or "") + text

    def as_chunk(self, choice: Json) -> Json:
        return choice
