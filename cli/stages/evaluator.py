"""Evaluator mode: token probabilities for text that came without any."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from importlib.resources import as_file, files

from ...engine.answer import Answer
from ...engine.detect import TokenDetector, load_detector
from ...engine.errors import ComeAgainError, require_extra
from ...engine.evaluator import BackendEvaluator, check_length
from ...engine.forcing import Forcing
from ...engine.stages import Detector, Evaluator, Turn
from ..settings import Settings

BATCH = 32
DETECTOR_PREFIX = "evaluator:"

SHIPPED = ("openai-community/gpt2", "facebook/bart-large-cnn")
_SHORT_NAMES = {name.partition("/")[2]: name for name in SHIPPED}

Work = Callable[[Sequence[Forcing]], Awaitable[list[Answer]]]


@dataclass(frozen=True)
class LocalEvaluator:
    name: str
    detector: Detector
    batcher: "Batcher"

    def model_name(self, turn: Turn) -> str:
        return self.name

    async def force(self, turn: Turn, text: str) -> Answer:
        return await self.batcher.force(Forcing(turn.prompt, text, self.detector.alternatives))


class Batcher:
    """Jobs that arrive while the model is busy go to it together."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._waiting: list[tuple[Forcing, asyncio.Future[Answer]]] = []
        self._task: asyncio.Task[None] | None = None

    async def force(self, job: Forcing) -> Answer:
        check_length(job.text)
        result = asyncio.get_running_loop().create_future()
        self._waiting.append((job, result))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await result

    async def _drain(self) -> None:
        while wanted := [entry for entry in self._waiting if not entry[1].done()]:
            batch, self._waiting = wanted[:BATCH], wanted[BATCH:]
            try:
                answers = await self._work([job for job, _ in batch])
            except Exception as error:
                answers = [error] * len(batch)
            for (_, result), answer in zip(batch, answers, strict=True):
                if result.done():  # Its client has left.
                    continue
                if isinstance(answer, Exception):
                    result.set_exception(answer)
                else:
                    result.set_result(answer)


def full_name(evaluator: str) -> str:
    return _SHORT_NAMES.get(evaluator, evaluator.rstrip("/"))


def detector_name(evaluator: str) -> str:
    """What verdicts call an evaluator's classifier. Feedback is told apart by it."""
    return DETECTOR_PREFIX + full_name(evaluator).rpartition("/")[2]


def shipped_detector(evaluator: str) -> TokenDetector:
    name = full_name(evaluator)
    if name not in SHIPPED:
        raise ComeAgainError(
            f"No classifier has been fitted for the evaluator {name}. Fit one with `comeagain calibrate DATA "
            f"--evaluator {name}`, and name it with --evaluator-detector. Classifiers ship for: "
            f"{', '.join(_SHORT_NAMES)}."
        )
    with as_file(files("comeagain.models") / "evaluator_weights" / f"{name.partition('/')[2]}.json") as path:
        return load_detector(path)


def local_detector(evaluator: str, file: str | None) -> TokenDetector:
    if file is None:
        return shipped_detector(evaluator)
    detector = load_detector(file)
    fitted_for = detector.made.get("evaluator")
    if fitted_for is not None and detector_name(str(fitted_for)) != detector_name(evaluator):
        raise ComeAgainError(
            f"{file} was fitted for the evaluator {fitted_for}, not {evaluator}. "
            f"Fit another with `comeagain calibrate DATA --evaluator {evaluator}`."
        )
    return detector


def needs_worker(settings: Settings) -> bool:
    return settings.evaluator is not None


def check_extras(settings: Settings) -> None:
    if settings.evaluator is not None:
        local_detector(settings.evaluator, settings.evaluator_detector)
        require_models()


def require_models() -> None:
    require_extra("A local evaluator", "models", "torch", "transformers")


def describe(settings: Settings) -> list[str]:
    uses = "checks, and answers without logprobs" if settings.evaluator_fallback else "checks"
    if settings.evaluator is None:
        return [f"Evaluator: the backend force-decodes {uses}."]
    lines = [f"Evaluator: {full_name(settings.evaluator)} scores {uses}."]
    if settings.evaluator_detector is None:
        lines.append(
            "Its classifier was fitted on other models' answers. "
            f"For yours, run `comeagain calibrate DATA --evaluator {settings.evaluator}`."
        )
    return lines


def load_worker(settings: Settings) -> Callable[[Sequence[Forcing]], list[Answer]]:
    from ...models.evaluators import load_evaluator

    assert settings.evaluator is not None, "Only a local evaluator has a worker."
    return load_evaluator(full_name(settings.evaluator))


def build(settings: Settings, work: Work) -> Evaluator:
    if settings.evaluator is None:
        return BackendEvaluator(load_detector(settings.evaluator_detector or settings.detector))
    detector = local_detector(settings.evaluator, settings.evaluator_detector)
    return LocalEvaluator(full_name(settings.evaluator), detector, Batcher(work))
