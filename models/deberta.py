"""A DeBERTa-v3 classifier's forward pass, arranged for a CPU.

Unlike transformers' own, it pads nothing, projects the relative positions once, runs the last layer for
the first token alone, and can multiply in 8 bits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def supports(config: Any) -> bool:
    return (
        config.model_type == "deberta-v2"
        and config.relative_attention
        and set(config.pos_att_type or ()) == {"c2p", "p2c"}
        and getattr(config, "share_att_key", False)
        and not (config.position_biased_input or config.type_vocab_size)
        and not getattr(config, "conv_kernel_size", 0)
    )


class Int8Linear(torch.nn.Module):
    """Each token has its own scale, so a result does not depend on what else is in the batch."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        weight, scale = _quantise(linear.weight)
        self.weight, self.scale, self.bias = weight.T, scale.T, linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rounded, scale = _quantise(inputs)
        product = torch.ops.aten._int_mm(rounded, self.weight).float().mul_(scale)
        return torch.addcmul(self.bias, product, self.scale, out=product)


def _quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    scale = rows.abs().amax(1, keepdim=True).clamp_(min=1e-8) / 127
    return (rows / scale).round_().to(torch.int8), scale


class _Layer:
    def __init__(self, layer: Any, positions: Tensor, int8: bool) -> None:
        attention = layer.attention.self
        self._layer, self._heads = layer, attention.num_attention_heads
        self._position_keys = self._by_head(attention.key_proj(positions))
        self._position_queries = self._by_head(attention.query_proj(positions))
        if int8:
            for parent in list(layer.modules()):
                for name, child in parent.named_children():
                    if isinstance(child, torch.nn.Linear):
                        setattr(parent, name, Int8Linear(child))

    def __call__(self, states: Tensor, buckets: Sequence[Tensor], first_only: bool) -> Tensor:
        """`states` holds the sequences end to end, and `buckets` the relative positions of each."""
        attention = self._layer.attention.self
        lengths = [len(table) for table in buckets]
        keys, values = attention.key_proj(states).split(lengths), attention.value_proj(states).split(lengths)
        if first_only:
            states = torch.stack([sequence[0] for sequence in states.split(lengths)])
        queries = attention.query_proj(states).split(1 if first_only else lengths)
        context = torch.cat(list(map(self._attend, queries, keys, values, buckets)))
        states = self._layer.attention.output(context, states)
        return self._layer.output(self._layer.intermediate(states), states)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, buckets: Tensor) -> Tensor:
        buckets = buckets[: len(query)]
        query, key, value = map(self._by_head, (query, key, value))
        used = slice(int(buckets[0, -1]), int(buckets[-1, 0]) + 1)
        index = (buckets - used.start).expand(self._heads, -1, -1)
        scores = query @ key.mT
        scores += (query @ self._position_keys[:, used].mT).gather(2, index)
        scores += (self._position_queries[:, used] @ key.mT).gather(1, index)
        weights = functional.softmax(scores.mul_((3 * key.size(-1)) ** -0.5), -1)
        return (weights @ value).transpose(0, 1).flatten(1)

    def _by_head(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (self._heads, -1)).transpose(0, 1)


class PackedDeberta:
    """Takes over a float32 `DebertaV2ForSequenceClassification`, and gives its logits."""

    def __init__(self, model: Any, longest: int, int8: bool) -> None:
        self._model = model
        encoder = model.deberta.encoder
        positions = encoder.get_rel_embedding()
        offsets = encoder.get_rel_pos(torch.empty(longest, 1))[0]
        self._buckets = (offsets + len(positions) // 2).clamp(0, len(positions) - 1)
        self._layers = [_Layer(layer, positions, int8) for layer in encoder.layer]

    def __call__(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        embeddings = self._model.deberta.embeddings
        tokens = torch.tensor([token for sequence in sequences for token in sequence])
        states = embeddings.LayerNorm(embeddings.word_embeddings(tokens))
        buckets = [self._buckets[: len(sequence), : len(sequence)] for sequence in sequences]
        for layer in self._layers:
            states = layer(states, buckets, first_only=layer is self._layers[-1])
        return self._model.classifier(self._model.pooler(states[:, None]))
