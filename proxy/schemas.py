"""What the management routes take and return, as `/openapi.json` describes it."""

from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, WithJsonSchema

from ..engine.delivery import Flag
from ..engine.explanation import Explanation
from ..engine.prompt import Passage, Prompt, ToolCall
from ..engine.record import Erasure
from ..engine.verdict import Verdict
from .store import Query
from .store.database import RATE_MINUTES
from .store.queries import MAX_PAGE, seconds

MAX_COMMENT = 2000


def json_schema(kind: Any) -> dict[str, Any]:
    """Returns a msgspec type's JSON schema with references inlined, since FastAPI only knows pydantic."""
    (schema,), definitions = msgspec.json.schema_components([kind], ref_template="{name}")

    def inlined(node: Any) -> Any:
        if isinstance(node, dict):
            return (
                inlined(definitions[node["$ref"]])
                if "$ref" in node
                else {k: inlined(v) for k, v in node.items()}
            )
        return list(map(inlined, node)) if isinstance(node, list) else node

    return inlined(schema)


def _native(kind: Any) -> Any:
    """Makes a msgspec type usable as a pydantic field."""
    return Annotated[Any, PlainSerializer(msgspec.to_builtins), WithJsonSchema(json_schema(kind))]


class _Model(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class GivenLabel(_Model):
    """One person's or application's judgement of whether an answer was wrong."""

    hallucinated: bool
    by: str | None
    """The name of the API key that gave the label."""
    comment: str | None
    time: float | None
    """Seconds since the epoch. Null for a label from an older store, which kept no time."""
    reviewer: bool
    sampled: bool
    """True if the label was given as part of the random sample."""


class StoredRecord(_Model):
    """A stored answer with its verdict and labels, as far as the caller may see them."""

    id: str
    model: str
    team: str
    """The name of the API key that made the request. Empty for an unnamed key."""
    created: int
    """Seconds since the epoch."""
    hallucination: _native(Verdict) | _native(Flag) | None  # pyright: ignore[reportInvalidTypeForm]
    """The verdict, limited to what the `expose` setting shows."""
    explanation: _native(Explanation)  # pyright: ignore[reportInvalidTypeForm]
    """The verdict in plain words, as the page shows it. The wording is for people, and may change."""
    hallucinated: bool | None
    """The effective label: a reviewer's latest, or else anyone's latest."""
    comment: str | None
    """The comment of the effective label."""
    by: str | None
    """The name of the API key that gave the effective label."""
    sampled: bool
    """True if any label was given as part of the random sample."""
    labels: list[GivenLabel]
    """Every label, oldest first."""
    unfinished: Literal["pending", "interrupted"] | None
    """Why the record is incomplete, or null.

    `pending` while the answer or its checks are under way. `interrupted` if the stream broke off, so that any
    verdict covers only part of the answer.
    """
    erased: _native(Erasure | None)  # pyright: ignore[reportInvalidTypeForm]
    """Who erased the record, and when. It remains only if a reviewer labelled it, and only for reviewers."""
    prompt: str | None
    """The user's latest message. Like all text, it is null without `store_text`, and once it expires."""
    answer: str | None
    """The model's answer. Only reviewers can see a blocked answer."""
    calls: _native(list[ToolCall])  # pyright: ignore[reportInvalidTypeForm]
    conversation: _native(Prompt | None)  # pyright: ignore[reportInvalidTypeForm]
    passages: _native(list[Passage])  # pyright: ignore[reportInvalidTypeForm]
    """The passages that a search for evidence found."""
    user: str | None
    metadata: dict[str, str]
    request_id: str | None


class RecordList(_Model):
    object: Literal["list"] = "list"
    data: list[StoredRecord]
    has_more: bool


class Erased(_Model):
    id: str
    object: Literal["hallucination.deleted"] = "hallucination.deleted"
    deleted: Literal[True] = True


class Bucket(_Model):
    """The outcomes in one span of time."""

    time: int
    """The start of the bucket, in seconds since the epoch."""
    flagged: int = 0
    clear: int = 0
    unscored: int = 0


class Rate(_Model):
    object: Literal["list"] = "list"
    step: int
    """The length of each bucket, in seconds."""
    data: list[Bucket]


class Errors(_Model):
    """Counts of labelled answers that were flagged or delivered wrongly."""

    right_flagged: int
    wrong_missed: int
    right_blocked: int | None
    """Right answers that `block` withholds: flagged ones, and unchecked ones unless `fail_closed` is off.

    Null if `expose` hides this.
    """
    wrong_delivered: int | None


class Point(Errors):
    """The errors at one threshold."""

    threshold: float


class Trade(_Model):
    """The trade-off between false flags and missed errors, on a set of labelled answers."""

    right: int
    wrong: int
    actual: Errors
    """The errors under the thresholds that were in force."""
    curve: list[Point]
    """The errors if one threshold had applied to all answers. An answer without a score is never flagged."""


class Labels(_Model):
    sampled: Trade
    """The results on the random sample, which represents all traffic."""
    all: Trade
    """The results on all labelled records. People chose some of them, so these may be biased."""


class Counts(_Model):
    answers: int
    flagged: int
    clear: int
    blocked: int | None
    """Answers that were blocked, or would have been in shadow mode.

    Like `unchecked`, it is null if `expose` hides it.
    """
    unchecked: int | None
    right: int
    """Answers whose effective label says that they are right. `wrong` counts the opposite."""
    wrong: int


class Interval(Counts):
    since: float
    until: float


class PeriodReport(Interval):
    data: list[Interval]
    """The counts for each step of the period, oldest first."""


class Group(_Model):
    """The counts for one model, team or metadata value."""

    name: str | None
    """The model, team or metadata value. Null for records that lack the metadata key."""
    current: Counts
    previous: Counts | None
    """The counts in the previous period. Null if the group was not among the largest then."""


class Report(_Model):
    step: int
    """The length of each step, in seconds."""
    current: PeriodReport
    previous: PeriodReport
    """The period of the same length that ends where `current` begins."""
    kept_since: float
    """The start of retention. Older records are not counted, since only the labelled ones remain."""
    groups: list[Group]
    """The 50 largest groups of the current period, largest first."""
    metadata_keys: list[str]
    """The metadata keys of the latest records, for use in `by`."""


class KeyPolicy(_Model):
    reads_context: bool
    """Whether answers are checked against a request's `context`."""
    passes_key: bool
    """Whether the key is passed to the backend, which then checks it."""


class Overview(_Model):
    team: str
    reviewer: bool
    text: bool
    """Whether `store_text` is on."""
    queries: bool
    """Whether the store can filter, search and sample. Every store can."""
    teams: list[str]
    models: list[str]


class Feedback(Struct):
    hallucinated: bool
    comment: Annotated[str, Meta(max_length=MAX_COMMENT, pattern=r"^[^\x00]*$")] | None = None
    sampled: Annotated[bool, Meta(description="The record came from /v1/hallucination/sample.")] = False


class Scope(_Model):
    model: str | None = None
    team: str | None = None

    def query(self) -> Query:
        given = self.model_dump(exclude={"limit", "after", "minutes", "reader", "step", "by"})
        given |= {name: seconds(given[name]) for name in ("since", "until") if name in given}
        return Query(text=given.pop("q", None), **given)


class Period(Scope):
    since: datetime | None = None
    """The start of the period: seconds since the epoch, or ISO 8601 (UTC unless it names a zone)."""
    until: datetime | None = None
    """The end of the period, which is not included."""


class Window(Scope):
    minutes: int = Field(60, ge=1, le=RATE_MINUTES)


class Breakdown(Period):
    step: Literal["minute", "hour", "day", "week"] | None = None
    """The length of each step. By default, the shortest that gives at most 72 steps."""
    by: str | None = Field(None, pattern=r"(?s)^(model|team|metadata\..+)$", max_length=300)
    """What to group by: `model`, `team` or `metadata.KEY`."""


class Listing(Period):
    limit: int = Field(50, ge=1, le=MAX_PAGE)


class Draw(Listing):
    reader: str = Field("", pattern=r"^[A-Za-z0-9_.-]{0,64}$")
    """Any name, to tell apart the people who share a key."""


class Filters(Listing):
    flagged: bool | None = None
    """True selects flagged answers, and false clear ones. Unscored answers match neither."""
    blocked: bool | None = None
    """Whether the answer was blocked, or would have been in shadow mode."""
    unchecked: bool | None = None
    """Whether a check that should have run did not."""
    labelled: bool | None = None
    hallucinated: bool | None = None
    """Whether the effective label says that the answer is wrong."""
    sampled: bool | None = None
    q: str | None = Field(None, max_length=200)
    """Words that must all occur, in any case. Quotation marks keep a phrase together."""
    after: str | None = None
    """The `id` of the last record on the previous page."""
