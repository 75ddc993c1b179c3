"""Compares weekly timetables. Their words all match even when the days and times are paired wrongly."""

import re
from itertools import groupby

from ..english import DAYS
from .terms import terms

_DAY = "|".join(DAYS)
_TIME = r"\d\d?(?::\d\d?)?(?: ?[ap]\.?m\b\.?)?"
_TO = r" ?(?:-|–|to|through|until) ?"
_MENTION = re.compile(
    rf"(?P<first>{_DAY})s?(?:{_TO}(?P<last>{_DAY}))?"
    r"|(?P<group>weekday|weekend|daily|every day|(?:seven|7) days)"
    rf"|(?P<times>\b{_TIME}{_TO}{_TIME})|(?P<closed>closed)"
)
_GROUPS = {"weekday": DAYS[:5], "weekend": DAYS[5:]}

Times = tuple[str, ...]


def hours_differ(claim: str, evidence: str) -> bool:
    stated = _timetable(evidence)
    if len(stated) < 3:
        return False
    if _timetable(claim):
        return any(stated.get(day, ()) != times for day, times in _timetable(claim).items())
    # Days with no times: they should at least be open.
    return "open" in claim and any(not stated.get(day) for m in _mentions(claim) for day in _days(m))


def _timetable(text: str) -> dict[str, Times]:
    """Runs of days and runs of times alternate, in either order. A later run overrides an earlier one."""
    runs = [list(run) for _, run in groupby(_mentions(text), lambda mention: bool(_days(mention)))]
    table = {}
    for first, second in zip(runs[::2], runs[1::2], strict=False):
        days, times = (first, second[0]) if _days(first[0]) else (second, first[-1])
        table |= {day: _times(times) for mention in days for day in _days(mention)}
    return table


def _mentions(text: str) -> list[re.Match[str]]:
    return list(_MENTION.finditer(text.lower()))


def _days(mention: re.Match[str]) -> list[str]:
    if mention["group"]:
        return _GROUPS.get(mention["group"], DAYS)
    if not mention["first"]:
        return []
    first, last = (DAYS.index(day) for day in (mention["first"], mention["last"] or mention["first"]))
    return (DAYS * 2)[first : first + (last - first) % 7 + 1]


def _times(mention: re.Match[str]) -> Times:
    """Empty if closed, which is also written 0:00-0:00."""
    keys = [term.key for term in terms(mention["times"] or "") if term.kind == "number"]
    return () if len(set(keys)) < 2 else tuple(key.rstrip("apm") for key in keys)
