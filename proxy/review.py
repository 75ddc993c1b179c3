"""The review routes: look-up, feedback, erasure and the review page's queries.

A reviewer sees everything. A client sees only its own records, and only as much of each as its `expose`
setting allows. Filters, searches and counts obey the same limit, since they could reveal a verdict.
"""

import time
from collections.abc import AsyncIterator, Callable
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Annotated

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from fastapi import Query as Parameters
from msgspec import structs

from ..engine.delivery import Flag, expose
from ..engine.explanation import explain
from ..engine.policy import Exposure
from ..engine.record import Label, Record
from ..engine.verdict import Verdict
from ..runtime.errors import ApiError
from .results import report, trade
from .schemas import (
    Breakdown,
    Bucket,
    Draw,
    Erased,
    Feedback,
    Filters,
    Labels,
    Overview,
    Period,
    Rate,
    RecordList,
    Report,
    StoredRecord,
    Window,
    json_schema,
)
from .store import Query, Store, StoreUnavailable
from .store.database import DAY, Lease, Undo
from .store.queries import Page

if TYPE_CHECKING:
    from ..runtime.policies import Caller

MAX_BUCKETS = 60


class CallerStore:
    """The store as one caller may see it."""

    def __init__(self, store: Store, caller: "Caller") -> None:
        self.store, self.caller = store, caller
        self.owners = None if caller.is_reviewer else tuple(dict.fromkeys((caller.owner, caller.digest)))

    def level(self, model: str, requested: str) -> Exposure:
        """Returns how much of a verdict the caller may see, for this answering and requested model."""
        if self.caller.is_reviewer:
            return "full"
        verdict, team = Verdict(threshold=1, detector=""), self.caller.team
        return self.caller.exposure(
            Record("", self.caller.owner, model, 0, verdict, team=team, requested=requested)
        )

    async def origins(self) -> list[tuple[str, str, str]]:
        return await self.store.query(self.store.database.origins, self.owners)

    async def narrowed(self, query: Query, needs_flag: bool = False) -> Query:
        """Limits a query to the caller's records, and to models whose verdicts expose what it filters on."""
        query = structs.replace(query, owners=self.owners)
        hiding: tuple[Exposure, ...] = ()
        if query.blocked is not None or query.unchecked is not None:
            hiding = ("none", "flag")
        elif needs_flag or query.flagged is not None:
            hiding = ("none",)
        if self.caller.is_reviewer or not (hiding or query.text):
            return query
        routes = {origin[1:] for origin in await self.origins() if query.model in (None, origin[1])}
        levels = {route: self.level(*route) for route in routes or [(query.model or "", "")]}
        answers_of = tuple(route for route, level in levels.items() if level != "none")
        if not hiding:
            return structs.replace(query, answers_of=answers_of)
        if not (visible := tuple(route for route, level in levels.items() if level not in hiding)):
            raise _hidden()
        return structs.replace(query, routes=visible, answers_of=answers_of)

    def sees_blocks(self, query: Query) -> bool:
        """Whether the caller may learn which records of a `narrowed` query were unchecked or blocked."""
        return all(self.level(*route) in ("own", "full") for route in query.routes or ())

    def fails_closed(self, origin: tuple[str, str, str]) -> bool:
        """Whether `block` withholds an unchecked answer of this team, model and requested model."""
        team, model, requested = origin
        return self.caller.policies.of_answer(requested, team, model).fail_closed is not False

    def shown(self, record: Record | None) -> StoredRecord:
        """Returns a record as the caller may see it. Raises a 404 for None."""
        if record is None:
            raise _not_found()
        verdict: Verdict | Flag | None = record.verdict
        if not self.caller.is_reviewer:
            level = self.level(record.model, record.requested)
            verdict, record = expose(record.verdict, level), self._own_part(record, level)
        fields = {name: getattr(record, name) for name in StoredRecord.model_fields if hasattr(record, name)}
        fields["labels"] = list(map(structs.asdict, record.labels))
        explanation = explain(verdict, withheld=record.verdict.released is not None)
        return StoredRecord(
            created=int(record.time), hallucination=verdict, explanation=explanation, **fields
        )

    def _own_part(self, record: Record, level: Exposure) -> Record:
        """Removes the answer, passages and comments that a client may not see."""
        blocked = record.verdict.released is not None
        passages = [each for each in record.passages if level == "full" or each.origin not in ("index", None)]
        # Under `none`, an answer that is missing only when it was blocked would tell the verdict.
        if blocked or level == "none":
            record = structs.replace(record, answer=None, calls=[])
        is_bare = blocked or level in ("flag", "none")
        # A reviewer's comment may quote text hidden from the client, even after the passages have expired.
        read_index = record.verdict.evidence is not None and "index" in record.verdict.evidence.origins
        is_cut = is_bare or passages != record.passages or (read_index and level == "own")
        if is_cut or record.unfinished == "pending":
            own = (None, self.caller.team)
            labels = [
                each if each.by in own else structs.replace(each, comment=None) for each in record.labels
            ]
            record = record.with_labels(labels)
        return structs.replace(record, passages=[] if is_bare else passages)

    def listed(self, page: Page) -> RecordList:
        return RecordList(data=list(map(self.shown, page.records)), has_more=page.has_more)


