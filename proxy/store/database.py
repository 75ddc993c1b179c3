"""What the store needs from a database: the interface, and the limits and errors that all of them share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct, structs

from ...engine.errors import ComeAgainError
from ...engine.record import Erasure, Label, Record
from ...runtime.errors import ApiError
from .queries import LabelledRecord, Page, Query, Totals
from .rows import RecordRow

FORMAT_VERSION = 3
DAY = 24 * 3600
RATE_MINUTES = 24 * 60
CACHE_SECONDS = 3600
MAX_LABELS = 100
"""The most labels that one key can give one record."""
LEASE_SECONDS = 30 * 60
PENDING_SECONDS = 3600
"""After this long, a pending record's worker is presumed dead, and the record becomes `interrupted`."""
ANY_OWNER = "*"
"""The owner of a tombstone that covers all owners, for a reviewer's erasure of an unwritten record."""
PRUNE_ROWS = 1000
"""The most rows pruned in one step, so that pruning does not hold up verdicts or feedback."""


class StoreUnavailable(ComeAgainError):
    """A store failure that may be temporary, such as a full disk or a server that is down."""


class RowRefused(StoreUnavailable):
    """The database cannot hold a value of some row, so trying that row again would not help."""


def is_new(label: Label, history: Sequence[Label]) -> bool:
    """Returns False if the label repeats the last one, as in a retry. Raises if its key gave too many."""
    if history and structs.replace(history[-1], time=label.time) == label:
        return False
    if sum(earlier.by == label.by for earlier in history) >= MAX_LABELS:
        raise ApiError(400, f"This key has given this record {MAX_LABELS} labels.", code="too_many_labels")
    return True


class Undo(NamedTuple):
    """Which label to take back: one of this key's, and its latest unless `time` names another."""

    by: str | None
    reviewer: bool
    time: float | None = None

    def position_in(self, history: Sequence[Label]) -> int:
        for position, label in reversed(list(enumerate(history))):
            if (label.by, label.reviewer) == (self.by, self.reviewer) and self.time in (None, label.time):
                return position
        raise ApiError(404, "This key has given this record no such label.", code="label_not_found")


class Lease(NamedTuple):
    """Reserves sampled records for one reader, so that other readers in the same pool get different ones."""

    pool: str
    holder: str


def check_version(found: int | str, where: str) -> None:
    if str(found) not in ("1", "2", str(FORMAT_VERSION)):
        raise ComeAgainError(
            f"The store at {where} has format {found}, and this version of Come Again reads "
            f"formats up to {FORMAT_VERSION}. Upgrade, or give another --store."
        )


class Retention(Struct, frozen=True):
    """How long, and how many, records are kept."""

    seconds: float = 30 * DAY
    """How long an unlabelled record is kept, and the text of any record."""
    labelled_seconds: float | None = None
    max_records: int = 1_000_000
    """The most records to keep. Labelled ones are exempt, so that traffic never pushes feedback out."""


class Database(Protocol):
    """The interface of SQLite, PostgreSQL and Redis stores.

    Every call blocks, may come from any thread, and may raise `StoreUnavailable`.
    """

    description: str
    is_shared: bool
    """True if replicas share the database, so that it can also hold their cache."""

    def open(self, read_only: bool = False) -> None:
        """Opens the database. Unless `read_only`, this creates it or upgrades it to the current format."""
        ...

    def probe(self) -> None:
        """Raises if the database cannot be opened. It changes nothing."""
        ...

    def close(self) -> None: ...

    def write(self, rows: Sequence[RecordRow]) -> None:
        """Writes a batch of rows.

        Only a placeholder without a verdict is ever replaced, and a row whose id is taken is `renamed`. A row
        is skipped if it is already stored, or if its id was erased after the client received it.
        """
        ...

    def find(self, owners: tuple[str, ...] | None, response_id: str) -> Record | None:
        """Returns the earliest of these owners' records with this id. `None` searches all owners."""
        ...

    def erased_at(self, owner: str, response_id: str) -> float | None:
        """Returns when this id was last erased, for this owner or for `ANY_OWNER`, or None."""
        ...

    def label(self, record: Record, label: Label) -> list[Label] | None:
        """Durably adds a label and returns all the record's labels, or None if the record is gone."""
        ...

    def unlabel(self, record: Record, undo: Undo) -> list[Label] | None:
        """Deletes a label and its comment. Returns the remaining labels, or None if the record is gone."""
        ...

    def erase(self, record: Record, erasure: Erasure, keep_reviews: bool) -> None:
        """Erases every answer that the record's owner got under its id, even one that is not written yet.

        With `keep_reviews`, a record that a reviewer labelled leaves its scores and those labels behind.
        """
        ...

    def page(self, query: Query, limit: int, after: Record | None = None) -> Page:
        """Returns a page of matching records, newest first, starting after the record `after`."""
        ...

    def sample(self, query: Query, limit: int, lease: Lease | None = None) -> Page:
        """Returns matching records in random order.

        With a `lease`, the holder's records come first, then unleased ones, which are leased to the holder.
        """
        ...

    def scan(self, query: Query) -> Iterator[Record]:
        """Yields every matching record, newest first, in bounded memory."""
        ...

    def labels(self, query: Query) -> list[LabelledRecord]: ...

    def totals(self, query: Query, by: str | None = None) -> dict[str | None, Totals]:
        """Counts records by `model`, `team` or `metadata.KEY`, keeping the largest groups, largest first.

        Without `by`, the total is under the key None.
        """
        ...

    def counts(self, query: Query, first_minute: int) -> list[tuple[int, str, str, str, int]]:
        """Returns (minute, model, requested, outcome, count) for the query's owners, team and model."""
        ...

    def origins(self, owners: tuple[str, ...] | None) -> list[tuple[str, str, str]]:
        """Returns each distinct (team, model, requested) among these owners' records."""
        ...

    def prune(self, now: float) -> bool:
        """Deletes one batch of expired data, and returns whether more may be left."""
        ...

    def cached(self, key: str) -> bytes | None: ...

    def cache(self, key: str, value: bytes) -> None: ...
