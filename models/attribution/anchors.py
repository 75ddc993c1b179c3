"""The paths of discretized integrated gradients, which keep close to real words."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .reader import Reader

ANCHORS = 10
NEIGHBOURS = 50
BLOCK = 1024


class Anchors:
    """Finds paths by the greedy search of Sanyal and Ren. A token's neighbours are computed once."""

    def __init__(self, reader: Reader) -> None:
        self._embed: Callable[[Sequence[int]], Tensor] = reader.embed
        self._baseline_id = reader.baseline_id
        # Embeddings share a large mean, which would swamp their differences in half precision.
        self._table = reader.table - reader.table.mean(0)
        self._half_norms = self._table.float().square().sum(-1) / 2
        self._neighbours = torch.full((len(self._table), NEIGHBOURS), -1, dtype=torch.int32)
        # Low ids are the common tokens. The rest would take a CPU half a minute, so they wait for first use.
        self.neighbours(torch.arange(len(self._table))[: BLOCK if self._table.is_cpu else None])

    def neighbours(self, ids: Tensor) -> Tensor:
        for block in ids[self._neighbours[ids, 0] < 0].unique().split(BLOCK):
            nearness = (self._table[block] @ self._table.T).float() - self._half_norms
            nearness[:, self._baseline_id] = -torch.inf
            self._neighbours[block] = nearness.topk(NEIGHBOURS).indices.int().cpu()
        return self._neighbours[ids].long()

    def corners(self, ids: Sequence[int]) -> Tensor:
        """Paths that are monotonic in every dimension."""
        baseline = self._embed([self._baseline_id])
        visited = torch.tensor(ids)[:, None]
        corners = [self._embed(ids)]
        rows = torch.arange(len(ids))
        for _ in range(ANCHORS):
            options = self.neighbours(visited[:, -1])
            words = self._embed(options.flatten().tolist()).unflatten(0, options.shape)
            bent = _monotonic(words, corners[-1][:, None], baseline)
            bend = (bent - words).norm(dim=-1).cpu()
            best = bend.masked_fill((options[..., None] == visited[:, None]).any(-1), torch.inf).argmin(-1)
            visited = torch.cat([visited, options[rows, best, None]], dim=1)
            corners.append(bent[rows, best])
        return torch.stack([baseline.expand_as(corners[0]), *reversed(corners)], dim=1)


def _monotonic(words: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """Where a word does not lie between the ends, take one even step from `start` instead."""
    between = (words - start) * (end - words) >= 0
    return torch.where(between, words, start.lerp(end, 1 / ANCHORS))
