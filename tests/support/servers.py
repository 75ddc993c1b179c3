"""Real servers on free loopback ports, which stop when their block ends."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def installed(name):
    path = shutil.which(name)
    assert path, f"{name} is not installed. .ci/run installs it."
    return path


def eventually(check, seconds=90):
    """The first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"Still not true after {seconds} s: {check}"
        time.sleep(0.1)
    return result


@contextmanager
def listening(command, port, **options):
    def is_up():
        assert process.poll() is None, f"{command[0]} exited with status {process.returncode}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            eventually(is_up)
            yield process
        finally:
            process.kill()


@contextmanager
def redis_server(folder, port=None):
    port = port or free_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", ""]
    durable = ["--appendonly", "yes", "--appendfsync", "always"]
    with listening([installed("redis-server"), *options, *durable], port, stdout=subprocess.DEVNULL):
        yield f"redis://127.0.0.1:{port}"
