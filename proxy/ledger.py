"""Tracks who owns each response id, so that ids stay unique and no key can read another key's response."""

import os
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass

from ..engine.record import Record
from ..runtime.errors import ApiError
from ..runtime.policies import Caller
from .store import Store, StoreUnavailable
from .store.rows import plain

MAX_ENTRIES = 20_000
_RANDOM_ENOUGH = 24
"""The length from which an id is trusted to be unique.

A shorter one, such as Ollama's `chatcmpl-123`, may have been used before this worker started.
"""


@dataclass(slots=True)
class Entry:
    """What is known about one response."""

    model: str
    """The model that the request named, which determines the backend that the client's key is for."""
    blocked: bool | None = None
    """None while there is no verdict."""
    record: Record | None = None
    fingerprint: int | None = None
    """A hash of the question and the answer. Streams and the Responses API have none."""
    escalated_to: str | None = None
    """The stronger model that wrote the response, if it was escalated. Its backend holds the response."""

    def __post_init__(self) -> None:
        # The client chooses this name, so limit its length. No configured model has such a long name.
        self.model = plain(self.model)

    @classmethod
    def of(cls, record: Record, known: "Entry | None") -> "Entry":
        """Builds an entry from a stored record. `known` is this worker's entry, if it served the response."""
        verdict = record.verdict
        blocked = verdict.released is not None
        if record.unfinished and not blocked:
            # The backend may hold more of the answer than was checked.
            blocked = known.blocked if known else None
        stronger = verdict.reprompt.model if verdict.reprompt else None
        # `requested` is empty both when the request named no model and when it named the model that answered.
        requested = record.requested or ("" if stronger else record.model)
        return cls(known.model if known else requested, blocked, record, escalated_to=stronger)


class Ledger:
    """This worker's recent response ids, with the store as a fallback.

    The ids in memory are known even without a store, and before their verdicts are written.
    """

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._entries: OrderedDict[tuple[str, str], Entry] = OrderedDict()

    def note(self, owner: str, response_id: str, entry: Entry) -> None:
        self._entries[owner, plain(response_id)] = entry
        if len(self._entries) > MAX_ENTRIES:
            self._entries.popitem(last=False)

    async def unique(self, owner: str, response_id: str, entry: Entry, chosen_by_client: bool) -> str:
        """Returns the backend's id, with a random suffix if another answer already has it.

        Otherwise feedback on this answer would label the other.
        """
        if self._store is None:
            return response_id
        doubtful = chosen_by_client or len(response_id) < _RANDOM_ENOUGH
        taken = doubtful and await self._store.holds(owner, response_id)
        if earlier := self._entries.get((owner, plain(response_id))):
            # A gateway's cache may repeat an answer with its id. That is not a collision.
            taken = entry.fingerprint is None or entry.fingerprint != earlier.fingerprint
        return f"{response_id}-{os.urandom(8).hex()}" if taken else response_id

    async def own(self, caller: Caller, response_id: str, with_record: bool = False) -> Entry | None:
        """Returns the caller's entry for a response, or None if it is unknown.

        If the proxy has API keys, an unknown id may be another key's, so it raises a 404.
        """
        entry = self._entries.get((caller.owner, plain(response_id)))
        if self._store and (with_record or entry is None):
            with suppress(StoreUnavailable):
                # An agent's next step can come sooner than another worker writes its verdict.
                waits = entry is None and caller.policies.any_blocks
                if record := await self._store.get((caller.owner, caller.digest), response_id, waits):
                    entry = Entry.of(record, entry)
        if entry is None and caller.policies.has_keys:
            raise ApiError(
                404, "No response with this id is known for this API key.", code="response_not_found"
            )
        return entry

    async def readable(self, caller: Caller, response_id: str, with_record: bool = False) -> Entry | None:
        """Like `own`, but raises a 403 if the response was blocked, or is unchecked while any policy blocks.

        The backend stores the original answer, so reading it there would bypass the block.
        """
        entry = await self.own(caller, response_id, with_record)
        if entry and entry.blocked:
            message = "A blocked response cannot be retrieved or continued. Go on from an earlier one."
            raise ApiError(403, message, code="blocked_response")
        if (entry is None or entry.blocked is None) and caller.policies.any_blocks:
            message = "Answers are checked before they are sent, and there is no verdict for this response."
            raise ApiError(403, message, code="unchecked_response")
        return entry
