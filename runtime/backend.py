"""Makes one request's calls to served models: the client's own call, and the stages' side calls."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from copy import copy

from ..engine.answer import Answer
from ..engine.draft import Draft
from ..engine.errors import BackendError
from ..engine.pause_token import PAUSE
from ..engine.policy import Policy
from ..engine.prompt import Message, Prompt
from ..engine.stages import Sampled, Segment, Spent, Tokenized
from ..engine.text import bare_name
from .dialects import Chat, Dialect, Stream, codec, stream_of
from .dialects.codec import Json
from .errors import Headers, Refused, ReportedError, bad_response, logprob_limit, names_logprobs
from .model_client import ModelClient, plain_messages
from .policies import Caller
from .rejections import Rejections
from .settings import Settings
from .token_ids import Vocabulary, lacks_text
from .upstream import ClientHeaders, Reply, Upstream, Upstreams

_TEMPLATE_FIELDS = ("tools", "documents", "chat_template", "chat_template_kwargs", "reasoning_effort")
"""The request fields that vLLM renders into the prompt, besides the messages."""


class Connections:
    """The backend connections, limits and caches that all requests of one worker share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.upstreams = Upstreams(settings)
        """Replaced on a reload. A request in progress keeps the ones that it began with."""
        self.side_calls = asyncio.Semaphore(settings.side_concurrency)
        self.rejections = Rejections()
        self.vocabulary = Vocabulary()


