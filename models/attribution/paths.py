"""Paths from the baseline to a question, and where along them to take gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .reader import Passage, Reader, Variant

BINS = 16
FLOOR = 0.01
"""No part of a path is left out altogether, so more points always lead to the true integral."""

Corners = Callable[[Sequence[int]], Tensor]
"""Gives (token, corner, dimension): the corners of each token's path, from the baseline to the token."""


@dataclass(frozen=True)
class Route:
    corners: Corners
    density: tuple[float, ...] = (1.0,)
    """The share of the points that falls in each equal part of the path."""

    @classmethod
    def straight(cls, reader: Reader) -> Self:
        return cls(
            lambda ids: torch.stack([reader.embed([reader.baseline_id] * len(ids)), reader.embed(ids)], 1)
        )

    def focused(self, reader: Reader, samples: Sequence[Passage]) -> Self:
        """The same route, with its points where the score of the samples rises.

        The score is flat until the model can make out the words, and then jumps. On the flat part the
        gradient is noise that sums to nothing, and a few evenly spread points would see little else.
        """
        edges = np.linspace(0, 1, BINS + 1).tolist()
        variants = [Variant(p, point) for p in samples for point in along(self.corners(p.ids), edges)]
        rise = reader.scores(variants).view(len(samples), -1).mean(0).diff().clamp(min=0).square()
        shares = torch.nn.functional.normalize(rise, p=1, dim=0) + FLOOR
        return replace(self, density=tuple((shares / shares.sum()).tolist()))

    def grid(self, points: int) -> tuple[np.ndarray, np.ndarray]:
        """The nodes of the midpoint rule, as fractions of the path, and the width that each stands for."""
        bins = len(self.density)
        quantiles = (np.arange(points) + 0.5) / points
        nodes = np.interp(quantiles, np.cumsum([0, *self.density]), np.linspace(0, 1, bins + 1))
        return nodes, np.minimum(1, 1 / (points * bins * np.take(self.density, (nodes * bins).astype(int))))


def along(corners: Tensor, fractions: Sequence[float]) -> Tensor:
    """(fraction, token, dimension): each token at these fractions of the length of its own path."""
    legs = corners.diff(dim=1)
    lengths = legs.norm(dim=-1).clamp(min=1e-12)
    travelled = corners.new_tensor(fractions)[:, None, None] * lengths.sum(-1, keepdim=True)
    done = ((travelled - (lengths.cumsum(-1) - lengths)) / lengths).clamp(0, 1)
    return corners[:, 0] + torch.einsum("ftl,tld->ftd", done, legs)
