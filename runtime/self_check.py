"""Builds the self-check from the settings."""

from collections.abc import Callable

from ..engine.entailment import Inference
from ..engine.errors import require_extra
from ..engine.self_check import Compare, SelfCheck
from ..engine.stages import Work
from .settings import Settings

JOBS = (Compare,)


def check_extras(settings: Settings) -> None:
    require_extra("The self-check", "models", "torch", "transformers")


def describe(settings: Settings) -> list[str]:
    return [
        f"Self-check: {settings.self_check_answers} other answers, compared by {settings.entailment_model}"
    ]


def build(settings: Settings, work: Work) -> SelfCheck:
    return SelfCheck(work, settings.self_check_answers, settings.self_check_deadline)


def load_worker(settings: Settings) -> Callable[[Compare], list[Inference]]:
    from ..models.entailment import load_entailment

    def compare(job: Compare) -> list[Inference]:
        return load_entailment(settings.entailment_model_for(job.is_english), settings.device)(job.pairs)

    load_entailment(settings.entailment_model, settings.device)
    return compare
