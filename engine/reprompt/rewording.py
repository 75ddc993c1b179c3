"""The steps of reprompting for one request (paraphrase, gate, rank, restate, pause), and their cache."""

import asyncio
import hashlib
import math
import time
from collections import OrderedDict
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, TypeVar

import msgspec

from ..errors import BackendError
from ..stages import Result, SharedCache, Tokenized, Turn, Work
from .layouts import layouts
from .message import SplitMessage, buried_question, rewordable_question, whole_as_question
from .paraphrase import paraphrase, restate
from .pause_token import PAUSE
from .pauses import DEFAULT_CAP, Paused
from .report import Candidate, RepromptReport, Selection
from .worker import Formality, Gate, Pause, Score

FORMAT = 2
MAX_BYTES = 16 * 2**20
LIFETIME = 3600
"""The most seconds that a cache entry lasts, since a name may come to stand for another model."""

Value = TypeVar("Value")


class Cache:
    """An LRU cache of rewrites. An entry serves only the API key that it was made for."""

    def __init__(
        self, version: str = "", shared: SharedCache | None = None, max_bytes: int = MAX_BYTES
    ) -> None:
        """Replicas share an entry only if their `version`, which stands for their settings, is the same."""
        self._version, self._shared, self._max_bytes = version, shared, max_bytes
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0

    def key(self, owner: str, *parts: object) -> str:
        period = time.time() // LIFETIME
        return hashlib.sha256(repr((FORMAT, self._version, period, owner, parts)).encode()).hexdigest()

    async def get(self, key: str, kind: type[Value]) -> Value | None:
        data = self._entries.get(key)
        if data is None and self._shared is not None:
            data = await self._shared.get(key)
        if data is None:
            return None
        try:
            value = msgspec.json.decode(data, type=kind)
        except ValueError:
            return None
        self._keep(key, data)
        return value

    async def put(self, key: str, value: object) -> None:
        data = msgspec.json.encode(value)
        self._keep(key, data)
        if self._shared is not None:
            await self._shared.put(key, data)

    def _keep(self, key: str, data: bytes) -> None:
        self._bytes += len(data) - len(self._entries.pop(key, b""))
        self._entries[key] = data
        while self._bytes > self._max_bytes:
            self._bytes -= len(self._entries.popitem(last=False)[1])


PARAPHRASING_SHARE = 0.75
"""The share of the deadline that writing paraphrases may take."""
MARKUP_TOKENS = 16
"""The tokens of the context window that are kept free for each message's markup."""
ANSWER_TOKENS = 256
"""The tokens of the context window that are kept free for the answer."""
FIRST_TOKENS = 4
"""How many tokens of an answer give the confidence in a wording."""
CHARACTERS_A_TOKEN = 4
INFORMAL = 65.0
"""The formality score up to which a long message counts as chat."""


@dataclass(frozen=True)
class Options:
    """The settings of reprompting. `deadline` is in seconds."""

    deadline: float = 12.0
    attribution_seconds: float = 1.6
    paraphrases: int = 5
    paraphrase_model: str | None = None
    selection: Selection = "confidence"
    drop_chat: bool = False
    retries: int = 5
    restatements: int = 2
    concurrency: int = 8
    pauses: Literal["auto", "force", "off"] = "auto"
    max_pauses: int = DEFAULT_CAP
    has_models: bool = True
    """False without the `reprompt` extra. No paraphrase can then be gated, and no word tagged for a pause."""


@dataclass(frozen=True)
class Tools:
    """What all requests share for reprompting: the local models, the options and the cache."""

    work: Work
    options: Options
    cache: Cache


