"""One choice of one request, from its prompt to its last token."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from .sampling import Sampling, Scored, choose, score
from .text import Speller, StopFilter, Vocabulary


@dataclass(slots=True)
class Step:
    """One generated token."""

    choice: int
    spelling: str
    text: str
    """What the client may now see. Special tokens and stop strings are not part of it."""
    scored: Scored | None
    finish_reason: Literal["stop", "length"] | None
    stop_reason: str | None


class Sequence:
    def __init__(
        self,
        choice: int,
        prompt: list[int],
        sampling: Sampling,
        vocabulary: Vocabulary,
        deliver: Callable[[Step | Exception], object],
    ) -> None:
        self.choice = choice
        self.tokens = list(prompt)
        self.prompt = np.array(prompt)
        self.prompt_scores: list[Scored] = []
        self.deliver = deliver
        self.ended = False
        self._sampling = sampling
        self._special = vocabulary.special
        self._speller = Speller(vocabulary)
        self._stops = StopFilter(sampling.stop)
        self._rng = random.Random(None if sampling.seed is None else sampling.seed + choice)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    def advance(self, logits: torch.Tensor) -> None:
        sampling = self._sampling
        token = choose(logits, sampling, self.tokens, len(self.prompt), self._rng)
        self.tokens.append(token)
        spelling = self._speller.spell(token)
        is_end, is_full = token in sampling.end_tokens, self.generated >= sampling.max_tokens
        text = self._stops.release("" if is_end or token in self._special else spelling, is_end or is_full)
        reason = "stop" if is_end or self._stops.hit else "length" if is_full else None
        if reason:
            self.ended = True
        wanted = sampling.alternatives
        scored = None if wanted is None else score(logits[None], [token], wanted)[0]
        self.deliver(Step(self.choice, spelling, text, scored, reason, self._stops.hit))
