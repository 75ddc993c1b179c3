"""Builds the evaluator, which computes token probabilities for text that came without any."""

from collections.abc import Callable, Sequence
from importlib.resources import as_file, files

from ..engine.answer import Answer
from ..engine.detect import TokenDetector, load_detector
from ..engine.errors import ComeAgainError, require_extra
from ..engine.evaluator import BackendEvaluator, ForceDecode, LocalEvaluator
from ..engine.stages import Evaluator, Work
from .settings import Settings

JOBS = (ForceDecode,)
BATCH = 32
"""The most waiting jobs that the model runs together."""
DETECTOR_PREFIX = "evaluator:"

SHIPPED = ("openai-community/gpt2", "facebook/bart-large-cnn")
_SHORT_NAMES = {name.partition("/")[2]: name for name in SHIPPED}


def full_name(evaluator: str) -> str:
    return _SHORT_NAMES.get(evaluator, evaluator.rstrip("/"))


def detector_name(evaluator: str) -> str:
    """Returns the name of an evaluator's classifier in verdicts, by which its feedback is told apart."""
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


def check_extras(settings: Settings) -> None:
    if settings.evaluator is not None:
        local_detector(settings.evaluator, settings.evaluator_detector)
        require_models()


def require_models() -> None:
    require_extra("A local evaluator", "models", "torch", "transformers")


def describe(settings: Settings) -> list[str]:
    uses = "text that is sent to /v1/hallucination/check"
    if settings.evaluator_fallback:
        uses += ", and answers without logprobs"
    if settings.evaluator is None:
        return [f"Evaluator: the backend scores {uses}."]
    lines = [f"Evaluator: {full_name(settings.evaluator)} scores {uses}."]
    if settings.evaluator_detector is None:
        lines.append(
            "Its classifier was fitted on other models' answers. "
            f"For yours, run `comeagain calibrate DATA --evaluator {settings.evaluator}`."
        )
    return lines


def load_worker(settings: Settings) -> Callable[[Sequence[ForceDecode]], list[Answer]]:
    if settings.evaluator is None:
        raise ComeAgainError("No local evaluator is loaded here. Name one with --evaluator.")
    require_models()
    from ..models.evaluators import load_evaluator

    return load_evaluator(full_name(settings.evaluator), settings.device)


def detector_of(settings: Settings) -> TokenDetector:
    if settings.evaluator is None:
        return load_detector(settings.evaluator_detector or settings.detector)
    return local_detector(settings.evaluator, settings.evaluator_detector)


def build(settings: Settings, work: Work, detector: TokenDetector | None = None) -> Evaluator:
    detector = detector or detector_of(settings)
    if settings.evaluator is None:
        return BackendEvaluator(detector)
    return LocalEvaluator(full_name(settings.evaluator), detector, work, settings.timeout)