class Rewording:
    """Reprompts one request. Call `original` first. Each step records what it found in `report`."""

    def __init__(self, turn: Turn, tools: Tools) -> None:
        self.message = turn.prompt.question
        self.report = RepromptReport()
        self.complete = True
        """False if a temporary failure cost some result, in which case the outcome is not cached."""
        self.turn = turn
        self._tools = tools
        self._options = tools.options
        self._question: SplitMessage | None = None
        self._may_paraphrase = False
        self._set_apart = False
        """The question was found amid chat, which other wordings quote before it as background."""
        self._rearranged: dict[str, str] = {}
        """The whole message of each layout, by its candidate's kind."""
        self.expires = time.monotonic() + tools.options.deadline

    async def original(self, in_chat: bool = False) -> list[Candidate]:
        """Find the message's question, and return it as a list of one candidate, or an empty list.

        With `in_chat`, a question inside a long chatty message is looked for too.
        """
        buried = await self._buried() if in_chat and self._options.has_models else None
        question = buried or await asyncio.to_thread(rewordable_question, self.message)
        self._may_paraphrase = question is not None
        self._set_apart = buried is not None and not self._options.drop_chat
        self._question = question or whole_as_question(self.message)
        return self._noted([Candidate(text=self._question.text, original=True)] if self._question else [])

    async def layouts(self, only: str | None = None) -> list[Candidate]:
        """Other layouts of a long prompt, or `only` the one of that kind."""
        if self._question is None:
            return []
        found = await asyncio.to_thread(
            layouts, self.turn.prompt, self.turn.grounding.trusted, self._question
        )
        self._rearranged = {candidate.kind: message for candidate, message in found}
        return self._noted([candidate for candidate, _ in found if only in (None, candidate.kind)])

    def restatements(self) -> list[Candidate]:
        if self._question is None:
            return []
        text = self._question.text
        apart = [Candidate(text=text, kind="set_apart_from_chat", restated=True)] if self._set_apart else []
        return self._noted([*apart, *restate(text, self._options.restatements)])

    @property
    def affordable(self) -> int:
        """How many more times the conversation can be sent within the request's budget."""
        turn = self.turn
        size = sum(len(message.text) for message in turn.prompt.messages) // CHARACTERS_A_TOKEN + 1
        return max(0, turn.tokens_left) // size

    async def paraphrases(self) -> list[Candidate]:
        """The paraphrases of the question that pass the gates, from the cache if it has them."""
        model, cache, options = self.turn.model, self._tools.cache, self._options
        if not (self._question and self._may_paraphrase and options.paraphrases and options.has_models):
            return []
        question = self._question.text
        key = cache.key(self.turn.owner, "paraphrases", model.name, question)
        if (candidates := await cache.get(key, list[Candidate])) is None:
            writer = model.named(options.paraphrase_model) if options.paraphrase_model else model
            async with asyncio.timeout(PARAPHRASING_SHARE * options.deadline):
                written = await paraphrase(writer, question, options.paraphrases)
            candidates = await self._tools.work(Gate(question, written))
            await cache.put(key, candidates)
        return [candidate for candidate in self._noted(candidates) if not candidate.rejected]

    async def rank(self, wordings: list[Candidate]) -> list[Candidate]:
        """Sort the wordings, the best first. The sort is stable, so the original wins ties."""
        if len(wordings) < 2:
            return wordings
        # Ranking gets half of the time left, so that the pauses after it still fit the deadline.
        seconds = (self.expires - time.monotonic()) / 2
        if self._options.selection == "comprehension":
            return await self._by_comprehension(wordings, min(seconds, self._options.attribution_seconds))
        found = await finished(map(self._confidence, wordings[: self.affordable]), seconds)
        self.complete &= None not in found
        return sorted(wordings, key=lambda each: math.inf if each.confidence is None else -each.confidence)

    async def _by_comprehension(self, wordings: list[Candidate], seconds: float) -> list[Candidate]:
        scored = await self._tools.work(Score(tuple(wordings), seconds))
        for wording, own in zip(wordings, scored.candidates, strict=True):
            for name in ("words", "distance", "topic", "comprehension"):
                setattr(wording, name, getattr(own, name))
        self.report.methods = scored.methods
        return sorted(wordings, key=lambda candidate: -(candidate.comprehension or 0))

    async def _confidence(self, wording: Candidate) -> Candidate:
        prompt = self.turn.prompt.asking(self.reworded(wording))
        sampled = await self.turn.model.sample(prompt, max_tokens=FIRST_TOKENS, alternatives=1)
        if logprobs := [token.logprob for answer in sampled.answers for token in answer.tokens]:
            wording.confidence = round(fmean(logprobs), 4)
        return wording

    async def _buried(self) -> SplitMessage | None:
        """The question inside a long chatty message. None unless the message is informal."""
        question = await asyncio.to_thread(buried_question, self.message, self._options.drop_chat)
        return question if question and await self._tools.work(Formality(self.message)) <= INFORMAL else None

    def _noted(self, candidates: list[Candidate]) -> list[Candidate]:
        """Add the candidates to the report, and return them."""
        self.report.candidates = [*self.report.candidates, *candidates]
        return candidates

    async def prompts(self, wordings: Sequence[Candidate | None]) -> list[Paused]:
        """The message with each wording for its question, and with pauses if the model is tuned for them."""
        messages = [self.reworded(wording) for wording in wordings]
        mode = self._options.pauses if self._options.has_models else "off"
        pause = await self._pause_token() if messages and mode != "off" else None
        if pause is None or (mode == "auto" and pause.count != 1):
            return [Paused(message, 0) for message in messages]
        room = await self._room(max(messages, key=len), pause.context_window)
        return [await self._tools.work(Pause(message, room)) for message in messages]

    def reworded(self, wording: Candidate | None) -> str:
        """The whole message that is sent for a wording. With None, it is the client's own."""
        if not (self._question and wording and wording.text) or (wording.original and self._set_apart):
            return self.message
        return self._rearranged.get(wording.kind) or self._question.reworded(wording.text)

    async def _pause_token(self) -> Tokenized:
        """How the backend reads [PAUSE]. Only a tuned model reads it as one token."""
        cache, model = self._tools.cache, self.turn.model
        key = cache.key(self.turn.owner, "pause token", model.name)
        if (tokenized := await cache.get(key, Tokenized)) is None:
            tokenized = await model.tokenize(PAUSE) or Tokenized(0)
            await cache.put(key, tokenized)
        return tokenized

    async def _room(self, message: str, window: int | None) -> int | None:
        """How many pauses the context window has room for. None if there is room for all."""
        if window is None:
            return None
        messages = self.turn.prompt.asking(message).messages
        text = "\n".join(each.text for each in messages)
        free = window - MARKUP_TOKENS * len(messages) - ANSWER_TOKENS
        # No token is shorter than a byte, so most prompts need no count.
        if len(text.encode(errors="replace")) + self._options.max_pauses <= free:
            return None
        size = await self.turn.model.tokenize(text)
        return size and max(0, free - size.count)


async def finished(calls: Iterable[Coroutine[Any, Any, Result]], seconds: float) -> list[Result | None]:
    """Run calls at once for up to `seconds`, and return their results.

    A call that timed out or that the backend failed gives None. Raises if no call succeeded.
    """
    tasks = [asyncio.create_task(call) for call in calls]
    if not tasks:
        return []
    try:
        done, _ = await asyncio.wait(tasks, timeout=seconds)
    finally:
        for task in tasks:
            task.cancel()
    failures = {task: error for task in done if isinstance(error := task.exception(), BackendError)}
    if len(failures) == len(done):
        raise next(iter(failures.values()), TimeoutError())
    return [task.result() if task in done and task not in failures else None for task in tasks]
