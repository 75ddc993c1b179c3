"""Schedules generation: waiting sequences are batched and run through transformers' `generate`."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import jinja2
import torch
import transformers
from msgspec import structs

from .requests import MAX_SEQUENCES, ChatGeneration, CompletionRequest, Generation, Refusal
from .sequence import GeneratedToken, Sequence, TokenDecoder

PROMPT_TOKENS = 8192
"""The most prompt tokens in one batch, padding included. A longer prompt runs alone."""
HELD_TOKENS = 32_768
"""A batch that grows to this many tokens is split, which bounds the memory of its KV cache."""
SCORED_AT_ONCE = 512
"""The prefill chunk size for prompt logprobs. Each token costs a row of logits as wide as the vocabulary."""
GATHER_SECONDS = 0.02
"""How long to wait before forming a batch, so that requests sent together share one."""
PATIENCE = 2
"""A batch decodes for this multiple of its prefill time before waiting requests may interrupt it."""
DEFAULT_CONTEXT_WINDOW = 2048

log = logging.getLogger("comeagain")


class Generator:
    """Runs batches on one thread.

    A running `generate` call cannot take new sequences, so a batch is interrupted when others are waiting,
    and its unfinished sequences are queued and prefilled again.
    """

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self.context_window: int = getattr(config, "max_position_embeddings", DEFAULT_CONTEXT_WINDOW)
        self.vocabulary_size: int = config.vocab_size
        # Each sequence applies its own sampling and stopping options. The checkpoint's generation config
        # would alter the logits before the sequence sees them.
        model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
        self._model = model
        self._waiting: deque[Sequence] = deque()
        self._arrived = threading.Event()

    def submit(self, sequences: list[Sequence]) -> None:
        """Queue sequences for generation. Any thread may call this."""
        self._waiting.extend(sequences)
        self._arrived.set()

    def start(self) -> None:
        threading.Thread(target=self._run, name="generator", daemon=True).start()

    def drain(self) -> None:
        """Run batches until no sequence is waiting."""
        while batch := self._next_batch():
            try:
                self._generate(batch)
            except Exception as error:
                log.exception("A batch failed")
                for sequence in batch:
                    if not sequence.ended:
                        sequence.deliver(error)
            else:
                self._waiting.extend(sequence for sequence in batch if not sequence.ended)

    def _run(self) -> None:
        while self._arrived.wait():
            time.sleep(GATHER_SECONDS)
            self._arrived.clear()
            self.drain()

    def _next_batch(self) -> list[Sequence]:
        """Take the sequence that has waited longest, and the others that fit in a batch with it."""
        batch: list[Sequence] = []
        left: list[Sequence] = []
        for _ in range(len(self._waiting)):
            if not (sequence := self._waiting.popleft()).ended:
                (batch if not batch or _fit_together([*batch, sequence]) else left).append(sequence)
        self._waiting.extendleft(reversed(left))
        return batch

    @torch.inference_mode()
    def _generate(self, batch: list[Sequence]) -> None:
        width = max(len(sequence.tokens) for sequence in batch)
        padding = [[0] * (width - len(sequence.tokens)) for sequence in batch]
        ids = [pad + sequence.tokens for pad, sequence in zip(padding, batch, strict=True)]
        mask = [pad + [1] * (width - len(pad)) for pad in padding]
        longest = self.context_window if len(batch) == 1 else HELD_TOKENS // len(batch)
        started, give_way_at = time.monotonic(), None

        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            """Let each sequence sample its own token, and return logits that force `generate` to take it."""
            chosen = torch.zeros_like(logits)
            for row, sequence in enumerate(batch):
                if not sequence.ended:
                    sequence.advance(logits[row])
                chosen[row, sequence.tokens[-1]] = 1
            return chosen

        def is_over(*_: object, **__: object) -> bool:
            """Stop when all have ended, or when time is up and others wait or many rows have ended."""
            nonlocal give_way_at
            now, ended = time.monotonic(), sum(sequence.ended for sequence in batch)
            give_way_at = give_way_at or now + PATIENCE * (now - started)
            is_hollow = ended >= max(8, len(batch) / 2)
            return ended == len(batch) or (now >= give_way_at and (is_hollow or bool(self._waiting)))

        options, hook = {}, nullcontext()
        if batch[0].needs_prompt_scores:
            options = {"logits_to_keep": 0, "prefill_chunk_size": SCORED_AT_ONCE}
            hook = self._model.register_forward_hook(lambda *call: batch[0].score_prompt(call[-1].logits[0]))
        with hook:
            self._model.generate(
                torch.tensor(ids, device=self._model.device),
                attention_mask=torch.tensor(mask, device=self._model.device),
                max_new_tokens=min(longest, self.context_window) - width,
                logits_processor=transformers.LogitsProcessorList([choose]),
                stopping_criteria=transformers.StoppingCriteriaList([is_over]),
                **options,
            )


def _fit_together(batch: list[Sequence]) -> bool:
    """Whether these sequences can share a batch. Padding to one long prompt would slow the short ones."""
    lengths = [len(sequence.tokens) for sequence in batch]
    return (
        len(batch) <= MAX_SEQUENCES
        and len(batch) * max(lengths) <= min(PROMPT_TOKENS, 2 * sum(lengths) + 128)
        and not (batch[0].needs_prompt_scores or batch[-1].needs_prompt_scores)
    )


PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""The chat template for a model that has none of its own."""
DEFAULT_TEMPERATURE = 0.2
"""Lower than the API's usual 1, at which a small model pads even a right answer with invented details."""
MOST_CHARACTERS_A_TOKEN = 32
"""Text with more characters than this per token of context is refused untokenized, which saves minutes."""


