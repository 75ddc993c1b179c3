"""The attention keys and values of the sequences that are generating."""

from dataclasses import dataclass

import numpy as np
import torch

from .cache import Prefill, shared_length
from .sequence import Sequence

SHELF_STEP = 64
SHORTEST_STEM = 64
STEM_SAVING = 1000
"""A stem costs a step about as much as attending to this many positions."""


@dataclass(eq=False)
class Stem:
    """A prefix that many running sequences share. It is kept once, and read once a step."""

    tokens: np.ndarray
    memory: torch.Tensor


def shelf_width(length: int) -> int:
    """The next of 64, 128, 192, 256, 384, 512, 768...: room to grow, and little of it padding."""
    step = max(SHELF_STEP, 2 ** (length.bit_length() - 2))
    return (length // step + 1) * step


class Shelf:
    """Sequences of about one length, side by side, so that one attention call reads them in place."""

    def __init__(self, width: int, stem: Stem | None, like: torch.Tensor) -> None:
        layers, heads, _, size = like.shape
        self.width = width
        self.stem = stem
        self.start = len(stem.tokens) if stem else 0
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
        self._shelves: dict[tuple[int, Stem | None], Shelf] = {}

    @property
    def occupied(self) -> list[Shelf]:
        return [shelf for shelf in self._shelves.values() if shelf.sequences]

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for shelf in self.occupied for sequence in shelf.sequences]

    def stem_for(self, prefill: Prefill, others: list[np.ndarray]) -> Stem | None:
        """The prefix that saves most, given the other prompts that run now or soon."""
        shared = sorted((shared_length(prefill.tokens, other) for other in others), reverse=True)
        savings = [
            (length * count, length) for count, length in enumerate(shared, 1) if length >= SHORTEST_STEM
        ]
        saving, length = max(savings, default=(0, 0))
        for stem in (shelf.stem for shelf in self.occupied if shelf.stem):
            if shared_length(stem.tokens, prefill.tokens) == len(stem.tokens) > length - SHORTEST_STEM:
                return stem
        return Stem(prefill.tokens[:length], prefill.memory[:, :, :length]) if saving >= STEM_SAVING else None

    def add(self, sequence: Sequence, stem: Stem | None, memory: torch.Tensor) -> None:
        """`memory` begins where the stem ends."""
        place = (shelf_width(memory.shape[2]), stem)
        if place not in self._shelves:
            self._shelves[place] = Shelf(*place, memory)
        self._shelves[place].add(sequence, memory)

    def remove(self, sequence: Sequence) -> None:
        next(shelf for shelf in self.occupied if sequence in shelf.sequences).remove(sequence)

    def tidy(self) -> None:
        """Drop the sequences that have ended, and move up those that have filled their shelf."""
        for shelf in self.occupied:
            for sequence in shelf.sequences[::-1]:
                if sequence.ended:
                    shelf.remove(sequence)
                elif len(sequence.tokens) > shelf.start + shelf.width:
                    self.add(sequence, shelf.stem, shelf.memory[:, shelf.sequences.index(sequence)])
                    shelf.remove(sequence)
        self._shelves = {(shelf.width, shelf.stem): shelf for shelf in self.occupied}