class ServedBackend:
    """One request's handle on one served model. `named` and `judge` return handles on other models."""

    def __init__(
        self, shared: Connections, dialect: Dialect, prompt: Prompt, policy: Policy, caller: Caller
    ) -> None:
        self.name = codec.model_named_in(dialect.body)
        self.spent = Spent()
        self.reply_headers: Headers = []
        self.stream: Stream | None = None
        """The backend's stream, once a streamed answer has begun."""
        self.drafts: list[Draft] = []
        """The backend's answers, once a whole response has been read."""
        self.refusals: list[Refused] = []
        """The backend's error responses to calls other than the client's own."""
        self.is_ours = False
        """True if we wrote the request, so its fields may be renamed to suit the backend."""
        self._is_outsider = False
        """True for a judge other than the answering model. The client's fields are not meant for it."""
        self._shared = shared
        self._upstreams = shared.upstreams
        self._dialect = dialect
        self._prompt = prompt
        self._policy = policy
        self._caller = caller
        self._alternatives = policy.detector.alternatives
        self.upstream = self._upstreams.of(self.name)
        self._headers = ClientHeaders(caller.headers, self.upstream.url)

    def named(self, name: str) -> "ServedBackend":
        return self._for_model(name, self._upstreams.of(name))

    @property
    def identity(self) -> tuple[str, str]:
        return self.upstream.url, bare_name(self.name)

    @property
    def judge(self) -> "ServedBackend":
        """The model that judges answers: this one, unless the settings name another model or backend."""
        name, upstream = self._shared.settings.judge_model, self._upstreams.judge
        if upstream is None and name in (None, self.name):
            return self
        judge = self._for_model(name or "", upstream or self._upstreams.of(name or ""))
        judge._is_outsider = True
        if upstream:
            judge._headers = ClientHeaders(self._headers.headers, sent_to=None)
            judge.refusals = []
        return judge

    def _for_model(self, name: str, upstream: Upstream) -> "ServedBackend":
        other = copy(self)
        other.name = name
        other.upstream = upstream
        other._alternatives = self._caller.policies.of(name, self._caller.team).detector.alternatives
        return other

    @property
    def _client(self) -> ModelClient:
        return ModelClient(
            self.upstream,
            self.name,
            self._shared.side_calls,
            self.spent,
            self._headers,
            self._dialect.body,
            self.refusals,
        )

    async def generate(self, question: str | None = None) -> AsyncGenerator[Sequence[Segment]]:
        """Sends the client's request, and yields the answer as it arrives. `question` rewrites the prompt."""
        dialect = self._dialect
        body = self._asking(dialect, question)
        reply = await self._open(dialect, body)
        self.reply_headers = reply.headers
        if not dialect.streamed:
            self.drafts = drafts = await self._read(dialect, reply)
            yield [
                Segment(choice, draft, True, dialect.prompt_of(choice, self._prompt))
                for choice, draft in enumerate(drafts)
            ]
            return
        try:
            self.stream = stream = stream_of(dialect)
            yield ()
            begun = False
            while not stream.over:
                segments = stream.feed(await reply.next_bytes())
                begun = begun or bool(segments or stream.id)
                if (
                    isinstance(stream.error, ReportedError)
                    and not begun
                    and dialect.asked
                    and names_logprobs(stream.error)
                ):
                    reply.release()
                    reply = await self._with_fewer_logprobs(dialect, body, stream.error)
                    self.stream = stream = stream_of(dialect)
                    continue
                if not dialect.single_choice:
                    for segment in segments:
                        segment.prompt = dialect.prompt_of(segment.choice, self._prompt)
                for segment in segments:
                    if lacks_text(segment.draft):
                        await self._shared.vocabulary.spell_out(segment.draft, self.upstream, self._headers)
                yield segments
            if stream.error:
                raise stream.error
        finally:
            reply.release()

    async def ask(
        self, question: str | None = None, temperature: float | None = None, after: str | None = None
    ) -> Draft:
        """Sends the client's request again as a side call, and returns one whole answer."""
        dialect = self._dialect.unstreamed()
        body = self._asking(dialect, question) if after is None else dialect.continued(after, question or "")
        body = body | ({"model": self.name} if self.name else {})
        if temperature is not None:
            # The same seed would give the same answer.
            body = {name: value for name, value in body.items() if name != "seed"} | {
                "temperature": temperature
            }
        async with self._shared.side_calls:
            draft, *_ = await self._read(dialect, await self._open(dialect, body, aside=True))
        self._client.count_tokens(draft.response)
        return draft

    async def sample(
        self,
        prompt: Prompt,
        *,
        n: int = 1,
        temperature: float = 0.0,
        max_tokens: int = 64,
        stop: Sequence[str] = (),
        alternatives: int | None = None,
    ) -> Sampled:
        return await self._client.sample(
            prompt, n=n, temperature=temperature, max_tokens=max_tokens, stop=stop, alternatives=alternatives
        )

    def holds(self, prompt: Prompt) -> bool:
        """Whether `prompt` is the client's own chat conversation, so that its messages can be sent as is."""
        is_clients = prompt is self._prompt and not (self.is_ours or self._is_outsider)
        is_chat = isinstance(self._dialect, Chat) and isinstance(self._dialect.body.get("messages"), list)
        return is_clients and is_chat

    async def follow_up(
        self, prompt: Prompt, turns: Sequence[Message], max_tokens: int, alternatives: int | None = None
    ) -> Sampled:
        conversation = self._conversation(prompt)
        conversation["messages"] = [*conversation["messages"], *plain_messages(Prompt(tuple(turns)))]
        return await self._client.follow_up(conversation, max_tokens, alternatives)

    async def tokenize(self, text: str) -> Tokenized | None:
        return await self._client.tokenize(text)

    async def force(self, prompt: Prompt, text: str, alternatives: int = 1) -> Answer:
        return await self._client.force(self._conversation(prompt), text, alternatives)

    def _conversation(self, prompt: Prompt) -> Json:
        """Returns the request fields that the model read before answering. All affect its probabilities."""
        body = self._dialect.body
        if not self.holds(prompt):
            return {"messages": plain_messages(prompt)}
        conversation = {name: body[name] for name in ("messages", *_TEMPLATE_FIELDS) if name in body}
        if body.get("tools") and body.get("tool_choice") not in (None, "auto"):
            # The one token that is generated cannot be the call that the client demands.
            conversation["tool_choice"] = "none"
        return conversation

    def _asking(self, dialect: Dialect, question: str | None) -> Json:
        dialect.drops_pauses = question is not None and question.count(PAUSE) > self._prompt.question.count(
            PAUSE
        )
        return dialect.body if question is None else dialect.with_question(question)

    async def _open(self, dialect: Dialect, body: Json, aside: bool = False) -> Reply:
        """Sends the request with as many logprobs as the backend allows, or unchanged if it allows none."""
        allowed = self._shared.rejections.allowed(self._caller.owner, self.name, dialect)
        # Skip a request that is known to be refused, unless a missing score could change what is delivered.
        if allowed == 0 and (self._policy.action == "flag" or self._policy.shadow):
            return await self._post(dialect, body, aside)
        try:
            scored = dialect.with_logprobs(body, allowed or self._alternatives)
            return await self._post(dialect, scored, aside)
        except Refused as refusal:
            named = refusal.status in (400, 403, 422, 500, 501) and names_logprobs(refusal)
            if not (dialect.asked and (named or refusal.status == 500)):
                raise
            return await self._with_fewer_logprobs(dialect, body, refusal, aside)

    async def _with_fewer_logprobs(
        self, dialect: Dialect, body: Json, refusal: BackendError, aside: bool = False
    ) -> Reply:
        """Retries with the number of alternatives that `refusal` allows, or else with no logprobs."""
        allowed = logprob_limit(refusal, dialect.asked)
        dialect.asked = 0
        reply = await self._post(dialect, dialect.with_logprobs(body, allowed) if allowed else body, aside)
        if names_logprobs(refusal):
            self._shared.rejections.remember(self._caller.owner, self.name, dialect, allowed)
        return reply

    async def _post(self, dialect: Dialect, body: Json, aside: bool) -> Reply:
        if aside:
            client = self._client
            reply = await client.post(dialect.path, body, client.low_priority)
        elif self.is_ours:
            reply = await self._client.post(dialect.path, body, {}, is_extra=False)
        else:
            reply = await self.upstream.post(dialect.path, body, self._headers)
        if reply.is_event_stream != dialect.streamed:
            reply.release()
            raise bad_response("a stream" if reply.is_event_stream else "no stream where one was asked for")
        return reply

    async def _read(self, dialect: Dialect, reply: Reply) -> list[Draft]:
        data = await reply.read()
        if len(data) > codec.LONG_REPLY:
            drafts = await asyncio.to_thread(_drafts, dialect, data)
        else:
            drafts = _drafts(dialect, data)
        for draft in filter(lacks_text, drafts):
            await self._shared.vocabulary.spell_out(draft, self.upstream, self._headers)
        return drafts


def _drafts(dialect: Dialect, data: bytes) -> list[Draft]:
    response = dialect.decode(data)
    drafts, model = dialect.read(response), codec.model_named_in(response)
    for draft in drafts:
        draft.model, draft.response = model, response
    return drafts
