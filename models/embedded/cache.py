"""Where attention keys and values live.

One sequence's memory is a tensor of shape (layers, keys then values by head, positions, head size).
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
import torch

from .sampling import Scored
from .sequence import Sequence

SHELF_STEP = 64
MAX_CACHED_PROMPTS = 512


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
        length = min(len(self.tokens), len(other.tokens))
        same = self.tokens[:length] == other.tokens[:length]
        shared = length if same.all() else int(same.argmin())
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


def shelf_width(length: int) -> int:
    """The next of 64, 128, 192, 256, 384, 512, 768...: room to grow, and little of it padding."""
    step = max(SHELF_STEP, 2 ** (length.bit_length() - 2))
    return (length // step + 1) * step


class Shelf:
    """Sequences of about one length, side by side, so that one attention call reads them in place."""

    def __init__(self, width: int, like: torch.Tensor) -> None:
        layers, heads, _, size = like.shape
        self.width = width
        self.sequences: list[Sequence] = []
        self.memory = like.new_zeros(layers, 1, heads, width, size)

    def add(self, sequence: Sequence, memory: torch.Tensor) -> None:
        slot = len(self.sequences)
        if slot == self.memory.shape[1]:
            self._resize(2 * slot)
        self.memory[:, slot, :, : memory.shape[2]] = memory
        self.sequences.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """The last sequence fills the gap."""
        slot, last = self.sequences.index(sequence), self.sequences.pop()
        if last is not sequence:
            self.sequences[slot] = last
            self.memory[:, slot] = self.memory[:, len(self.sequences)]
        if 0 < len(self.sequences) <= self.memory.shape[1] // 4:
            self._resize(self.memory.shape[1] // 2)

    def _resize(self, slots: int) -> None:
        old, used = self.memory, len(self.sequences)
        # Zeros, because a masked NaN would still poison the attention's sum.
        self.memory = old.new_zeros(old.shape[0], slots, *old.shape[2:])
        self.memory[:, :used] = old[:, :used]


class Shelves:
    """All the sequences that are generating."""

    def __init__(self) -> None:
        self._by_width: dict[int, Shelf] = {}

    @property
    def occupied(self) -> list[Shelf]:
        return [shelf for shelf in self._by_width.values() if shelf.sequences]

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for shelf in self.occupied for sequence in shelf.sequences]

    def add(self, sequence: Sequence, memory: torch.Tensor) -> None:
        width = shelf_width(memory.shape[2])
        if width not in self._by_width:
            self._by_width[width] = Shelf(width, memory)
        self._by_width[width].add(sequence, memory)

    def remove(self, sequence: Sequence) -> None:
        next(shelf for shelf in self.occupied if sequence in shelf.sequences).remove(sequence)

    def tidy(self) -> None:
        """Drop the sequences that have ended, and move up those that have filled their shelf."""
        for shelf in self.occupied:
            for sequence in shelf.sequences[::-1]:
                if sequence.ended:
                    shelf.remove(sequence)
                elif len(sequence.tokens) > shelf.width:
                    self.add(sequence, shelf.memory[:, shelf.sequences.index(sequence)])
                    shelf.remove(sequence)
        self._by_width = {shelf.width: shelf for shelf in self.occupied}
