"""Makes one request's calls to served models: the client's own call, and the stages' side calls."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from copy import copy

from ..engine.draft import Draft
from ..engine.errors import BackendError
from ..engine.policy import Policy
from ..engine.prompt import Prompt
from ..engine.reprompt.pause_token import echo_filter
from ..engine.stages import Segment
from .dialects import Chat, Dialect, Stream, codec, stream_of
from .dialects.codec import Json
from .errors import Headers, Refused, ReportedError, bad_response, logprob_limit, names_logprobs
from .model_client import ModelClient
from .policies import Caller
from .rejections import Rejections
from .settings import Settings
from .token_ids import TokenTexts, lacks_text
from .upstream import ClientHeaders, Reply, Upstreams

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
        self.vocabulary = TokenTexts()

    def model(self, name: str) -> ModelClient:
        """Returns a client for calls outside any request, which uses the operator's key."""
        return ModelClient(self.upstreams.of(name), name, self.side_calls)

    def judge_of(self, writer: str) -> ModelClient:
        """Returns a client like that of `model`, for the judge of the answers of `writer`."""
        own = self.upstreams.judge
        name = self.settings.judge_model or ("" if own else writer)
        return ModelClient(own or self.upstreams.of(name), name, self.side_calls)


class ServedBackend(ModelClient):
    """A `Backend`: the client of the model that a request names, which can also send that request."""

    def __init__(
        self,
        shared: Connections,
        dialect: Dialect,
        prompt: Prompt,
        policy: Policy,
        caller: Caller,
        is_ours: bool = False,
    ) -> None:
        """With `is_ours`, we wrote the request, so its fields may be renamed to suit the backend."""
        name = codec.model_named_in(dialect.body)
        upstream = shared.upstreams.of(name)
        headers = ClientHeaders(caller.headers, upstream.url)
        super().__init__(upstream, name, shared.side_calls, client=headers, request=dialect.body)
        self.reply_headers: Headers = []
        self.stream: Stream | None = None
        """The backend's stream, once a streamed answer has begun."""
        self.drafts: list[Draft] = []
        """The backend's answers, once a whole response has been read."""
        self._is_ours = is_ours
        self._shared = shared
        self._upstreams = shared.upstreams
        self._dialect = dialect
        self._prompt = prompt
        self._policy = policy
        self._caller = caller
        self._alternatives = policy.detector.alternatives

    def named(self, name: str) -> "ServedBackend":
        other = copy(self)
        other.name = name
        other.upstream = self._upstreams.of(name)
        other._alternatives = self._caller.policies.of(name, self._caller.team).detector.alternatives
        return other

    @property
    def judge(self) -> ModelClient:
        """The model that judges answers: this one, unless the settings name another model or backend."""
        name, own = self._shared.settings.judge_model or "", self._upstreams.judge
        if own:
            # It gets no key of the client's, so its refusals are not the client's either.
            headers = ClientHeaders(self._caller.headers, sent_to=None)
            return ModelClient(own, name, self.side_calls, self.spent, headers, self.request)
        if name in ("", self.name):
            return self
        upstream = self._upstreams.of(name)
        return ModelClient(
            upstream, name, self.side_calls, self.spent, self.client, self.request, self.refusals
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
            begun, is_batch = False, not dialect.single_choice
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
                if is_batch:
                    for segment in segments:
                        segment.prompt = dialect.prompt_of(segment.choice, self._prompt)
                for segment in segments:
                    if lacks_text(segment.draft):
                        await self._shared.vocabulary.spell_out(segment.draft, self.upstream, self.client)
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
        async with self.side_calls:
            draft, *_ = await self._read(dialect, await self._open(dialect, body, is_side_call=True))
        self.count_tokens(draft.response)
        return draft

    def holds(self, prompt: Prompt) -> bool:
        """Whether `prompt` is the client's own chat conversation, so that its messages can be sent as is."""
        is_clients = prompt is self._prompt and not self._is_ours
        is_chat = isinstance(self._dialect, Chat) and isinstance(self._dialect.body.get("messages"), list)
        return is_clients and is_chat

    def _conversation(self, prompt: Prompt) -> Json:
        body = self._dialect.body
        if not self.holds(prompt):
            return super()._conversation(prompt)
        conversation = {name: body[name] for name in ("messages", *_TEMPLATE_FIELDS) if name in body}
        if body.get("tools") and body.get("tool_choice") not in (None, "auto"):
            # The one token that is generated cannot be the call that the client demands.
            conversation["tool_choice"] = "none"
        return conversation

    def _asking(self, dialect: Dialect, question: str | None) -> Json:
        dialect.text_filter = echo_filter(self._prompt.question, question)
        return dialect.body if question is None else dialect.with_question(question)

    async def _open(self, dialect: Dialect, body: Json, is_side_call: bool = False) -> Reply:
        """Sends the request with as many logprobs as the backend allows, or unchanged if it allows none."""
        allowed = self._shared.rejections.allowed(self._caller.owner, self.name, dialect)
        # Skip a request that is known to be refused, unless a missing score could change what is delivered.
        if allowed == 0 and (self._policy.action == "flag" or self._policy.shadow):
            return await self._post(dialect, body, is_side_call)
        try:
            scored = dialect.with_logprobs(body, allowed or self._alternatives)
            return await self._post(dialect, scored, is_side_call)
        except Refused as refusal:
            named = refusal.status in (400, 403, 422, 500, 501) and names_logprobs(refusal)
            if not (dialect.asked and (named or refusal.status == 500)):
                raise
            return await self._with_fewer_logprobs(dialect, body, refusal, is_side_call)

    async def _with_fewer_logprobs(
        self, dialect: Dialect, body: Json, refusal: BackendError, is_side_call: bool = False
    ) -> Reply:
        """Retries with the number of alternatives that `refusal` allows, or else with no logprobs."""
        allowed = logprob_limit(refusal, dialect.asked)
        dialect.asked = 0
        reply = await self._post(
            dialect, dialect.with_logprobs(body, allowed) if allowed else body, is_side_call
        )
        if names_logprobs(refusal):
            self._shared.rejections.remember(self._caller.owner, self.name, dialect, allowed)
        return reply

    async def _post(self, dialect: Dialect, body: Json, is_side_call: bool) -> Reply:
        if is_side_call:
            reply = await self.post(dialect.path, body, self.low_priority)
        elif self._is_ours:
            reply = await self.post(dialect.path, body, {}, is_extra=False)
        else:
            reply = await self.upstream.post(dialect.path, body, self.client)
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
            await self._shared.vocabulary.spell_out(draft, self.upstream, self.client)
        return drafts


def _drafts(dialect: Dialect, data: bytes) -> list[Draft]:
    response = dialect.decode(data)
    drafts, model = dialect.read(response), codec.model_named_in(response)
    for draft in drafts:
        draft.model, draft.response = model, response
    return drafts
