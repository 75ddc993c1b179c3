"""Runs the stages' local models apart from the proxy: as its child on a Unix socket, or as a service.

POST /jobs/{job's type}   a `Job` in MessagePack, answered with its result
POST /load/{stage}        loads a stage's models now
GET /healthz, /metrics
"""

import asyncio
import hmac
import json
import logging
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import aiohttp
import msgspec

from ..engine.errors import ComeAgainError, Overloaded
from ..engine.record import encode
from ..engine.stages import Job, Result
from .local_models import LOCAL_MODELS, scheduler_of
from .logs import log_as_json
from .scheduler import JOBS_A_TURN, Scheduler
from .settings import Settings

if TYPE_CHECKING:
    from aiohttp import web

MAX_JOB_BYTES = 128 * 1024 * 1024

log = logging.getLogger("comeagain")

_NICENESS = 5
_WATCH_SECONDS = 10


@dataclass(slots=True)
class Requester:
    """The request that jobs are sent for. Its jobs are counted here, since each may reach another pod."""

    owner: str = ""
    jobs_done: int = 0


requester: ContextVar[Requester | None] = ContextVar("requester", default=None)


class Models:
    """The `Work` of a pipeline: a client of the model service."""

    def __init__(self, address: str, key: str | None = None) -> None:
        """`address` is a URL, or the path of a socket in a folder that only our own user can open."""
        self._path = None if "://" in address else address
        self._url = "http://models" if self._path else address
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        self._session: aiohttp.ClientSession | None = None

    async def __call__(self, job: Job[Result], /) -> Result:
        kind, sender = type(job), requester.get() or Requester()
        headers = {"x-owner": sender.owner.encode("unicode_escape").decode()}
        if job.deadline:
            # The service's clock may differ from ours.
            headers["x-seconds-left"] = repr(job.deadline - time.time())
            headers["x-turn-begun"] = str(int(sender.jobs_done % JOBS_A_TURN > 0))
        data = await self._post(f"/jobs/{kind.__name__}", encode(job), headers)
        if job.deadline and not job.is_ahead:
            sender.jobs_done += 1
        return _result_decoder(kind).decode(data)

    async def load(self, stage: str) -> None:
        await self._post(f"/load/{stage}", b"", {})

    async def answers(self, seconds: float) -> bool:
        """Whether the service is up. Do not call it for a child process, which the probe would start."""
        try:
            async with asyncio.timeout(seconds), self._connect().get(f"{self._url}/healthz") as response:
                return response.status == 200
        except (TimeoutError, aiohttp.ClientError):
            return False

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    def _connect(self) -> aiohttp.ClientSession:
        if self._session is None:
            # A new connection for each job spreads them over a service's pods, and survives a restart.
            options = {"limit": 0, "force_close": True}
            connector = (
                aiohttp.UnixConnector(self._path, **options)
                if self._path
                else aiohttp.TCPConnector(**options)
            )
            self._session = aiohttp.ClientSession(
                connector=connector,
                headers=self._headers,
                timeout=aiohttp.ClientTimeout(3600, sock_connect=5),
            )
        return self._session

    async def _post(self, path: str, body: bytes, headers: dict[str, str]) -> bytes:
        try:
            async with self._connect().post(self._url + path, data=body, headers=headers) as response:
                status, data = response.status, await response.read()
        except aiohttp.ClientError as error:
            advice = "It may have run out of memory." if self._path else "Is `comeagain models` running?"
            raise ComeAgainError(f"The model service does not answer. {advice}") from error
        if status == 504:
            raise TimeoutError
        if status != 200:
            raise (Overloaded if status == 429 else ComeAgainError)(data.decode(errors="replace"))
        return data


