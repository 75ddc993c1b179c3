"""Finds the text of tokens that a backend names only by their ids.

vLLM does so under `--return-tokens-as-token-ids`. In chat it also gives each token's bytes, which the dialect
reads. In completions and Responses it does not, so its `/detokenize` route is asked, once for each id.
"""

import asyncio
import time
from itertools import takewhile

from ..engine.answer import Token
from ..engine.draft import Draft
from ..engine.errors import BackendError
from .dialects import codec
from .dialects.logprobs import TOKEN_ID, give_text
from .upstream import ClientHeaders, Upstream

CALLS_AT_ONCE = 16
"""The most concurrent `/detokenize` calls for one request."""
MAX_KNOWN = 200_000
KNOWN_SECONDS = 3600
"""How long texts are cached, since a backend can restart with another model under the same name."""


class TokenTexts:
    """One worker's cache of token texts, by the backend's URL, the model and the token id."""

    def __init__(self) -> None:
        self._texts: dict[tuple[str, str, str], str] = {}
        self._since = time.monotonic()

    async def spell_out(self, draft: Draft, upstream: Upstream, client: ClientHeaders | None) -> None:
        """Gives the draft's latest tokens their text. If that fails, the draft is marked as malformed."""
        tokens = list(takewhile(_is_id, reversed(draft.tokens)))
        try:
            texts = await self._look_up({token.text for token in tokens}, draft.model, upstream, client)
        except BackendError:
            draft.malformed = True
            return
        for token in tokens:
            give_text(token, texts[token.text])

    async def _look_up(
        self, names: set[str], model: str, upstream: Upstream, client: ClientHeaders | None
    ) -> dict[str, str]:
        if len(self._texts) > MAX_KNOWN or time.monotonic() > self._since + KNOWN_SECONDS:
            self._texts, self._since = {}, time.monotonic()
        known = self._texts
        missing = [name for name in names if (upstream.url, model, name) not in known]
        for start in range(0, len(missing), CALLS_AT_ONCE):
            some = missing[start : start + CALLS_AT_ONCE]
            texts = await asyncio.gather(*(_detokenize(name, model, upstream, client) for name in some))
            for name, text in zip(some, texts, strict=True):
                known[upstream.url, model, name] = text
        return {name: known[upstream.url, model, name] for name in names}


def lacks_text(draft: Draft) -> bool:
    """Whether the draft's latest token is only an id."""
    return bool(draft.tokens) and _is_id(draft.tokens[-1]) and not draft.malformed


def _is_id(token: Token) -> bool:
    return TOKEN_ID.fullmatch(token.text) is not None


async def _detokenize(name: str, model: str, upstream: Upstream, client: ClientHeaders | None) -> str:
    body = {"model": model or None, "tokens": [int(name.partition(":")[2])]}
    reply = await upstream.post("/detokenize", body, client)
    text = codec.decode_reply(await reply.read()).get("prompt")
    if not isinstance(text, str):
        raise BackendError("The backend's /detokenize gave no text.")
    return text
