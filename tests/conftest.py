import gc
import os
import subprocess
from importlib.util import find_spec

import httpx
import pytest
from hypothesis import settings

from support.proxy import COMEAGAIN, free_port
from support.servers import listening

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

# With torch and the SDKs imported, each full garbage collection takes over a second.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def freeze_what_stays():
    """What a file imported or cached is left out of later collections."""
    yield
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks tests by the servers that they use, and groups them for xdist.

    Those that use `models` go to one worker, so that the models load once. The others go by file.
    """
    for item in items:
        if "vllm_url" in item.fixturenames:
            item.add_marker(pytest.mark.vllm)
        uses_models = "models" in item.fixturenames
        if uses_models:
            item.add_marker(pytest.mark.slow)
        if not item.get_closest_marker("xdist_group"):
            file = item.path.relative_to(item.config.rootpath / "tests").with_suffix("")
            item.add_marker(pytest.mark.xdist_group("models" if uses_models else ".".join(file.parts)))


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """No test reads or writes the user's own grades of judges."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def models():
    """The URL of `comeagain models` with the shipped models, for `model_service`. None without torch.

    A proxy without it starts a model process of its own at its first check of evidence, which takes 10 s.
    """
    if not find_spec("torch"):
        yield None
        return
    port = free_port()
    command = [*COMEAGAIN, "models", "--port", port, "--evaluator", "gpt2"]
    with listening(command, port, stderr=subprocess.DEVNULL):
        url = f"http://127.0.0.1:{port}"
        httpx.get(f"{url}/healthz", timeout=400).raise_for_status()
        yield url


@pytest.fixture(scope="session")
def vllm_url():
    """The vLLM that the `server` tests share."""
    return os.environ.get("TEST_VLLM_URL") or pytest.fail("Set TEST_VLLM_URL, or run .ci/run.")
