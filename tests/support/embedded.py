"""The embedded backend, with no proxy in front of it."""

import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

from comeagain.runtime.launch import embedded_child


@contextmanager
def embedded_backend(settings):
    """Returns once its model is loaded."""
    with tempfile.TemporaryDirectory(prefix="comeagain-") as folder:
        url, child = embedded_child(settings, Path(folder))
        with closing(child):
            child.start()
            yield SimpleNamespace(url=url, model=settings.model, pid=child.pid)
