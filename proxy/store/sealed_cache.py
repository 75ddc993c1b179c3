"""Lets replicas share rewritten prompts without storing them readably."""

import hashlib
import hmac
import os

from ...engine.stages import SharedCache

_NONCE = 16
_TAG = 32


class SealedCache:
    """Encrypts each value under its key, a digest of the API key and the prompt, which is itself not stored.

    To read an entry, one must already know the question that it rewrites.
    """

    def __init__(self, cache: SharedCache) -> None:
        self._cache = cache

    async def get(self, key: str) -> bytes | None:
        entry = await self._cache.get(_derive(key, b"name").hex()) or b""
        tag, sealed = entry[:_TAG], entry[_TAG:]
        if not hmac.compare_digest(tag, _derive(key, b"tag" + sealed)):
            return None
        return _masked(key, sealed[:_NONCE], sealed[_NONCE:])

    async def put(self, key: str, value: bytes) -> None:
        nonce = os.urandom(_NONCE)
        sealed = nonce + _masked(key, nonce, value)
        await self._cache.put(_derive(key, b"name").hex(), _derive(key, b"tag" + sealed) + sealed)


def _derive(key: str, purpose: bytes) -> bytes:
    return hmac.digest(key.encode(), purpose, "sha256")


def _masked(key: str, nonce: bytes, data: bytes) -> bytes:
    stream = hashlib.shake_256(_derive(key, b"mask" + nonce)).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