def review_routes(store: Store | None, on_feedback: Callable[[Record, Label], None]) -> APIRouter:
    router = APIRouter(prefix="/v1/hallucination", tags=["Review"])

    async def open_reader(request: Request, response: Response) -> AsyncIterator[CallerStore]:
        if store is None:
            message = "The store is off, so no verdicts are kept. The operator turns it on with --store."
            raise ApiError(404, message, code="store_off")
        response.headers["cache-control"] = "no-store"
        try:
            yield CallerStore(store, request.scope["caller"])
        except StoreUnavailable:
            raise ApiError(
                503, "The verdict store is unavailable. Try again.", code="store_unavailable"
            ) from None

    reading = Depends(open_reader)

    @router.get("/recent", operation_id="list_records")
    async def recent(filters: Annotated[Filters, Parameters()], reader: CallerStore = reading) -> RecordList:
        """List stored records, newest first."""
        after = None
        if filters.after and (after := await reader.store.get(reader.owners, filters.after)) is None:
            message = (
                "`after` is not the id of a record under this API key. It may have expired or been erased."
            )
            raise ApiError(400, message, code="invalid_parameter", param="after")
        query = await reader.narrowed(filters.query())
        return reader.listed(
            await reader.store.query(reader.store.database.page, query, filters.limit, after)
        )

    @router.get("/sample", operation_id="sample_records")
    async def sample(draw: Annotated[Draw, Parameters()], reader: CallerStore = reading) -> RecordList:
        """Get the next records of a uniform random sample.

        Label each, in order, with `"sampled": true`. Records that were labelled outside the sample are
        included, since leaving them out would bias it. The records are reserved for this reader for 30
        minutes, and other readers get other records.
        """
        query = structs.replace(draw.query(), sampled=False, has_text=reader.store.keeps_text or None)
        query = await reader.narrowed(query)
        # Each client has its own pool of leases, so its sample reserves no records from the reviewers.
        owner = reader.caller.owner
        lease = Lease("reviewers" if reader.caller.is_reviewer else owner, f"{owner} {draw.reader}")
        return reader.listed(await reader.store.query(reader.store.database.sample, query, draw.limit, lease))

    @router.get("/rate", operation_id="count_outcomes")
    async def rate(window: Annotated[Window, Parameters()], reader: CallerStore = reading) -> Rate:
        """Count the outcomes of the last `minutes`, in up to 60 time buckets, oldest first."""
        step = -(-window.minutes // MAX_BUCKETS)
        last = int(datetime.now().timestamp() // 60) // step * step
        buckets = {
            start: Bucket(time=start * 60) for start in range(last, last - window.minutes, -step)[::-1]
        }
        query = structs.replace(window.query(), owners=reader.owners)
        counts = await reader.store.query(reader.store.database.counts, query, min(buckets))
        levels = {route: reader.level(*route) for route in {row[1:3] for row in counts}}
        for minute, model, requested, outcome, count in counts:
            bucket = buckets.get(minute // step * step)
            if bucket and levels[model, requested] != "none":
                setattr(bucket, outcome, getattr(bucket, outcome) + count)
        return Rate(step=60 * step, data=list(buckets.values()))

    @router.get("/labels", operation_id="summarise_labels")
    async def labels(period: Annotated[Period, Parameters()], reader: CallerStore = reading) -> Labels:
        """Count the right answers flagged and the wrong answers missed at each threshold, from the labels."""
        query, database = await reader.narrowed(period.query(), needs_flag=True), reader.store.database
        fails_closed = cache(reader.fails_closed) if reader.sees_blocks(query) else None

        def summary() -> Labels:
            sampled = database.labels(structs.replace(query, sampled=True))
            return Labels(
                sampled=trade(sampled, fails_closed), all=trade(database.labels(query), fails_closed)
            )

        return await reader.store.query(summary)

    @router.get("/report", operation_id="report_period")
    async def period_report(
        asked: Annotated[Breakdown, Parameters()], reader: CallerStore = reading
    ) -> Report:
        """Count the outcomes and labels of a period (by default the last 7 days) and of the one before."""
        query = await reader.narrowed(asked.query(), needs_flag=True)
        kept_since = time.time() - reader.caller.policies.settings.store_days * DAY
        database, sees_blocks = reader.store.database, reader.sees_blocks(query)
        return await reader.store.query(report, database, query, asked, kept_since, sees_blocks)

    @router.get("/overview", operation_id="describe_store")
    async def overview(reader: CallerStore = reading) -> Overview:
        """Describe the caller's key, the store's features, and the teams and models to filter by."""
        origins = await reader.origins()
        return Overview(
            team=reader.caller.team or "",
            reviewer=reader.caller.is_reviewer,
            text=reader.store.keeps_text,
            queries=True,
            teams=sorted({team for team, _, _ in origins if team}),
            models=sorted({model for _, model, _ in origins if model}),
        )

    @router.get("/{id}", operation_id="get_record")
    async def look_up(id: str, reader: CallerStore = reading) -> StoredRecord:
        """Get the record of a response. If its verdict is pending, this waits up to 3 seconds for it."""
        record = await reader.store.get(reader.owners, id, wait_for_verdict=True)
        return reader.shown(record).model_copy(update={"id": id})

    body = {"required": True, "content": {"application/json": {"schema": json_schema(Feedback)}}}

    @router.post("/{id}/feedback", operation_id="label_record", openapi_extra={"requestBody": body})
    async def feedback(id: str, request: Request, reader: CallerStore = reading) -> StoredRecord:
        """Say whether the answer was wrong. Earlier labels and their comments are kept."""
        # Read here, since FastAPI would refuse JSON that `curl -d` sends as a form.
        try:
            given = msgspec.json.decode(await request.body(), type=Feedback)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            form = (
                'Feedback is {"hallucinated": true} or {"hallucinated": false}, with a "comment" if you like.'
            )
            raise ApiError(400, f"{form} {error}", code="invalid_feedback") from None
        by, is_reviewer = reader.caller.team or None, reader.caller.is_reviewer
        label = Label(given.hallucinated, by, given.comment, time.time(), is_reviewer, given.sampled)
        record = await reader.store.label(reader.owners, id, label)
        if record:
            on_feedback(record, label)
        return reader.shown(record).model_copy(update={"id": id})

    @router.delete("/{id}/feedback", operation_id="undo_label")
    async def undo(id: str, time: float | None = None, reader: CallerStore = reading) -> StoredRecord:
        """Take back this key's latest label, or the one that has this `time`, with its comment."""
        which = Undo(reader.caller.team or None, reader.caller.is_reviewer, time)
        record = await reader.store.unlabel(reader.owners, id, which)
        return reader.shown(record).model_copy(update={"id": id})

    @router.delete("/{id}", operation_id="erase_record")
    async def erase(id: str, reader: CallerStore = reading) -> Erased:
        """Erase the record, with its text, labels and comments.

        When a client erases a record that a reviewer labelled, reviewers keep its scores and their labels.
        """
        by, is_client = reader.caller.team or None, not reader.caller.is_reviewer
        if await reader.store.erase(reader.owners, id, by, keep_reviews=is_client) is None:
            raise _not_found()
        return Erased(id=id)

    return router


def _not_found() -> ApiError:
    message = "No verdict has this id under this API key. It may have expired, or be under another key."
    return ApiError(404, message, code="verdict_not_found")


def _hidden() -> ApiError:
    message = "The operator does not show this key that part of its verdicts. Use a reviewer's key."
    return ApiError(403, message, code="verdict_hidden")
