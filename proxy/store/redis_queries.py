"""The queries behind review, results and export, on Redis.

Redis cannot filter, so a query reads the facts of each record in its period, newest first, and filters here.
"""

import heapq
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from hashlib import sha256
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from ...engine.record import Record
from . import redis_upgrade
from .database import LEASE_SECONDS, Lease
from .queries import MAX_GROUPS, MAX_PAGE, PAGE_BYTES, LabelledRecord, Page, Query, Totals, summed
from .redis_keys import (
    INDEXES,
    LABELLED,
    LEASE,
    ORIGINS,
    OWNED,
    OWNERS,
    RECORD,
    UNLABELLED,
    counts_hash,
    key_of,
    newest_entries,
    record_from,
    row_from,
)
from .rows import RecordRow, plain, twin_suffix

_BODIES = 25
"""How many records are fetched at once. A large reply would make a full server evict other records."""


class _Match(NamedTuple):
    key: bytes
    row: RecordRow
    lease: bytes | None
    """The lease's expiry time and holder, separated by a space."""


class RedisQueries(ABC):
    @abstractmethod
    def _connected(self) -> AbstractContextManager[Any]: ...

    @contextmanager
    def _batch(self) -> Iterator[Any]:
        """Yields a pipeline with no transaction, since a full server refuses even reads inside MULTI."""
        with self._connected() as client, client.pipeline(transaction=False) as batch:
            yield batch

    def _run(self, script: str, *arguments: Any) -> Any:
        with self._connected() as client:
            return client.eval(script, len(INDEXES), *INDEXES, *arguments)

    def _fetch(self, keys: list[bytes]) -> list[Record]:
        """Reads the records at these keys, skipping any that expired or were evicted."""
        found = []
        with self._batch() as batch:
            for start in range(0, len(keys), _BODIES):
                for key in keys[start : start + _BODIES]:
                    batch.hgetall(RECORD + key)
                found += batch.execute()
        return [record_from(key, fields) for key, fields in zip(keys, found, strict=True) if fields]

    def _owners(self, owners: tuple[str, ...] | None) -> Iterable[str]:
        if owners is not None:
            return owners
        with self._connected() as client:
            return [owner.decode() for owner in client.smembers(OWNERS)]

    def find(self, owners: tuple[str, ...] | None, response_id: str) -> Record | None:
        everyone = self._owners(owners)
        found = self._fetch([key_of(owner, response_id) for owner in everyone])
        if not found and owners is None and "~" in response_id:
            # A name from `_told_apart`.
            namesakes = self._fetch([key_of(owner, response_id.rpartition("~")[0]) for owner in everyone])
            found = [each for each in namesakes if response_id.endswith(twin_suffix(each.owner, each.time))]
        return min(found, key=lambda record: record.time, default=None)

    def _told_apart(self, records: list[Record]) -> list[Record]:
        """Makes ids unique for a reviewer. If two owners share an id, the later record gets a suffix."""
        everyone = list(self._owners(None))
        with self._batch() as batch:
            for record in records:
                for owner in everyone:
                    batch.hget(RECORD + key_of(owner, record.id), "time")
            times = iter(batch.execute())
        for record in records:
            first = min((float(each) for each in islice(times, len(everyone)) if each), default=record.time)
            if first < record.time:
                record.id += twin_suffix(record.owner, record.time)
        return records

    def _entries(self, query: Query, newest: float | None) -> Iterator[tuple[bytes, float]]:
        """The keys and times in the narrowest indexes that hold every match."""
        indexes = [LABELLED, UNLABELLED] if query.owners is None else [OWNED + each for each in query.owners]
        if query.labelled or query.sampled or query.hallucinated is not None:
            indexes = [LABELLED]
        since = "-inf" if query.since is None else query.since
        until = min((bound for bound in (query.until, newest) if bound is not None), default="+inf")
        with self._connected() as client:
            sources = [chain.from_iterable(newest_entries(client, each, since, until)) for each in indexes]
            yield from heapq.merge(*sources, key=lambda entry: (entry[1], entry[0]), reverse=True)

    def _matches(self, query: Query, newest: float | None = None, pool: str = "") -> Iterator[_Match]:
        """Yields the matches, newest first.

        A body is read only for a text search, or if the record has labels or lacks `facts`.
        """
        entries = self._entries(query, newest)
        while step := list(islice(entries, MAX_PAGE)):
            with self._batch() as batch:
                for key, _ in step:
                    batch.hmget(RECORD + key, "facts", "labels", _lease_field(pool))
                fields = dict(zip(step, batch.execute(), strict=True))
            rows = {
                key: row_from(key, when, own[0])
                for (key, when), own in fields.items()
                if own[0] and not own[1]
            }
            unread = [
                key for key, _ in step if key not in rows or (query.terms and query.admits(rows.pop(key)))
            ]
            for record in self._fetch(unread):
                if record.unfinished != "pending" and query.finds(record):
                    rows[key_of(record.owner, record.id)] = RecordRow.of(record)
            for (key, _), own in fields.items():
                if key in rows and query.admits(rows[key]):
                    yield _Match(key, rows[key], own[2])

    def page(self, query: Query, limit: int, after: Record | None = None) -> Page:
        matches = self._matches(query, after and after.time)
        if after:
            last = after.time, key_of(after.owner, after.id)
            matches = (each for each in matches if (each.row.time, each.key) < last)
        keys = [each.key for each in islice(matches, limit + 1)]
        return self._page(query, keys[:limit], len(keys) > limit)

    def sample(self, query: Query, limit: int, lease: Lease | None = None) -> Page:
        now = time.time()

        def place(match: _Match) -> tuple[int, bytes]:
            """The sort key: the holder's records, then free ones, then others', each in random order."""
            expires, _, holder = (match.lease or b"0 ").decode().partition(" ")
            lot = 1 if lease is None or float(expires) <= now else 0 if holder == lease.holder else 2
            return lot, sha256(match.key + repr(match.row.time).encode()).digest()

        # Spare ones stand in for any that another reader takes in the same instant.
        best = heapq.nsmallest(
            limit + MAX_PAGE, self._matches(query, pool=lease.pool if lease else ""), place
        )
        keys = [match.key for match in best if place(match)[0] < 2]
        has_more = len(keys) > limit
        if lease:
            keys = self._run(
                LEASE, _lease_field(lease.pool), lease.holder, now, now + LEASE_SECONDS, limit, *keys
            )
        return self._page(query, keys[:limit], has_more)

    def _page(self, query: Query, keys: list[bytes], has_more: bool) -> Page:
        """Reads the records at these keys, ending the page early once it reaches `PAGE_BYTES`."""
        with self._batch() as batch:
            for key in keys:
                batch.hstrlen(RECORD + key, "body")
            sizes = batch.execute()
        taken, room = [], PAGE_BYTES
        for key, size in zip(keys, sizes, strict=True):
            if room > 0:
                taken.append(key)
                room -= size
        records = self._fetch(taken)
        records = self._told_apart(records) if query.owners is None else records
        return Page(records, has_more or len(taken) < len(keys))

    def scan(self, query: Query) -> Iterator[Record]:
        """Yields every match, including records of an older format that no proxy has upgraded yet."""

        def current() -> Iterator[Record]:
            matches = self._matches(query)
            while keys := [each.key for each in islice(matches, MAX_PAGE)]:
                yield from self._fetch(keys)

        with self._connected() as client:
            old = (each for each in redis_upgrade.old_records(client) if query.admits(RecordRow.of(each)))
            yield from heapq.merge(current(), filter(query.finds, old), key=lambda record: -record.time)

    def labels(self, query: Query) -> list[LabelledRecord]:
        rows = (match.row for match in self._matches(structs.replace(query, labelled=True)))
        return [
            LabelledRecord(
                row.score,
                row.flagged,
                bool(row.hallucinated),
                row.blocked,
                row.unchecked,
                (row.team, row.model, row.requested),
            )
            for row in rows
        ]

    def totals(self, query: Query, by: str | None = None) -> dict[str | None, Totals]:
        groups: dict[str | None, Totals] = {} if by else {None: Totals()}
        for _, row, _ in self._matches(query):
            name = _group_of(row, by)
            own = Totals(
                answers=1,
                flagged=row.flagged is True,
                clear=row.flagged is False,
                blocked=row.blocked,
                unchecked=row.unchecked,
                right=row.hallucinated is False,
                wrong=row.hallucinated is True,
            )
            groups[name] = summed([groups.get(name, Totals()), own])
        return dict(heapq.nlargest(MAX_GROUPS, groups.items(), key=lambda group: group[1].answers))

    def counts(self, query: Query, first_minute: int) -> list[tuple[int, str, str, str, int]]:
        owners = list(self._owners(query.owners))
        if query.team is not None:
            owners = [
                each for each in owners if any(team == query.team for team, _, _ in self.origins((each,)))
            ]
        with self._batch() as batch:
            for hour in range(first_minute // 60, int(time.time() // 3600) + 1):
                for owner in owners:
                    batch.hgetall(counts_hash(owner, hour))
            cells = [cell for hour in batch.execute() for cell in hour.items()]
        counts = []
        for name, count in cells:
            # Format 1 names no model.
            head, model, requested, *_ = *name.decode().split("\n"), "", ""
            minute, outcome = head.split()
            if int(minute) >= first_minute and query.model in (None, model):
                counts.append((int(minute), model, requested, outcome, int(count)))
        return counts

    def origins(self, owners: tuple[str, ...] | None) -> list[tuple[str, str, str]]:
        everyone = self._owners(owners)
        with self._batch() as batch:
            for owner in everyone:
                batch.zrange(ORIGINS + owner, 0, -1)
            found = set(chain(*batch.execute()))
        return [msgspec.msgpack.decode(origin, type=tuple[str, str, str]) for origin in found]


def _lease_field(pool: str) -> str:
    return f"lease:{pool}"


def _group_of(row: RecordRow, by: str | None) -> str | None:
    if by in ("model", "team"):
        return row.model if by == "model" else row.team
    return row.metadata.get(plain(by.removeprefix("metadata."))) if by else None
