"""Classifiers that are served from plain numbers. Each turns a row of inputs into log-odds.

Values beyond a classifier's `width` are ignored.
"""

from collections.abc import Sequence
from functools import cached_property
from operator import mul

import numpy as np
from msgspec import Struct

WEIGHT_OFFSET = 128


class Linear(Struct, frozen=True, tag="linear"):
    """Logistic regression."""

    weights: tuple[float, ...]
    bias: float

    @property
    def width(self) -> int:
        return len(self.weights)

    def logit(self, row: Sequence[float]) -> float:
        return sum(map(mul, self.weights, row), self.bias)


class Network(Struct, frozen=True, dict=True, tag="network"):
    """The paper's network: two hidden layers with ReLU."""

    first: tuple[Linear, ...]
    second: bytes
    """One byte a weight, plus `WEIGHT_OFFSET`, ordered by the first-layer unit that it reads."""
    second_scales: tuple[float, ...]
    second_biases: tuple[float, ...]
    output: Linear

    def __post_init__(self) -> None:
        units = self.output.width
        if not (
            len({unit.width for unit in self.first}) == 1
            and len(self.second) == len(self.first) * units
            and len(self.second_scales) == len(self.second_biases) == units > 0
        ):
            raise ValueError("The sizes of the layers do not agree")

    @property
    def width(self) -> int:
        return self.first[0].width

    @cached_property
    def layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each layer's weights, with one column a unit, and its biases."""
        levels = np.frombuffer(self.second, np.uint8).reshape(len(self.first), -1).astype(float)
        layers = (
            (np.transpose([unit.weights for unit in self.first]), [unit.bias for unit in self.first]),
            ((levels - WEIGHT_OFFSET) * self.second_scales, self.second_biases),
            (np.transpose([self.output.weights]), [self.output.bias]),
        )
        return [(np.array(weights, np.float32), np.array(biases, np.float32)) for weights, biases in layers]

    def logit(self, row: Sequence[float]) -> float:
        *hidden, (last, bias) = self.layers
        values = np.array(row[: self.width], np.float32)
        for weights, biases in hidden:
            values = np.maximum(values @ weights + biases, 0)
        return (values @ last + bias).item()
