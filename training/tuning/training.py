"""The training targets (gold answers, or a teacher's probabilities) and the training loop."""

import random
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...engine.errors import ComeAgainError
from ...engine.reprompt.pauses import Pauser
from ...models.tuned import FILE, TuningRecipe, TuningRecord, read_record
from .data import TuningExample
from .model import PauseModel, Tokens, Vocabulary

ALTERNATIVES = 32
LEAD_IN = "The answer is"


class Sample(NamedTuple):
    """A prompt, its answer, and the target distribution at each position of the answer."""

    prompt: Tokens
    answer: Tokens
    alternatives: Tensor
    """The likeliest tokens at each position of the answer."""
    probabilities: Tensor


def gold_sample(example: TuningExample, vocabulary: Vocabulary, pauser: Pauser) -> Sample:
    """Build a sample from a gold answer, which is a bare phrase.

    The loss covers only the phrase, and not how the reply starts or ends, or the model would learn to be
    curt.
    """
    prompt = vocabulary.prompt(example.instruction, pauser(example.text).text) + vocabulary.encode(LEAD_IN)
    answer = vocabulary.encode(f" {example.gold[0]}")
    return Sample(prompt, answer, torch.tensor(answer)[:, None], torch.ones(len(answer), 1))


@dataclass(frozen=True)
class Distiller:
    """Computes the teacher's distributions along the untuned student's answers to prompts without pauses.

    The `plain` teacher is the tuned small model. The `proxy` teacher is the student's logits plus the change
    that tuning made to the small model's.
    """

    student: PauseModel
    small: PauseModel
    untuned: Mapping[str, Tensor]
    """A snapshot of the small model from before it was tuned."""
    pauser: Pauser
    recipe: TuningRecipe

    @torch.no_grad()
    def __call__(self, examples: Sequence[TuningExample]) -> list[Sample]:
        render = self.student.vocabulary.prompt
        clean = [render(example.instruction, example.text) for example in examples]
        paused = [render(example.instruction, self.pauser(example.text).text) for example in examples]
        answers, student_logits = self.student.answer(clean, self.recipe.answer_tokens)
        logits = self.small(paused, answers)
        if self.recipe.teacher == "proxy":
            logits += student_logits - torch.func.functional_call(
                self.small, dict(self.untuned), (paused, answers)
            )
        top = logits.softmax(-1).topk(ALTERNATIVES)
        lengths = [len(answer) for answer in answers]
        return list(map(Sample, paused, answers, top.indices.split(lengths), top.values.split(lengths)))


def divergence(logits: Tensor, samples: Sequence[Sample]) -> Tensor:
    """Return the KL divergence summed over positions, which for gold samples is the cross-entropy.

    Tokens outside a sample's list count as one more outcome. Leaving them out would teach overconfidence.
    """
    alternatives = torch.cat([sample.alternatives for sample in samples]).to(logits.device)
    listed = torch.cat([sample.probabilities for sample in samples]).to(logits.device)
    wanted = torch.cat([listed, (1 - listed.sum(1, keepdim=True)).clamp(min=0)], dim=1)
    unlisted = logits.scatter(1, alternatives, -torch.inf).logsumexp(1, keepdim=True)
    given = torch.cat([logits.gather(1, alternatives), unlisted], dim=1).log_softmax(1)
    return torch.nn.functional.kl_div(given, wanted, reduction="sum")


def pack(samples: Sequence[Sample]) -> dict[str, Tensor]:
    """Flatten samples into named tensors, for saving with safetensors."""
    return {
        f"{index}.{field}": torch.as_tensor(value).clone()
        for index, sample in enumerate(samples)
        for field, value in sample._asdict().items()
    }


