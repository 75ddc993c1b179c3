"""The proxy on a real socket: in a thread, or as the `comeagain serve` process."""

import asyncio
import json
import os
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import uvicorn
import uvicorn.server
from prometheus_client.parser import text_string_to_metric_families
from pydantic import SecretStr

from comeagain.proxy import Settings, create_app

COMEAGAIN = [sys.executable, "-P", "-m", "comeagain.cli"]
_HIDE_TORCH = "import sys; sys.modules['torch'] = None; from comeagain.cli.main import main; main()"
WITHOUT_MODELS = [sys.executable, "-P", "-c", _HIDE_TORCH]
"""The command as the base install runs it, which loads no model."""
# Loading the system's certificates for every client would be most of a test's time.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
# uvicorn stops in steps of 0.1 s, which would be most of the rest.
uvicorn.server.asyncio = SimpleNamespace(
    **vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)}
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=60, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "Gave up waiting."
        time.sleep(pause)
    return result


def payloads(stream_text):
    lines = (line.removeprefix("data: ") for line in stream_text.split("\n") if line.startswith("data: "))
    return [json.loads(line) for line in lines if line != "[DONE]"]


def raw_request(proxy, body, target="/v1/chat/completions", method="POST", length=None):
    connection = socket.create_connection(("127.0.0.1", proxy.base_url.port), timeout=30)
    data = json.dumps(body).encode()
    head = f"{method} {target} HTTP/1.1\r\nhost: x\r\ncontent-length: {length or len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


METRICS_KEY = "metrics-key"
"""What `Proxy.metric` sends. A proxy that has keys names teams and models only if it is its `metrics_key`."""


class Proxy(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=300, verify=_NO_CERTIFICATES)
        self.url = url

    @cached_property
    def sdk(self):
        http = openai.DefaultHttpxClient(verify=_NO_CERTIFICATES)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=http)

    def __exit__(self, *error):
        if "sdk" in vars(self):
            self.sdk.close()
        super().__exit__(*error)

    def metric(self, name, **labels):
        text = self.get("/metrics", headers={"authorization": f"Bearer {METRICS_KEY}"}).text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return sum(
            s.value for s in samples if s.name == f"comeagain_{name}" and labels.items() <= s.labels.items()
        )


@contextmanager
def serving(settings: Settings, **stages):
    """The proxy in a thread. Unless they are set, it has no judge and no access log.

    The judge's exam would add calls to those that tests count. A request's log line follows its reply, so it
    can come between two tests, when pytest captures nothing.
    """
    quiet = {"judge": "off", "access_log": False}
    settings = settings.model_copy(
        update={name: quiet[name] for name in quiet.keys() - settings.model_fields_set}
    )
    if (settings.keys or settings.api_keys) and "metrics_key" not in settings.model_fields_set:
        settings = settings.model_copy(update={"metrics_key": SecretStr(METRICS_KEY)})
    with hosting(create_app(settings, **stages)) as proxy:
        yield proxy


@contextmanager
def hosting(app):
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, ws="none")
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    wait_until(lambda: server.started or not thread.is_alive(), 400, pause=0.002)
    assert server.started
    try:
        with Proxy(f"http://127.0.0.1:{listener.getsockname()[1]}") as proxy:
            proxy.app = app
            yield proxy
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def serve_process(*flags, command=COMEAGAIN, env=None, cwd=None):
    """Yields a `Proxy` that also has `process`, and `log()` for what it has printed."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("wb") as log:
        process = subprocess.Popen(
            [*command, "serve", "--port", str(port), *map(str, flags)],
            stderr=log,
            cwd=cwd or folder,
            env={**os.environ, "XDG_STATE_HOME": folder, "COMEAGAIN_JUDGE": "off", **(env or {})},
        )
        try:
            with Proxy(f"http://127.0.0.1:{port}") as proxy:
                proxy.process, proxy.log = process, (Path(folder) / "log").read_text
                wait_until(lambda: _is_up(proxy), 400)
                yield proxy
        finally:
            process.terminate()
            process.wait(60)


def _is_up(proxy):
    assert proxy.process.poll() is None, proxy.log()
    try:
        return proxy.get("/healthz").is_success
    except httpx.TransportError:
        return False
