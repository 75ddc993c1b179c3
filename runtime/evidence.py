"""Builds the evidence check, and the worker that runs its models."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import islice
from typing import Any

from ..engine.entailment import Head, Pair
from ..engine.errors import ComeAgainError, MissingExtra, is_installed, require_extra
from ..engine.stages import Work
from ..engine.verify.checker import WORDS, Checker, Load, Read, shipped_weights
from ..engine.verify.verifier import EvidenceVerifier
from . import retrieval
from .settings import Settings

JOBS = (Load, Read)


def has_entailment() -> bool:
    return is_installed("torch", "transformers")


def check_extras(settings: Settings) -> None:
    if settings.checker_model:
        require_extra("checker_model", "evidence", "torch", "transformers")


def checker_name(settings: Settings) -> str:
    """A calibration holds only for the checker that it was fitted with."""
    return _models(settings)[0] or WORDS


def describe(settings: Settings) -> list[str]:
    english, multilingual = _models(settings)
    if english is None:
        missing = MissingExtra("A check of their meaning", "evidence")
        return [f"Claims are checked against evidence by their words and numbers alone. {missing}"]
    others = f", and in other languages by {multilingual}" if multilingual else ""
    return [f"Claims are checked against evidence by {english}{others}."]


def build(settings: Settings, work: Work) -> EvidenceVerifier:
    checker = Checker(work, shipped_weights(), *_models(settings))
    search = retrieval.build(settings, work)
    return EvidenceVerifier(checker, search, settings.evidence_deadline, settings.judge_deadline)


def load_worker(settings: Settings) -> "Worker":
    """With evidence on, a model that cannot be loaded stops the start. Otherwise it loads when needed."""
    worker, (english, _) = Worker(settings), _models(settings)
    policies = (settings, *settings.models.values(), *settings.keys.values())
    if english and (
        retrieval.has_source(settings) or any(each.evidence not in (None, "off") for each in policies)
    ):
        worker.model(english)
        worker.loaded.add(english)
    return worker


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._names, self._device = _models(settings), settings.device
        self._loader = ThreadPoolExecutor(1, "checker-loading")
        self.loaded: set[str] = set()
        self._loading: dict[str, Future[Any]] = {}
        self._served = cache(partial(_served_checker, settings))
        self._served_name = settings.checker_url and settings.checker_model

    def __call__(self, job: Load | Read) -> Any:
        return self.together([job])[0] if isinstance(job, Read) else self.is_loaded(job.model)

    def together(self, jobs: Sequence[Read]) -> list[Any]:
        """Several requests' pairs share a pass, which costs less than a pass each."""
        pairs: dict[str, list[Pair]] = defaultdict(list)
        for job in jobs:
            pairs[job.model] += job.pairs
        readings = {
            name: iter(self.model(name).read(own, _head(name)) if self.is_loaded(name) else ())
            for name, own in pairs.items()
        }
        return [list(islice(readings[job.model], len(job.pairs))) for job in jobs]

    def is_loaded(self, name: str) -> bool:
        """Starts to load it on another thread. A failure is raised once, and the next check tries again."""
        if name not in self.loaded:
            if name not in self._loading:
                self._loading[name] = self._loader.submit(self.model, name)
            if self._loading[name].done():
                self._loading.pop(name).result()
                self.loaded.add(name)
        return name in self.loaded

    def model(self, name: str) -> Any:
        from ..models.entailment import load_checker

        if name not in self._names:
            raise ComeAgainError(
                f"The model service has other checker models than {name}: give both the same."
            )
        return self._served(name) if name == self._served_name else load_checker(name, self._device)


def _served_checker(settings: Settings, name: str) -> Any:
    from ..models.served_checker import ServedChecker

    key = settings.checker_key.get_secret_value() if settings.checker_key else None
    return ServedChecker(name, str(settings.checker_url), key, settings.evidence_deadline)


def _head(model: str) -> Head | None:
    scorer = shipped_weights().scorers.get(model)
    return scorer.head if scorer else None


def _models(settings: Settings) -> tuple[str | None, str | None]:
    """For English, and for other languages."""
    if not (settings.model_service or has_entailment()):
        return None, None
    multilingual = settings.multilingual_model
    return (
        settings.checker_model or settings.entailment_model,
        None if multilingual == "off" else multilingual,
    )
