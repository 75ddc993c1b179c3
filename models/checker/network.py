"""Our checker's network: a DeBERTa entailment model with LoRA adapters and a token classification head.

The evidence is split into windows. A window's tokens attend to their own window and to the answer, and the
answer's tokens attend to everything, so the cost is linear in the evidence. In the lower layers a window does
not attend to the answer either, so those states are computed once and reused for every later sentence, answer
and turn. The forward pass in transformers cannot do this, so the layers are written out here.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from ...engine.verify.reading import CLASSES
from . import int8
from .tokens import FEATURES, LONGEST, Tokens

Adapter = Mapping[str, Tensor]
"""The trained tensors by name: LoRA matrices, feature embeddings and the classification head."""
Linear = Callable[[Tensor, Adapter], Tensor]

RANK = 32
FIRST_ADAPTED = 2
"""The first layer with LoRA adapters. The layers below are frozen, which saves their backward pass."""
READ_LAYERS = (-5, -3, -1)
"""The layers whose hidden states the classification head reads."""
FIRST_JOINT = 5
"""The first layer in which evidence attends to the answer. The base model compares texts from here up."""
EVIDENCE_LAYERS = 10
"""From this layer on, only the answer's states are updated, which costs no accuracy."""
BEHIND, AHEAD = 16, 64
"""Position gaps in tokens: a window appears `BEHIND` before the answer, and the answer `AHEAD` after it."""


class Memory(NamedTuple):
    """One layer's keys, values and attention bias for another sequence, each shaped (heads, tokens, ...)."""

    keys: Tensor
    values: Tensor
    bias: Tensor


class Encoded(NamedTuple):
    """Evidence windows after the lower layers: concatenated hidden states, and a `Memory` for each layer."""

    lengths: list[int]
    states: Tensor
    memories: list[Memory]


