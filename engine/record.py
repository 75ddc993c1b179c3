"""What is stored about one response, and its row in an exported file."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct, structs

from .calibration import Setup
from .errors import ComeAgainError
from .findings import Findings
from .old_records import findings_behind, with_reason_code
from .prompt import Passage, Prompt, ToolCall
from .verdict import Verdict


class Label(Struct, frozen=True):
    """One verdict on an answer that a user or a reviewer gave.

    Later labels are added, and never replace it.
    """

    hallucinated: bool
    by: str | None = None
    """The name of the key that gave it."""
    comment: str | None = None
    time: float | None = None
    """None if it was given before stores kept the time."""
    reviewer: bool = False
    sampled: bool = False
    """Whether it was given in the uniform random sample. Other labelled records are a biased selection."""


def counting(labels: Sequence[Label]) -> Label:
    """The label that counts: the latest of a reviewer, or else the latest."""
    return next((label for label in reversed(labels) if label.reviewer), labels[-1])


class Erasure(Struct, frozen=True):
    """Who had a record erased, and when."""

    by: str | None
    """The name of the key that asked for it."""
    time: float


class Record(Struct, omit_defaults=True):
    id: str
    owner: str
    """A digest of the client's API key, or `team:NAME` for a named key. Exports leave it out."""
    model: str
    time: float
    verdict: Verdict
    """The full verdict. `expose` says what a reader may see of it."""
    inputs: list[list[float]] = []
    """The detector's input rows, in records that format 1 wrote."""
    prompt: str | None = None
    """The user's latest message."""
    answer: str | None = None
    """The answer's text. If it was blocked, only a reviewer may read it."""
    hallucinated: bool | None = None
    """The value of the label that counts. `with_labels` sets it."""
    team: str = ""
    findings: Findings | None = None
    """The stages' findings, without any text."""
    setup: Setup | None = None
    conversation: Prompt | None = None
    passages: list[Passage] = []
    """What a search found."""
    calls: list[ToolCall] = []
    user: str | None = None
    metadata: dict[str, str] = {}
    request_id: str | None = None
    requested: str = ""
    """The model that the request named, if that is not `model`. A model's table may match either."""
    comment: str | None = None
    """The comment of the label that counts."""
    by: str | None = None
    """The author of the label that counts."""
    sampled: bool = False
    """One of its labels was given in the random sample."""
    labels: list[Label] = []
    """Oldest first."""
    unfinished: Literal["pending", "interrupted"] | None = None
    """The answer or its checks are still under way; or its stream broke off, and the verdict is on a part."""
    erased: Erasure | None = None
    """A client erased it. What is left is for reviewers: the scores, and their labels without comments."""

    def with_labels(self, labels: Sequence[Label]) -> Self:
        if not labels:
            return structs.replace(self, labels=[], hallucinated=None, comment=None, by=None, sampled=False)
        label = counting(labels)
        return structs.replace(
            self,
            labels=list(labels),
            hallucinated=label.hallucinated,
            comment=label.comment,
            by=label.by,
            sampled=any(each.sampled for each in labels),
        )

    def upgraded(self) -> Self:
        """Convert a record of format 1 or 2 to the current one.

        Both had a single label, and format 1 had no findings.
        """
        record = structs.replace(self, findings=self.findings or findings_behind(self.verdict, self.inputs))
        if self.labels or self.hallucinated is None:
            return record
        # A client can label only its own team's records.
        is_reviewers = self.by not in (None, self.team)
        return record.with_labels(
            [Label(self.hallucinated, self.by, self.comment, None, is_reviewers, self.sampled)]
        )

    @property
    def has_text(self) -> bool:
        return self.prompt is not None or self.answer is not None or self.conversation is not None

    def without_text(self) -> Self:
        return structs.replace(
            self,
            verdict=self.verdict.without_text(),
            prompt=None,
            answer=None,
            conversation=None,
            passages=[],
            calls=[],
            user=None,
            metadata={},
        )


