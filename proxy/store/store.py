"""The proxy's async interface to the store. Database calls run on threads, and writes go in batches."""

import asyncio
import hmac
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...engine.record import Erasure, Label, Record
from ...engine.stages import SharedCache
from ...engine.verdict import Verdict
from .bodies import read_body
from .database import ANY_OWNER, Database, StoreUnavailable, Undo
from .failures import Failures, Operation
from .rows import RecordRow
from .threads import Result, TimeLimit
from .write_queue import WriteQueue

PRUNE_SECONDS = 5.0
POLL_SECONDS = 0.05
SETTLE_SECONDS = 1.0
"""How long a look-up waits for another worker's batch."""
FEEDBACK_SETTLE_SECONDS = 3.0
"""How long feedback waits for another worker's batch. A client that gets a 404 will not retry."""
VERDICT_SECONDS = 3.0
"""How long a look-up waits for the verdict of a pending record."""
REPLY_SECONDS = 4.0
"""How long the database may take over a look-up, feedback or an erasure."""
QUERY_SECONDS = 30.0
BRIEF_SECONDS = 0.25
NONCE_BYTES = 12

Owners = str | tuple[str, ...] | None
"""Whose records to search. None means all owners. In a tuple, the first is the owner of new records."""


class Store:
    """Stores and finds verdict records.

    Edits, pruning, look-ups and queries each have their own threads, so a lock or a slow search delays only
    its own kind of call.
    """

    def __init__(
        self, database: Database, spool: Path | None, keep_text: bool, on_error: Callable[[Operation], None]
    ) -> None:
        """`spool` is the folder that keeps unwritten records safe from a kill."""
        self.database = database
        self.keeps_text = keep_text
        self.description = f"{database.description}, {'with' if keep_text else 'without'} text"
        self.on_erase: Callable[[str, str], None] = lambda owner, response_id: None
        """Called after each erasure on this worker, so that other copies of the response can be dropped."""
        self._failures = Failures(database.description, on_error)
        self._queue = WriteQueue(database, spool, keep_text, self._failures)
        self._editor = ThreadPoolExecutor(1, "store editor")
        self._pruner = ThreadPoolExecutor(1, "store pruner")
        self._finders = ThreadPoolExecutor(4, "store finder")
        self._readers = ThreadPoolExecutor(3, "store reader")
        self._pruning: asyncio.Task[None] | None = None
        self.cache: SharedCache | None = SealedCache(database, self._briefly) if database.is_shared else None

    async def start(self) -> None:
        try:
            await _on(self._editor, self.database.open)
        except StoreUnavailable as error:
            self._failures.report_error("read", error)
        self._queue.start()
        self._pruning = asyncio.create_task(self._keep_pruning())

    async def probe(self) -> None:
        """Raise if the store cannot be opened. Unlike `start`, this changes nothing."""
        await asyncio.to_thread(self.database.probe)

    async def close(self) -> None:
        if self._pruning:
            self._pruning.cancel()
        await asyncio.to_thread(self._queue.close, 2 * REPLY_SECONDS)
        for threads in (self._editor, self._pruner, self._finders, self._readers):
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    asyncio.to_thread(threads.shutdown, cancel_futures=True), REPLY_SECONDS
                )
        self.database.close()

    def add(self, record: Record, was_pending: bool = True) -> None:
        """Queues a record without waiting or raising. If the database is down, a bounded backlog is kept.

        Add a pending record before its id is given out, so that any worker can label or erase it even if this
        one is killed. The finished record replaces it, and must have the same id, owner and time.
        A record that is finished by then needs no pending one, and `was_pending=False` saves looking for it.
        """
        self._queue.add(record, was_pending)

    async def flush(self) -> bool:
        """Writes the queued records, and returns whether that succeeded."""
        return not self._queue or await _on(self._editor, self._queue.write)

    async def get(self, owners: Owners, response_id: str, wait_for_verdict: bool = False) -> Record | None:
        """Returns the earliest record with this id, or None. Raises `StoreUnavailable`."""
        deadline = time.monotonic() + (VERDICT_SECONDS if wait_for_verdict else 0)
        while True:
            with self._within(REPLY_SECONDS, "read") as limit:
                record = await self._find(owners, response_id, limit, SETTLE_SECONDS)
            if record is None or record.unfinished != "pending" or time.monotonic() >= deadline:
                return record
            await asyncio.sleep(2 * POLL_SECONDS)

    async def holds(self, owner: str, response_id: str) -> bool:
        """Whether the id is taken. It does not wait for other workers, and is False if the database fails."""
        if self._queue.find((owner,), response_id):
            return True
        return await self._briefly(self.database.find, (owner,), response_id, operation="read") is not None

    async def has_erased(self, owner: str, response_id: str) -> bool:
        """Whether any worker or replica has erased this id. Raises `StoreUnavailable`."""
        with self._within(REPLY_SECONDS, "read") as limit:
            return await limit.run(self._finders, self.database.erased_at, owner, response_id) is not None

    async def label(self, owners: Owners, response_id: str, label: Label) -> Record | None:
        """Durably adds a label. Returns the record with all its labels, or None if it is not found."""
        with self._within(REPLY_SECONDS, "feedback") as limit:
            record = await self._find(owners, response_id, limit, FEEDBACK_SETTLE_SECONDS)
            if record is None:
                return None
            labels = await limit.run(self._editor, self._write_label, record, label)
            return None if labels is None else record.with_labels(labels)

    def _write_label(self, record: Record, label: Label) -> list[Label] | None:
        """Writes a label, after writing the record if it is still queued. It blocks."""
        is_written = not self._queue.find((record.owner,), record.id) or self._queue.write()
        labels = self.database.label(record, label)
        if labels is None and not is_written:
            raise StoreUnavailable(f"The store at {self.database.description} cannot be written.")
        return labels

    async def unlabel(self, owners: Owners, response_id: str, undo: Undo) -> Record | None:
        """Removes a label. Returns the record with its remaining labels, or None if it is not found."""
        with self._within(REPLY_SECONDS, "feedback") as limit:
            record = await self._find(owners, response_id, limit, SETTLE_SECONDS)
            if record is None:
                return None
            labels = await limit.run(self._editor, self.database.unlabel, record, undo)
            return None if labels is None else record.with_labels(labels)

    async def erase(
        self, owners: Owners, response_id: str, by: str | None = None, keep_reviews: bool = False
    ) -> Record | None:
        """Erases a record and returns it as it was, or None if it was not found.

        With `keep_reviews`, reviewers keep their labels and see who erased it. An unknown id also gets
        a tombstone, since the record may still be in another worker's queue.
        """
        with self._within(REPLY_SECONDS, "erase") as limit:
            record = await self._find(owners, response_id, limit, SETTLE_SECONDS)
            erasure = Erasure(by, time.time())
            erased = record or _unwritten(owners, response_id, erasure.time)
            await limit.run(self._editor, self.database.erase, erased, erasure, keep_reviews)
            # With no owner to go by, the database cannot erase a record that was written since the search.
            if erased.owner == ANY_OWNER and (
                record := await limit.run(self._finders, self.database.find, None, response_id)
            ):
                await limit.run(self._editor, self.database.erase, record, erasure, keep_reviews)
            self.on_erase((record or erased).owner, response_id)
            return record

    async def query(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs a database query on a thread, after briefly trying to write this worker's queued records."""
        if self._queue:
            with suppress(TimeoutError):
                await TimeLimit(BRIEF_SECONDS).run(self._editor, self._queue.write)
        with self._within(QUERY_SECONDS, "read") as limit:
            return await limit.run(self._readers, function, *arguments)

    async def _find(
        self, owners: Owners, response_id: str, limit: TimeLimit, seconds: float
    ) -> Record | None:
        """Keeps looking for `seconds`, since the record may be in another worker's queue."""
        deadline = time.monotonic() + seconds
        while True:
            is_last_try = time.monotonic() > deadline
            found = await limit.run(self._finders, self._look_up, _as_tuple(owners), response_id)
            if found or is_last_try:
                return found
            await asyncio.sleep(POLL_SECONDS)

    def _look_up(self, owners: tuple[str, ...] | None, response_id: str) -> Record | None:
        """Finds a record, and blocks.

        The queue is read first, so that a record being written is not missed.
        """
        waiting = self._queue.find(owners, response_id)
        try:
            if found := self.database.find(owners, response_id):
                return found
            if waiting is None or self._is_erased(waiting):
                return None
        except StoreUnavailable as error:
            # A record that was pending may have been erased through another worker.
            if waiting is None or waiting.was_pending:
                raise
            self._failures.report_error("read", error)
        return read_body(waiting.body, waiting.id, waiting.owner, waiting.time)

    def _is_erased(self, row: RecordRow) -> bool:
        erased_at = self.database.erased_at(row.owner, row.id)
        return erased_at is not None and row.time <= erased_at

    @contextmanager
    def _within(self, seconds: float, operation: Operation) -> Iterator[TimeLimit]:
        """Gives an operation its time limit, and reports it if it fails."""
        try:
            yield TimeLimit(seconds)
        except StoreUnavailable as error:
            self._failures.report_error(operation, error)
            raise
        except TimeoutError:
            message = f"The store at {self.database.description} did not answer in {seconds:g} s."
            self._failures.report(operation, message)
            raise StoreUnavailable(message) from None

    async def _keep_pruning(self) -> None:
        while True:
            has_more = False
            try:
                has_more = await _on(self._pruner, self.database.prune, time.time())
            except Exception as error:
                self._failures.report_error("prune", error)
            # Pause even when there is more to prune, so that other writers can take the lock.
            await asyncio.sleep(POLL_SECONDS if has_more else PRUNE_SECONDS)

    async def _briefly(
        self, function: Callable[..., Result], *arguments: Any, operation: Operation = "cache"
    ) -> Result | None:
        """Runs a database call with a short deadline.

        A failure or timeout returns None, like a cache miss.
        """
        try:
            return await TimeLimit(BRIEF_SECONDS).run(self._finders, function, *arguments)
        except StoreUnavailable as error:
            self._failures.report_error(operation, error)
        except TimeoutError:
            pass
        return None


async def _on(threads: Executor, function: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)


def _as_tuple(owners: Owners) -> tuple[str, ...] | None:
    return (owners,) if isinstance(owners, str) else owners


def _unwritten(owners: Owners, response_id: str, when: float) -> Record:
    """Returns a placeholder for erasing a record that may be in another worker's queue."""
    owner, *_ = _as_tuple(owners) or (ANY_OWNER,)
    return Record(response_id, owner, "", when, Verdict(threshold=1, detector=""))


class SealedCache:
    """An encrypted cache in the store, where replicas share rewritten prompts and gateway requests.

    Each value is encrypted with a secret derived from its cache key, which is not stored. To read a rewritten
    prompt, one must already know the question.
    """

    def __init__(self, database: Database, call: Callable[..., Awaitable[Any]]) -> None:
        # Only the extras for shared stores bring this library.
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._database, self._call, self._cipher, self._invalid = database, call, AESGCM, InvalidTag

    async def get(self, key: str) -> bytes | None:
        entry = await self._call(self._database.cached, _derive(key, b"name").hex()) or b""
        try:
            return self._cipher(_derive(key, b"secret")).decrypt(
                entry[:NONCE_BYTES], entry[NONCE_BYTES:], None
            )
        except (self._invalid, ValueError):
            return None

    async def put(self, key: str, value: bytes) -> None:
        nonce = os.urandom(NONCE_BYTES)
        sealed = self._cipher(_derive(key, b"secret")).encrypt(nonce, value, None)
        await self._call(self._database.cache, _derive(key, b"name").hex(), nonce + sealed)


def _derive(key: str, purpose: bytes) -> bytes:
    return hmac.digest(key.encode(), purpose, "sha256")
