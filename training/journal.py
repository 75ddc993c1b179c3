"""Runs questions through the served pipeline, caching model calls so that a stopped run can resume."""

import hashlib
import sqlite3
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from ..engine.answer import Answer
from ..engine.draft import Draft
from ..engine.errors import ComeAgainError
from ..engine.pipeline import Pipeline
from ..engine.policy import Policy
from ..engine.prompt import Message, Prompt
from ..engine.reprompt.worker import Gate, Score
from ..engine.stages import Attempt, Backend, Job, Model, Result, Sampled, Segment, Spent, Tokenized, Work
from ..engine.verify.checker import Read
from ..runtime.guard import Guard
from ..runtime.settings import Settings
from .recordings import Question, Recording

FORMAT = 1
AT_ONCE = 96
ALTERNATIVES = 15
"""Top logprobs per token. This is enough for any detector, so cached answers can be rescored by another."""
NO_DEADLINE = 3600.0
KEPT = (Gate, Score, Read)
"""The jobs that are cached: slow ones whose results depend only on the job and the models."""
_RENAMED: dict[type, str] = {Gate: "Gate 2"}
"""Cache key names. `Gate` has a new one, because older journals hold the results of a different gate."""


def patient(settings: Settings) -> Settings:
    """Return settings with long deadlines and high concurrency, so a batch leaves nothing unchecked."""
    deadlines = {name: NO_DEADLINE for name in Settings.model_fields if name.endswith("_deadline")}
    return settings.model_copy(update=deadlines | {"reprompt_concurrency": 1024, "side_concurrency": 128})


def pipeline_for(guard: Guard, question: Question, model: str, policy: Policy | None = None) -> Pipeline:
    return guard.pipeline(question.prompt, model, policy, max_tokens=question.max_tokens)


async def deliver(pipeline: Pipeline) -> Attempt:
    """Run the pipeline, and return its final answer even if the policy would withhold it."""
    async with aclosing(pipeline.run()) as releases:
        async for _ in releases:
            pass
    await pipeline.check_deferred()
    return pipeline.concluded[0][0]


class Journal:
    """A SQLite cache of backend calls and local model jobs."""

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._database.execute("PRAGMA synchronous = OFF")
            self._database.execute("CREATE TABLE IF NOT EXISTS calls (key TEXT PRIMARY KEY, result BLOB)")
        except (OSError, sqlite3.Error) as error:
            raise ComeAgainError(f"Cannot keep results in {path}: {error}.") from None

    def close(self) -> None:
        self._database.close()

    async def once(self, name: str, call: object, kind: Any, compute: Callable[[], Awaitable[Any]]) -> Any:
        """Return the cached result of `call` as `kind`, or compute and cache it. None is not cached."""
        key = f"{FORMAT}/{name}/{hashlib.sha256(msgspec.json.encode(call, order='sorted')).hexdigest()}"
        if row := self._database.execute("SELECT result FROM calls WHERE key = ?", (key,)).fetchone():
            return msgspec.msgpack.decode(row[0], type=kind)
        result = await compute()
        if result is not None:
            self._database.execute("REPLACE INTO calls VALUES (?, ?)", (key, msgspec.msgpack.encode(result)))
        return result

    @asynccontextmanager
    async def guard(self, settings: Settings) -> AsyncIterator[Guard]:
        """Open a `Guard` with long deadlines, whose local models' results are cached."""
        async with Guard(patient(settings), wrap_work=lambda work: self.work(work, settings)) as guard:
            yield guard

    def work(self, work: Work, settings: Settings) -> Work:
        """Wrap `work` so that the results of the jobs in `KEPT` are cached."""
        models = {name: value for name, value in settings if name.endswith("_model") or "attribution" in name}

        async def kept(job: Job[Result], /) -> Result:
            kind: Any = type(job)
            if kind not in KEPT:
                return await work(job)
            task = {name: value for name, value in structs.asdict(job).items() if name != "expires"}
            result = kind.result_type()
            return await self.once(
                f"job/{_RENAMED.get(kind, kind.__name__)}", (models, task), result, lambda: work(job)
            )

        return kept

    def pipeline(
        self, guard: Guard, question: Question, model: str, policy: Policy | None = None, variant: str = ""
    ) -> Pipeline:
        """Build a pipeline with cached backend calls.

        `variant` distinguishes checkpoints that share a name.
        """
        return self.keeping(pipeline_for(guard, question, model, policy), question, variant)

    def keeping(self, pipeline: Pipeline, question: Question, variant: str = "") -> Pipeline:
        """A copy of `pipeline` whose backend calls are cached."""
        kept = KeptBackend(pipeline.turn.model, self, variant, question)
        return replace(pipeline, turn=replace(pipeline.turn, model=kept))


