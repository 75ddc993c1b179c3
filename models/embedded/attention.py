"""Attention over one packed row of tokens: a token for each generating sequence, then pieces of prompts."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from .cache import Prefill, Shelf


class Part:
    """Some of the row's tokens, with the memory that they write and read."""

    tokens: list[int]
    positions: list[int]

    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory[..., : max(self.positions) + 1, :]
        self.where = torch.tensor(self.positions, device=memory.device)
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
        self.positions = [len(sequence.tokens) - 1 for sequence in shelf.sequences]
        super().__init__(shelf.memory[:, : len(self.tokens)])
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
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)


class PromptPiece(Part):
    def __init__(self, prefill: Prefill, size: int) -> None:
        self.tokens = prefill.tokens[prefill.done : prefill.done + size].tolist()
        self.positions = list(range(prefill.done, prefill.done + size))
        super().__init__(prefill.memory)

    def attend(
        self, layer: int, query: torch.Tensor, fresh: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        memory = self.memory[layer]
        memory[:, self.positions[0] :] = fresh.transpose(0, 1)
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
