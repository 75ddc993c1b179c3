"""What the store needs from a database, and the rows and queries that pass between them."""

import hashlib
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple, Protocol, Self

from msgspec import Struct, structs

from ...engine.errors import ComeAgainError
from ...engine.record import Erasure, Label, Record, encode
from ...engine.text import encodable
from ...runtime.errors import ApiError

FORMAT_VERSION = 3
DAY = 24 * 3600
MAX_PAGE = 200
RATE_MINUTES = 24 * 60
CACHE_SECONDS = 3600
MAX_LABELS = 100
"""The most labels that one key can give one record."""
MAX_METADATA = 16
"""The most `metadata` pairs of a request that reports can group by. This is also OpenAI's limit."""
MAX_GROUPS = 50
LEASE_SECONDS = 30 * 60
PAGE_BYTES = 16 * 1024 * 1024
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


class Words(NamedTuple):
    """A record's searchable text, split by who may see it."""

    asked: str
    answered: str
    withheld: str


class RecordRow(Struct, gc=False):
    """A record ready to be written: the columns that queries read, and the encoded record in `body`.

    The labels are kept apart from `body`.
    """

    id: str
    owner: str
    team: str
    model: str
    requested: str
    time: float
    score: float | None
    flagged: bool | None
    blocked: bool
    """True if the answer was blocked, or would have been in shadow mode."""
    unchecked: bool
    has_text: bool
    hallucinated: bool | None
    sampled: bool
    draw: int
    """A random sort key. The records with the lowest values are a uniform sample, even as more are added."""
    body: bytes
    words: Words | None
    labels: Sequence[Label] = ()
    is_pending: bool = False
    """True for a placeholder whose verdict is still to come."""
    was_pending: bool = False
    """True if a placeholder with the same id, owner and time may be stored. This row inherits its labels."""
    response_id: str | None = None
    """The id that the client knows, if the row had to be renamed."""
    metadata: dict[str, str] = {}

    @classmethod
    def of(cls, record: Record) -> Self:
        verdict, has_text = record.verdict, record.has_text
        return cls(
            plain(record.id),
            record.owner,
            record.team,
            plain(record.model),
            plain(record.requested),
            record.time,
            verdict.score,
            verdict.flagged,
            verdict.released is not None or verdict.would == "block",
            bool(verdict.unchecked),
            has_text,
            record.hallucinated,
            record.sampled,
            random.getrandbits(31),
            encode(record.with_labels(()) if record.labels else record),
            _words(record) if has_text else None,
            record.labels,
            record.unfinished == "pending",
            metadata=metadata_of(record),
        )

    @property
    def size(self) -> int:
        """The approximate memory that the row takes, in bytes."""
        return 500 + len(self.body) + (sum(map(len, self.words)) if self.words else 0)

    def renamed(self) -> Self:
        """Returns the row under a new id, for when its id is taken. A retried write gets the same new id."""
        return structs.replace(self, id=self.id + twin_suffix(self.owner, self.time), response_id=self.id)


def twin_suffix(owner: str, time: float) -> str:
    """Returns the suffix that tells a record apart from others with the same response id."""
    return "~" + _digest(f"{owner} {time!r}")


def given_id(record: Record) -> str:
    """Returns the id that the client received, without the suffix that `RecordRow.renamed` may have added."""
    return plain(record.id.removesuffix(twin_suffix(record.owner, record.time)))


def metadata_of(record: Record) -> dict[str, str]:
    return {plain(name): plain(value) for name, value in islice(record.metadata.items(), MAX_METADATA)}


def _words(record: Record) -> Words:
    asked = (record.prompt, record.id, record.request_id, record.user, *record.metadata.values())
    answer = folded(record.answer, *(f"{call.name} {call.arguments}" for call in record.calls))
    answered, withheld = (answer, "") if record.verdict.released is None else ("", answer)
    return Words(folded(*asked), answered, withheld)


def folded(*texts: str | None) -> str:
    """Joins and normalises texts for search. NUL and lone surrogates go, since PostgreSQL rejects them."""
    text = unicodedata.normalize("NFKC", " ".join(filter(None, texts)))
    return encodable(text.casefold().replace("\0", " "))