class KeptModel:
    """A `Model` whose replies are cached in a journal. A cached reply still counts towards `spent`."""

    def __init__(self, model: Model, journal: Journal, variant: str = "", spent: Spent | None = None) -> None:
        self._model = model
        self._journal = journal
        self._variant = variant
        self._draws = Counter[str]()
        self.name = model.name
        self.identity = model.identity
        self.spent = spent or Spent()

    async def sample(self, prompt: Prompt, **options: Any) -> Sampled:
        call: list[object] = [self.name, self._variant, _as_key(prompt), options]
        if options.get("temperature"):
            # Repeated sampling within one request should give different answers, so number the draws.
            earlier = self._draws[name := repr(call)]
            self._draws[name] += 1
            call += [earlier] if earlier else []
        return await self._kept("sample", call, lambda: self._model.sample(prompt, **options))

    def holds(self, prompt: Prompt) -> bool:
        return False

    async def follow_up(
        self, prompt: Prompt, turns: Sequence[Message], max_tokens: int, alternatives: int | None = None
    ) -> Sampled:
        whole = Prompt((*prompt.messages, *turns))
        call = self.name, self._variant, _as_key(whole), max_tokens, alternatives
        return await self._kept(
            "follow_up", call, lambda: self._model.follow_up(whole, (), max_tokens, alternatives)
        )

    async def tokenize(self, text: str) -> Tokenized | None:
        self.spent.calls += 1
        return await self._model.tokenize(text)

    async def force(self, prompt: Prompt, text: str, alternatives: int = 1) -> Answer:
        self.spent.calls += 1
        call = self.name, self._variant, _as_key(prompt), text, alternatives
        forced = await self._journal.once(
            "force", call, Answer, lambda: self._model.force(prompt, text, alternatives)
        )
        self.spent.tokens += len(forced.tokens)
        return forced

    async def _kept(self, name: str, call: object, compute: Callable[[], Awaitable[Sampled]]) -> Sampled:
        sampled = await self._journal.once(name, call, Sampled, compute)
        self.spent.calls += 1
        self.spent.tokens += sampled.prompt_tokens + sampled.completion_tokens
        return sampled


class KeptBackend(KeptModel):
    """A `Backend` whose replies are cached. `question` stands for the client's request."""

    def __init__(
        self, model: Backend, journal: Journal, variant: str, question: Question, spent: Spent | None = None
    ) -> None:
        super().__init__(model, journal, variant, spent)
        self._backend = model
        self._question = question

    def named(self, name: str) -> "KeptBackend":
        model = self._backend.named(name)
        other = KeptBackend(model, self._journal, self._variant_of(model), self._question, self.spent)
        other._draws = self._draws
        return other

    @property
    def judge(self) -> KeptModel:
        model = self._backend.judge
        return KeptModel(model, self._journal, self._variant_of(model), self.spent)

    async def generate(self, question: str | None = None) -> AsyncGenerator[Sequence[Segment]]:
        calls, tokens = self.spent.calls, self.spent.tokens
        draft = await self.ask(question)
        self.spent.calls, self.spent.tokens = calls, tokens
        yield [Segment(0, draft, True)]

    async def ask(
        self, question: str | None = None, temperature: float | None = None, after: str | None = None
    ) -> Draft:
        request = self._question
        prompt = request.prompt if question is None else request.prompt.asking(question, after)
        temperature = request.temperature if temperature is None else temperature
        options: dict[str, Any] = {"temperature": temperature} if temperature else {}
        sampled = await self.sample(
            prompt, max_tokens=request.max_tokens, alternatives=ALTERNATIVES, **options
        )
        return Recording.of(request, self.name, sampled.answers[0]).draft

    def _variant_of(self, model: Model) -> str:
        return self._variant if model.name == self.name else ""


def _as_key(prompt: Prompt) -> dict[str, object]:
    """Return a prompt's cache key. Its fields are listed, so adding one to `Prompt` keeps journals valid."""
    messages = [{"role": message.role, "text": message.text} for message in prompt.messages]
    return {"messages": messages, "context": [], "structured": prompt.structured}
