"""The layout of the store in Redis: its keys, and the Lua scripts that change them.

A record is a hash of its own, with `time`, `body`, the `facts` that filters read, and a `label:N` for each
label. Until it is labelled it expires, so a `volatile-*` policy evicts records one by one, and never a
labelled one. Sorted sets index the records by time: all of them, and each owner's.

A full server refuses a script whose first write could take memory, and runs any other to its end. So only
`ADD` begins with such a write, and labels, erasure and pruning go on working.
"""

from collections.abc import Iterator
from time import time as now
from typing import Any

import msgspec
from msgspec import structs

from ...engine.record import Label, Record, encode
from .bodies import read_body
from .database import PENDING_SECONDS
from .queries import MAX_PAGE
from .rows import RecordRow, plain

VERSION = "comeagain:format"
RECORD = b"comeagain:record:"
UNLABELLED = "comeagain:unlabelled"
LABELLED = "comeagain:labelled"
WITH_TEXT = "comeagain:labelled:text"
TOMBSTONES = "comeagain:tombstones"
OWNERS = "comeagain:owners"
OWNED = "comeagain:owned:"
ORIGINS = "comeagain:origins:"
"""The prefix of each owner's sorted set of teams and routes, scored by their latest record's time."""
INDEXES = (UNLABELLED, LABELLED, WITH_TEXT, TOMBSTONES)
"""The `KEYS` of every script."""

PRELUDE = """
local unlabelled, labelled, with_text, tombstones = unpack(KEYS)
local function record(key) return 'comeagain:record:' .. key end
local function owner_of(key)
    local length, rest = key:match('^(%d+):(.*)$')
    return rest:match('^' .. ('[^\\128-\\191][\\128-\\191]*'):rep(length))
end
local function delete(key)
    local owner = owner_of(key)
    redis.call('DEL', record(key))
    for i = 1, 3 do redis.call('ZREM', KEYS[i], key) end
    redis.call('ZREM', 'comeagain:owned:' .. owner, key)
    if redis.call('EXISTS', 'comeagain:owned:' .. owner) == 0 then
        redis.call('SREM', 'comeagain:owners', owner)
        redis.call('DEL', 'comeagain:origins:' .. owner)
    end
end
local function add(key, time, body, lifetime)
    redis.call('HSET', record(key), 'time', time, 'body', body)
    redis.call('EXPIRE', record(key), lifetime)
    redis.call('ZADD', unlabelled, time, key)
    redis.call('ZADD', 'comeagain:owned:' .. owner_of(key), time, key)
    redis.call('SADD', 'comeagain:owners', owner_of(key))
end
local function add_origin(key, origin, time)
    local origins = 'comeagain:origins:' .. owner_of(key)
    local known = redis.call('ZSCORE', origins, origin)
    if time == '+inf' or not known or (known ~= 'inf' and tonumber(known) < tonumber(time)) then
        redis.call('ZADD', origins, time, origin)
    end
end
local function add_twin(first, key)
    if first ~= key and redis.call('EXISTS', record(first)) == 1 then
        redis.call('HSET', record(first), 'twin:' .. key, '')
    end
end
local function add_label(key, label)
    local time = redis.call('HGET', record(key), 'time')
    if not time then return end
    redis.call('PERSIST', record(key))
    redis.call('HSET', record(key), 'label:' .. redis.call('HINCRBY', record(key), 'labels', 1), label)
    redis.call('ZREM', unlabelled, key)
    redis.call('ZADD', labelled, time, key)
    redis.call('ZADD', with_text, time, key)
end
"""