class CheckerNetwork:
    """The frozen base model. The adapter is passed to each call, so training and serving share this code."""

    def __init__(self, base: Any) -> None:
        """`base` is a `DebertaV2Model`."""
        self.dtype, self.device = base.dtype, base.device
        self._words = base.embeddings.word_embeddings.weight
        self._norm = base.embeddings.LayerNorm
        encoder = base.encoder
        distances = torch.arange(LONGEST - 1, -LONGEST, -1)
        buckets = make_log_bucket_position(
            distances, encoder.position_buckets, encoder.max_relative_positions
        )
        rows = (buckets.long() + encoder.position_buckets).clamp(0, 2 * encoder.position_buckets - 1)
        positions = encoder.get_rel_embedding()
        self._layers = [_Layer(each, number, positions, rows) for number, each in enumerate(encoder.layer)]

    def new_adapter(self) -> dict[str, Tensor]:
        """Return an untrained adapter, whose LoRA updates, feature embeddings and head are all zero."""
        width = self._words.shape[1]
        adapter = {
            "features": torch.zeros(len(FEATURES), width),
            "head.weight": torch.zeros(len(CLASSES), len(READ_LAYERS) * width),
            "head.bias": torch.zeros(len(CLASSES)),
            "head.features": torch.zeros(len(FEATURES), len(CLASSES)),
        }
        for layer in self._layers[FIRST_ADAPTED:]:
            for linear in layer.adapted:
                outputs, inputs = linear.weight.shape
                adapter[f"{linear.name}.down"] = torch.randn(RANK, inputs) / inputs**0.5
                adapter[f"{linear.name}.up"] = torch.zeros(outputs, RANK)
        return adapter

    def merged(self, adapter: Adapter) -> Self:
        """Return a copy for serving, with the LoRA updates merged in. Call it with `rest_of(adapter)`."""
        merged = copy(self)
        merged._layers = [layer.merged(adapter) for layer in self._layers]
        return merged

    def rest_of(self, adapter: Adapter) -> Adapter:
        """Return the tensors that `merged` does not absorb: the feature embeddings and the head."""
        return {
            name: each.to(self.device, torch.float32)
            for name, each in adapter.items()
            if not is_low_rank(name)
        }

    def encode(self, windows: Sequence[Tokens], adapter: Adapter) -> Encoded:
        """Run evidence windows through the lower layers, which do not depend on the answer."""
        lengths = [len(window.ids) for window in windows]
        states, features = self._embed(windows, adapter)
        memories, distances = [], self._distances(lengths)
        for number, layer in enumerate(self._layers[:FIRST_JOINT]):
            if number == FIRST_ADAPTED:
                states = states + features
            projected = layer.project(states, adapter)
            memories.append(layer.remember(projected, distances))
            states = layer.finish(states, layer.attend(projected, lengths), adapter)
        return Encoded(lengths, states, memories)

    def classify(self, answer: Tokens, evidence: Sequence[Encoded], adapter: Adapter) -> Tensor:
        """Return the class logits for each of the answer's tokens."""
        states, features = self._embed([answer], adapter)
        size, lengths = len(states), [length for each in evidence for length in each.lengths]
        for number, layer in enumerate(self._layers[:FIRST_JOINT]):
            if number == FIRST_ADAPTED:
                states = states + features
            parts = zip(*(each.memories[number] for each in evidence), strict=True)
            memory = Memory(*(torch.cat(part, dim=1) for part in parts))
            states = layer.finish(
                states, layer.attend(layer.project(states, adapter), [size], memory), adapter
            )
        others = torch.cat([each.states for each in evidence])
        behind, ahead = self._distances(lengths), -AHEAD - torch.arange(size, device=self.device)
        history = []
        for number, layer in enumerate(self._layers[FIRST_JOINT:], FIRST_JOINT):
            both = torch.cat([states, others])
            of_answer, of_evidence = layer.project(both, adapter).split([size, len(others)], dim=2)
            attended = layer.attend(of_answer, [size], layer.remember(of_evidence, behind))
            if number < EVIDENCE_LAYERS:
                of_windows = layer.attend(of_evidence, lengths, layer.remember(of_answer, ahead))
                states, others = layer.finish(both, torch.cat([attended, of_windows]), adapter).split(
                    [size, len(others)]
                )
            else:
                states = layer.finish(states, attended, adapter)
            history.append(states)
        read = torch.cat([history[number] for number in READ_LAYERS], dim=-1)
        logits = functional.linear(read.float(), adapter["head.weight"], adapter["head.bias"])
        return logits + self._features([answer], adapter["head.features"])

    def _distances(self, lengths: Sequence[int]) -> Tensor:
        """Return how far before the answer each token of each window appears to be."""
        return torch.cat([torch.arange(length, 0, -1, device=self.device) for length in lengths]) + BEHIND

    def _embed(self, sequences: Sequence[Tokens], adapter: Adapter) -> tuple[Tensor, Tensor]:
        ids = torch.tensor([each for tokens in sequences for each in tokens.ids], device=self.device)
        return self._norm(self._words[ids]), self._features(sequences, adapter["features"]).to(self.dtype)

    def _features(self, sequences: Sequence[Tokens], table: Tensor) -> Tensor:
        places = torch.tensor([each for tokens in sequences for each in tokens.features], device=self.device)
        return functional.embedding(places, table, padding_idx=0).sum(1)


def is_low_rank(name: str) -> bool:
    return name.endswith((".up", ".down"))


class _Linear:
    """One or more frozen linear layers fused into one, plus the adapter's LoRA update if it has one."""

    def __init__(self, name: str, *parts: Any) -> None:
        self.name = name
        self.weight = torch.cat([part.weight for part in parts])
        self._bias = torch.cat([part.bias for part in parts])

    def merged(self, adapter: Adapter, spread: Tensor | None = None) -> Linear:
        weight = self.weight.float()
        if f"{self.name}.up" in adapter:
            weight = weight + adapter[f"{self.name}.up"].to(weight) @ adapter[f"{self.name}.down"].to(weight)
        if int8.is_faster_on(weight.device):
            linear = int8.Int8Linear(weight, self._bias, spread)
        else:
            linear = partial(functional.linear, weight=weight.to(self.weight.dtype), bias=self._bias)
        return lambda inputs, _: linear(inputs)

    def __call__(self, inputs: Tensor, adapter: Adapter) -> Tensor:
        outputs = functional.linear(inputs, self.weight, self._bias)
        if f"{self.name}.up" in adapter:
            outputs = outputs.addmm_(inputs @ adapter[f"{self.name}.down"].T, adapter[f"{self.name}.up"].T)
        return outputs