_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Record)


def decode(body: bytes) -> Record:
    """Read a stored record of any format."""
    try:
        return _decoder.decode(body)
    except msgspec.ValidationError:
        return msgspec.convert(with_reason_code(msgspec.msgpack.decode(body)), Record)


def encode(value: object) -> bytes:
    """MessagePack, for a record or anything else that holds users' text."""
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:
        # Half an emoji is valid JSON but not valid UTF-8. One "?" in its place keeps the offsets right.
        mended = json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")
        return _encoder.encode(json.loads(mended))


_TEXTS = ("id", "team", "model", "prompt", "answer", "comment", "by", "user", "request_id", "requested")
_NESTED = (
    *("metadata", "conversation", "calls", "passages", "hallucination", "findings", "setup", "inputs"),
    *("labels", "erased"),
)
COLUMNS = (
    *("time", "created", *_TEXTS[:3], "flagged", "score", "hallucinated"),
    *(*_TEXTS[3:7], "sampled", *_TEXTS[7:], *_NESTED, "unfinished"),
)
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": None}
_NEEDS_QUOTE = re.compile(r"[\s']*[-=+@\uff0b\uff0d\uff1d\uff20]|'*(?:[\t\r]|\Z)")
"""Matches CSV cells that need a leading apostrophe.

These are formulas that a spreadsheet would run, the empty text (to tell it from null), and text that looks
like either after quoting.
"""


def to_row(record: Record) -> dict[str, Any]:
    """A record as JSON values under `COLUMNS`. `created`, `flagged` and `score` are copies, to sort by."""
    derived = {
        "time": datetime.fromtimestamp(record.time, UTC),
        "created": int(record.time),
        "flagged": record.verdict.flagged,
        "score": record.verdict.score,
        "hallucination": record.verdict,
    }
    cells = structs.asdict(record) | derived
    return msgspec.to_builtins({name: cells[name] for name in COLUMNS})


def to_cells(record: Record) -> list[str]:
    """The row as CSV holds it."""

    def cell(value: Any) -> str:
        if isinstance(value, str):
            return f"'{value}" if _NEEDS_QUOTE.match(value) else value
        return "" if value is None else msgspec.json.encode(value).decode()

    return [cell(value) for value in to_row(record).values()]


def is_exported(row: Mapping[str, Any]) -> bool:
    return all(name in row for name in ("id", "time", "model", "hallucination"))


def from_row(row: Mapping[str, Any]) -> Record:
    """Read a record from an exported JSON line or CSV row. Unknown columns are ignored."""
    if not is_exported(row):
        raise ComeAgainError("This is not a row that `comeagain export` wrote: it lacks a column.")
    try:
        if isinstance(row["hallucination"], str):
            row = {name: _from_cell(name, str(row.get(name) or "")) for name in COLUMNS}
        given = {name: value for name, value in row.items() if value is not None}
        time = msgspec.convert(row["time"], datetime)
        stamp = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        fields = given | {"owner": "", "time": stamp, "verdict": row["hallucination"]}
        record = msgspec.convert(with_reason_code(fields), Record)
        return record if record.findings else record.upgraded()
    except (msgspec.DecodeError, RecursionError) as error:
        raise ComeAgainError(f"The exported record {row['id']!r} cannot be read: {error}") from None


def _from_cell(name: str, cell: str) -> Any:
    if name in ("hallucinated", "sampled"):
        return _TRUTH.get(cell.strip().lower(), cell)
    if not cell:
        return None
    if name in _NESTED:
        try:
            return msgspec.json.decode(cell)
        except msgspec.DecodeError as error:
            # Spreadsheets cut a cell at 32,767 characters when they save it.
            raise msgspec.DecodeError(f"its `{name}` is not whole JSON ({error})") from None
    return cell[1:] if cell[0] == "'" and _NEEDS_QUOTE.match(cell, 1) else cell
