"""Evaluators: local models that compute logprobs for another model's answer, by teacher forcing."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import jinja2
import torch
import transformers

from ..engine.answer import Alternative, Answer, Token
from ..engine.errors import ComeAgainError
from ..engine.evaluator import ForceDecode
from ..engine.prompt import Prompt
from ..engine.text import encodable
from .loading import load_for_inference, load_pretrained, load_tokenizer

MAX_WINDOW = 4096
"""The most tokens in one forward pass, even for a model with a longer context window."""
MAX_PIECE = 512
"""The most answer tokens scored in one piece. Each costs a row of logits as wide as the vocabulary."""
BATCH_TOKENS = 1024
LONGEST_USUAL_TOKEN = 16

_Cuttable = TypeVar("_Cuttable", str, list[int])


@dataclass
class _Piece:
    """One forward pass: the model reads `source` and `prefix`, and `target` is scored."""

    source: tuple[int, ...]
    prefix: list[int]
    target: list[int]
    alternatives: int
    scored: list[Token] = field(default_factory=list)

    @property
    def inputs(self) -> list[int]:
        return self.prefix + self.target[:-1]


class EvaluatorModel(ABC):
    """Computes the logprobs of given answers.

    A prompt that is too long loses its middle. A long answer is scored in pieces, so none of it is lost.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        config = model.config.get_text_config()
        limits = ("max_position_embeddings", "max_decoder_position_embeddings")
        self.window = min(MAX_WINDOW, *(getattr(config, limit, None) or MAX_WINDOW for limit in limits))
        self._spell = cache(lambda token: tokenizer.decode([token]))
        self._lock = threading.Lock()

    def __call__(self, jobs: Sequence[ForceDecode]) -> list[Answer]:
        with self._lock:
            encoded = [self._encode_answer(job.text) for job in jobs]
            pieces = [self._pieces(job, ids) for job, (ids, _) in zip(jobs, encoded, strict=True)]
            for batch in _batches([piece for own in pieces for piece in own]):
                self._score(batch)
        return [
            _answer(job.text, offsets, [token for piece in own for token in piece.scored])
            for job, (_, offsets), own in zip(jobs, encoded, pieces, strict=True)
        ]

    @property
    def _lead_in(self) -> str:
        """The text between the prompt and the answer, which is tokenized with the answer's first token."""
        return ""

    @abstractmethod
    def _encode_prompt(self, prompt: Prompt) -> tuple[tuple[int, ...], list[int]]:
        """Return the encoder's input ids, and the ids that the decoder reads before the answer."""

    @abstractmethod
    def _forward(self, batch: Sequence[_Piece]) -> torch.Tensor:
        """Run the model on each piece's `inputs`, and give its logits."""

    def _tokenize(self, text: str, **options: bool) -> Any:
        # A lone surrogate, which JSON can carry, becomes one "?", so that offsets hold.
        return self.tokenizer(encodable(text), verbose=False, **options)

    def _prompt_ids(self, text: str, add_special_tokens: bool = True) -> list[int]:
        text = _without_middle(text, self.window * LONGEST_USUAL_TOKEN)
        ids = self._tokenize(text, add_special_tokens=add_special_tokens).input_ids
        return _without_middle(ids, self.window)

    def _encode_answer(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        lead_in = self._lead_in if text[:1].strip() else ""
        encoding = self._tokenize(
            lead_in + text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True
        )
        shift = len(lead_in)
        offsets = [(max(0, start - shift), max(0, end - shift)) for start, end in encoding.offset_mapping]
        end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        return encoding.input_ids + end, offsets

    def _pieces(self, job: ForceDecode, answer: list[int]) -> list[_Piece]:
        source, opening = self._encode_prompt(job.prompt)
        size = min(MAX_PIECE, self.window // 2)
        pieces = []
        for start in range(0, len(answer), size):
            target = answer[start : start + size]
            prefix = _without_middle(opening + answer[:start], self.window - len(target))
            pieces.append(_Piece(source, prefix, target, job.alternatives))
        return pieces

    @torch.inference_mode()
    def _score(self, batch: Sequence[_Piece]) -> None:
        for piece, logits in zip(batch, self._target_logits(batch), strict=True):
            logprobs = logits.log_softmax(-1)
            chosen = logprobs[range(len(piece.target)), piece.target].tolist()
            top = logprobs.topk(min(max(1, piece.alternatives), logprobs.shape[-1]))
            rows = zip(piece.target, chosen, top.indices.tolist(), top.values.tolist(), strict=True)
            piece.scored = [
                Token(self._spell(token), logprob, list(map(Alternative, map(self._spell, others), values)))
                for token, logprob, others, values in rows
            ]

    def _target_logits(self, batch: Sequence[_Piece]) -> Sequence[torch.Tensor]:
        """Return the logits that predict each piece's target.

        The costly output layer skips other positions.
        """
        wanted, _ = self._pad([[0] * (len(p.prefix) - 1) + [1] * len(p.target) for p in batch])
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, states: states[0][wanted.bool()].float()[None]):
            return self._forward(batch)[0].split([len(piece.target) for piece in batch])

    def _pad(self, rows: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return ids and an attention mask, padded on the right so that no token's position shifts."""
        width = max(map(len, rows))
        ids = [[*row, *[0] * (width - len(row))] for row in rows]
        mask = [[1] * len(row) + [0] * (width - len(row)) for row in rows]
        return torch.tensor(ids, device=self.model.device), torch.tensor(mask, device=self.model.device)


class CausalEvaluator(EvaluatorModel):
    """A decoder-only evaluator. It reads the prompt in its chat template, or as plain text without one."""

    @property
    def _lead_in(self) -> str:
        return "" if self.tokenizer.chat_template else " "

    def _encode_prompt(self, prompt: Prompt) -> tuple[tuple[int, ...], list[int]]:
        if not self.tokenizer.chat_template:
            return (), self._prompt_ids(f"{_plain(prompt)}\nAnswer:")
        try:
            text = self._render([{"role": m.role, "content": m.text} for m in prompt.messages])
        except jinja2.TemplateError:  # Some templates refuse system or tool messages.
            text = self._render([{"role": "user", "content": _plain(prompt)}])
        return (), self._prompt_ids(text, add_special_tokens=False)

    def _render(self, messages: list[dict[str, str]]) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )

    def _forward(self, batch: Sequence[_Piece]) -> torch.Tensor:
        ids, mask = self._pad([piece.inputs for piece in batch])
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits


class Seq2SeqEvaluator(EvaluatorModel):
    """An encoder-decoder evaluator.

    The encoder reads only the prompt, or the decoder would copy the answer.
    """

    def _encode_prompt(self, prompt: Prompt) -> tuple[tuple[int, ...], list[int]]:
        source = self._prompt_ids(_plain(prompt))
        marks = [token for token in self.tokenizer("").input_ids if token != self.tokenizer.eos_token_id]
        return tuple(source), [self.model.generation_config.decoder_start_token_id, *marks]

    def _forward(self, batch: Sequence[_Piece]) -> torch.Tensor:
        sources = list(dict.fromkeys(piece.source for piece in batch))
        rows = [sources.index(piece.source) for piece in batch]
        ids, mask = self._pad(sources)
        encoded = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
        return self.model(
            encoder_outputs=(encoded[rows],),
            attention_mask=mask[rows],
            decoder_input_ids=self._pad([piece.inputs for piece in batch])[0],
            use_cache=False,
        ).logits


def load_evaluator(name: str, device: str = "cpu") -> EvaluatorModel:
    tokenizer = load_tokenizer(name)
    if not tokenizer.is_fast:
        raise ComeAgainError(f"{name} cannot be an evaluator: its tokenizer gives no character offsets.")
    if load_pretrained(transformers.AutoConfig, name).is_encoder_decoder:
        return Seq2SeqEvaluator(_load(transformers.AutoModelForSeq2SeqLM, name, device), tokenizer)
    return CausalEvaluator(_load(transformers.AutoModelForCausalLM, name, device), tokenizer)


def _load(auto_class: Any, name: str, device: str) -> Any:
    """Load a model with a float32 output layer. GPT-2's logits lie near -100, where bfloat16 steps by 0.5."""
    model = load_for_inference(auto_class, name, device=device)
    head = model.get_output_embeddings()
    # New parameters, because the old ones may be tied to the input embeddings.
    for key, parameter in list(head.named_parameters()):
        setattr(head, key, torch.nn.Parameter(parameter.float(), requires_grad=False))
    return model


def _plain(prompt: Prompt) -> str:
    return "\n".join(message.text for message in prompt.messages)


def _without_middle(whole: _Cuttable, room: int) -> _Cuttable:
    """Shorten to `room` items by cutting the middle: instructions come first, and the question last."""
    head = room // 2
    return whole if len(whole) <= room else whole[:head] + whole[head - room :]


def _batches(pieces: list[_Piece]) -> Iterator[list[_Piece]]:
    """Batch pieces by similar length, to minimise padding."""
    batch: list[_Piece] = []
    for piece in sorted(pieces, key=lambda p: (len(p.source) + len(p.inputs), p.source)):
        grown = [*batch, piece]
        encoder = len({p.source for p in grown}) * max(len(p.source) for p in grown)
        decoder = len(grown) * max(len(p.inputs) for p in grown)
        if batch and max(encoder, decoder) > BATCH_TOKENS:
            yield batch
            grown = [piece]
        batch = grown
    if batch:
        yield batch


def _answer(text: str, offsets: list[tuple[int, int]], tokens: list[Token]) -> Answer:
    answer = Answer(text, end=tokens[-1] if len(tokens) > len(offsets) else None)
    if tokens and not text.startswith(" "):
        for first in (tokens[0], *tokens[0].alternatives):
            first.text = first.text.removeprefix(" ")
    reached = 0
    for (start, end), token in zip(offsets, tokens, strict=False):
        # Some tokenizers leave a word's leading space out of its offsets.
        answer.starts.append(min(start, reached))
        reached = max(end, reached)
        answer.ends.append(reached)
        answer.tokens.append(token)
    return answer
