"""Runs the embedded backend as a child process. This process never imports torch."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..engine.errors import ComeAgainError, require_extra
from .settings.embedded import DEFAULT_MODEL, EmbeddedSettings


@dataclass(frozen=True)
class EmbeddedBackend:
    url: str
    """Without /v1."""
    model: str
    pid: int


def check_extras() -> None:
    require_extra("Serving a model without --upstream", "models", "torch", "transformers")


@contextmanager
def embedded_backend(settings: EmbeddedSettings) -> Iterator[EmbeddedBackend]:
    """Returns once the model is loaded. The child also exits if this process is killed."""
    check_extras()
    model = settings.model or DEFAULT_MODEL
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "comeagain.models.embedded", "--child", "--", model],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Threads that spin while they wait would starve the other models on a small machine.
        env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ},
        # Ctrl-C reaches only the parent, which may still have requests to finish.
        start_new_session=True,
    ) as child:
        try:
            yield EmbeddedBackend(_await_url(child, model), model, child.pid)
        finally:
            child.kill()


def _await_url(child: subprocess.Popen[bytes], model: str) -> str:
    assert child.stdout is not None
    line = child.stdout.readline()
    if not line:
        raise ComeAgainError(
            f"The embedded backend stopped with status {child.wait()} while loading {model}. "
            "If no cause is shown above, the model may not fit in memory."
        )
    report = json.loads(line)
    if "error" in report:
        raise ComeAgainError(report["error"])
    return report["url"]
