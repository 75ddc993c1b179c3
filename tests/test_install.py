"""The base package, installed outside the checkout as a user would, and as the proxy's image does."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.backend import answering, scripted_backend
from support.exchanges import GUESS, ask
from support.proxy import serve_process

pytestmark = pytest.mark.server

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


@pytest.fixture(params=["wheel", "git", "image"])
def installed(request, tmp_path):
    source = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        run("git", "clone", ROOT, tmp_path / "clone", check=True)
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, tmp_path / "clone", check=True)
        shutil.rmtree(tmp_path / "clone")
        (source,) = tmp_path.glob("*.whl")
    if request.param == "image":
        for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
            (tmp_path / "source").mkdir(exist_ok=True)
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                ROOT / name, tmp_path / "source" / name
            )
        extras = re.search(r'pip install .*"\.(\[.+\])"', (ROOT / "deploy/Dockerfile").read_text())[1]
        source = f"{tmp_path / 'source'}{extras}"
    run(sys.executable, "-m", "venv", tmp_path / "env", check=True)
    run(tmp_path / "env/bin/pip", "install", "--no-compile", source, check=True)
    return tmp_path / "env/bin"


def test_the_base_package_scores_a_remote_backend_without_torch(installed):
    comeagain = installed / "comeagain"
    assert run(installed / "python", "-c", "import torch").returncode != 0
    (package,) = installed.parent.glob("lib/*/site-packages/comeagain")
    tracked = run("git", "ls-files", "engine", "models", "proxy", "runtime", "sources", "training", cwd=ROOT)
    assert [name for name in tracked.stdout.split() if not (package / name).exists()] == []
    assert run(comeagain, "--help").returncode == 0
    with scripted_backend() as backend:
        backend.script = answering(GUESS)
        for detector in ("four-feature", "four-feature-net"):
            with serve_process(
                "--upstream", backend.url, "--detector", detector, command=[comeagain]
            ) as proxy:
                assert ask(proxy).verdict["detector"] == detector
        with serve_process("--upstream", backend.url, "--allow-loosening", command=[comeagain]) as proxy:
            assert ask(proxy).verdict["flagged"] is True
            verdict = ask(proxy, comeagain={"context": "Paris is the capital of France."}).verdict
            assert verdict["unchecked"] == [{"stage": "evidence", "reason": "not_installed"}]
            report = ask(proxy, comeagain={"reprompt": "always"}).verdict["reprompt"]
            assert {each["kind"] for each in report["candidates"]} == {"original", "restatement"}
            assert proxy.get("/").is_success
        flags = ("--upstream", backend.url, "--reprompt", "always", "--selection", "comprehension")
        refused = run(comeagain, "serve", "--port", 0, *flags)
    assert '".[reprompt]"' in refused.stderr and "Traceback" not in refused.stderr
