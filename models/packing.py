"""Runs many variants of a few questions through a language model, computing shared prefixes once.

Variants are packed into one sequence. An attention mask lets each see only itself and the prefix it branches
from, so there is no padding, and nothing before the first changed token is computed twice.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.errors import ComeAgainError

_SLOT = "QUESTION-GOES-HERE"
# On a CPU, attention over a longer pack costs more than the larger matrices save.
PACK_TOKENS = {"cpu": 224, "mps": 512, "cuda": 2048}


@dataclass(eq=False)
class EmbeddedQuestion:
    """A tokenized and embedded question, with the model's prediction for it."""

    ids: list[int]
    offsets: list[tuple[int, int]]
    embeddings: Tensor
    target: int = -1
    """The first token of the model's own answer."""
    score: float = 0.0
    """The log-probability of `target`."""


class Variant(NamedTuple):
    """A wording whose embeddings from position `fork` onwards are replaced by `tail`."""

    wording: EmbeddedQuestion
    tail: Tensor
    fork: int = 0


class FirstTokenModel:
    """Wraps a causal language model to give the logprob of an answer's first token, and its gradients."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self.table: Tensor = model.get_input_embeddings().weight
        blanks = (tokenizer.pad_token_id, tokenizer.eos_token_id, *range(10))
        # The baseline must not be a zero embedding. Normalisation would make the score jump at the very start
        # of the path, where no integration step samples it.
        self.baseline_id: int = next(i for i in blanks if i is not None and self.table[i].any())
        self._opening, self._closing = (self.embed(self._encode(text).input_ids) for text in self._template())
        self._pack_tokens = PACK_TOKENS[self.table.device.type]

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self._model.get_input_embeddings()(self.table.new_tensor(ids, dtype=torch.long)).float()

    def plain_logprobs(self, batch: Tensor) -> Tensor:
        """Return the first answer token's logprobs for each embedded question in a batch, without packing."""
        inputs = torch.stack([torch.cat([self._opening, each, self._closing]) for each in batch])
        output = self._model(inputs_embeds=inputs.to(self.table.dtype), logits_to_keep=1, use_cache=False)
        return output.logits[:, -1].float().log_softmax(-1)

    def length(self, variant: Variant) -> int:
        """Return the number of tokens that a variant adds to a pack."""
        return len(variant.tail) + len(self._closing)

    @torch.no_grad()
    def read(self, questions: Sequence[str], packed: bool = True) -> list[EmbeddedQuestion]:
        """Tokenize and embed questions, and record the likeliest first answer token of each."""
        encodings = [self._encode(question, split_special_tokens=True) for question in questions]
        wordings = [
            EmbeddedQuestion(e.input_ids, e.offset_mapping, self.embed(e.input_ids)) for e in encodings
        ]
        if packed:
            rows = map(self._logprobs, self._packs(Variant(each, each.embeddings) for each in wordings))
        else:
            rows = (self.plain_logprobs(each.embeddings[None]) for each in wordings)
        for wording, logprobs in zip(wordings, torch.cat(list(rows)), strict=True):
            wording.target, wording.score = int(logprobs.argmax()), float(logprobs.max())
        return wordings

    @torch.no_grad()
    def scores(self, variants: Iterable[Variant]) -> Tensor:
        """Return each variant's logprob for its wording's target token."""
        return torch.cat([self._scores(pack) for pack in self._packs(variants)])

    def gradients(self, variants: Iterable[Variant]) -> Iterator[Tensor]:
        """Yield the gradient of each variant's score with respect to its `tail`."""
        for pack in self._packs(variants):
            leaves = [variant._replace(tail=variant.tail.detach().requires_grad_()) for variant in pack]
            with torch.enable_grad():
                total = self._scores(leaves).sum()
            yield from torch.autograd.grad(total, [leaf.tail for leaf in leaves])

    @torch.no_grad()
    def check(self) -> None:
        """Raise if packing changes the model's output, as recurrent layers do by ignoring the mask."""
        _, wording = self.read(["Where is the Eiffel Tower?", "Who wrote Hamlet?"])
        alone = self.plain_logprobs(wording.embeddings[None])[0]
        if abs(float(alone[wording.target]) - wording.score) > 0.25:
            raise ComeAgainError(
                f"{self._model.name_or_path} cannot be the attribution model: it does not follow an "
                "attention mask. Set attribution_model to a plain transformer, or set attribution_steps."
            )

    def _packs(self, variants: Iterable[Variant]) -> Iterator[list[Variant]]:
        pack, size = [], 0
        for variant in variants:
            if pack and size + self.length(variant) > self._pack_tokens:
                yield pack
                pack, size = [], 0
            pack.append(variant)
            size += self.length(variant)
        if pack:
            yield pack

    def _scores(self, pack: Sequence[Variant]) -> Tensor:
        return self._logprobs(pack)[range(len(pack)), [variant.wording.target for variant in pack]]

    def _logprobs(self, pack: Sequence[Variant]) -> Tensor:
        """Return the logprobs of each variant's first answer token, from one forward pass."""
        tree = _Tree(self._opening)
        reach = {
            variant.wording: max(v.fork for v in pack if v.wording is variant.wording) for variant in pack
        }
        trunks = {wording: tree.grow(wording.embeddings[:fork], tree.root) for wording, fork in reach.items()}
        ends = [
            tree.grow(torch.cat([tail, self._closing]), trunks[wording][: len(tree.root) + fork])[-1]
            for wording, tail, fork in pack
        ]
        hidden = self._model.get_decoder()(**tree.inputs(self.table.dtype), use_cache=False).last_hidden_state
        return self._model.get_output_embeddings()(hidden[0, ends]).float().log_softmax(-1)

    def _encode(self, text: str, **options: Any) -> Any:
        return self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, **options)

    def _template(self) -> list[str]:
        """Return the chat template's text before and after the user's message."""
        if not self._tokenizer.chat_template:
            return ["Question:\n", "\nAnswer:"]
        chat = [{"role": "user", "content": _SLOT}]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        text = self._tokenizer.apply_chat_template(chat, **options)
        if "system" in text:
            # Replace the template's default system message, which would take up most of each pack.
            text = self._tokenizer.apply_chat_template(
                [{"role": "system", "content": "Be brief."}, *chat], **options
            )
        return text.split(_SLOT)


class _Tree:
    """A prefix tree of embedded sequences, flattened into one sequence with a matching attention mask."""

    def __init__(self, root: Tensor) -> None:
        self._pieces: list[Tensor] = []
        self._paths: list[tuple[list[int], int]] = []
        self._size = 0
        self.root = self.grow(root, [])

    def grow(self, embeddings: Tensor, after: list[int]) -> list[int]:
        """Append tokens that continue the path of positions `after`, and return the extended path."""
        path = [*after, *range(self._size, self._size + len(embeddings))]
        self._pieces.append(embeddings)
        self._paths.append((path, len(after)))
        self._size += len(embeddings)
        return path

    def inputs(self, dtype: torch.dtype) -> dict[str, Tensor]:
        embeddings = torch.cat(self._pieces).to(dtype)
        visible = torch.zeros(self._size, self._size, dtype=torch.bool)
        for path, start in self._paths:
            indices = torch.tensor(path)
            visible[indices[start:, None], indices] = True
        visible.tril_()
        mask = torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
        return {
            "inputs_embeds": embeddings[None],
            "attention_mask": mask[None, None].to(embeddings.device),
            "position_ids": (visible.sum(-1) - 1)[None].to(embeddings.device),
        }
