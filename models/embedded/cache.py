"""The attention keys and values of prompts.

One sequence's memory is a tensor of shape (layers, keys then values by head, positions, head size).
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
import torch

from .sampling import Scored
from .sequence import Sequence

MAX_CACHED_PROMPTS = 512


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    same = first[:length] == second[:length]
    return length if same.all() else int(same.argmin())


@dataclass(eq=False)
class Prefill:
    """A prompt that is read once, for all the choices that continue it."""

    tokens: np.ndarray
    sequences: list[Sequence]
    alternatives: int | None = None
    """Set when the prompt's own tokens are to be scored."""
    scores: list[Scored] = field(default_factory=list)
    """Of the second token onwards."""
    memory: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    done: int = 0

    def reusable(self, other: "Prefill") -> int:
        """How many positions `other` can supply. Never the last, whose logits are needed."""
        if self.alternatives is not None and self.alternatives != other.alternatives:
            return 0
        shared = shared_length(self.tokens, other.tokens)
        # A position's score concerns the next token, so that one must be shared too.
        return min(shared, len(self.tokens) - 1) if self.alternatives is None else max(shared - 1, 0)


class PrefixCache:
    """Recent prompts. A new one starts from the longest prefix that it shares with any of them."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._prompts: OrderedDict[bytes, Prefill] = OrderedDict()

    @property
    def tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self._prompts.values())

    def best(self, prefill: Prefill) -> tuple[int, Prefill | None]:
        matches = ((prefill.reusable(prompt), prompt) for prompt in reversed(self._prompts.values()))
        return max(matches, key=lambda match: match[0], default=(0, None))

    def add(self, prefill: Prefill) -> None:
        key = prefill.tokens.tobytes()
        self._prompts[key] = prefill
        self._prompts.move_to_end(key)
        while self.tokens > self._max_tokens or len(self._prompts) > MAX_CACHED_PROMPTS:
            self._prompts.popitem(last=False)