def unpack(tensors: Mapping[str, Tensor]) -> list[Sample]:
    rows = (
        [tensors[f"{i}.{field}"] for field in Sample._fields]
        for i in range(len(tensors) // len(Sample._fields))
    )
    return [Sample(prompt.tolist(), answer.tolist(), *rest) for prompt, answer, *rest in rows]


UNFINISHED = "unfinished"


class Workspace:
    """A run's output folder. Intermediate results stay in its `unfinished` subfolder until the run ends."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self._folder = out / UNFINISHED

    def claim(self, plan: TuningRecord) -> None:
        """Take a new or empty folder, or one left by a run with the same plan. Raise for any other."""
        earlier = read_record(self.out) or read_record(self._folder)
        if earlier is None:
            self._create(plan)
        elif changed := earlier.differences(plan):
            raise ComeAgainError(
                f"{self.out} holds another run, which differs in: {', '.join(changed)}. "
                "Give the same options to carry on, or choose another --out."
            )

    def load(self, name: str) -> dict[str, Tensor] | None:
        path = self._folder / f"{name}.safetensors"
        try:
            return load_file(path) if path.exists() else None
        except SafetensorError as error:
            raise ComeAgainError(
                f"{path} is damaged ({error}). Delete it, and that part is redone."
            ) from None

    def save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        """Save tensors atomically, so that a stopped run leaves no half-written result."""
        partial = self._folder / f"{name}.partial"
        save_file(dict(tensors), partial)
        partial.replace(partial.with_suffix(".safetensors"))

    def finish(self, record: TuningRecord) -> None:
        """Mark the checkpoint as complete by writing its record, and delete the intermediate results."""
        record.write(self._folder)
        (self._folder / FILE).replace(self.out / FILE)
        shutil.rmtree(self._folder)

    def _create(self, plan: TuningRecord) -> None:
        if self.out.is_dir() and any(path != self._folder for path in self.out.iterdir()):
            raise ComeAgainError(f"{self.out} already holds other files. Choose a new or empty --out.")
        self._folder.mkdir(parents=True, exist_ok=True)
        plan.write(self._folder)


Progress = Callable[[str, int, int, float | None], None]
"""Receives a phase's title, the work done, the work in all, and the latest loss if there is one."""

PAUSE_RATE = 0.03
"""The [PAUSE] embedding's learning rate, relative to the standard deviation of embedding values."""
SAVE_SECONDS = 30.0


@dataclass(frozen=True)
class TuningLoop:
    """The training loop: AdamW with linear decay, saving its state regularly so that it can resume."""

    recipe: TuningRecipe
    accelerator: Accelerator
    workspace: Workspace
    progress: Progress

    def train(self, name: str, model: PauseModel, samples: Sequence[Sample]) -> None:
        batches = list(plan_batches(samples, self.recipe))
        optimizer = self._optimizer(model)
        rates = [group["lr"] for group in optimizer.param_groups]
        saved = self.workspace.load(name)
        done = _restore(saved, model, optimizer) if saved else 0
        wrapped = self.accelerator.prepare_model(model.train())
        title, saved_at = f"Tuning the {name}", time.monotonic()
        self.progress(title, done, len(batches), None)
        for step in range(done, len(batches)):
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * (1 - step / len(batches))
            loss = self._step(wrapped, optimizer, batches[step])
            due = step + 1 == len(batches) or time.monotonic() - saved_at >= SAVE_SECONDS
            if due and self.accelerator.is_main_process:
                self.workspace.save(name, _state(step + 1, model, optimizer))
                saved_at = time.monotonic()
            self.progress(title, step + 1, len(batches), loss)
        model.eval()
        self.accelerator.free_memory()

    def _optimizer(self, model: PauseModel) -> torch.optim.Optimizer:
        others = [weight for weight in model.trainable().values() if weight is not model.pause]
        typical = model.model.get_input_embeddings().weight[:4096].float().std().item()
        groups = [{"params": [model.pause], "lr": PAUSE_RATE * typical}, {"params": others}]
        return torch.optim.AdamW(groups, self.recipe.learning_rate, betas=(0.8, 0.95), weight_decay=0)

    def _step(self, model: Any, optimizer: torch.optim.Optimizer, batch: Sequence[Sample]) -> float:
        """Take one optimiser step.

        The processes split the batch, weighted so that their count has no effect.
        """
        processes = self.accelerator.num_processes
        share = batch[self.accelerator.process_index :: processes]
        logits = model([sample.prompt for sample in share], [sample.answer for sample in share])
        loss = divergence(logits, share) * processes / sum(len(sample.answer) for sample in batch)
        self.accelerator.backward(loss)
        mean: Any = self.accelerator.reduce(loss.detach(), "mean")
        if not mean.isfinite():
            raise ComeAgainError("The loss is no longer finite. Try again with a lower --learning-rate.")
        for group in optimizer.param_groups:
            torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return mean.item()


def plan_batches(samples: Sequence[Sample], recipe: TuningRecipe) -> Iterator[list[Sample]]:
    """Yield shuffled batches of samples of similar length. Samples are repeated to fill every batch."""
    chance, size = random.Random(recipe.seed), recipe.batch_size
    for _ in range(recipe.epochs):
        filled = islice(cycle(chance.sample(samples, len(samples))), len(samples) + -len(samples) % size)
        ordered = sorted(filled, key=lambda sample: (len(sample.prompt) + len(sample.answer)) // 8)
        batches = [ordered[start : start + size] for start in range(0, len(ordered), size)]
        yield from chance.sample(batches, len(batches))


def _state(step: int, model: PauseModel, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    state = {"step": torch.tensor(step)}
    for name, weight in model.trainable().items():
        state[name] = weight.detach()
        state |= {f"{name}/{key}": moment for key, moment in optimizer.state[weight].items()}
    return state


def _restore(state: dict[str, Tensor], model: PauseModel, optimizer: torch.optim.Optimizer) -> int:
    if not state.keys() >= model.trainable().keys():
        raise ComeAgainError("This unfinished run was begun by another version. Choose a new --out.")
    for name, weight in model.trainable().items():
        weight.data.copy_(state[name])
        moments = {key: state[f"{name}/{key}"].to(weight.device) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": state[f"{name}/step"], **moments}
    return int(state["step"])