class GenerationJob:
    """The sequences that generate one request's choices, and the queue on which their tokens arrive."""

    def __init__(self, service: "Service", request: Generation, prompts: list[list[int]]) -> None:
        self._steps: asyncio.Queue[GeneratedToken | Exception] = asyncio.Queue()
        deliver = partial(asyncio.get_running_loop().call_soon_threadsafe, self._steps.put_nowait)
        self.prompt_tokens = sum(map(len, prompts))
        self.sequences: list[Sequence] = []
        for prompt in prompts:
            resolved = service.with_defaults(request, prompt)
            choices = range(len(self.sequences), len(self.sequences) + request.n)
            self.sequences += [
                Sequence(choice, prompt, resolved, service.vocabulary, deliver) for choice in choices
            ]
        service.generator.submit(self.sequences)

    @property
    def completion_tokens(self) -> int:
        return sum(sequence.generated for sequence in self.sequences)

    async def steps(self) -> AsyncIterator[GeneratedToken]:
        """Yield the tokens of all choices as they are generated, until every choice has finished."""
        unfinished = len(self.sequences)
        while unfinished:
            step = await self._steps.get()
            if isinstance(step, Exception):
                raise step
            unfinished -= step.finish_reason is not None
            yield step

    def cancel(self) -> None:
        for sequence in self.sequences:
            sequence.ended = True


class Service:
    """The loaded model and its tokenizer. It validates requests and turns them into prompt tokens."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self._defaults = model.generation_config
        ends = self._defaults.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self.vocabulary = TokenDecoder(tokenizer, frozenset(ends))
        self.generator = Generator(model)

    def chat_prompt(self, request: ChatGeneration) -> list[int]:
        if not request.messages:
            raise Refusal("`messages` must hold at least one message.", "messages")
        opens_turn = request.add_generation_prompt
        try:
            text = self.tokenizer.apply_chat_template(
                [message.for_template() for message in request.messages],
                chat_template=None if self.tokenizer.chat_template else PLAIN_TEMPLATE,
                add_generation_prompt=not request.continue_final_message
                if opens_turn is None
                else opens_turn,
                continue_final_message=request.continue_final_message,
                tokenize=False,
                **request.chat_template_kwargs,
            )
        except (ValueError, TypeError, jinja2.TemplateError) as error:
            raise Refusal(f"The model's chat template refused the messages: {error}", "messages") from None
        return self.encode(text, special=False)

    def completion_prompts(self, request: CompletionRequest) -> list[list[int]]:
        given = request.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(prompts) * request.n > 8 * MAX_SEQUENCES:
            raise Refusal(f"A request may ask for at most {8 * MAX_SEQUENCES} completions.", "prompt")
        special = request.add_special_tokens
        return [
            self.encode(one, special) if isinstance(one, str) else self._known(one, "prompt")
            for one in prompts
        ]

    def encode(self, text: str, special: bool) -> list[int]:
        if len(text) > MOST_CHARACTERS_A_TOKEN * (window := self.generator.context_window):
            raise Refusal(f"This model's maximum context length is {window} tokens. The text is far longer.")
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def with_defaults(self, request: Generation, prompt: list[int]) -> Generation:
        """Fill in omitted options from the checkpoint's generation config, as vLLM does."""
        self._known(list(request.logit_bias), "logit_bias")
        filled = {
            name: getattr(self._defaults, name) if (given := getattr(request, name)) is None else given
            for name in ("temperature", "top_p", "top_k", "repetition_penalty")
        }
        if filled["temperature"] is None:
            filled["temperature"] = DEFAULT_TEMPERATURE
        return structs.replace(request, max_tokens=self._token_limit(request, prompt), **filled)

    def _token_limit(self, request: Generation, prompt: list[int]) -> int:
        window, wanted = self.generator.context_window, request.token_limit
        if not prompt:
            raise Refusal("The prompt cannot be empty.", "prompt")
        if len(prompt) + (wanted or 1) > window:
            raise Refusal(
                f"This model's maximum context length is {window} tokens. However, the prompt has "
                f"{len(prompt)} tokens and you requested {wanted or 1} more.",
                "max_tokens" if len(prompt) < window else "input_tokens",
            )
        return wanted or window - len(prompt)

    def _known(self, tokens: Any, param: str) -> list[int]:
        """Return `tokens` if it is a list of valid token ids, and otherwise refuse the request."""
        size = self.generator.vocabulary_size
        if isinstance(tokens, list) and all(type(token) is int and 0 <= token < size for token in tokens):
            return tokens
        raise Refusal(f"Token ids in `{param}` must be whole numbers from 0 to {size - 1}.", param)
