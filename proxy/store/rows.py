"""A record as the row that a database holds: its columns, its searchable words and its encoded body."""

import hashlib
import random
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple, Self

from msgspec import Struct, structs

from ...engine.record import Label, Record, encode
from ...engine.text import encodable

MAX_METADATA = 16
"""The most `metadata` pairs of a request that reports can group by. This is also OpenAI's limit."""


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
            words_of(record) if has_text else None,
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


def words_of(record: Record) -> Words:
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
