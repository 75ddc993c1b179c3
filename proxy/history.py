"""Recalls the turns behind a `previous_response_id`, so that checks see the whole conversation."""

import asyncio
from contextlib import suppress

from ..engine import record
from ..engine.draft import Draft
from ..engine.prompt import Message, Prompt
from ..runtime.dialects.messages import MAX_MESSAGES
from ..runtime.policies import Caller
from ..runtime.settings import Settings
from .conversations import KEEP_SECONDS, MemoryCache, SavedRequest
from .store import Store, StoreUnavailable

LOOK_UP_SECONDS = 1.0
"""How long a request waits for the store. After that, the earlier turns count as unseen."""


class History:
    """The conversations of earlier Responses requests.

    The worker that served a response keeps it in memory. Other workers read its record, if the store keeps
    text. The store's encrypted cache would protect nothing here, since its key could be derived from the
    stored owner and id.
    """

    def __init__(self, store: Store | None, settings: Settings) -> None:
        self._store = store
        self._max_bytes = settings.max_body_bytes
        # Tombstones expire after `store_days`, so an older entry here could bring back an erased response.
        self.memory = MemoryCache(seconds=min(KEEP_SECONDS, settings.store_days * 86_400))

    def keep(self, owner: str, response_id: str, prompt: Prompt, draft: Draft) -> None:
        """Saves a conversation and its answer, unless it is too large to have been sent as one request."""
        answer = Message("assistant", draft.text, tuple(draft.calls.values()))
        data = record.encode(SavedRequest("", (*prompt.messages, answer), prompt.continues))
        if len(data) <= self._max_bytes and len(prompt.messages) < MAX_MESSAGES:
            self.memory.put(owner, response_id, data)

    async def recall(self, caller: Caller, response_id: str) -> Prompt | None:
        """Returns the turns up to and including that response, or None if they are unknown or erased."""
        with suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(LOOK_UP_SECONDS):
                known = self.memory.get(caller.owner, response_id)
                if known is None:
                    return await self._stored(caller, response_id)
                if not (self._store and await self._store.has_erased(caller.owner, response_id)):
                    return Prompt(known.messages, continues=known.continues)
                self.memory.drop(caller.owner, response_id)
        return None

    async def _stored(self, caller: Caller, response_id: str) -> Prompt | None:
        if not (self._store and self._store.keeps_text):
            return None
        stored = await self._store.get((caller.owner, caller.digest), response_id, wait_for_verdict=True)
        if not (stored and stored.conversation) or stored.unfinished or stored.verdict.released is not None:
            return None
        asked = stored.conversation
        size = sum(len(message.text) for message in asked.messages)
        if size > self._max_bytes or len(asked.messages) >= MAX_MESSAGES:
            return None
        answer = Message("assistant", stored.answer or "", tuple(stored.calls))
        return Prompt((*asked.messages, answer), continues=asked.continues)
