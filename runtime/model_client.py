"""A client for one model on one backend, for the calls that the proxy makes on its own behalf."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from ..engine.align import align
from ..engine.answer import Alternative, Answer, Token
from ..engine.errors import NoLogprobs
from ..engine.prompt import Message, Prompt
from ..engine.stages import Sampled, Spent, Tokenized
from ..engine.text import bare_name
from .dialects import Chat, codec
from .dialects.base import count_or_zero
from .dialects.codec import Json
from .dialects.messages import objects
from .errors import Refused, logprob_limit, names_logprobs
from .upstream import ClientHeaders, Reply, Upstream

_THINKING_OFF = {"enable_thinking": False, "thinking": False}
_BAD_REQUEST = (400, 422)
# vLLM makes an answer's id from the first of these.
_OF_ONE_CALL = (b"x-request-id", b"idempotency-key")


@dataclass(slots=True)
class ModelClient:
    """A `Model`: it samples, tokenizes and scores text, and counts the calls and tokens in `spent`."""

    upstream: Upstream
    name: str
    side_calls: asyncio.Semaphore
    spent: Spent = field(default_factory=Spent)
    client: ClientHeaders | None = None
    """The headers of the client's request. Only the backend that it was sent to gets its key."""
    request: Json = field(default_factory=dict)
    """That request's body, whose `priority` and `cache_salt` hold for these calls too."""
    refusals: list[Refused] = field(default_factory=list)
    """The backend's error responses to these calls."""

    @property
    def identity(self) -> tuple[str, str]:
        return self.upstream.url, bare_name(self.name)

    @property
    def low_priority(self) -> Json:
        """A priority just behind the client's own request. In vLLM, a lower number goes first."""
        return {"priority": min(count_or_zero(self.request.get("priority")) + 1, 2**63 - 1)}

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
            "messages": plain_messages(prompt),
            "n": n,
            "temperature": temperature,
            "max_tokens": max_tokens,
        }
        if stop:
            body["stop"] = list(stop)
        return await self._complete(body, _THINKING_OFF, alternatives)

    def holds(self, prompt: Prompt) -> bool:
        return False

    async def follow_up(
        self, prompt: Prompt, turns: Sequence[Message], max_tokens: int, alternatives: int | None = None
    ) -> Sampled:
        conversation = self._conversation(prompt)
        messages = [*conversation["messages"], *plain_messages(Prompt(tuple(turns)))]
        body = conversation | {"messages": messages, "temperature": 0, "max_tokens": max_tokens}
        given = next(iter(objects([body.pop("chat_template_kwargs", None)])), {})
        return await self._complete(body, given | _THINKING_OFF, alternatives)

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
        conversation = self._conversation(prompt)
        body = conversation | {
            "messages": [*conversation["messages"], {"role": "assistant", "content": text}],
            "continue_final_message": True,
            "add_generation_prompt": False,
            "prompt_logprobs": alternatives,
            "max_tokens": 1,
            "temperature": 0,
        }
        positions = None
        try:
            if self.upstream.url:
                positions = (await self._call(Chat.path, body, self.low_priority)).get("prompt_logprobs")
        except Refused as refusal:
            if fewer := logprob_limit(refusal, alternatives):
                return await self.force(prompt, text, fewer)
            if not (names_logprobs(refusal) or b"continue_final_message" in refusal.body):
                raise
        if not isinstance(positions, list):
            raise NoLogprobs("The backend does not force-decode (prompt_logprobs). Set an evaluator.")
        return align(text, _final_tokens(positions, text))

    async def post(self, path: str, body: Json, extras: Json, is_extra: bool = True) -> Reply:
        """Posts a request, adapting it to what the server accepts.

        If refused, it retries without the optional `extras`, or with `max_tokens` renamed, and remembers what
        worked.
        """
        upstream, dropped = self.upstream, set(self.upstream.refused_fields)
        client = self.client and self.client.without(_OF_ONE_CALL)
        while True:
            sent = body | {name: value for name, value in extras.items() if name not in dropped}
            if "max_tokens" in dropped and "max_tokens" in sent:
                sent["max_completion_tokens"] = sent.pop("max_tokens")
            self.spent.calls += is_extra
            try:
                reply = await upstream.post(path, sent, client)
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

    def count_tokens(self, reply: Json) -> None:
        for usage in objects([reply.get("usage")]):
            self.spent.tokens += count_or_zero(usage.get("total_tokens"))

    def _conversation(self, prompt: Prompt) -> Json:
        """Returns the request fields that the model reads before it answers. All affect its probabilities."""
        return {"messages": plain_messages(prompt)}

    async def _complete(self, body: Json, template_options: Json, alternatives: int | None) -> Sampled:
        """Runs a chat completion, with as many of the alternatives as the backend allows."""
        sent = body | ({} if alternatives is None else {"logprobs": True, "top_logprobs": alternatives})
        extras = self.low_priority | {"chat_template_kwargs": template_options}
        try:
            reply = await self._call(Chat.path, sent, extras)
        except Refused as refusal:
            if alternatives is None or not names_logprobs(refusal):
                raise
            return await self._complete(body, template_options, logprob_limit(refusal, alternatives) or None)
        usage = next(iter(objects([reply.get("usage")])), {})
        answers = [draft.answer()[0] for draft in Chat(sent).read(reply)]
        return Sampled(
            answers, *(count_or_zero(usage.get(f"{kind}_tokens")) for kind in ("prompt", "completion"))
        )

    async def _call(self, path: str, body: Json, extras: Json) -> Json:
        name = self.name or await self.upstream.default_model()
        if name:
            body["model"] = name
        if extras and self.request.get("cache_salt"):
            body["cache_salt"] = self.request["cache_salt"]
        async with self.side_calls:
            reply = codec.decode_reply(await (await self.post(path, body, extras)).read())
        self.count_tokens(reply)
        return reply

    def _suspects(self, refusal: Refused, extras: set[str], has_max_tokens: bool) -> set[str]:
        """Returns the optional fields that may have caused a refusal, and are worth retrying without."""
        if refusal.status not in _BAD_REQUEST:
            return set()
        said = refusal.body.decode(errors="replace").lower()
        named = {name for name in extras if name in said}
        if has_max_tokens and "max_completion_tokens" in said and "support" in said:
            named.add("max_tokens")
        return named or (set() if self.upstream.takes_extras or names_logprobs(refusal) else extras)


def plain_messages(prompt: Prompt) -> list[Json]:
    """Returns a conversation as text-only messages.

    Tool results become user messages, as no tools are sent.
    """
    return [{"role": "user" if m.role == "tool" else m.role, "content": m.text} for m in prompt.messages]


def _final_tokens(positions: list[Any], text: str) -> list[Token]:
    """Returns the prompt's last tokens, which spell `text`. Each position lists its actual token first."""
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
