"""What is stored about one response, and its row in an exported file."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Self

import msgspec
from msgspec import Struct, structs

from .calibration import Setup
from .errors import ComeAgainError
from .findings import Findings
from .prompt import Passage, Prompt, ToolCall
from .verdict import Verdict


class Record(Struct, omit_defaults=True):
    id: str
    owner: str
    """A digest of the client's API key, or `team:NAME` for a named key. Exports leave it out."""
    model: str
    time: float
    verdict: Verdict
    """Whole. `expose` says what a reader may see of it."""
    inputs: list[list[float]] = []
    """The detector's input rows, in records that have no `findings`."""
    prompt: str | None = None
    """The user's latest message."""
    answer: str | None = None
    """Even if it was blocked, in which case only a reviewer may read it."""
    hallucinated: bool | None = None
    """The label."""
    team: str = ""
    findings: Findings | None = None
    """Bare, so that they hold no text."""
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
    """Part of the label, and kept as long as it is."""
    by: str | None = None
    """The name of the key that gave the label."""
    sampled: bool = False
    """It was labelled as part of a uniform random sample. People pick other records for a reason."""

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
decode = msgspec.msgpack.Decoder(Record).decode


def encode(value: object) -> bytes:
    """MessagePack, for a record or anything else that holds users' text."""
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:
        # Half an emoji is valid JSON but not valid UTF-8. One "?" in its place keeps the offsets right.
        mended = json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")
        return _encoder.encode(json.loads(mended))


_TEXTS = ("id", "team", "model", "prompt", "answer", "comment", "by", "user", "request_id", "requested")
_NESTED = ("metadata", "conversation", "calls", "passages", "hallucination", "findings", "setup", "inputs")
COLUMNS = (
    *("time", "created", *_TEXTS[:3], "flagged", "score", "hallucinated"),
    *(*_TEXTS[3:7], "sampled", *_TEXTS[7:], *_NESTED),
)
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": None}
_NEEDS_QUOTE = re.compile(r"[\s']*[-=+@\uff0b\uff0d\uff1d\uff20]|'*(?:[\t\r]|\Z)")
"""What a spreadsheet would run, the empty text, which is not null, and what looks like either once quoted."""


def to_row(record: Record) -> dict[str, Any]:
    """JSON values under `COLUMNS`. `created`, `flagged` and `score` repeat others, for people who sort."""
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
    """From a line of JSON or a row of CSV cells. Columns that someone added are ignored."""
    if not is_exported(row):
        raise ComeAgainError("This is not a row that `comeagain export` wrote: it lacks a column.")
    try:
        if isinstance(row["hallucination"], str):
            row = {name: _from_cell(name, str(row.get(name) or "")) for name in COLUMNS}
        given = {name: value for name, value in row.items() if value is not None}
        time = msgspec.convert(row["time"], datetime)
        stamp = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        return msgspec.convert(given | {"owner": "", "time": stamp, "verdict": row["hallucination"]}, Record)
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
