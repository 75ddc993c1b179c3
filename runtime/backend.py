"""Every call that one request makes to a served model: the client's own, and the stages' side calls."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from copy import copy
from itertools import takewhile
from typing import Any

from ..engine.align import align
from ..engine.answer import Alternative, Answer, Token
from ..engine.draft import Draft
from ..engine.errors import NoLogprobs
from ..engine.pause_token import PAUSE
from ..engine.policy import Policy
from ..engine.prompt import Prompt
from ..engine.stages import Sampled, Segment, Spent, Tokenized
from .dialects import Chat, Dialect, Stream, codec, stream_of
from .dialects.base import count_or_zero
from .dialects.codec import Json
from .dialects.messages import objects
from .errors import Headers, Refused, ReportedError, bad_response, names_logprobs
from .rejections import Rejections
from .settings import Settings
from .upstream import Reply, Upstream, Upstreams

_LOW_PRIORITY = {"priority": 1}
_THINKING_OFF = {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}
_BAD_REQUEST = (400, 422)


class Connections:
    """What the requests of one worker share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.upstreams = Upstreams(settings)
        self.side_calls = asyncio.Semaphore(settings.side_concurrency)
        self.rejections = Rejections()
        self.judge_name = settings.judge_model


class ServedBackend:
    def __init__(
        self,
        shared: Connections,
        dialect: Dialect,
        prompt: Prompt,
        policy: Policy,
        owner: str,
        headers: Headers,
    ) -> None:
        self.name = codec.model_named_in(dialect.body)
        self.spent = Spent()
        self.upstream = shared.upstreams.of(self.name)
        self.reply_headers: Headers = []
        self.stream: Stream | None = None
        """Once the client's request has been answered with one."""
        self.drafts: list[Draft] = []
        """Once it has been answered whole."""
        self.refusals: list[Refused] = []
        self.is_ours = False
        """No client wrote the request, so its fields may be renamed to suit the backend."""
        self._shared, self._dialect, self._prompt = shared, dialect, prompt
        self._policy, self._owner, self._headers = policy, owner, headers

    def named(self, name: str) -> "ServedBackend":
        twin = copy(self)
        twin.name, twin.upstream = name, self._shared.upstreams.of(name)
        return twin

    @property
    def judge(self) -> "ServedBackend":
        name, upstream = self._shared.judge_name, self._shared.upstreams.judge
        if upstream is None:
            return self.named(name) if name else self
        twin = self.named(name or "")
        # The client's key is for another server, and this one's refusals say nothing about it.
        twin.upstream, twin._headers, twin.refusals = upstream, [], []
        return twin

    async def generate(self, question: str | None = None) -> AsyncGenerator[Sequence[Segment]]:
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
                    reply = await self._without_logprobs(dialect, body)
                    self.stream = stream = stream_of(dialect)
                    continue
                if not dialect.single_choice:
                    for segment in segments:
                        segment.prompt = dialect.prompt_of(segment.choice, self._prompt)
                yield segments
            if stream.error:
                raise stream.error
        finally:
            reply.release()

    async def ask(self, question: str | None = None, temperature: float | None = None) -> Draft:
        dialect = self._dialect.unstreamed()
        body = self._asking(dialect, question) | ({"model": self.name} if self.name else {})
        if temperature is not None:
            # The same seed would give the same answer.
            body = {name: value for name, value in body.items() if name != "seed"} | {
                "temperature": temperature
            }
        async with self._shared.side_calls:
            draft, *_ = await self._read(dialect, await self._open(dialect, body, aside=True))
        self._count_tokens(draft.response)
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
        body: Json = {
            "messages": _messages(prompt),
            "n": n,
            "temperature": temperature,
            "max_tokens": max_tokens,
        }
        body |= {"stop": list(stop)} if stop else {}
        body |= {} if alternatives is None else {"logprobs": True, "top_logprobs": alternatives}
        try:
            reply = await self._call(Chat.path, body, _LOW_PRIORITY | _THINKING_OFF)
        except Refused as refusal:
            if alternatives is None or not names_logprobs(refusal):
                raise
            return await self.sample(prompt, n=n, temperature=temperature, max_tokens=max_tokens, stop=stop)
        usage = next(iter(objects([reply.get("usage")])), {})
        answers = [draft.answer()[0] for draft in Chat(body).read(reply)]
        return Sampled(
            answers, *(count_or_zero(usage.get(f"{kind}_tokens")) for kind in ("prompt", "completion"))
        )

    async def tokenize(self, text: str) -> Tokenized | None:
        try:
            # vLLM reads `prompt`, and llama.cpp `content`.
            reply = await self._call(
                "/tokenize", {"prompt": text, "content": text, "add_special_tokens": False}, {}
            )
        except Refused:
            return None
        tokens = reply.get("tokens")
        return Tokenized(len(tokens), reply.get("max_model_len")) if isinstance(tokens, list) else None

    async def force(self, prompt: Prompt, text: str, alternatives: int = 1) -> Answer:
        body = {
            "messages": [*_messages(prompt), {"role": "assistant", "content": text}],
            "continue_final_message": True,
            "add_generation_prompt": False,
            "prompt_logprobs": alternatives,
            "max_tokens": 1,
            "temperature": 0,
        }
        positions = None
        try:
            if self.upstream.url:
                positions = (await self._call(Chat.path, body, _LOW_PRIORITY)).get("prompt_logprobs")
        except Refused as refusal:
            if not (names_logprobs(refusal) or b"continue_final_message" in refusal.body):
                raise
        if not isinstance(positions, list):
            raise NoLogprobs("The backend does not force-decode (prompt_logprobs). Set an evaluator.")
        return align(text, _final_tokens(positions, text))

    def _asking(self, dialect: Dialect, question: str | None) -> Json:
        dialect.drops_pauses = question is not None and question.count(PAUSE) > self._prompt.question.count(
            PAUSE
        )
        return dialect.body if question is None else dialect.with_question(question)

    async def _open(self, dialect: Dialect, body: Json, aside: bool = False) -> Reply:
        """With logprobs if the backend will have it, and otherwise as the client wrote it."""
        policy = self._policy
        # Where a missing score changes what is delivered, it is worth a call to ask every time.
        if (policy.action == "flag" or policy.shadow) and self._shared.rejections.expects(
            self._owner, dialect
        ):
            return await self._post(dialect, body, aside)
        try:
            return await self._post(dialect, dialect.with_logprobs(body, policy.detector.alternatives), aside)
        except Refused as refusal:
            named = refusal.status in (400, 403, 422, 500, 501) and names_logprobs(refusal)
            if not (dialect.asked and (named or refusal.status == 500)):
                raise
            return await self._without_logprobs(dialect, body, aside, remember=named)

    async def _without_logprobs(
        self, dialect: Dialect, body: Json, aside: bool = False, remember: bool = True
    ) -> Reply:
        dialect.asked = 0
        reply = await self._post(dialect, body, aside)
        if remember:
            self._shared.rejections.remember(self._owner, dialect)
        return reply

    async def _post(self, dialect: Dialect, body: Json, aside: bool) -> Reply:
        if aside:
            reply = await self._post_aside(dialect.path, body, _LOW_PRIORITY)
        elif self.is_ours:
            reply = await self._post_aside(dialect.path, body, {}, is_extra=False)
        else:
            reply = await _accepted(self.upstream, dialect.path, body, self._headers)
        if reply.is_event_stream != dialect.streamed:
            reply.release()
            raise bad_response("a stream" if reply.is_event_stream else "no stream where one was asked for")
        return reply

    async def _read(self, dialect: Dialect, reply: Reply) -> list[Draft]:
        data = await reply.read()
        return (
            await asyncio.to_thread(_drafts, dialect, data)
            if len(data) > codec.LONG_REPLY
            else _drafts(dialect, data)
        )

    async def _call(self, path: str, body: Json, extras: Json) -> Json:
        """A stage's own request."""
        if not self.name and self.upstream is self._shared.upstreams.judge:
            self.name = self._shared.judge_name = next(iter(await self.upstream.model_names()), "")
        salt = self._dialect.body.get("cache_salt")
        body |= ({"model": self.name} if self.name else {}) | (
            {"cache_salt": salt} if salt and extras else {}
        )
        async with self._shared.side_calls:
            reply = codec.decode_reply(await (await self._post_aside(path, body, extras)).read())
        self._count_tokens(reply)
        return reply

    async def _post_aside(self, path: str, body: Json, extras: Json, is_extra: bool = True) -> Reply:
        """`extras` are left out where the server does not take them, and `max_tokens` is renamed."""
        upstream, dropped = self.upstream, set(self.upstream.refused_fields)
        # vLLM makes an answer's id from this header.
        headers = [
            header for header in self._headers if header[0] not in (b"x-request-id", b"idempotency-key")
        ]
        while True:
            sent = body | {name: value for name, value in extras.items() if name not in dropped}
            if "max_tokens" in dropped and "max_tokens" in sent:
                sent["max_completion_tokens"] = sent.pop("max_tokens")
            self.spent.calls += is_extra
            try:
                reply = await _accepted(upstream, path, sent, headers)
            except Refused as refusal:
                self.refusals.append(refusal)
                suspects = self._suspects(refusal, extras.keys() - dropped, "max_tokens" in sent)
                if not suspects:
                    raise
                dropped |= suspects
            else:
                upstream.refused_fields |= dropped
                upstream.takes_extras |= bool(extras)
                return reply

    def _suspects(self, refusal: Refused, extras: set[str], has_max_tokens: bool) -> set[str]:
        if refusal.status not in _BAD_REQUEST:
            return set()
        said = refusal.body.decode(errors="replace").lower()
        named = {name for name in extras if name in said}
        if has_max_tokens and "max_completion_tokens" in said and "support" in said:
            named.add("max_tokens")
        return named or (set() if self.upstream.takes_extras or names_logprobs(refusal) else extras)

    def _count_tokens(self, reply: Json) -> None:
        for usage in objects([reply.get("usage")]):
            self.spent.tokens += count_or_zero(usage.get("total_tokens"))


