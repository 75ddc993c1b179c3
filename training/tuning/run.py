"""One run of tuning, from examples to a merged checkpoint."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import torch
from accelerate import Accelerator
from torch import Tensor

from ...engine.errors import ComeAgainError
from ...engine.reprompt.pauses import Pauser, fit_cuts
from ...models.loading import as_device
from ...models.tuned import Accuracy, TuningRecipe, TuningRecord, read_record
from .data import Splits, TuningExample, draw_splits, read_commonsense, read_squad
from .model import PauseModel, Vocabulary, check_models
from .training import Distiller, Progress, Sample, TuningLoop, Workspace, gold_sample, pack, unpack

ANSWERS_AT_ONCE = 32

Tensors = dict[str, Tensor]


def tune(
    recipe: TuningRecipe, pauser: Pauser, out: Path, progress: Progress, device: str = "cpu"
) -> TuningRecord | None:
    """Tune the model and write its checkpoint to `out`. Only the main process returns the record."""
    data = read_squad(recipe.squad), read_commonsense(recipe.commonsense)
    check_models(recipe)
    splits = draw_splits(*data, recipe, pauser.tag)
    try:
        run = TuningRun(recipe, splits, pauser, out, progress, device)
        record = run.complete()
    except OSError as error:
        raise ComeAgainError(f"Cannot write to {out}: {error.strerror or error}.") from None
    return record if run.is_main else None


class TuningRun:
    """Measures the untuned model, trains it, measures it again and saves it, resuming any earlier run."""

    def __init__(
        self, recipe: TuningRecipe, splits: Splits, pauser: Pauser, out: Path, progress: Progress, device: str
    ) -> None:
        prompts = (example.text for example in (*splits.squad, *splits.commonsense))
        self._recipe = recipe
        self._splits = splits
        self._pauser = replace(pauser, cuts=fit_cuts(prompts, pauser.tag))
        self._vocabulary = Vocabulary(recipe.model)
        self._accelerator = _start_accelerator(recipe, device)
        self._device = self._accelerator.device if _is_launched() else as_device(device)
        self._workspace = Workspace(out)
        self._progress = progress if self.is_main else lambda *_: None
        self._trainer = TuningLoop(recipe, self._accelerator, self._workspace, self._progress)

    @property
    def is_main(self) -> bool:
        """Whether this is the main process of a distributed run, or the only process."""
        return self._accelerator.is_main_process

    def complete(self) -> TuningRecord:
        """Run the steps that an earlier run with the same plan has not finished, and return the record."""
        plan = self._plan()
        with self._accelerator.main_process_first():
            self._workspace.claim(plan)
        record = read_record(self._workspace.out) or self._tune(plan)
        self._accelerator.end_training()
        return record

    def _tune(self, plan: TuningRecord) -> TuningRecord:
        student = self._load(self._recipe.model)
        untuned = self._accuracy("the untuned model", student, pauses=False)
        examples = [*self._splits.commonsense, *self._splits.squad[: self._recipe.passages]]
        samples = self._distil(student, examples) if self._recipe.distils else self._gold(examples)
        torch.manual_seed(self._recipe.seed)
        student.unfreeze(self._recipe.method)
        self._trainer.train("model", student, samples)
        student.merge()
        paused = self._accuracy("the tuned model with pauses", student, pauses=True)
        clean = self._accuracy("the tuned model without", student, pauses=False)
        accuracy = Accuracy(len(self._splits.held_out), untuned, paused, clean)
        record = msgspec.structs.replace(plan, accuracy=accuracy)
        self._accelerator.wait_for_everyone()
        if self.is_main:
            student.save(self._workspace.out)
            self._workspace.finish(record)
        return record

    def _distil(self, student: PauseModel, examples: Sequence[TuningExample]) -> list[Sample]:
        """Tune the small model on SQuAD, then use it to compute the student's target distributions."""
        small = self._load(self._recipe.small_model)
        small.unfreeze("reverse-proxy")
        distiller = Distiller(student, small, small.snapshot(), self._pauser, self._recipe)
        self._trainer.train(
            "small model", small, self._gold(self._splits.squad[: self._recipe.squad_examples])
        )
        parts = self._in_parts("Asking the teacher", examples, lambda e: pack(distiller(e)))
        return [sample for part in parts for sample in unpack(part)]

    def _accuracy(self, subject: str, model: PauseModel, pauses: bool) -> float:
        def grade(examples: Sequence[TuningExample]) -> Tensors:
            texts = (self._pauser(e.text).text if pauses else e.text for e in examples)
            prompts = list(map(self._vocabulary.prompt, (e.instruction for e in examples), texts))
            answers = map(self._vocabulary.decode, model.answer(prompts, self._recipe.answer_tokens)[0])
            return {"right": torch.tensor(list(map(TuningExample.is_answered_by, examples, answers)))}

        parts = self._in_parts(f"Measuring {subject}", self._splits.held_out, grade)
        return round(torch.cat([part["right"] for part in parts]).float().mean().item(), 4)

    def _in_parts(
        self,
        title: str,
        examples: Sequence[TuningExample],
        work: Callable[[Sequence[TuningExample]], Tensors],
    ) -> list[Tensors]:
        """Run `work` on batches shared among the processes.

        Each result is saved, so a resumed run skips it.
        """
        ordered = sorted(examples, key=lambda example: len(example.text))
        starts = range(0, len(ordered), ANSWERS_AT_ONCE)
        for start in starts[self._accelerator.process_index :: self._accelerator.num_processes]:
            self._progress(title, start, len(ordered), None)
            if self._workspace.load(f"{title} {start}") is None:
                self._workspace.save(f"{title} {start}", work(ordered[start : start + ANSWERS_AT_ONCE]))
        self._accelerator.wait_for_everyone()
        self._progress(title, len(ordered), len(ordered), None)
        return [self._workspace.load(f"{title} {start}") or {} for start in starts]

    def _gold(self, examples: Sequence[TuningExample]) -> list[Sample]:
        return [gold_sample(example, self._vocabulary, self._pauser) for example in examples]

    def _load(self, name: str) -> PauseModel:
        return PauseModel(name, self._vocabulary, self._device)

    def _plan(self) -> TuningRecord:
        return TuningRecord(
            recipe=self._recipe,
            examples={name: len(part) for name, part in msgspec.structs.asdict(self._splits).items()},
            data_digest=hashlib.sha256(msgspec.json.encode(self._splits)).hexdigest()[:16],
            cuts=self._pauser.cuts,
            max_pauses=self._pauser.cap,
            placement=self._pauser.placement,
        )


def _is_launched() -> bool:
    """Whether `accelerate launch` started this process, in which case it assigns the device."""
    return "LOCAL_RANK" in os.environ


def _start_accelerator(recipe: TuningRecipe, device: str) -> Accelerator:
    on_cpu = not torch.cuda.is_available() if _is_launched() else device == "cpu"
    accelerator = Accelerator(cpu=on_cpu, device_placement=False, mixed_precision="no")
    if accelerator.num_processes > recipe.batch_size:
        raise ComeAgainError(
            f"--batch-size must be at least {accelerator.num_processes}, one for each process."
        )
    return accelerator
