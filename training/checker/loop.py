"""The training loop. It saves as it goes, and carries on from there if it is run again."""

import random
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...models.checker.network import Adapter, CheckerNetwork, is_low_rank
from ...models.checker.tokens import Tokenizer
from .examples import ExampleSource
from .loss import loss_of

EXAMPLES_A_STEP = 8
WARM_UP = 20
DECAY = 0.7
"""The last share of the steps, over which the learning rate falls to zero."""
SAVE_SECONDS = 60
PACES = {"features": 8, "head.features": 20, "head.weight": 0.25, "head.bias": 1}
"""Factors on the learning rate. Features start from nothing, and the head sums thousands of inputs."""

Gradients = tuple[float, Sequence[Tensor]]


@dataclass(frozen=True)
class TrainingPlan:
    sources: Sequence[ExampleSource]
    shares: Sequence[float]
    steps: int
    learning_rate: float
    threads: int
    seed: int = 0


class Trainer:
    """Trains an adapter. Each thread takes whole examples, which on a few cores beats sharing each one."""

    def __init__(
        self, network: CheckerNetwork, tokenizer: Tokenizer, start: Adapter, plan: TrainingPlan, state: Path
    ) -> None:
        """`state` is the file that progress is saved to."""
        self._network, self._tokenizer, self._plan, self._state = network, tokenizer, plan, state
        self.adapter = {name: each.to(network.device, torch.float32).clone() for name, each in start.items()}
        low_rank = [each for name, each in self.adapter.items() if is_low_rank(name)]
        others = [{"params": [self.adapter[name]], "pace": pace} for name, pace in PACES.items()]
        self._optimizers = [
            torch.optim.Muon(low_rank, weight_decay=0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, weight_decay=0, betas=(0.9, 0.98)),
        ]
        self.step = 0
        if state.exists():
            self._resume()

    def run(self, report: Callable[[int, float], None]) -> None:
        """Trains up to the plan's last step. `report` is given each step's number and loss."""
        plan, saved = self._plan, time.monotonic()
        with _one_thread_each(plan.threads) as pool:
            waiting: deque[Future[Gradients]] = deque()
            number = self.step * EXAMPLES_A_STEP
            while self.step < plan.steps:
                weights = self._working_copy()
                # A few examples run ahead on weights that are one step old, so that no thread waits.
                while len(waiting) < EXAMPLES_A_STEP + plan.threads:
                    waiting.append(pool.submit(self._gradients, number, weights))
                    number += 1
                report(self.step + 1, self._update([waiting.popleft() for _ in range(EXAMPLES_A_STEP)]))
                if self.step == plan.steps or time.monotonic() > saved + SAVE_SECONDS:
                    self._save()
                    saved = time.monotonic()

    def _working_copy(self) -> Adapter:
        def dtype(name: str) -> torch.dtype:
            return self._network.dtype if is_low_rank(name) else torch.float32

        return {name: each.to(dtype(name), copy=True).requires_grad_() for name, each in self.adapter.items()}

    def _gradients(self, number: int, weights: Adapter) -> Gradients:
        rng = random.Random(f"{self._plan.seed} {number}")
        example = rng.choices(self._plan.sources, self._plan.shares)[0].draw(rng)
        loss = loss_of(example, self._network, self._tokenizer, weights, rng)
        return loss.item(), torch.autograd.grad(loss, list(weights.values()))

    def _update(self, batch: Sequence[Future[Gradients]]) -> float:
        tensors, total = list(self.adapter.values()), 0.0
        sums = [torch.zeros_like(each) for each in tensors]
        for future in batch:
            loss, gradients = future.result()
            total += loss
            for each, gradient in zip(sums, gradients, strict=True):
                each += gradient
        for tensor, each in zip(tensors, sums, strict=True):
            tensor.grad = each
        torch.nn.utils.clip_grad_norm_(tensors, 1.0, error_if_nonfinite=True)
        left = (self._plan.steps - self.step) / (DECAY * self._plan.steps)
        self.step += 1
        rate = self._plan.learning_rate * min(self.step / WARM_UP, 1, left)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group.get("pace", 1)
            optimizer.step()
        return total / len(batch)

    def _save(self) -> None:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        unfinished = self._state.with_suffix(".part")
        torch.save({"step": self.step, "adapter": self.adapter, "optimizers": optimizers}, unfinished)
        unfinished.replace(self._state)

    def _resume(self) -> None:
        state = torch.load(self._state, map_location=self._network.device)
        self.step = state["step"]
        for name, tensor in self.adapter.items():
            tensor.copy_(state["adapter"][name])
        for optimizer, own in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)


@contextmanager
def _one_thread_each(workers: int) -> Generator[ThreadPoolExecutor]:
    """The optimiser gets one thread too. With more, each of its small steps spins until a core is free."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            yield pool
    finally:
        torch.set_num_threads(before)