def _drafts(dialect: Dialect, data: bytes) -> list[Draft]:
    response = dialect.decode(data)
    drafts, model = dialect.read(response), codec.model_named_in(response)
    for draft in drafts:
        draft.model, draft.response = model, response
    return drafts


async def _accepted(upstream: Upstream, path: str, body: Json, headers: Headers) -> Reply:
    reply = await upstream.send("POST", path, codec.encode(body), headers)
    if reply.status >= 300:
        raise Refused(reply.status, await reply.read(), reply.headers)
    return reply


def _messages(prompt: Prompt) -> list[Json]:
    # A side call declares no tools, so a tool's result goes as the user's.
    return [{"role": "user" if m.role == "tool" else m.role, "content": m.text} for m in prompt.messages]


def _final_tokens(positions: list[Any], text: str) -> list[Token]:
    """The tokens at the end of the prompt that spell `text`. Each position lists its own token first."""
    # Chat templates may trim white space, so only the other characters are counted.
    missing = len("".join(text.split()))
    tokens: list[Token] = []
    for position in takewhile(bool, reversed(positions)):
        listed = [Alternative(each.get("decoded_token") or "", each["logprob"]) for each in position.values()]
        if missing <= 0 and listed[0].text:
            break
        tokens.append(Token(listed[0].text, listed[0].logprob, listed))
        missing -= len("".join(listed[0].text.split()))
    return tokens[::-1]
