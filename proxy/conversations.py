"""In-memory caches of conversations between requests, limited in size and age."""

import time
from collections import Counter, OrderedDict

import msgspec

from ..engine import record
from ..engine.prompt import Message
from ..engine.stages import SharedCache

MAX_BYTES = 64 * 1024 * 1024
KEEP_SECONDS = 3600
_LEAST_BYTES = 4096
"""The least size that an entry is counted as. This also limits the number of entries."""


class SavedRequest(msgspec.Struct):
    model: str
    messages: tuple[Message, ...]
    continues: bool = False
    """True if the conversation has earlier turns that are missing from `messages`."""


class MemoryCache:
    """A cache of encoded conversations, by owner and key.

    When it is full, it evicts from the owner who holds the most bytes, starting with entries that were
    already read.
    """

    def __init__(self, max_bytes: int = MAX_BYTES, seconds: float = KEEP_SECONDS) -> None:
        self._room = max_bytes
        self._seconds = seconds
        self._entries: dict[str, OrderedDict[str, tuple[bytes, float]]] = {}
        self._sizes: Counter[str] = Counter()

    def put(self, owner: str, key: str, data: bytes) -> None:
        self.drop(owner, key)
        self._entries.setdefault(owner, OrderedDict())[key] = data, time.monotonic() + self._seconds
        self._count(owner, max(len(data), _LEAST_BYTES))
        while self._room < 0:
            [(largest, _)] = self._sizes.most_common(1)
            self.drop(largest, next(iter(self._entries[largest])))

    def get(self, owner: str, key: str) -> SavedRequest | None:
        """Returns the conversation, if unexpired. It stays cached, but becomes the next to be evicted."""
        entries = self._entries.get(owner)
        if not entries or key not in entries:
            return None
        entries.move_to_end(key, last=False)
        data, expires = entries[key]
        return _decode(data) if time.monotonic() < expires else None

    def drop(self, owner: str, key: str) -> None:
        entries = self._entries.get(owner)
        if not entries or key not in entries:
            return
        data, _ = entries.pop(key)
        self._count(owner, -max(len(data), _LEAST_BYTES))
        if not entries:
            del self._entries[owner], self._sizes[owner]

    def drop_expired(self) -> None:
        now = time.monotonic()
        for owner, entries in list(self._entries.items()):
            for key in [key for key, (_, expires) in entries.items() if expires <= now]:
                self.drop(owner, key)

    def _count(self, owner: str, size: int) -> None:
        self._sizes[owner] += size
        self._room -= size


class Conversations:
    """Keeps a gateway's request until its answer arrives, since LiteLLM sends the two in separate calls.

    Requests are kept in this worker's memory, and also in the store's encrypted cache if replicas share a
    store.
    """

    def __init__(self, shared: SharedCache | None, max_bytes: int = MAX_BYTES) -> None:
        self._shared = shared
        self.memory = MemoryCache(max_bytes)

    async def put(self, owner: str, key: str, conversation: SavedRequest) -> None:
        """Saves a request.

        `key` must differ between owners and be hard to guess, since the shared entry is encrypted with it.
        """
        data = record.encode(conversation)
        self.memory.put(owner, key, data)
        if self._shared:
            await self._shared.put(key, data)

    async def get(self, owner: str, key: str) -> SavedRequest | None:
        """Returns the latest request under this key. The shared cache comes first, as a key may be reused."""
        data = await self._shared.get(key) if self._shared else None
        known = self.memory.get(owner, key)
        return known if data is None else _decode(data)


_decode = msgspec.msgpack.Decoder(SavedRequest).decode
