from contextlib import ExitStack

import pytest

from comeagain.proxy import Settings
from comeagain.proxy.store import store
from support.backend import scripted_backend
from support.proxy import serving


@pytest.fixture(scope="module")
def shared_backend():
    with scripted_backend() as backend:
        yield backend


@pytest.fixture
def backend(shared_backend):
    shared_backend.reset()
    return shared_backend


@pytest.fixture(scope="module")
def lone_worker():
    """For a file in which no two proxies share a store: a 404 need not wait seconds for another's batch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "SETTLE_SECONDS", 0.1)
        patch.setattr(store, "FEEDBACK_SETTLE_SECONDS", 0.1)
        yield


def _settings(backend, **settings):
    return Settings(**{"upstream": backend.url, "store": ":memory:", "threshold": 0.5, **settings})


@pytest.fixture
def start(backend):
    """Starts a proxy in front of `backend`, with the given settings and stages."""
    with ExitStack() as running:
        yield lambda stages=None, **given: running.enter_context(
            serving(_settings(backend, **given), **stages or {})
        )


@pytest.fixture(scope="module")
def proxy(shared_backend):
    with serving(_settings(shared_backend)) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def checking(shared_backend, models):
    """`proxy`, for tests whose requests hold evidence."""
    with serving(_settings(shared_backend, model_service=models)) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def blocking(shared_backend):
    with serving(_settings(shared_backend, action="block", keep_alive=0.05)) as proxy:
        yield proxy
