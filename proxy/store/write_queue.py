"""The records that wait in a worker's memory, and the thread that writes them in batches."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from msgspec import structs

from ...engine.record import Record, encode
from .database import Database, RowRefused
from .failures import Failures
from .rows import RecordRow, plain
from .spool import Spool

BATCH_SECONDS = 0.1
"""The pause after each batch. A record that arrives after the pause is written at once."""
RETRY_SECONDS = 0.5
"""The pause after a failed batch, and between searches for the records of killed workers.

It is shorter than another worker's look-up waits for a record.
"""
ANNOUNCE_SECONDS = 0.3
"""A pending record is written only if its verdict takes longer than this. Faster ones need one write."""
MAX_QUEUE_BYTES = 64 * 1024 * 1024
BATCH_ROWS = 1000

log = logging.getLogger("comeagain")


class WriteQueue:
    """Buffers records, and writes them in batches on its own thread.

    That thread never waits for the event loop, so a saturated worker writes as promptly as an idle one.
    Each record is also in the spool until it is written. There it has no text, since an erasure could not
    reach another machine's files.
    """

    def __init__(self, database: Database, spool: Path | None, keeps_text: bool, failures: Failures) -> None:
        self._database = database
        self._keeps_text = keeps_text
        self._failures = failures
        self._spool = Spool(spool, failures)
        self._rows: deque[RecordRow] = deque()
        self._rows_by_id: dict[str, list[RecordRow]] = {}
        self._bytes = 0
        self._unannounced: dict[tuple[str, str, float], tuple[float, RecordRow]] = {}
        """The pending rows that are not queued yet, oldest first, each with the time at which it is due."""
        self._lock = threading.Lock()
        """Guards the five fields above. It is never held during a database call."""
        self._writing = threading.Lock()
        self._added = threading.Event()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="store writer", daemon=True)

    def __len__(self) -> int:
        return len(self._rows)

    def start(self) -> None:
        self._spool.open()
        self._thread.start()

    def close(self, seconds: float) -> None:
        """Blocks for up to `seconds`, while the last records are written. Any others stay in the spool."""
        self._closed.set()
        self._added.set()
        if self._thread.is_alive():
            self._thread.join(seconds)
        with self._lock:
            left, is_spooled = len(self) + len(self._unannounced), self._spool.is_open
            self._spool.close(keep=left > 0)
        if left and is_spooled:
            log.warning("%d verdicts are left for the next worker on %s.", left, self._database.description)
        elif left:
            log.warning("%d verdicts could not be written to %s.", left, self._database.description)
            for _ in range(left):
                self._failures.count("write")

    def add(self, record: Record, was_pending: bool) -> None:
        """Queues a record. A finished one replaces the pending one with the same id, owner and time."""
        try:
            bare = record.without_text()
            row = RecordRow.of(record if self._keeps_text and record.unfinished != "pending" else bare)
            spooled = encode(bare) if row.has_text else row.body
        except (TypeError, ValueError, OverflowError) as error:
            self._failures.report("write", f"A verdict could not be stored: {error}")
            return
        key = row.id, row.owner, row.time
        with self._lock:
            if self._bytes + row.size > MAX_QUEUE_BYTES:
                if not row.is_pending:
                    self._failures.report("write", "Verdicts are being dropped: too many wait for the store.")
                return
            self._spool.append(spooled)
            if row.is_pending:
                self._unannounced[key] = time.monotonic() + ANNOUNCE_SECONDS, row
                return
            row.was_pending = was_pending and self._unannounced.pop(key, None) is None
            self._enqueue(row)
        if not self._added.is_set():
            self._added.set()

    def find(self, owners: tuple[str, ...] | None, response_id: str) -> RecordRow | None:
        with self._lock:
            rows = self._rows_by_id.get(plain(response_id), ())
            return next((row for row in rows if owners is None or row.owner in owners), None)

    def write(self) -> bool:
        """Writes the records queued so far, and blocks. Returns False if the database failed."""
        with self._writing:
            with self._lock:
                left = len(self)
                self._spool.seal(row.body for _, row in self._unannounced.values())
            while left > 0:
                with self._lock:
                    batch = list(islice(self._rows, BATCH_ROWS))
                if not self._write(batch):
                    return False
                self._remove(batch)
                left -= len(batch)
            with self._lock:
                self._spool.drop_sealed()
        return True

    def _write(self, batch: Sequence[RecordRow]) -> bool:
        try:
            self._database.write(batch)
        except RowRefused as error:
            # Halve the batch to isolate the refused row, so that it does not hold up the others.
            if half := len(batch) // 2:
                return self._write(batch[:half]) and self._write(batch[half:])
            self._failures.report_error("write", error)
        except Exception as error:
            self._failures.report_error("retry", error)
            return False
        return True

    def _enqueue(self, row: RecordRow) -> None:
        self._rows.append(row)
        self._rows_by_id.setdefault(row.id, []).append(row)
        self._bytes += row.size

    def _remove(self, batch: list[RecordRow]) -> None:
        """Drops a written batch. Rows stay queued until then, so a look-up finds them here or on disk."""
        with self._lock:
            for row in batch:
                self._bytes -= self._rows.popleft().size
                if len(namesakes := self._rows_by_id.pop(row.id)) > 1:
                    self._rows_by_id[row.id] = namesakes[1:]

    def _announce(self, now: float) -> None:
        """Queues each pending row that is due."""
        with self._lock:
            for key, (due, row) in list(self._unannounced.items()):
                if due <= now:
                    del self._unannounced[key]
                    self._enqueue(row)

    def _recover(self) -> None:
        """Writes the records that dead workers left. The database skips those that it has or has erased."""
        for records in self._spool.orphans():
            rows = (structs.replace(RecordRow.of(record), was_pending=True) for record in records)
            while batch := list(islice(rows, BATCH_ROWS)):
                if not self._write(batch):
                    return

    def _keep_writing(self) -> None:
        next_recovery = 0.0
        while not self._closed.is_set():
            self._added.clear()
            if time.monotonic() >= next_recovery:
                self._recover()
                next_recovery = time.monotonic() + RETRY_SECONDS
            self._announce(time.monotonic())
            if not self._rows:
                self._added.wait(BATCH_SECONDS)
            elif self.write():
                self._closed.wait(BATCH_SECONDS)
            else:
                self._closed.wait(RETRY_SECONDS)
        self._announce(time.monotonic() + ANNOUNCE_SECONDS)
        self.write()
