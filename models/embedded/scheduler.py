"""Continuous batching: every step advances all running sequences, and reads a share of new prompts."""

import logging
import queue
import threading
from collections import deque
from itertools import islice

import numpy as np
import torch

from .attention import NextTokens, PromptPiece
from .cache import Prefill, PrefixCache
from .network import Network
from .sampling import score
from .sequence import Sequence
from .shelves import Shelves

MAX_SEQUENCES = 128
PROMPT_TOKENS_PER_STEP = 512
WORTH_WAITING_FOR = 16
MEMORY_BYTES = 2 << 30

log = logging.getLogger("comeagain")


class Scheduler:
    """Running sequences hold up to `memory_bytes` of keys and values, and cached prompts half as much."""

    def __init__(self, network: Network, memory_bytes: int = MEMORY_BYTES) -> None:
        self._network = network
        self._max_tokens = memory_bytes // network.new_memory(1).nbytes
        self._cache = PrefixCache(self._max_tokens // 2)
        self._arrivals: queue.SimpleQueue[Prefill] = queue.SimpleQueue()
        self._waiting: deque[Prefill] = deque()
        self._reading: list[Prefill] = []
        self._running = Shelves()
        self.tokens_computed = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._reading or self._running.occupied or not self._arrivals.empty())

    def submit(self, sequences: list[Sequence], prompt_alternatives: int | None = None) -> None:
        """The sequences share one prompt. Any thread may call this."""
        self._arrivals.put(Prefill(sequences[0].prompt, sequences, prompt_alternatives))

    def start(self) -> None:
        threading.Thread(target=self._run, name="scheduler", daemon=True).start()

    def _run(self) -> None:
        while True:
            if not self.busy:
                self._waiting.append(self._arrivals.get())
            try:
                self.step()
            except Exception as error:
                log.exception("A batch failed")
                self._abandon_batch(error)

    @torch.inference_mode()
    def step(self) -> None:
        while not self._arrivals.empty():
            self._waiting.append(self._arrivals.get())
        self._reading = [prefill for prefill in self._reading if _is_wanted(prefill)]
        self._make_room()
        self._admit()
        if self._reading or self._running.occupied:
            self._compute()
        self._running.tidy()

    def _active(self) -> list[Sequence]:
        return self._running.sequences + [one for prefill in self._reading for one in prefill.sequences]

    def _make_room(self) -> None:
        """Over the memory limit, the shortest answers go back to the queue, to be read again later."""
        running = sorted(self._running.sequences, key=lambda sequence: -sequence.generated)
        while len(running) > 1 and sum(len(sequence.tokens) for sequence in running) > self._max_tokens:
            sequence = running.pop()
            self._running.remove(sequence)
            self._waiting.appendleft(Prefill(np.array(sequence.tokens), [sequence]))

    def _admit(self) -> None:
        deferred: list[Prefill] = []
        while self._waiting and len(deferred) < WORTH_WAITING_FOR and self._has_room(self._waiting[0]):
            prefill = self._waiting.popleft()
            if _is_wanted(prefill) and not self._begin(prefill):
                deferred.append(prefill)
        self._waiting.extendleft(reversed(deferred))

    def _has_room(self, prefill: Prefill) -> bool:
        active = self._active()
        wanted = active + prefill.sequences
        return not active or (
            len(wanted) <= MAX_SEQUENCES
            and sum(len(sequence.tokens) for sequence in wanted) <= 0.8 * self._max_tokens
            and sum(len(other.tokens) - other.done for other in self._reading) < PROMPT_TOKENS_PER_STEP
        )

    def _begin(self, prefill: Prefill) -> bool:
        """False if a prompt that is being read will soon supply much of this one."""
        reused, source = self._cache.best(prefill)
        if any(prefill.reusable(other) >= reused + WORTH_WAITING_FOR for other in self._reading):
            return False
        self._reading.append(prefill)
        prefill.memory, prefill.done = self._network.new_memory(len(prefill.tokens)), reused
        if source is not None:
            prefill.memory[:, :, :reused] = source.memory[:, :, :reused]
            prefill.scores = [] if prefill.alternatives is None else source.scores[:reused]
        return True

    def _compute(self) -> None:
        running, shares = self._running.sequences, self._share_out()
        rows, offset = list(range(len(running))), len(running)
        counts = [_logits_needed(prefill, size) for prefill, size in shares]
        for (_, size), count in zip(shares, counts, strict=True):
            offset += size
            rows += range(offset - count, offset)
        parts = [*map(NextTokens, self._running.occupied), *(PromptPiece(*share) for share in shares)]
        next_logits, *prompt_logits = self._network.logits(parts, rows).split([len(running), *counts])
        self.tokens_computed += offset
        for sequence, logits in zip(running, next_logits, strict=True):
            sequence.advance(logits)
        for (prefill, size), logits in zip(shares, prompt_logits, strict=True):
            self._read(prefill, size, logits)

    def _share_out(self) -> list[tuple[Prefill, int]]:
        shares, left = [], PROMPT_TOKENS_PER_STEP
        for prefill in self._reading:
            if size := min(left, len(prefill.tokens) - prefill.done):
                shares.append((prefill, size))
                left -= size
        return shares

    def _read(self, prefill: Prefill, size: int, logits: torch.Tensor) -> None:
        following = prefill.tokens[prefill.done + 1 : prefill.done + size + 1].tolist()
        if prefill.alternatives is not None and following:
            prefill.scores += score(logits[: len(following)], following, prefill.alternatives)
        prefill.done += size
        if prefill.done == len(prefill.tokens):
            self._launch(prefill, logits[-1])

    def _launch(self, prefill: Prefill, logits: torch.Tensor) -> None:
        others = [sequence.prompt for sequence in self._active() if sequence is not prefill.sequences[0]]
        others += [waiting.tokens for waiting in islice(self._waiting, MAX_SEQUENCES)]
        stem = self._running.stem_for(prefill, others) if self._network.shares_stems else None
        for sequence in prefill.sequences:
            sequence.prompt_scores = sequence.prompt_scores or prefill.scores
            sequence.advance(logits)
            if not sequence.ended:
                self._running.add(sequence, stem, prefill.memory[:, :, len(stem.tokens) if stem else 0 :])
        self._reading.remove(prefill)
        prefill.sequences = []
        self._cache.add(prefill)

    def _abandon_batch(self, error: Exception) -> None:
        for sequence in self._active():
            sequence.deliver(error)
        self._reading, self._running = [], Shelves()


def _is_wanted(prefill: Prefill) -> bool:
    return not all(sequence.ended for sequence in prefill.sequences)


def _logits_needed(prefill: Prefill, size: int) -> int:
    """For how many of a piece's last tokens."""
    if prefill.alternatives is not None:
        return size
    return int(prefill.done + size == len(prefill.tokens))