# Takes the lifetime, and of each record its key, the key that its client knows, that key for any owner, its
# time, its body, its facts, its origin and whether it is pending. Gives 1 if it was added, 0 if it was there
# or is erased, and -1 if its key is taken.
ADD = f"""{PRELUDE}
local function erased_at(key) return tonumber(redis.call('ZSCORE', tombstones, key) or -1) end
local results = {{}}
for i = 2, #ARGV, 8 do
    local key, given, anyones, time, body, facts, origin, is_pending = unpack(ARGV, i, i + 7)
    local held = redis.call('HMGET', record(key), 'time', 'pending')
    local result = 0
    if tonumber(time) <= math.max(erased_at(given), erased_at(anyones)) then
        result = 0
    elseif not held[1] then
        add(key, time, body, ARGV[1])
        add_twin(given, key)
        if is_pending == '1' then redis.call('HSET', record(key), 'pending', '') end
        result = 1
    elseif tonumber(held[1]) ~= tonumber(time) then
        result = -1
    elseif held[2] and is_pending == '0' then
        redis.call('HSET', record(key), 'body', body)
        redis.call('HDEL', record(key), 'pending')
        result = 1
    end
    if result == 1 and is_pending == '0' then
        redis.call('HSET', record(key), 'facts', facts)
        add_origin(key, origin, time)
    end
    results[#results + 1] = result
end
return results
"""
# Takes keys, each with its origin and the time until which that is to be known.
ADD_ORIGINS = f"""{PRELUDE}
redis.call('ZREM', with_text, '')
for i = 1, #ARGV, 3 do add_origin(unpack(ARGV, i, i + 2)) end
"""
# Takes a key, a label and the record's origin, which is then kept for as long as its owner has records.
LABEL = f"""{PRELUDE}
add_label(ARGV[1], ARGV[2])
if redis.call('EXISTS', record(ARGV[1])) == 1 then add_origin(ARGV[1], ARGV[3], '+inf') end
"""
# Takes a key, one of its labels as it is stored, the lifetime of a record that has no label, and the time if
# the label has a comment. A comment leaves a tombstone that is no record's, so that the files are rewritten.
UNLABEL = f"""{PRELUDE}
local key, label, lifetime, time = unpack(ARGV)
local labels = {{}}
for number = 1, tonumber(redis.call('HGET', record(key), 'labels') or 0) do
    labels[number] = redis.call('HGET', record(key), 'label:' .. number)
end
for position = #labels, 1, -1 do
    if labels[position] == label then
        redis.call('HDEL', record(key), 'label:' .. #labels)
        table.remove(labels, position)
        for number = position, #labels do
            redis.call('HSET', record(key), 'label:' .. number, labels[number])
        end
        redis.call('HSET', record(key), 'labels', #labels)
        if time then redis.call('ZADD', tombstones, time, 'comment') end
        if #labels == 0 then
            redis.call('ZREM', labelled, key)
            redis.call('ZREM', with_text, key)
            redis.call('ZADD', unlabelled, redis.call('HGET', record(key), 'time'), key)
            redis.call('EXPIRE', record(key), lifetime)
        end
        return
    end
end
"""
# Takes the field of a pool, a holder, the time, the time of expiry, a limit, and keys. Gives the keys that
# the holder now has.
LEASE = f"""{PRELUDE}
local field, holder, now, expires, limit = unpack(ARGV, 1, 5)
local taken = {{}}
for i = 6, #ARGV do
    local hash = record(ARGV[i])
    local held_until, held_by = (redis.call('HGET', hash, field) or '0 '):match('^(%S+) (.*)$')
    local is_free = held_by == holder or tonumber(held_until) <= tonumber(now)
    if is_free and #taken < tonumber(limit) and redis.call('EXISTS', hash) == 1 then
        redis.call('HDEL', hash, field)
        redis.call('HSET', hash, field, expires .. ' ' .. holder)
        taken[#taken + 1] = ARGV[i]
    end
end
return taken
"""
# Takes the key that the client knows, the record's own key and the time. Then, for each record that is left
# to reviewers: its new key, its time, its body, its origin, its number of labels, and those labels.
ERASE = f"""{PRELUDE}
for _, field in ipairs(redis.call('HKEYS', record(ARGV[1]))) do
    if field:sub(1, 5) == 'twin:' then delete(field:sub(6)) end
end
delete(ARGV[1])
delete(ARGV[2])
redis.call('ZADD', tombstones, ARGV[3], ARGV[1])
local i = 4
while i <= #ARGV do
    local key, time, body, origin, count = unpack(ARGV, i, i + 4)
    add(key, time, body, 1)
    for number = 1, tonumber(count) do add_label(key, ARGV[i + 4 + number]) end
    add_origin(key, origin, '+inf')
    i = i + 5 + tonumber(count)
end
"""
# Takes an index and keys. A record that has left that index meanwhile was labelled, and stays.
DELETE = f"""{PRELUDE}
for i = 2, #ARGV do
    if redis.call('ZSCORE', ARGV[1], ARGV[i]) then delete(ARGV[i]) end
end
"""
# Takes a key, and the record's body without its text.
DROP_TEXT = f"""{PRELUDE}
redis.call('ZREM', with_text, ARGV[1])
redis.call('HDEL', record(ARGV[1]), 'facts')
if redis.call('EXISTS', record(ARGV[1])) == 1 then redis.call('HSET', record(ARGV[1]), 'body', ARGV[2]) end
"""

