"""Requests that the backend refuses once we ask for logprobs, remembered to save asking each twice."""

import hashlib
import time

from .dialects import Dialect, codec
from .dialects.messages import objects

_REMEMBER_SECONDS = 300
_MAX_SHAPES = 1024
_VARIES_BY_REQUEST = ("user", "metadata", "previous_response_id", "instructions")


class Rejections:
    """A rejection counts only if the same request then succeeded without logprobs.

    It holds for that key alone, and for exactly those options, kinds of content and rough size. So a
    request crafted to be rejected switches scoring off for nothing but its own like.
    """

    def __init__(self) -> None:
        self._until: dict[bytes, float] = {}

    def expects(self, owner: str, dialect: Dialect) -> bool:
        return bool(self._until) and self._until.get(_shape(owner, dialect), 0) > time.monotonic()

    def remember(self, owner: str, dialect: Dialect) -> None:
        now = time.monotonic()
        current = [entry for entry in self._until.items() if entry[1] > now]
        self._until = dict(current[1 - _MAX_SHAPES :])
        self._until[_shape(owner, dialect)] = now + _REMEMBER_SECONDS


def _shape(owner: str, dialect: Dialect) -> bytes:
    ignored = (dialect.conversation_key, *_VARIES_BY_REQUEST)
    options = {name: value for name, value in sorted(dialect.body.items()) if name not in ignored}
    conversation = dialect.body.get(dialect.conversation_key)
    kinds = {
        f"{message.get('role')} {sorted(message)} {part.get('type')}"
        for message in objects(conversation)
        for part in objects(message.get("content")) or [{}]
    }
    size = (len(codec.encode(conversation)) // 1024).bit_length()
    return hashlib.sha256(codec.encode([owner, dialect.path, options, sorted(kinds), size])).digest()
