"""Remembers rewrites, for the API key that asked and no other."""

import hashlib
import time
from collections import OrderedDict
from typing import TypeVar

import msgspec

from ..stages import SharedCache

FORMAT = 1
MAX_BYTES = 16 * 2**20
LIFETIME = 3600
"""In seconds. Another model may come to be served under the same name."""

Value = TypeVar("Value")


class Cache:
    """The least recently used entries go first. Values are kept encoded, so their size is known."""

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
