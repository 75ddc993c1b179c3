"""Writes generated tokens as chat completions, legacy completions and Responses, whole or streamed."""

import time
import uuid
from collections.abc import AsyncIterator, Iterable
from itertools import count
from typing import Any

import msgspec

from .generator import GenerationJob, Service
from .requests import Generation
from .sequence import GeneratedToken, RankedToken, Sequence, Speller

Json = dict[str, Any]


def frame(payload: Json) -> bytes:
    """Encode a payload as a server-sent event."""
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


class Responder:
    """Starts a request's generation and formats the result. Each API has a subclass."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, request: Generation, prompts: list[list[int]]) -> None:
        self.request = request
        self.job = GenerationJob(service, request, prompts)
        self.head = {
            "id": self.id_prefix + uuid.uuid4().hex,
            "created": int(time.time()),
            "model": service.name,
        }
        self._vocabulary = service.vocabulary

    def choice(self, steps: list[GeneratedToken]) -> Json:
        """Return the fields of a choice that are specific to this API."""
        raise NotImplementedError

    def opening(self) -> Iterable[Json]:
        """Return the choices to stream before the first token."""
        return ()

    async def whole(self) -> Json:
        by_choice: list[list[GeneratedToken]] = [[] for _ in self.job.sequences]
        async for step in self.job.steps():
            by_choice[step.choice].append(step)
        choices = list(map(self._choice, by_choice))
        return self.head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def frames(self) -> AsyncIterator[bytes]:
        head = self.head | {"object": self.chunk_object}
        for choice in self.opening():
            yield frame(head | {"choices": [choice]})
        async for step in self.job.steps():
            yield frame(head | {"choices": [self._choice([step])]})
        if self.request.stream_options.include_usage:
            yield frame(head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def candidates(self, spelling: str, scored: RankedToken) -> list[tuple[str, float]]:
        """Return (text, logprob) for the sampled token and then the alternatives by rank, as vLLM does."""
        others = [
            (self._vocabulary.spell(token), value) for token, value in scored.best if token != scored.token
        ]
        return [(spelling, scored.logprob), *others]

    def entries(self, steps: list[GeneratedToken]) -> list[Json]:
        """Return logprobs in the format that the chat and Responses APIs share."""
        entries = []
        for step in steps:
            if step.scored:
                listed = [
                    {"token": text, "logprob": value, "bytes": list(text.encode())}
                    for text, value in self.candidates(step.spelling, step.scored)
                ]
                entries.append(listed[0] | {"top_logprobs": listed[: self.request.alternatives]})
        return entries

    def prompt_logprobs(self, sequence: Sequence) -> list[Json | None] | None:
        if self.request.prompt_logprobs is None:
            return None
        speller = Speller(self._vocabulary)
        speller.spell(sequence.tokens[0])
        return [
            None,
            *(self._by_id(speller.spell(scored.token), scored) for scored in sequence.prompt_scores),
        ]

    def _by_id(self, spelling: str, scored: RankedToken) -> Json:
        listed = {
            str(scored.token): {"logprob": scored.logprob, "rank": scored.rank, "decoded_token": spelling}
        }
        for rank, (token, value) in enumerate(scored.best, start=1):
            entry = {"logprob": value, "rank": rank, "decoded_token": self._vocabulary.spell(token)}
            listed.setdefault(str(token), entry)
        return listed

    def _choice(self, steps: list[GeneratedToken]) -> Json:
        last = steps[-1]
        ending = {"finish_reason": last.finish_reason, "stop_reason": last.stop_reason}
        return {"index": last.choice} | self.choice(steps) | ending

    def _usage(self) -> Json:
        prompt, completion = self.job.prompt_tokens, self.job.completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class ChatReply(Responder):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterable[Json]:
        delta = {"role": "assistant", "content": ""}
        for sequence in self.job.sequences:
            yield {"index": sequence.choice, "delta": delta, "logprobs": None, "finish_reason": None}

    def choice(self, steps: list[GeneratedToken]) -> Json:
        text = "".join(step.text for step in steps)
        logprobs = None if self.request.alternatives is None else {"content": self.entries(steps)}
        if self.request.stream:
            return {"delta": {"content": text} if text else {}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": text, "refusal": None}, "logprobs": logprobs}

    async def whole(self) -> Json:
        return await super().whole() | {"prompt_logprobs": self.prompt_logprobs(self.job.sequences[0])}


class CompletionReply(Responder):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, service: Service, request: Generation, prompts: list[list[int]]) -> None:
        super().__init__(service, request, prompts)
        self._offsets = [0] * len(self.job.sequences)

    def choice(self, steps: list[GeneratedToken]) -> Json:
        choice = {"text": "".join(step.text for step in steps), "logprobs": self._columns(steps)}
        if self.request.stream:
            return choice
        return choice | {"prompt_logprobs": self.prompt_logprobs(self.job.sequences[steps[0].choice])}

    def _columns(self, steps: list[GeneratedToken]) -> Json | None:
        columns: Json = {"text_offset": [], "tokens": [], "token_logprobs": [], "top_logprobs": []}
        for step in steps:
            if step.scored is None:
                return None
            columns["text_offset"].append(self._offsets[step.choice])
            columns["tokens"].append(step.spelling)
            columns["token_logprobs"].append(step.scored.logprob)
            # Reversed, so that when two tokens have the same text, the sampled or likelier one wins.
            columns["top_logprobs"].append(dict(reversed(self.candidates(step.spelling, step.scored))))
            self._offsets[step.choice] += len(step.spelling)
        return columns


class ResponsesReply(Responder):
    id_prefix = "resp_"

    async def whole(self) -> Json:
        return self._finished([step async for step in self.job.steps()])

    async def frames(self) -> AsyncIterator[bytes]:
        numbers = count()
        async for name, fields in self._events():
            kind = f"response.{name}"
            yield f"event: {kind}\n".encode() + frame(
                {"type": kind, "sequence_number": next(numbers)} | fields
            )

    async def _events(self) -> AsyncIterator[tuple[str, Json]]:
        item = self._message("in_progress", [])
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        yield "created", {"response": self._response("in_progress")}
        yield "in_progress", {"response": self._response("in_progress")}
        yield "output_item.added", {"output_index": 0, "item": item}
        yield "content_part.added", place | {"part": self._part([])}
        steps = []
        async for step in self.job.steps():
            steps.append(step)
            yield "output_text.delta", place | {"delta": step.text, "logprobs": self.entries([step])}
        response = self._finished(steps)
        [item] = response["output"]
        [part] = item["content"]
        yield "output_text.done", place | {"text": part["text"], "logprobs": part["logprobs"]}
        yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": 0, "item": item}
        # vLLM ends with this event even when the status is "incomplete".
        yield "completed", {"response": response}

    def _part(self, steps: list[GeneratedToken]) -> Json:
        text = "".join(step.text for step in steps)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.entries(steps)}

    def _message(self, status: str, content: list[Json]) -> Json:
        message_id = self.head["id"].replace(self.id_prefix, "msg_")
        return {
            "id": message_id,
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": content,
        }

    def _response(self, status: str) -> Json:
        return {
            "id": self.head["id"],
            "object": "response",
            "created_at": self.head["created"],
            "model": self.head["model"],
            "status": status,
            "output": [],
            "tools": [],
            "tool_choice": "none",
            "parallel_tool_calls": False,
        }

    def _finished(self, steps: list[GeneratedToken]) -> Json:
        is_cut = steps[-1].finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        return self._response(status) | {
            "output": [self._message(status, [self._part(steps)])],
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": self.job.prompt_tokens,
                "output_tokens": len(steps),
                "total_tokens": self.job.prompt_tokens + len(steps),
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }
