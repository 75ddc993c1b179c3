"""The deployment of the fault run: two workers, PostgreSQL, a scripted backend and a scripted checker.

Run as a program, it plays one of the scripted parts.
"""

import asyncio
import json
import random
import re
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import servers

from comeagain.engine.verify.reading import Risk, Stretch, Threshold
from comeagain.engine.verify.windows import Window

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import support.backend
from support.backend import CUT, answering, error, scripted_backend
from support.gateway import forced
from support.stores import Postgres

KINDS = {"sure": 58, "guess": 28, "supported": 2, "refuted": 2, "drop": 4, "cut": 2, "garbage": 2, "busy": 2}
TEAMS = {"flag": "flag", "warn": "warn", "block": "block", "shadow": "block"}
"""Each team's action."""


def draw_kind(chance: random.Random) -> str:
    """A request's first draw, which the backend repeats where it gets the ticket alone."""
    return chance.choices([*KINDS], [*KINDS.values()])[0]


def answer_to(ticket: str, kind: str) -> str:
    return f"The code {ticket} is from *Zorblat* *Quenya*." if kind == "guess" else f"The code is {ticket}."


def script(body: dict[str, Any]) -> object:
    if "prompt_logprobs" in body:
        [number] = re.findall(r"T(\d+)x", body["messages"][-1]["content"])
        kind, reply = draw_kind(random.Random(int(number))), forced(body)
    else:
        ticket, kind = str(body["user"]).split()
        reply = answering(answer_to(ticket, kind))(body)
    if kind == "busy":
        return error(503, "The backend is overloaded.")
    if kind == "garbage":
        return [*reply[:3], b"data: <html>\n\n"] if body.get("stream") else {"oops": 1}
    return [*(reply[:3] if body.get("stream") else ()), CUT] if kind == "cut" else reply


def play_backend(port: int) -> None:
    # A restarted backend must not give an id twice.
    support.backend._IDS = iter(range(time.time_ns(), 2**63))
    with scripted_backend(port) as backend:
        backend.script = script
        while True:
            time.sleep(1)
            backend.bodies.clear()
            backend.requests.clear()
            backend.headers.clear()


async def play_checker(port: int) -> None:
    """The real model service, around a model that only looks for "never"."""
    from comeagain import Settings
    from comeagain.runtime import evidence, model_service

    def read(windows: list[Window], question: str, stretch: Stretch, owner: str) -> list[Risk]:
        wrong = 0.99 if any("never" in piece.text for window in windows for piece in window) else 0.01
        return [Risk(0, len(stretch.text), 1 - wrong, 0, 0, 0, wrong)]

    evidence.load_reader = lambda *_: SimpleNamespace(read=read, threshold=Threshold())
    await model_service.serve(Settings(), socket.create_server(("127.0.0.1", port)), [])
    await asyncio.Event().wait()


class Deployment:
    """Two workers and all that they need, any of which can be killed."""

    def __init__(self, stack: ExitStack) -> None:
        self._ports = {part: servers.free_port() for part in ("backend", "checker")}
        self._running = {part: stack.enter_context(ExitStack()) for part in self._ports}
        self._postgres = Postgres(stack.enter_context(tempfile.TemporaryDirectory()))
        self.start("store")
        stack.callback(self._postgres.stop)
        for part in self._ports:
            self.start(part)
        self.store = f"{self._postgres.url}/postgres"
        self._config = config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "comeagain.toml")
        self.configure(generation=0)
        backend, checker = (f"http://127.0.0.1:{port}" for port in self._ports.values())
        flags = ["--config", config, "--workers", 2, "--store", self.store, "--threshold", 0.5]
        flags += ["--model-service", checker, "--no-access-log"]
        self.proxy = stack.enter_context(servers.come_again(Path(sys.executable), backend, *flags))

    def configure(self, generation: int, typo: str = "") -> None:
        teams = "".join(
            f'[keys.{team}]\nkey = "{key_of(team)}"\naction = "{action}"\n'
            f"shadow = {json.dumps(team == 'shadow')}\n"
            for team, action in TEAMS.items()
        )
        self._config.write_text(f'{typo}\n{teams}[keys.rotating]\nkey = "rotating-{generation}"\n')

    def start(self, part: str) -> None:
        """The proxy replaces a worker by itself."""
        if part == "store":
            self._postgres.start()
        elif port := self._ports.get(part):
            command = [sys.executable, __file__, part, port]
            path = "/healthz" if part == "checker" else "/v1/models"
            self._running[part].enter_context(servers.running(command, port, path))

    def kill(self, part: str) -> None:
        if part == "store":
            self._postgres.crash()
        elif part == "worker":
            self.workers()[-1].kill()
        else:
            self._running[part].close()

    def workers(self) -> list:
        """The oldest comes first, and is spared, so that its memory tells of the whole run."""
        found = [each for each in self.proxy.process.children() if "spawn_main" in " ".join(each.cmdline())]
        return sorted(found, key=lambda each: (each.create_time(), each.pid))


def key_of(team: str) -> str:
    return servers.KEY if team == "flag" else f"{servers.KEY}-{team}"


if __name__ == "__main__":
    if sys.argv[1] == "backend":
        play_backend(int(sys.argv[2]))
    else:
        asyncio.run(play_checker(int(sys.argv[2])))