class _Layer:
    """One transformer layer with disentangled attention, which scores token pairs by content and distance."""

    def __init__(self, layer: Any, number: int, positions: Tensor, rows: Tensor) -> None:
        """`rows` maps each relative distance, from the greatest down, to its row in `positions`."""
        attention = layer.attention.self
        self._heads = attention.num_attention_heads
        # The attention score sums three terms, so the scale counts the head size three times.
        self._scale = (3 * attention.attention_head_size) ** -0.5
        self.adapted = [
            _Linear(f"{number}.attention", attention.query_proj, attention.key_proj, attention.value_proj),
            _Linear(f"{number}.mix", layer.attention.output.dense),
            _Linear(f"{number}.widen", layer.intermediate.dense),
            _Linear(f"{number}.narrow", layer.output.dense),
        ]
        self._linears: Sequence[Linear] = self.adapted
        self._norms = layer.attention.output.LayerNorm, layer.output.LayerNorm
        self._distance_keys = self._by_head(attention.key_proj(positions)[rows]).contiguous()
        self._distance_queries = (
            self._by_head(attention.query_proj(positions)[rows]).contiguous() * self._scale
        )

    def merged(self, adapter: Adapter) -> Self:
        # A few of this LayerNorm's gains are ten times the rest. Unless they are divided out, int8 leaves the
        # other channels only three bits.
        gains = self._norms[0].weight.abs()
        spreads = None, None, gains.clamp(min=gains.median()), None
        merged = copy(self)
        merged._linears = [each.merged(adapter, own) for each, own in zip(self.adapted, spreads, strict=True)]
        merged.adapted = []
        return merged

    def project(self, states: Tensor, adapter: Adapter) -> Tensor:
        """Return the queries, keys and values, shaped (3, heads, tokens, width)."""
        return self._linears[0](states, adapter).unflatten(-1, (3, self._heads, -1)).permute(1, 2, 0, 3)

    def remember(self, projected: Tensor, distances: Tensor) -> Memory:
        """Build a `Memory`, folding each token's distance into its key and a bias that all queries share."""
        _, keys, values = projected
        rows = (LONGEST - 1 - distances).clamp(0, 2 * LONGEST - 2)
        bias = (keys * self._distance_queries.index_select(1, rows)).sum(-1, keepdim=True)
        return Memory(keys + self._distance_keys.index_select(1, rows), values.contiguous(), bias)

    def attend(self, projected: Tensor, lengths: list[int], memory: Memory | None = None) -> Tensor:
        """Compute attention in which each sequence sees only itself and `memory`."""
        attended = []
        for sequence in projected.split(lengths, dim=2):
            query, key, value = sequence.contiguous()
            query = query * self._scale
            scores = self._scores(query, key)
            if memory is not None:
                scores = torch.cat([torch.baddbmm(memory.bias.mT, query, memory.keys.mT), scores], dim=-1)
                value = torch.cat([memory.values, value], dim=1)
            attended.append((scores.softmax(-1) @ value).transpose(0, 1))
        return torch.cat(attended).flatten(1)

    def finish(self, states: Tensor, attended: Tensor, adapter: Adapter) -> Tensor:
        """Apply the output projection and the feed-forward block, each with its residual and norm."""
        _, mix, widen, narrow = self._linears
        states = self._norms[0](states + mix(attended, adapter))
        return self._norms[1](states + narrow(functional.gelu(widen(states, adapter)), adapter))

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        length = query.shape[1]
        near = slice(LONGEST - length, LONGEST + length - 1)
        to_distance = _by_pair(query @ self._distance_keys[:, near].mT)
        from_distance = _by_pair(key @ self._distance_queries[:, near].flip(1).mT).mT
        return torch.baddbmm(to_distance + from_distance, query, key.mT)

    def _by_head(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (self._heads, -1)).transpose(0, 1)


def _by_pair(by_distance: Tensor) -> Tensor:
    """Convert scores indexed by (token, distance) to scores indexed by (token, token), by shifting rows."""
    _, length, width = by_distance.shape
    shifted = by_distance.flatten(1)[:, length - 1 : length - 1 + length * (width - 1)]
    return shifted.unflatten(1, (length, width - 1))[..., :length]
