"""Real servers on free loopback ports, which stop when their block ends."""

import asyncio
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import yaml

from comeagain.runtime import model_service
from support.proxy import free_port, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"


def installed(name):
    path = shutil.which(name)
    assert path, f"{name} is not installed. .ci/run installs it."
    return path


@contextmanager
def listening(command, port, **options):
    def is_up():
        assert process.poll() is None, f"{command[0]} exited with status {process.returncode}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            wait_until(is_up)
            yield process
        finally:
            process.kill()


@contextmanager
def models_in_a_thread(settings):
    """The URL of a model service in this process, which spares a test of a tiny model the import of torch."""
    listener, loop = socket.create_server(("127.0.0.1", 0)), asyncio.new_event_loop()
    runner = loop.run_until_complete(model_service.serve(settings, listener, []))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def redis_server(folder, port=None):
    port = port or free_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", ""]
    durable = ["--appendonly", "yes", "--appendfsync", "always"]
    with listening([installed("redis-server"), *options, *durable], port, stdout=subprocess.DEVNULL):
        yield f"redis://127.0.0.1:{port}"


@contextmanager
def prometheus(folder, **urls_by_job):
    """Runs the shipped configuration, quickened and with these targets. Yields a function that queries it."""
    config = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    config["global"] = dict.fromkeys(config["global"], "1s")
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    for job in config["scrape_configs"]:
        targets = [url.removeprefix("http://") for url in urls_by_job.get(job["job_name"], [])]
        job["static_configs"] = [{"targets": targets}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        f"--web.listen-address=127.0.0.1:{port}",
    ]

    def query(expression):
        reply = client.get("/api/v1/query", params={"query": expression})
        assert reply.is_success, reply.text
        return [float(series["value"][1]) for series in reply.json()["data"]["result"]]

    with (
        listening([installed("prometheus"), *flags, "--log.level=error"], port, cwd=folder),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
    ):
        wait_until(lambda: client.get("/-/ready").is_success)
        yield query
