"""IG, DIG and SIG. Each gives every token of every passage a signed share of the model's score."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .paths import Route, along
from .reader import Passage, Reader, Variant


def integrated_gradients(
    reader: Reader, passages: Sequence[Passage], route: Route, points: int
) -> list[Tensor]:
    """All tokens move at once. On a straight route this is IG, and on one through anchors it is DIG."""
    nodes, widths = route.grid(points)
    starts = (nodes - widths / 2).clip(0, 1 - widths)
    tokens = sorted({token for passage in passages for token in passage.ids})
    corners = route.corners(tokens)
    places = along(corners, nodes.tolist())
    steps = along(corners, (starts + widths).tolist()) - along(corners, starts.tolist())
    columns = [[tokens.index(token) for token in passage.ids] for passage in passages]
    gradients = reader.gradients(
        Variant(passage, place)
        for passage, own in zip(passages, columns, strict=True)
        for place in places[:, own]
    )
    return [
        (torch.stack([next(gradients) for _ in nodes]) * steps[:, own]).sum(dim=(0, 2)) for own in columns
    ]


def sequential_gradients(reader: Reader, passages: Sequence[Passage]) -> list[Tensor]:
    """SIG: one token at a time moves along a straight line.

    Only that token moves, so its integral is the difference between the scores at the two ends. One
    forward pass gives it exactly, with no path points and no gradient.
    """
    scores = reader.scores(blanked(reader, passages)).split([len(passage.ids) for passage in passages])
    return [passage.score - without for passage, without in zip(passages, scores, strict=True)]


def blanked(reader: Reader, passages: Sequence[Passage]) -> list[Variant]:
    """Each passage with each of its tokens in turn at the baseline."""
    baseline = reader.embed([reader.baseline_id])
    return [
        Variant(passage, torch.cat([baseline, passage.embeddings[index + 1 :]]), index)
        for passage in passages
        for index in range(len(passage.ids))
    ]
