"""The store in Redis or Valkey, which replicas share. This module writes, labels, erases and prunes."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from msgspec import structs
from redis.backoff import NoBackoff
from redis.retry import Retry

from ...engine.errors import ComeAgainError
from ...engine.record import Erasure, Label, Record, encode
from . import redis_upgrade
from .database import (
    ANY_OWNER,
    CACHE_SECONDS,
    DAY,
    FORMAT_VERSION,
    PRUNE_ROWS,
    RATE_MINUTES,
    Retention,
    StoreUnavailable,
    Undo,
    check_version,
    is_new,
)
from .redis_keys import (
    ADD,
    ADD_ORIGINS,
    DELETE,
    DROP_TEXT,
    ERASE,
    INDEXES,
    LABEL,
    LABELLED,
    ORIGINS,
    RECORD,
    TOMBSTONES,
    UNLABEL,
    UNLABELLED,
    VERSION,
    WITH_TEXT,
    counts_hash,
    facts_of,
    key_of,
    newest_keys,
    origin_of,
    record_from,
)
from .redis_queries import RedisQueries
from .redis_rewrite import rewrite_after_erasure
from .rows import RecordRow, given_id, tally

_ORIGINS_KNOWN = "comeagain:origins-known"
TIMEOUT_SECONDS = 1.0


class RedisDatabase(RedisQueries):
    is_shared = True

    def __init__(self, url: str, retention: Retention) -> None:
        self._retention = retention
        self._lifetime = math.ceil(min(retention.seconds, 36_500 * DAY))
        self._is_open = False
        self._opening = threading.Lock()
        try:
            parts = urlsplit(url)
            options = dict(parse_qsl(parts.query))
            # Some hosts write `?ssl=true` where the library wants the scheme `rediss`.
            secure = options.pop("ssl", "").lower() in ("true", "1", "yes") or parts.scheme in (
                "rediss",
                "valkeys",
            )
            self._client: Any = redis.Redis.from_url(
                parts._replace(scheme="rediss" if secure else "redis", query=urlencode(options)).geturl(),
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            )
            pool = self._client.connection_pool
            pool.connection_class(**pool.connection_kwargs)
        except ValueError:
            raise ComeAgainError(
                "--store is not a valid URL. Write it as redis://:password@host:6379/0."
            ) from None
        except (TypeError, redis.RedisError) as error:
            raise ComeAgainError(
                f"--store has an option that the Redis client does not take: {error}"
            ) from None
        scheme = (
            parts.scheme.removesuffix("s" if parts.scheme in ("rediss", "valkeys") else "") + "s" * secure
        )
        self.description = f"{scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            # A failed pipeline's message quotes its command, and so a record.
            cause = str(error).rpartition("caused error: ")[2]
            raise StoreUnavailable(f"The store at {self.description} failed: {cause}") from None

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        """Yields the client, opening the store first if the server was down at start-up."""
        if not self._is_open:
            self.open()
        with self._explaining():
            yield self._client

    def open(self, read_only: bool = False) -> None:
        with self._opening, self._explaining():
            version = (self._client.get(VERSION) or b"1").decode(errors="replace")
            check_version(version, self.description)
            if not read_only:
                redis_upgrade.upgrade(self._client, self._lifetime, FORMAT_VERSION)
                self._add_old_origins()
            self._is_open = True

    def _add_old_origins(self) -> None:
        """Builds the list of teams and models, which older formats lacked. If cut short, it runs again."""
        client = self._client
        if client.exists(_ORIGINS_KNOWN):
            return
        for index in (LABELLED, UNLABELLED):
            for keys in newest_keys(client, index):
                cells: list[Any] = []
                for key in keys:
                    if fields := client.hgetall(RECORD + key):
                        record = record_from(key, fields)
                        cells += key, origin_of(record), "+inf" if record.labels else record.time
                client.eval(ADD_ORIGINS, len(INDEXES), *INDEXES, *cells)
        client.eval("redis.call('DEL', KEYS[1]) redis.call('SET', KEYS[1], 1)", 1, _ORIGINS_KNOWN)

    def probe(self) -> None:
        self.open(read_only=True)
        self._is_open = False
        self.close()

    def close(self) -> None:
        self._client.close()

    def write(self, rows: Sequence[RecordRow]) -> None:
        added, taken = self._add(rows)
        added += self._add([row.renamed() for row in taken])[0]
        for row in added:
            for label in row.labels:
                self._run(LABEL, key_of(row.owner, row.id), encode(label), origin_of(row))
        with self._batch() as batch:
            for owner, oldest in {row.owner: row.time - self._retention.seconds for row in added}.items():
                batch.zremrangebyscore(ORIGINS + owner, "-inf", oldest)
            for (minute, owner, _, model, requested, outcome), count in tally(added).items():
                name = counts_hash(owner, minute // 60)
                batch.hincrby(name, f"{minute} {outcome}\n{model}\n{requested}", count)
                batch.expire(name, 60 * RATE_MINUTES)
            batch.execute()

    def _add(self, rows: Sequence[RecordRow]) -> tuple[list[RecordRow], list[RecordRow]]:
        """Writes rows. Returns the finished rows that were added, and the rows whose id is already taken."""
        cells: list[Any] = []
        for row in rows:
            given = (key_of(owner, row.response_id or row.id) for owner in (row.owner, ANY_OWNER))
            cells += key_of(row.owner, row.id), *given, row.time, row.body
            cells += facts_of(row), origin_of(row), int(row.is_pending)
        results = list(zip(rows, self._run(ADD, self._lifetime, *cells) if rows else (), strict=True))
        added = [row for row, result in results if result > 0 and not row.is_pending]
        return added, [row for row, result in results if result < 0]

    def erased_at(self, owner: str, response_id: str) -> float | None:
        with self._connected() as client:
            times = [client.zscore(TOMBSTONES, key_of(each, response_id)) for each in (owner, ANY_OWNER)]
        return max(filter(None, times), default=None)

    def label(self, record: Record, label: Label) -> list[Label] | None:
        key = key_of(record.owner, record.id)
        found = self._fetch([key])
        if found and is_new(label, found[0].labels):
            self._run(LABEL, key, encode(label), origin_of(found[0]))
            found = self._fetch([key])
        return found[0].labels if found else None

    def unlabel(self, record: Record, undo: Undo) -> list[Label] | None:
        key = key_of(record.owner, record.id)
        if found := self._fetch([key]):
            history = found[0].labels
            label = history[undo.position_in(history)]
            erased_at = [] if label.comment is None else [time.time()]
            self._run(UNLABEL, key, encode(label), self._lifetime, *erased_at)
            found = self._fetch([key])
        return found[0].labels if found else None

    def erase(self, record: Record, erasure: Erasure, keep_reviews: bool) -> None:
        given, own = key_of(record.owner, given_id(record)), key_of(record.owner, record.id)
        left: list[Any] = []
        if keep_reviews:
            with self._connected() as client:
                twins = [name[5:] for name in client.hkeys(RECORD + given) if name.startswith(b"twin:")]
            for copy in self._fetch(list(dict.fromkeys([given, own, *twins]))):
                left += _left_to_reviewers(copy, erasure)
        self._run(ERASE, given, own, max(erasure.time, record.time), *left)

    def prune(self, now: float) -> bool:
        kept, oldest = self._retention, now - self._retention.seconds
        with self._connected() as client:
            excess = max(
                client.zcount(UNLABELLED, "-inf", oldest), client.zcard(UNLABELLED) - kept.max_records
            )
            old = client.zrange(UNLABELLED, 0, min(excess, PRUNE_ROWS) - 1) if excess > 0 else []
            limit = now - (kept.labelled_seconds or math.inf)
            labelled = client.zrangebyscore(LABELLED, "-inf", limit, 0, PRUNE_ROWS)
            for index, keys in ((UNLABELLED, old), (LABELLED, labelled)):
                if keys:
                    self._run(DELETE, index, *keys)
            with_text = client.zrangebyscore(WITH_TEXT, "-inf", oldest, 0, PRUNE_ROWS)
            for key in with_text:
                bare = (encode(record.with_labels(()).without_text()) for record in self._fetch([key]))
                self._run(DROP_TEXT, key, next(bare, b""))
            client.zremrangebyscore(TOMBSTONES, "-inf", oldest)
            rewrite_after_erasure(client)
        return PRUNE_ROWS in map(len, (old, labelled, with_text))

    def cached(self, key: str) -> bytes | None:
        with self._connected() as client:
            return client.get(f"comeagain:cache:{key}")

    def cache(self, key: str, value: bytes) -> None:
        with self._connected() as client:
            client.set(f"comeagain:cache:{key}", value, ex=CACHE_SECONDS)


def _left_to_reviewers(record: Record, erasure: Erasure) -> list[Any]:
    """Returns the `ERASE` arguments that keep a record's scores and reviewer labels.

    They move to an owner that no API key has, so that the client no longer finds them.
    """
    reviews = [encode(structs.replace(label, comment=None)) for label in record.labels if label.reviewer]
    if not reviews:
        return []
    owner = f"erased:{record.owner}"
    left = structs.replace(
        record.with_labels(()).without_text(), owner=owner, request_id=None, erased=erasure
    )
    return [key_of(owner, record.id), record.time, encode(left), origin_of(record), len(reviews), *reviews]
