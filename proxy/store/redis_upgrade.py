"""Reads a Redis store of format 1 or 2, and moves its records to the current layout.

Those formats had one hash of all verdicts, and another with a labelled copy of some, each beside a sorted set
of times.
"""

import heapq
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from ...engine.record import Record, encode
from .queries import MAX_PAGE
from .redis_keys import INDEXES, PRELUDE, VERSION, key_of, newest_keys, record_at
from .rows import given_id, twin_suffix

_FEEDBACK, _VERDICTS = "comeagain:feedback", "comeagain:verdicts"

# Each script begins with a write that takes no memory, so that a full server can be upgraded too.
_SET_VERSION = """
redis.call('PERSIST', KEYS[2])
redis.call('PERSIST', KEYS[3])
redis.call('SET', KEYS[1], ARGV[1])
"""
# Of replicas that upgrade together, the one that takes a record out of its old table moves it.
_MOVE = f"""{PRELUDE}
local old, key, other_key, given, time, body, label, lifetime = unpack(ARGV)
if redis.call('HDEL', old, key) == 0 then return end
redis.call('ZREM', old .. ':times', key)
local held = redis.call('HGET', record(key), 'time')
if held and tonumber(held) == tonumber(time) then return end
if held then key = other_key end
add(key, time, body, lifetime)
add_twin(given, key)
if label ~= '' then add_label(key, label) end
"""


def upgrade(client: Any, lifetime: int, version: int) -> None:
    """Moves old records to the current layout.

    It sets the version first, so that older proxies refuse the store. If it is cut short, the next start
    finishes it.
    """
    client.eval(_SET_VERSION, 3, VERSION, _FEEDBACK, f"{_FEEDBACK}:times", version)
    for table in (_FEEDBACK, _VERDICTS):
        # Oldest first, so that an answer is there before its twins.
        while step := client.zrange(f"{table}:times", 0, MAX_PAGE - 1, withscores=True):
            bodies = client.hmget(table, [key for key, _ in step])
            with client.pipeline(transaction=False) as batch:
                for (key, time), body in zip(step, bodies, strict=True):
                    if body:
                        _move(batch, table, key, _converted(key, body, time), lifetime)
                    else:
                        batch.zrem(f"{table}:times", key)
                batch.execute()
        # If its times were evicted, no older proxy could have listed or pruned what is left.
        for key, body in client.hscan_iter(table):
            _move(client, table, key, _converted(key, body, 0), lifetime)
    client.delete(f"{_FEEDBACK}:text")


def _move(client: Any, table: str, key: bytes, record: Record, lifetime: int) -> None:
    other_key = key + twin_suffix(record.owner, record.time).encode()
    given = key_of(record.owner, given_id(record))
    body = encode(record.with_labels(()))
    label = encode(record.labels[0]) if record.labels else b""
    client.eval(
        _MOVE, len(INDEXES), *INDEXES, table, key, other_key, given, record.time, body, label, lifetime
    )


def old_records(client: Any) -> Iterator[Record]:
    """Yields the records of an old format, newest first, as the upgrade would leave them."""
    labelled: dict[tuple[str, str], float] = {}
    tables = (_table(client, table) for table in (_FEEDBACK, _VERDICTS))
    # Of the two copies of a record, the labelled one comes first.
    for record in heapq.merge(*tables, key=lambda record: -record.time):
        if record.labels:
            labelled[record.owner, record.id] = record.time
        elif labelled.pop((record.owner, record.id), None) == record.time:
            continue
        yield record


def _table(client: Any, table: str) -> Iterator[Record]:
    for keys in newest_keys(client, f"{table}:times"):
        bodies = client.hmget(table, keys) if keys else []
        yield from (_converted(key, body, 0) for key, body in zip(keys, bodies, strict=True) if body)


def _converted(key: bytes, body: bytes, time: float) -> Record:
    """Converts an old record. Those formats had no reviewers on Redis, so every label is a client's."""
    record = record_at(key, body, time).upgraded()
    return record.with_labels([structs.replace(label, reviewer=False) for label in record.labels])
