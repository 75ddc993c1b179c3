"""Computes the page's Results tab: the errors at each threshold, and each period against the one before."""

import math
import time
from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from msgspec import structs

from ..runtime.errors import ApiError
from .schemas import Breakdown, Counts, Errors, Group, Interval, PeriodReport, Point, Report, Trade
from .store.database import DAY, Database
from .store.queries import LabelledRecord, Query, Totals, summed
from .store.rows import metadata_of

THRESHOLDS = 100
MAX_STEPS = 72
_SECONDS = {"minute": 60, "hour": 3600, "day": DAY, "week": 7 * DAY}
_LATEST = 20
"""How many of the latest records are searched for metadata keys."""

FailsClosed = Callable[[tuple[str, str, str]], bool]


def trade(labels: list[LabelledRecord], fails_closed: FailsClosed | None) -> Trade:
    """Counts the errors on labelled answers, as they happened and at each threshold.

    `fails_closed` says whether `block` withholds an unchecked answer of a given origin. If it is None, the
    counts of blocks are left out.
    """

    def is_always_blocked(each: LabelledRecord) -> bool:
        return each.unchecked and fails_closed is not None and fails_closed(each.origin)

    def is_blocked(each: LabelledRecord) -> bool:
        return bool(each.flagged) or each.blocked or is_always_blocked(each)

    def under(group: list[LabelledRecord], blocking: bool) -> list[int]:
        """How many of the group each threshold lets through."""
        scores = sorted(math.inf if blocking and is_always_blocked(each) else _score(each) for each in group)
        return [bisect_left(scores, step / THRESHOLDS) for step in range(THRESHOLDS + 1)]

    def if_shown(count: int) -> int | None:
        return count if fails_closed else None

    right = [each for each in labels if not each.hallucinated]
    wrong = [each for each in labels if each.hallucinated]
    passing = zip(
        under(right, False), under(wrong, False), under(right, True), under(wrong, True), strict=True
    )
    curve = [
        Point(
            threshold=step / THRESHOLDS,
            right_flagged=len(right) - right_unflagged,
            wrong_missed=wrong_missed,
            right_blocked=if_shown(len(right) - right_delivered),
            wrong_delivered=if_shown(wrong_delivered),
        )
        for step, (right_unflagged, wrong_missed, right_delivered, wrong_delivered) in enumerate(passing)
    ]
    actual = Errors(
        right_flagged=sum(bool(each.flagged) for each in right),
        wrong_missed=sum(not each.flagged for each in wrong),
        right_blocked=if_shown(sum(map(is_blocked, right))),
        wrong_delivered=if_shown(sum(not is_blocked(each) for each in wrong)),
    )
    return Trade(right=len(right), wrong=len(wrong), actual=actual, curve=curve)


def _score(labelled: LabelledRecord) -> float:
    return -1 if labelled.score is None else labelled.score


def report(
    database: Database, query: Query, asked: Breakdown, kept_since: float, sees_blocks: bool
) -> Report:
    """Builds the report of a period and the one before it. It blocks on the database, so use a thread."""
    until = time.time() if query.until is None else query.until
    since = until - 7 * DAY if query.since is None else query.since
    length = until - since
    if length <= 0:
        raise ApiError(400, "The period must begin before it ends.", "invalid_parameter", "since")
    step = _step(length, asked.step)

    def totals(start: float, end: float, by: str | None = None) -> dict[str | None, Totals]:
        return database.totals(structs.replace(query, since=max(start, kept_since), until=end), by)

    def cells(own: Totals) -> dict[str, Any]:
        return own._asdict() | ({} if sees_blocks else {"blocked": None, "unchecked": None})

    def period(start: float) -> PeriodReport:
        # A day on which the clocks go back is an hour longer, and is still one step.
        count = max(1, math.ceil(length / step - 1 / 20))
        edges = list(pairwise([*(start + number * step for number in range(count)), start + length]))
        steps = [totals(*ends)[None] for ends in edges]
        data = [Interval(since=a, until=b, **cells(own)) for (a, b), own in zip(edges, steps, strict=True)]
        return PeriodReport(since=start, until=start + length, data=data, **cells(summed(steps)))

    groups = []
    if asked.by:
        before = totals(since - length, since, asked.by)
        for name, own in totals(since, until, asked.by).items():
            previous = Counts(**cells(before[name])) if name in before else None
            groups.append(Group(name=name, current=Counts(**cells(own)), previous=previous))
    latest = database.page(structs.replace(query, since=since, until=until), _LATEST).records
    return Report(
        step=step,
        current=period(since),
        previous=period(since - length),
        kept_since=kept_since,
        groups=groups,
        metadata_keys=sorted({name for record in latest for name in metadata_of(record)}),
    )


def _step(length: float, name: str | None) -> int:
    if name is None:
        weeks = _SECONDS["week"] * math.ceil(length / MAX_STEPS / _SECONDS["week"])
        return next((each for each in _SECONDS.values() if length / each <= MAX_STEPS), weeks)
    if length / _SECONDS[name] > MAX_STEPS:
        message = f"That period has over {MAX_STEPS} steps of one {name}. Give a longer step, or none."
        raise ApiError(400, message, "invalid_parameter", "step")
    return _SECONDS[name]
