"""Builds the evidence check, and the worker that runs its model."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from ..engine.errors import ComeAgainError, MissingExtra, is_installed, require_extra
from ..engine.stages import Work
from ..engine.verify.checker import Checker, Load, Read
from ..engine.verify.reading import Reader, Risks
from ..engine.verify.verifier import EvidenceStage
from ..models.checker import folder
from . import retrieval
from .settings import Settings

JOBS = (Load, Read)
CALLS_IN_FLIGHT = 16
"""The most concurrent calls to `checker_url`, whose server batches those that arrive together."""


def has_checker(settings: Settings) -> bool:
    return bool(settings.model_service) or is_installed("torch", "transformers")


def check_extras(settings: Settings) -> None:
    if settings.checker_model:
        require_extra("checker_model", "evidence", "torch", "transformers")
    if settings.checker_url and folder.folder_of(settings.checker_model):
        raise ComeAgainError("A checker from `comeagain train` cannot run on checker_url. Use model_service.")


def checker_name(settings: Settings) -> str:
    """Returns the name that identifies the checker. A calibration holds for one checker only."""
    return folder.checker_name(settings.checker_model) if has_checker(settings) else "none"


def describe(settings: Settings) -> list[str]:
    if not has_checker(settings):
        missing = MissingExtra("The checker", "evidence")
        return [f"Warning: answers are not checked against evidence, and count as unchecked. {missing}"]
    return [f"Answers are checked against evidence by {settings.checker_model or 'the shipped checker'}."]


def build(settings: Settings, work: Work) -> EvidenceStage:
    checker = Checker(work, checker_name(settings)) if has_checker(settings) else None
    search = retrieval.build(settings, work)
    return EvidenceStage(checker, search, settings.evidence_deadline)


def threads(settings: Settings) -> int:
    return CALLS_IN_FLIGHT if settings.checker_url else 1


def load_worker(settings: Settings) -> "CheckerWorker":
    """Builds the checker's worker.

    If the settings turn evidence on, the model loads now, so that a failure stops the start. Otherwise it
    loads at first use.
    """
    policies = (settings, *settings.models.values(), *settings.keys.values())
    is_on = retrieval.has_source(settings) or any(each.evidence not in (None, "off") for each in policies)
    worker = CheckerWorker(settings)
    if is_on and has_checker(settings):
        worker.wait_for(is_english=True)
    return worker


class CheckerWorker:
    """Runs the checker's jobs in the model process. It returns None for a read while the model loads."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # A proxy that does not have the checker's folder names the checker by its path.
        self._names = checker_name(settings), settings.checker_model
        self._loader = ThreadPoolExecutor(1, "checker-loading")
        self._readers: dict[Path | None, Future[Reader]] = {}
        self._choosing, self._reading = threading.Lock(), threading.Lock()

    def __call__(self, job: Load | Read) -> Any:
        if job.model not in self._names:
            raise ComeAgainError("The model service has another checker than the proxy: give both the same.")
        reader = self.wait_for(job.is_english) if self._loading(job.is_english).done() else None
        if isinstance(job, Load):
            return reader is not None
        if reader is None:
            return None
        # A local checker takes one job at a time, even when a served one handles English concurrently.
        with self._reading if self._folders[job.is_english] else nullcontext():
            return Risks(reader.read(job.windows, job.question, job.stretch, job.owner), reader.threshold)

    def wait_for(self, is_english: bool) -> Reader:
        """Waits for a language's checker to load. A failure is raised once, and the next call tries again."""
        loading = self._loading(is_english)
        if loading.exception():
            with self._choosing:
                self._readers.pop(self._folders[is_english], None)
        return loading.result()

    def _loading(self, is_english: bool) -> Future[Reader]:
        """Starts or finds the loading of a checker.

        It runs on a thread, so the other checker keeps working.
        """
        own = self._folders[is_english]
        with self._choosing:
            if own not in self._readers:
                self._readers[own] = self._loader.submit(load_reader, self._settings, own)
            return self._readers[own]

    @cached_property
    def _folders(self) -> dict[bool, Path | None]:
        """The checker's folder, by whether the text is English. None means a published `checker_model`."""
        own = folder.folder_of(self._settings.checker_model)
        reads_all = self._settings.multilingual_model == "off" or (
            own and not folder.read_card(own).english_only
        )
        return {True: own, False: own if reads_all else folder.MULTILINGUAL}


def load_reader(settings: Settings, own: Path | None) -> Reader:
    """Loads our checker from the folder `own`, or else `checker_model`, locally or at `checker_url`."""
    import transformers

    from ..models.checker import lettuce
    from ..models.checker.sentences import SentenceChecker
    from ..models.checker.trained import TrainedChecker
    from ..models.entailment import load_checker
    from ..models.loading import load_pretrained
    from ..models.served_checker import CheckerServer, ServedChecker

    if own:
        return TrainedChecker.load(own, settings.device)
    name, url, key = str(settings.checker_model), settings.checker_url, settings.checker_key
    server = url and CheckerServer(
        name, url, key.get_secret_value() if key else None, settings.evidence_deadline
    )
    config = load_pretrained(transformers.AutoConfig, name)
    if not lettuce.is_token_classifier(config):
        return SentenceChecker(
            (ServedChecker(server) if server else load_checker(name, settings.device)).read
        )
    lettuce.require_two_labels(name, config)
    if server and server.route != "pooling":
        raise ComeAgainError(f"{name} is a token classifier. End checker_url in vLLM's /pooling.")
    classify = server.token_shares if server else lettuce.load_classifier(name, settings.device)
    return lettuce.TokenChecker(name, config, classify)
