import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from comeagain.engine.errors import ComeAgainError
from comeagain.runtime.settings import Settings
from support.embedded import embedded_backend

TESTS = Path(__file__).parents[2]
PARENT = """
import sys, time
sys.path.append(sys.argv[1])
from support.embedded import embedded_backend
from comeagain.runtime.settings import Settings
with embedded_backend(Settings(model="HuggingFaceTB/SmolLM2-135M-Instruct")) as backend:
    print(backend.pid, "torch" in sys.modules, flush=True)
    time.sleep(600)
"""


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_unknown_model_is_one_clear_error(tmp_path, capfd):
    settings = Settings(model=str(tmp_path))
    with pytest.raises(ComeAgainError, match="Cannot load the model"), embedded_backend(settings):
        pass
    assert "Traceback" not in capfd.readouterr().err


def test_the_parent_loads_no_torch_and_its_death_ends_the_backend():
    with subprocess.Popen([sys.executable, "-c", PARENT, TESTS], stdout=subprocess.PIPE, text=True) as parent:
        pid, has_torch = parent.stdout.readline().split()
        parent.kill()
    assert has_torch == "False"
    while is_alive(int(pid)):
        time.sleep(0.05)
