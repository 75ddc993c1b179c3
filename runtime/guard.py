"""`Guard` builds the product from its settings, and a pipeline for each request."""

import asyncio
import atexit
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import cache, lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, Self

import msgspec

from ..engine.checks import Stages
from ..engine.errors import ComeAgainError
from ..engine.judge import Judge
from ..engine.pipeline import Pipeline
from ..engine.policy import Policy
from ..engine.prompt import Prompt
from ..engine.stages import Evaluator, Model, Reprompter, Result, SharedCache, Verifier, Work
from ..engine.verdict import Verdict
from . import checking, evidence, model_service, reprompt, self_check
from . import evaluator as evaluators
from .backend import Connections
from .config import SettingsSource
from .dialects import DIALECTS, Chat, codec
from .dialects.codec import Json
from .exams import Examinee, Exams
from .exchange import Exchanges, read_request, with_options
from .launch import Plan, choose_model, launched
from .local_models import LOCAL_MODELS
from .policies import Caller, Policies
from .settings import Settings
from .upstream import Upstreams, served_names

Conversation = str | Sequence[Mapping[str, Any]]
Reply = str | Mapping[str, Any]
Passages = str | Sequence[str | Mapping[str, str]] | None


class Guard:
    """Runs the checks of `comeagain serve` as a library, with no server.

    Models load at first use. `reprompter`, `verifier` and `evaluator` replace our stages, and follow the
    protocols in `comeagain.engine.stages`. `wrap_work` wraps the function through which stages send jobs to
    the local models.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        reprompter: Reprompter | None = None,
        verifier: Verifier | None = None,
        evaluator: Evaluator | None = None,
        wrap_work: Callable[[Work], Work] | None = None,
        plan: Plan | None = None,
        policies: Policies | None = None,
        shared_cache: SharedCache | None = None,
    ) -> None:
        given = settings or Settings()
        self._running = ExitStack()
        self.plan = plan or self._running.enter_context(
            launched(given, given=own_stages(reprompter, verifier, evaluator))
        )
        self.settings = settings = self.plan.complete(given)
        key = settings.model_service_key
        self.work = model_service.Models(self.plan.models, key.get_secret_value() if key else None)
        work = wrap_work(self.work) if wrap_work else self.work
        self.policies = policies or Policies(settings)
        self.connections = Connections(self.policies.settings)
        self._evidence = evidence.build(settings, work)
        if reprompter is None:
            reprompter = reprompt.build(settings, work, shared_cache, self.plan.can_reprompt)
        if evaluator is None and (settings.evaluator or settings.evaluator_detector):
            evaluator = evaluators.build(settings, work, self.plan.evaluator_detector)
        self.stages = Stages(
            open_verifier=(lambda: verifier) if verifier else self._evidence.open,
            self_check=self_check.build(settings, work),
            reprompter=reprompter,
            evaluator=evaluator,
            evaluator_fallback=settings.evaluator_fallback,
            retry_deadline=settings.reprompt_deadline,
            read_ahead=None if verifier else self._evidence.read_ahead,
            judge=Judge(settings.judge_deadline),
        )
        self.exams.recall(self.stages.judge, self.plan.judges)
        self._examining: asyncio.Task[None] | None = None
        self.exchanges = Exchanges(self.connections, self.stages)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        """Builds a guard from a TOML file and the `COMEAGAIN_` variables, as `serve --config` does."""
        return cls(SettingsSource({}, Path(path)).load())

    @property
    def exams(self) -> Exams:
        return Exams(self.connections, self.policies, self.plan.folder)

    def check(
        self, prompt: Conversation, answer: Reply, *, context: Passages = None, model: str | None = None
    ) -> Verdict:
        """Returns the verdict on any text, like `POST /v1/hallucination/check`. `model` is its writer."""
        return self._wait(self.acheck(prompt, answer, context=context, model=model))

    def score(self, request: Any, response: Any) -> Verdict:
        """Returns the verdict on a request and its whole response, in any of OpenAI's APIs.

        Each is a dict or an OpenAI SDK object.
        """
        return self._wait(self.ascore(request, response))

    async def acheck(
        self, prompt: Conversation, answer: Reply, *, context: Passages = None, model: str | None = None
    ) -> Verdict:
        """The async form of `check`."""
        request = checking.read_check(
            {"prompt": prompt, "answer": answer, "context": context, "model": model}
        )
        verdict, _ = await self._at_home(
            checking.check(self.exchanges, self.plan, Caller(self.policies), request)
        )
        return verdict

    async def ascore(self, request: Any, response: Any) -> Verdict:
        """The async form of `score`."""
        return await self._at_home(self._score(request, response, self.policies))

    async def model_name(self) -> str:
        """The model that the settings name, or else the backend's first."""
        if self.plan.given.upstream and not self.plan.served:
            self.plan.served = await served_names(self.connections.upstreams.general)
        return choose_model(self.settings, self.plan.served)

    async def backend(self) -> Model:
        """Returns a client for the model of `model_name`, for calls outside any request."""
        return self.connections.model(await self.model_name())

    def pipeline(
        self, prompt: Prompt, model: str = "", policy: Policy | None = None, max_tokens: int | None = None
    ) -> Pipeline:
        """Builds a pipeline for a prompt that did not come through an API."""
        messages = [{"role": each.role, "content": each.text} for each in prompt.messages]
        options = {"model": model or None, "temperature": prompt.temperature, "max_tokens": max_tokens}
        body = {"messages": messages} | {name: value for name, value in options.items() if value is not None}
        policy = policy or self.policies.of(model)
        return self.exchanges.assemble(
            Chat(body), prompt, policy, Caller(self.policies), is_ours=True
        ).pipeline

    def adopt(self, policies: Policies) -> None:
        """Switches new requests to these keys, policies, detectors and backends."""
        if policies is not self.policies:
            self.policies = policies
            self.connections.upstreams = Upstreams(policies.settings, self.connections.upstreams.pool)
            self._watch_exams()

    def close(self) -> None:
        if self._loop and self._thread:
            self._wait(self._disconnect())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._loop = self._thread = None
        self._running.close()

    async def aclose(self) -> None:
        if self._thread is None:
            await self._disconnect()
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self._loop = self._loop or asyncio.get_running_loop()
        # A worker that starts after a reload has other policies than the plan was made for.
        self._watch_exams(self.plan.judges if self.policies.settings == self.settings else None)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _score(self, request: Any, response: Any, policies: Policies) -> Verdict:
        body, reply = _plain_copy(request), _plain_copy(response)
        kind = next((kind for kind in DIALECTS if kind.conversation_key in body), None)
        if kind is None:
            raise ComeAgainError("The request has none of messages, input and prompt.")
        caller, model = Caller(policies), codec.model_named_in(reply) or codec.model_named_in(body)
        options, dialect, prompt = read_request(kind, body, caller)
        policy = with_options(policies.of(codec.model_named_in(body), answered=model), options)
        checks = self.exchanges.assemble(dialect, prompt, replace(policy, sample=1.0), caller).pipeline.checks
        verdicts = []
        for choice, draft in enumerate(dialect.read(reply)):
            draft.model = model
            verdicts.append((await checks.check(draft, dialect.prompt_of(choice, prompt))).verdict)
        return max(verdicts, key=lambda verdict: verdict.risk)

    def _watch_exams(self, candidates: list[Examinee] | None = None) -> None:
        if self._examining:
            self._examining.cancel()
        if self.plan.gives_exams:
            self._examining = asyncio.create_task(self.exams.watch(self.stages.judge, candidates))

    async def _disconnect(self) -> None:
        if self._examining:
            self._examining.cancel()
            await asyncio.wait([self._examining])
        await self._evidence.aclose()
        await self.work.aclose()
        await self.connections.upstreams.aclose()

    def _home(self) -> asyncio.AbstractEventLoop:
        """Returns the event loop that owns the connections: that of `async with`, or one on a new thread."""
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(target=self._loop.run_forever, name="comeagain", daemon=True)
                self._thread.start()
            return self._loop

    async def _at_home(self, work: Coroutine[Any, Any, Result]) -> Result:
        if (home := self._home()) is asyncio.get_running_loop():
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, home))

    def _wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        home = self._home()
        if asyncio._get_running_loop() is home:
            work.close()
            raise ComeAgainError("Inside `async with Guard(...)`, await acheck and ascore.")
        return asyncio.run_coroutine_threadsafe(work, home).result()


