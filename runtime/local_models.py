"""The registry of local models: what each stage that needs one declares, and the queue that its jobs join."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from ..engine.stages import Job
from . import evaluator, evidence, reprompt, retrieval, self_check
from .scheduler import Scheduler
from .settings import Settings


class LocalModel(Protocol):
    """A stage's side in the model process. Each module in `LOCAL_MODELS` follows this protocol."""

    @property
    def JOBS(self) -> tuple[type[Job[Any]], ...]:
        """The types of job that its worker runs."""
        ...

    def check_extras(self, settings: Settings) -> None:
        """Raise if a package or a file that the model needs is missing. It loads no model."""
        ...

    def describe(self, settings: Settings) -> list[str]:
        """The lines that start-up prints about it."""
        ...

    def load_worker(self, settings: Settings) -> Callable[[Any], Any]:
        """Load the model, and return the function that runs its jobs."""
        ...


LOCAL_MODELS: dict[str, LocalModel] = {
    "evidence": evidence,
    "retrieval": retrieval,
    "self_check": self_check,
    "reprompt": reprompt,
    "evaluator": evaluator,
}


def scheduler_of(name: str, settings: Settings) -> Scheduler:
    """The job queue of one local model, which loads at its first job."""
    model = LOCAL_MODELS[name]
    return Scheduler(
        partial(model.load_worker, settings),
        threads=evidence.threads(settings) if model is evidence else 1,
        batch=evaluator.BATCH if model is evaluator else 1,
    )
