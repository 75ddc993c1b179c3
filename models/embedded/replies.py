"""Writes generated tokens as chat completions and legacy completions, whole or streamed."""

import time
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any

import msgspec

from .requests import Generation
from .sampling import Scored
from .sequence import Sequence, Step
from .service import Job, Service
from .text import Speller

Json = dict[str, Any]


def frame(payload: Json) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


class Reply:
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, request: Generation, prompts: list[list[int]]) -> None:
        self.request = request
        self.job = Job(service, request, prompts)
        self.head = {
            "id": self.id_prefix + uuid.uuid4().hex,
            "created": int(time.time()),
            "model": service.name,
        }
        self._vocabulary = service.vocabulary

    def choice(self, steps: list[Step]) -> Json:
        """The part of a choice that differs between the APIs."""
        raise NotImplementedError

    def opening(self) -> Iterable[Json]:
        return ()

    async def whole(self) -> Json:
        by_choice: list[list[Step]] = [[] for _ in self.job.sequences]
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

    def candidates(self, spelling: str, scored: Scored) -> list[tuple[str, float]]:
        """The sampled token first, then the others by rank, as vLLM lists them."""
        others = [
            (self._vocabulary.spell(token), value) for token, value in scored.best if token != scored.token
        ]
        return [(spelling, scored.logprob), *others]

    def entries(self, steps: list[Step]) -> list[Json]:
        """Logprobs in the shape that chat and Responses share."""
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

    def _by_id(self, spelling: str, scored: Scored) -> Json:
        listed = {
            str(scored.token): {"logprob": scored.logprob, "rank": scored.rank, "decoded_token": spelling}
        }
        for rank, (token, value) in enumerate(scored.best, start=1):
            entry = {"logprob": value, "rank": rank, "decoded_token": self._vocabulary.spell(token)}
            listed.setdefault(str(token), entry)
        return listed

    def _choice(self, steps: list[Step]) -> Json:
        last = steps[-1]
        ending = {"finish_reason": last.finish_reason, "stop_reason": last.stop_reason}
        return {"index": last.choice} | self.choice(steps) | ending

    def _usage(self) -> Json:
        prompt, completion = self.job.prompt_tokens, self.job.completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterable[Json]:
        delta = {"role": "assistant", "content": ""}
        for sequence in self.job.sequences:
            yield {"index": sequence.choice, "delta": delta, "logprobs": None, "finish_reason": None}

    def choice(self, steps: list[Step]) -> Json:
        text = "".join(step.text for step in steps)
        logprobs = None if self.request.alternatives is None else {"content": self.entries(steps)}
        if self.request.stream:
            return {"delta": {"content": text} if text else {}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": text, "refusal": None}, "logprobs": logprobs}

    async def whole(self) -> Json:
        return await super().whole() | {"prompt_logprobs": self.prompt_logprobs(self.job.sequences[0])}


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, service: Service, request: Generation, prompts: list[list[int]]) -> None:
        super().__init__(service, request, prompts)
        self._offsets = [0] * len(self.job.sequences)

    def choice(self, steps: list[Step]) -> Json:
        choice = {"text": "".join(step.text for step in steps), "logprobs": self._columns(steps)}
        if self.request.stream:
            return choice
        return choice | {"prompt_logprobs": self.prompt_logprobs(self.job.sequences[steps[0].choice])}

    def _columns(self, steps: list[Step]) -> Json | None:
        columns: Json = {"text_offset": [], "tokens": [], "token_logprobs": [], "top_logprobs": []}
        for step in steps:
            if step.scored is None:
                return None
            columns["text_offset"].append(self._offsets[step.choice])
            columns["tokens"].append(step.spelling)
            columns["token_logprobs"].append(step.scored.logprob)
            # Reversed, so that of two tokens with one spelling the sampled or likelier one stays.
            columns["top_logprobs"].append(dict(reversed(self.candidates(step.spelling, step.scored))))
            self._offsets[step.choice] += len(step.spelling)
        return columns