async def serve(settings: Settings, listener: socket.socket, stages: list[str]) -> "web.AppRunner":
    """Starts the model service, loading `stages` now and the others at their first job.

    The process exits if a model hangs.
    """
    from aiohttp import web
    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

    queues = {name: scheduler_of(name, settings) for name in LOCAL_MODELS}
    jobs = {
        kind.__name__: (kind, queues[name]) for name, model in LOCAL_MODELS.items() for kind in model.JOBS
    }
    key = settings.model_service_key
    expected = f"Bearer {key.get_secret_value()}".encode() if key else None

    async def handle(request: web.Request) -> web.Response:
        given = request.headers.get("authorization", "").encode(errors="replace")
        if expected and not hmac.compare_digest(given, expected):
            return web.Response(status=401, text="The model service needs its key. Set model_service_key.")
        name = request.match_info["name"]
        kind, queue = jobs.get(name) or (None, queues.get(name))
        if queue is None:
            return web.Response(status=404, text="The model service runs another version of Come Again.")
        try:
            job = kind and msgspec.msgpack.decode(await request.read(), type=kind)
            owner = request.headers.get("x-owner", "")
            seconds = float(request.headers.get("x-seconds-left", math.inf))
            begun = request.headers.get("x-turn-begun") == "1"
            return web.Response(body=encode(await queue.run(job, owner, seconds, begun)))
        except TimeoutError:
            return web.Response(status=504)
        except ComeAgainError as error:
            return web.Response(status=429 if isinstance(error, Overloaded) else 422, text=str(error))
        except Exception as error:
            log.exception("A model failed.")
            return web.Response(status=500, text=f"{type(error).__name__} in the model process.")

    async def healthz(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(_Load(queues)), headers={"content-type": CONTENT_TYPE_LATEST}
        )

    for stage in stages:
        await queues[stage].run(None)
    app = web.Application(client_max_size=MAX_JOB_BYTES)
    app.add_routes([web.get("/healthz", healthz), web.get("/metrics", metrics)])
    app.add_routes([web.post("/{_:jobs|load}/{name}", handle)])
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=1024).start()
    _exit_if_stuck(queues)
    return runner


def _exit_if_stuck(queues: dict[str, Scheduler]) -> None:
    """Exits if a model hangs, so that the process's supervisor starts a new one."""
    if stuck := [stage for stage, queue in queues.items() if queue.is_stuck]:
        log.error("The model of the %s stage hangs.", stuck[0])
        os._exit(1)
    asyncio.get_running_loop().call_later(_WATCH_SECONDS, _exit_if_stuck, queues)


@dataclass
class _Load:
    """Reports the models' load to Prometheus. Ordinary counters in a child would merge with the proxy's."""

    queues: dict[str, Scheduler]

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily as Family

        busy = Family("comeagain_models_busy_seconds", "Time in which a model worked.", labels=["stage"])
        jobs = Family("comeagain_models_jobs", "Jobs, by how they ended.", labels=["stage", "outcome"])
        for stage, queue in self.queues.items():
            busy.add_metric([stage], queue.busy_seconds)
            for outcome, count in queue.outcomes.items():
                jobs.add_metric([stage, outcome], count)
        yield from (busy, jobs)


@cache
def _result_decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind.result_type())


async def _serve_parent(listener: socket.socket) -> None:
    given = json.loads(sys.stdin.buffer.readline())
    # Standard input closes when the parent dies, however it dies.
    threading.Thread(target=lambda: os.read(sys.stdin.fileno(), 1) or os._exit(0), daemon=True).start()
    try:
        await serve(Settings(**given["settings"]), listener, given["stages"])
    except ComeAgainError as error:
        print(json.dumps({"error": str(error)}), file=sys.__stdout__, flush=True)
        os._exit(1)
    print(json.dumps({"pid": os.getpid()}), file=sys.__stdout__, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    # Plain requests should win the processor over rewriting and checking.
    os.nice(_NICENESS)
    log_as_json()
    sys.stdout = sys.stderr
    asyncio.run(_serve_parent(socket.socket(fileno=int(sys.argv[2]))))
