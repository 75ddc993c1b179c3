"""Attention over one packed row of tokens: a token for each generating sequence, then pieces of prompts."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from .cache import Prefill
from .shelves import Shelf

attention_with_totals = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
"""Also returns the logarithm of each softmax's denominator."""


class Part:
    """Some of the row's tokens, with the memory that they write and read."""

    tokens: list[int]
    places: list[int]
    """Of each token in the memory, which begins at position `start` of the text."""

    def __init__(self, memory: torch.Tensor, start: int = 0) -> None:
        self.memory = memory[..., : max(self.places) + 1, :]
        self.where = torch.tensor(self.places, device=memory.device)
        self.positions = self.where + start
        self._masks: dict[int | None, torch.Tensor] = {}

    def mask(self, window: int | None) -> torch.Tensor:
        """What each token may see. Made once for all layers."""
        if window not in self._masks:
            length = self.memory.shape[-2]
            distance = self.where[:, None] - torch.arange(length, device=self.where.device)
            hidden = (distance < 0) | (distance >= (window or length))
            self._masks[window] = self.memory.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[window]

    def attend(
        self, layer: int, query: torch.Tensor, fresh: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """`query`, `fresh` (keys then values) and the result are (tokens, heads, head size)."""
        raise NotImplementedError


class NextTokens(Part):
    def __init__(self, shelf: Shelf) -> None:
        self.tokens = [sequence.tokens[-1] for sequence in shelf.sequences]
        self.places = [len(sequence.tokens) - 1 - shelf.start for sequence in shelf.sequences]
        super().__init__(shelf.memory[:, : len(self.tokens)], shelf.start)
        self._stem = shelf.stem
        self._slots = torch.arange(len(self.tokens), device=self.where.device)

    def attend(
        self, layer: int, query: torch.Tensor, fresh: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        memory = self.memory[layer]
        memory[self._slots, :, self.where] = fresh
        keys, values = memory.chunk(2, dim=1)
        # The heads that share a key head pose as its several queries, so that it is read only once.
        grouped = query.unflatten(1, (keys.shape[1], -1))
        mask = self.mask(window)[:, None, None]
        if self._stem is None:
            return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)
        own, own_total = attention_with_totals(grouped, keys, values, attn_mask=mask, scale=scale)
        shared, shared_total = _attend_to_stem(grouped, self._stem.memory[layer], scale)
        share = (shared_total - own_total).sigmoid()[..., None]
        return torch.lerp(own.float(), shared.float(), share).to(own.dtype).flatten(1, 2)


def _attend_to_stem(grouped: torch.Tensor, stem: torch.Tensor, scale: float | None) -> list[torch.Tensor]:
    """All the sequences pose as the queries of one."""
    queries = grouped.transpose(0, 1).flatten(1, 2)[None]
    results = attention_with_totals(queries, *stem[None].chunk(2, dim=1), scale=scale)
    return [result[0].unflatten(1, (len(grouped), -1)).transpose(0, 1) for result in results]


class PromptPiece(Part):
    def __init__(self, prefill: Prefill, size: int) -> None:
        self.tokens = prefill.tokens[prefill.done : prefill.done + size].tolist()
        self.places = list(range(prefill.done, prefill.done + size))
        super().__init__(prefill.memory)

    def attend(
        self, layer: int, query: torch.Tensor, fresh: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        memory = self.memory[layer]
        memory[:, self.places[0] :] = fresh.transpose(0, 1)
        keys, values = memory[None].chunk(2, dim=1)
        mixed = scaled_dot_product_attention(
            query.transpose(0, 1)[None], keys, values, self.mask(window), scale=scale, enable_gqa=True
        )
        return mixed[0].transpose(0, 1)


def packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    parts: list[Part],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Has the signature of a transformers attention function."""
    sizes = [len(part.tokens) for part in parts]
    queries = query[0].transpose(0, 1).split(sizes)
    fresh = torch.cat([key, value], dim=1)[0].transpose(0, 1).split(sizes)
    mixed = [
        part.attend(module.layer_idx, part_query, part_fresh, scaling, sliding_window)
        for part, part_query, part_fresh in zip(parts, queries, fresh, strict=True)
    ]
    return torch.cat(mixed)[None], None