def score(request: Any, response: Any, *, detector: str = "default", threshold: float | None = None) -> Json:
    """Runs `Guard.score` with default settings, and returns plain JSON values.

    The guard is built once, and lasts as long as the process.
    """
    guard, policies = _standing_guard(), _policies_for(str(detector), threshold)
    return msgspec.to_builtins(guard._wait(guard._score(request, response, policies)))


@cache
def _standing_guard() -> Guard:
    guard = Guard()
    atexit.register(guard.close)
    return guard


@lru_cache(16)
def _policies_for(detector: str, threshold: float | None) -> Policies:
    return Policies(Settings(detector=detector, threshold=threshold, allow_loosening=True))


def own_stages(reprompter: object = None, verifier: object = None, evaluator: object = None) -> set[str]:
    """Returns the names of the stages that the caller replaced with its own."""
    return {
        name
        for name, own in (("reprompt", reprompter), ("evidence", verifier), ("evaluator", evaluator))
        if own
    }


@asynccontextmanager
async def backend_guard(settings: Settings) -> AsyncIterator[Guard]:
    """Yields a guard for a command that only calls the backend, and needs none of the stages' extras."""
    plain = settings.model_copy(update={"reprompt": "off"})
    with launched(plain, given=LOCAL_MODELS, backend_now=True) as plan:
        async with Guard(plan.given, plan=plan) as guard:
            yield guard


@asynccontextmanager
async def served_model(settings: Settings) -> AsyncIterator[Model]:
    """Yields the model that the settings name, or else the backend's first."""
    async with backend_guard(settings) as guard:
        yield await guard.backend()


def _plain_copy(value: Any) -> Json:
    return msgspec.to_builtins(value, enc_hook=lambda model: model.model_dump(mode="json", warnings=False))