def plain(name: str) -> str:
    """Returns a name that is safe to store, shortening and hashing a long or unprintable one.

    Clients and backends choose ids and model names, and an odd one must not fail a whole batch.
    """
    return name if len(name) <= 256 and name.isprintable() else f"{ascii(name[:20])[1:-1]}~{_digest(name)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]


def tally(rows: Iterable[RecordRow]) -> Counter[tuple[int, str, str, str, str, str]]:
    """Counts by minute since the epoch, owner, team, model, requested model and outcome."""
    names = {True: "flagged", False: "clear", None: "unscored"}
    return Counter(
        (int(row.time // 60), row.owner, row.team, row.model, row.requested, names[row.flagged])
        for row in rows
    )


def seconds(moment: datetime | None) -> float | None:
    """Converts a time to seconds since the epoch. A time without a zone is UTC."""
    return moment and moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


Route = tuple[str, str]
"""A record's `model` and `requested`, which together choose its policy."""


class Query(Struct, frozen=True, kw_only=True):
    """A filter on records. A field that is None sets no condition."""

    owners: tuple[str, ...] | None = None
    routes: tuple[Route, ...] | None = None
    model: str | None = None
    team: str | None = None
    since: float | None = None
    until: float | None = None
    flagged: bool | None = None
    blocked: bool | None = None
    unchecked: bool | None = None
    has_text: bool | None = None
    labelled: bool | None = None
    hallucinated: bool | None = None
    sampled: bool | None = None
    text: str | None = None
    answers_of: tuple[Route, ...] | None = None
    """Limits a client's search to its questions, and to delivered answers on these routes.

    None searches all text.
    """

    @property
    def truths(self) -> dict[str, bool]:
        """The conditions on a row's boolean fields."""
        names = "flagged", "blocked", "unchecked", "has_text", "hallucinated", "sampled"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def terms(self) -> list[str]:
        """The search terms, which must all occur. Quotation marks keep a phrase together."""
        return [phrase or word for phrase, word in re.findall(r'"([^"]+)"|(\S+)', folded(self.text))]

    def admits(self, row: RecordRow) -> bool:
        """Whether a row meets every condition but the search, for a database that cannot filter."""
        return (
            (self.owners is None or row.owner in self.owners)
            and (self.routes is None or (row.model, row.requested) in self.routes)
            and (self.model is None or plain(self.model) == row.model)
            and self.team in (None, row.team)
            and (self.since is None or row.time >= self.since)
            and (self.until is None or row.time < self.until)
            and self.labelled in (None, row.hallucinated is not None)
            and all(getattr(row, name) is value for name, value in self.truths.items())
        )

    def finds(self, record: Record) -> bool:
        """Whether a record meets the search."""
        if not (terms := self.terms):
            return True
        words = _words(record) if record.has_text else Words("", "", "")
        if self.answers_of is None:
            places = ["\0".join(words), *(folded(label.comment) for label in record.labels)]
        elif (plain(record.model), plain(record.requested)) in self.answers_of:
            places = [f"{words.asked}\0{words.answered}"]
        else:
            places = [words.asked]
        return any(all(term in place for term in terms) for place in places)


class Page(NamedTuple):
    records: list[Record]
    has_more: bool


class LabelledRecord(NamedTuple):
    """The fields of a labelled record that error counts need."""

    score: float | None
    flagged: bool | None
    hallucinated: bool
    blocked: bool
    unchecked: bool
    origin: tuple[str, str, str]
    """The record's team, model and requested model."""


class Totals(NamedTuple):
    """Counts of records. `right` and `wrong` use each record's effective label."""

    answers: int = 0
    flagged: int = 0
    clear: int = 0
    blocked: int = 0
    unchecked: int = 0
    right: int = 0
    wrong: int = 0


def summed(parts: Iterable[Totals]) -> Totals:
    return Totals(*map(sum, zip(*parts, strict=True)))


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
