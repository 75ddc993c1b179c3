"""Starts each server under test on a free loopback port, and reads what its processes use."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from answers import MODEL

LITELLM_VERSION = "1.108.22"
ROUTER_VERSION = "0.1.17"
KEY = f"sk-{secrets.token_hex(32)}"
"""LiteLLM needs a key, so every server is sent one, and Come Again checks it too."""
_START_SECONDS = 180


@dataclass
class Server:
    port: int
    process: psutil.Process

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def _family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """Read from Linux's CPU clock of each process, since psutil counts in steps of 10 ms."""
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._family())

    def megabytes(self) -> float:
        return sum(process.memory_info().rss for process in self._family()) / 1e6


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command: list[object], port: int, path: str = "/v1/models", **variables: str) -> Iterator[Server]:
    with tempfile.TemporaryFile() as log:
        environment = os.environ | variables
        child = subprocess.Popen(
            [*map(str, command)], stdout=log, stderr=log, env=environment, start_new_session=True
        )
        try:
            server, deadline = Server(port, psutil.Process(child.pid)), time.monotonic() + _START_SECONDS
            while not _answers(server.url + path):
                if child.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.02)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def _answers(url: str) -> bool:
    request = urllib.request.Request(url, headers={"authorization": f"Bearer {KEY}"})
    with suppress(OSError), urllib.request.urlopen(request, timeout=5):
        return True
    return False


@contextmanager
def replay_backend() -> Iterator[Server]:
    port = free_port()
    with running([sys.executable, Path(__file__).with_name("replay.py"), port], port) as server:
        yield server


@contextmanager
def come_again(python: Path, upstream: str, *flags: object) -> Iterator[Server]:
    """With the default detector, spans, metrics, store and access log."""
    port = free_port()
    command = [python, "-P", "-m", "comeagain.cli", "serve", "--upstream", upstream, "--port", port]
    with (
        tempfile.TemporaryDirectory() as state,
        running([*command, "--reprompt", "off", *flags], port, XDG_STATE_HOME=state) as server,
    ):
        yield server


@contextmanager
def litellm(cache: Path, upstream: str) -> Iterator[Server]:
    environment = environment_with(cache / f"litellm-{LITELLM_VERSION}", f"litellm[proxy]=={LITELLM_VERSION}")
    port, target = (
        free_port(),
        {"model": f"hosted_vllm/{MODEL}", "api_base": f"{upstream}/v1", "api_key": "none"},
    )
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        json.dump({"model_list": [{"model_name": MODEL, "litellm_params": target}]}, config)
        config.flush()
        command = [
            environment / "bin/litellm",
            "--config",
            config.name,
            "--host",
            "127.0.0.1",
            "--port",
            port,
        ]
        with running(command, port, LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_MASTER_KEY=KEY) as server:
            yield server


@contextmanager
def vllm_router(cache: Path, upstream: str) -> Iterator[Server]:
    environment = environment_with(cache / f"vllm-router-{ROUTER_VERSION}", f"vllm-router=={ROUTER_VERSION}")
    port = free_port()
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-port",
        free_port(),
        "--log-level",
        "error",
    ]
    with running([environment / "bin/vllm-router", "--worker-urls", upstream, *options], port) as server:
        yield server


def environment_with(folder: Path, requirement: str) -> Path:
    """A virtual environment that has this package. It is made once, and marked as `.ci/run` marks its own."""
    if not (folder / ".ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-q", requirement], check=True)
        (folder / ".ready").touch()
    return folder