_FACTS = ("team", "model", "requested", "score", "flagged", "blocked", "unchecked", "has_text", "metadata")
_decode_label = msgspec.msgpack.Decoder(Label).decode


def key_of(owner: str, response_id: str) -> bytes:
    return f"{len(owner)}:{owner}:{plain(response_id)}".encode()


def counts_hash(owner: str, hour: int) -> str:
    return f"comeagain:counts:{hour}:{owner}"


def owner_and_id(key: bytes) -> tuple[str, str]:
    length, _, rest = key.decode().partition(":")
    return rest[: int(length)], rest[int(length) + 1 :]


def origin_of(record: Record | RecordRow) -> bytes:
    return encode([record.team, plain(record.model), plain(record.requested)])


def facts_of(row: RecordRow) -> bytes:
    """Encodes the fields that filters and counts need, so that they do not have to read the body."""
    return encode([getattr(row, name) for name in _FACTS])


def row_from(key: bytes, time: float, facts: bytes) -> RecordRow:
    """Builds an unlabelled record's row from its `facts`. The row has no body."""
    owner, name = owner_and_id(key)
    cells = dict(zip(_FACTS, msgspec.msgpack.decode(facts), strict=True))
    return RecordRow(
        name, owner, time=time, hallucinated=None, sampled=False, draw=0, body=b"", words=None, **cells
    )


def record_at(key: bytes, body: bytes | None, time: float) -> Record:
    """The record in `body`, with the id that it is stored under."""
    owner, name = owner_and_id(key)
    return structs.replace(read_body(body, name, owner, time), id=name)


def record_from(key: bytes, fields: dict[bytes, bytes]) -> Record:
    count = int(fields.get(b"labels", 0))
    labels = [_decode_label(fields[b"label:%d" % number]) for number in range(1, count + 1)]
    record = record_at(key, fields.get(b"body"), float(fields[b"time"]))
    if record.unfinished == "pending" and record.time < now() - PENDING_SECONDS:
        record.unfinished = "interrupted"
    return record.with_labels(labels)


def newest_keys(client: Any, index: str) -> Iterator[list[bytes]]:
    return ([key for key, _ in step] for step in newest_entries(client, index))


def newest_entries(
    client: Any, index: str, since: float | str = "-inf", until: float | str = "+inf"
) -> Iterator[list[tuple[bytes, float]]]:
    """Yields an index's keys and times in batches, newest first, with both bounds included.

    It pages by time, since ranks shift while proxies write. Each batch includes all keys that tie with its
    last time.
    """
    while step := client.zrevrangebyscore(index, until, since, 0, MAX_PAGE, withscores=True):
        last = step[-1][1]
        tied = client.zrevrangebyscore(index, last, last, withscores=True)
        yield [entry for entry in step if entry[1] > last] + tied
        until = f"({last!r}"
