"""The exact check of figures: whether the evidence states a number or a time, or arithmetic gives it.

Models are poor at this. The result is only a hint that the checker reads beside the figure, since it takes
meaning to tell whether a number stated somewhere is the right one. A figure that is off by a factor of 1,000,
called a slip, is flagged directly.
"""

import math
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import combinations
from typing import Literal, NamedTuple

from ..text import NUMBER_WORDS, language_of

Standing = Literal["stated", "rounded", "total", "derived", "coincident", "rescaled", "absent"]
"""How a figure relates to the evidence.

`coincident` means that arithmetic gives it, but also many numbers near it. `rescaled` means that it is a
stated number times a power of 1,000.
"""

ROUNDING = 0.05
"""The most that rounding may change a value, as a share of it."""
CLOSE = 0.001
"""Rounding that changes a value by less than this share, as of a price to cents, still counts as stated."""
MOST_OPERANDS = 40
CHANCE = 0.15
"""A result is a coincidence where arithmetic gives more than this share of the figures near it."""

_DECIMAL_COMMA = frozenset("bg ca cs da de el es fi fr hr hu id it nl no pl pt ro ru sk sv tr uk vi".split())  # noqa: SIM905
_MAGNITUDES = {
    spelling: scale
    for scale, spellings in {
        1e2: "hundred",
        1e3: "k K thousand mil 千",
        1e4: "万 萬 만",
        1e5: "lakh लाख",
        1e6: "M million millions Millionen Mio millón millones milhões milioni miljoen млн",
        1e7: "crore करोड़",
        1e8: "亿 億 억",
        1e9: "B bn billion milliard milliards Milliarden Mrd miliardi млрд",
    }.items()
    for spelling in spellings.split()
}
_TENS = "|".join(word for word, value in NUMBER_WORDS.items() if value >= 20)
_UNITS = "|".join(word for word, value in NUMBER_WORDS.items() if 1 <= value <= 9)
_TWO_TO_NINETEEN = "|".join(word for word, value in NUMBER_WORDS.items() if 2 <= value <= 19)
_SLIPS = (1e-6, 1e-3, 1e3, 1e6)
"""The factors by which a figure is off if its thousands were mistaken."""
_CALENDAR = (60, 3600, 24, 7, 12)
"""The factors between units of time."""
_FIGURE = re.compile(
    rf"""(?P<hour>[012]?\d)(?::(?P<minute>[0-5]?\d)(?::\d\d)?(?!\d)|(?=[ ]?[apAP]\.?[mM]\b))
         (?:[ ]?(?P<half>[apAP])\.?[mM]\b)?
       | (?:(?P<digits>\d{{1,3}}(?:[ \u00a0\u202f']\d{{3}})+(?!\d)(?:[.,]\d+)?|\d+(?:[.,]\d+)*)
           | \b(?P<spelled>(?ai:(?:{_TENS})(?:-(?:{_UNITS}))?|{_TWO_TO_NINETEEN}))\b)
         (?:[ ]?(?P<magnitude>{"|".join(sorted(_MAGNITUDES, key=len, reverse=True))})(?![A-Za-zà-ÿ]))?""",
    re.VERBOSE,
)
_CSV_HEADER = re.compile(r"^[^,\n]{0,40}+(?:,[^\W\d][^,\n]{0,40}+)++$", re.MULTILINE)
_CSV_ROW = re.compile(r'^(?!.*, )[^"|;\n]++$', re.MULTILINE)
_ORDINAL = re.compile(r"[ #*]*\d\d?[.)](?: |\Z)\Z")
"""The number of a list's item, which claims nothing."""
_WORD_AFTER = re.compile(r" ?([^\W\d]{1,20})")
_KEY = re.compile(r"""([^\W\d]\w*)["']?(?: ?[:=]|>) ?(?:\[[\d., -]*)?["']?[$€£¥₹-]?\Z""")


class Figure(NamedTuple):
    """A number or a time of day in a text."""

    start: int
    end: int
    value: float
    """The value without its sign. NaN for a time of day, or for digits such as a version number."""
    step: float = 1.0
    """The place value of its last digit, such as 0.01 for 3.25."""
    minutes: tuple[int, ...] = ()
    """For a time of day, each possible reading in minutes since midnight: 7:30 has two, and 07:30 has one."""
    parts: tuple[float, ...] = ()
    """The plain numbers in it."""


def figures(text: str) -> list[Figure]:
    """The numbers and times of day in a text. Its language says whether 1.250 is above a thousand."""
    matches = list(_FIGURE.finditer(_with_cells_apart(text)))
    is_ambiguous = any(match["digits"] and match["digits"][-4:-3] in (".", ",") for match in matches)
    has_comma = is_ambiguous and text.lstrip()[0] not in "{[" and language_of(text) in _DECIMAL_COMMA
    return [_time(match) if match["hour"] else _number(match, "," if has_comma else ".") for match in matches]


def _with_cells_apart(text: str) -> str:
    """The same length of text, in which the commas of CSV rows no longer look like parts of numbers."""
    return _CSV_ROW.sub(lambda row: row[0].replace(",", ";"), text) if _CSV_HEADER.search(text) else text


def _time(match: re.Match[str]) -> Figure:
    hour, minute = int(match["hour"]), int(match["minute"] or 0)
    if match["half"]:
        hours = [hour % 12 + 12 * (match["half"] in "pP")]
    elif len(match["hour"]) == 1:
        hours = [hour, hour + 12]
    else:
        hours = [hour % 24]
    minutes = tuple(60 * each + minute for each in hours)
    return Figure(*match.span(), math.nan, minutes=minutes, parts=(hour, *hours, minute))


def _number(match: re.Match[str], point: str) -> Figure:
    """Parse a number.

    `point` is the language's decimal mark, which is used only if the digits are ambiguous.
    """
    digits = match["digits"] or str(sum(NUMBER_WORDS[word] for word in match["spelled"].lower().split("-")))
    groups = re.split(r"(\D)", digits[:60].rstrip(".,' \u00a0\u202f"))
    runs, marks = groups[::2], groups[1::2]
    parts = tuple(map(float, runs))
    fraction = ""
    if marks and marks[-1] in ".," and marks.count(marks[-1]) == 1:
        is_decimal = marks[-1] == point or len(marks) > 1 or len(runs[-1]) != 3
        if is_decimal or not 0 < int(runs[0]) < 1000:
            fraction = runs.pop()
    if len(runs) > 1 and (len(runs[-1]) != 3 or len(runs[0]) > 3):
        return Figure(*match.span(), math.nan, parts=parts)
    scale = _MAGNITUDES.get(match["magnitude"], 1)
    value = float(f"{''.join(runs)}.{fraction}")
    parts = (value,) if scale > 1 else ()
    return Figure(*match.span(), value * scale, scale * 10 ** -len(fraction), parts=parts)


class KnownFigures:
    """The figures of some texts, against which an answer's are checked."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._values: set[float] = set()
        self._minutes: set[int] = set()
        self._totals: list[float] = []
        self._epoch_minutes: set[int] = set()
        self._epoch_parts: set[float] = set()
        """The years, months, days and hours of the Unix timestamps, in UTC."""
        self._measures: dict[tuple[str, str], bool] = {}
        """For each value and unit, whether it was written with a magnitude such as "million"."""
        for text in texts:
            self._add(text)
        self._stated = sorted(self._values)
        self._totals.sort()

    def _add(self, text: str) -> None:
        columns: dict[object, list[float]] = defaultdict(list)
        for figure, names in _in_columns(text):
            self._minutes.update(figure.minutes)
            self._values.update(figure.parts)
            if math.isnan(value := figure.value):
                continue
            if any("cent" in name.lower() and "percent" not in name.lower() for name in names):
                self._values.add(value)
                value /= 100
            if 1e9 < (seconds := value / 1000 if value > 1e12 else value) < 2.2e9:
                moment = datetime.fromtimestamp(seconds, UTC)
                self._epoch_minutes.add(60 * moment.hour + moment.minute)
                self._epoch_parts.update(moment.timetuple()[:4])
            self._values.add(value)
            self._measures[_measure(value, _unit_of(figure, text))] = bool(figure.parts)
            for name in names:
                columns[name].append(value)
        self._totals += _totals([column for column in columns.values() if len(column) > 1])

    def standings(self, text: str, nearby: Sequence[float]) -> Iterator[tuple[Figure, Standing]]:
        """Each figure of an answer, with its standing. `nearby` are values that it may be derived from.

        A figure that holds can be used by later ones, as in a calculation of several steps.
        """
        earlier: list[float] = []
        for figure in figures(text):
            if _ORDINAL.match(text, text.rfind("\n", 0, figure.start) + 1, figure.end + 2):
                continue
            standing = self._standing(figure, _unit_of(figure, text), nearby, earlier)
            if standing not in ("absent", "rescaled") and not math.isnan(figure.value):
                earlier.append(figure.value)
            yield figure, standing

    def slips(self, text: str) -> Iterator[Figure]:
        """The figures that have the digits and unit of a stated figure, but are off by a power of 1,000.

        A bare amount of money may come from a table in thousands or millions, so a larger amount in the
        answer is not reported.
        """
        for figure in figures(text):
            unit = _unit_of(figure, text)
            for factor in _SLIPS if unit else ():
                has_magnitude = self._measures.get(_measure(figure.value * factor, unit))
                if has_magnitude is not None and (factor > 1 or has_magnitude or not _is_currency(unit[0])):
                    yield figure

    def _standing(
        self, figure: Figure, unit: str, nearby: Sequence[float], earlier: Sequence[float]
    ) -> Standing:
        if figure.minutes:
            if not self._minutes.isdisjoint(figure.minutes):
                return "stated"
            return "absent" if self._epoch_minutes.isdisjoint(figure.minutes) else "derived"
        if math.isnan(figure.value):
            return "stated" if all(_count(self._stated, part, 0) for part in figure.parts) else "absent"
        value, margin = figure.value, min(figure.step / 2, ROUNDING * figure.value)
        if _count(self._stated, value, min(margin, CLOSE * value)):
            return "stated"
        if _count(self._totals, value, margin):
            return "total"
        if value in self._epoch_parts:
            return "derived"
        if _count(self._stated, value, min(_round_step(figure) / 2, ROUNDING * value)):
            return "rounded"
        scaled = [value * factor for factor in _SLIPS]
        # Only a change of unit can excuse a factor of 1,000.
        is_slip = bool(unit) and any(_measure(each, unit) in self._measures for each in scaled)
        if not is_slip and any(_count(self._stated, each, 0) for each in scaled):
            return "rescaled"
        for operands in (earlier[-8:], [*earlier[-8:], *nearby]):
            results = _results(tuple(dict.fromkeys(operands))[:MOST_OPERANDS], tuple(earlier[-8:]))
            if _count(results, value, margin):
                others, neighbours = _count(results, value, value / 2) - 1, max(value / figure.step, 1)
                return "derived" if others < CHANCE * neighbours else "coincident"
        return "absent"


def _measure(value: float, unit: str) -> tuple[str, str]:
    """A value and its unit as a key, rounded so that floating-point errors do not matter."""
    return f"{value:.10g}", unit


def _round_step(figure: Figure) -> float:
    """The precision that a figure's trailing zeros imply: 48,000 may be rounded to thousands."""
    digits = f"{figure.value / figure.step:.0f}"
    return figure.step * 10 ** (len(digits) - len(digits.rstrip("0")))


def _in_columns(text: str) -> Iterator[tuple[Figure, list[str]]]:
    """Each figure, with the columns that it may belong to, named by its key, cell, line or currency."""
    line_start, line_end, cells = 0, -1, 0
    for figure in figures(text):
        if figure.start > line_end:
            line_start = text.rfind("\n", 0, figure.start) + 1
            line_end = text.find("\n", figure.start) % (len(text) + 1)
            cells = sum(text.count(mark, line_start, line_end) for mark in "|;\t")
        before = text[max(line_start, figure.start - 40) : figure.start]
        after = text[figure.end : figure.end + 2]
        names = [key[1]] if (key := _KEY.search(before)) else []
        names += [mark for mark in before[-1:] + after if _is_currency(mark)]
        if line_end - line_start < 300:
            cell = sum(text.count(mark, line_start, figure.start) for mark in ("|;\t" if cells else ","))
            names.append(f"cell {cell} of {cells}, between {before[-1:]} and {after[:1].strip()}")
            names.append(f"line {line_start}")
        yield figure, names


def _unit_of(figure: Figure, text: str) -> str:
    """The currency sign before a figure, or else the word after it."""
    if figure.start and _is_currency(text[figure.start - 1]):
        return text[figure.start - 1]
    word = _WORD_AFTER.match(text, figure.end)
    return word[1] if word else ""


def _is_currency(character: str) -> bool:
    return unicodedata.category(character) == "Sc"


def _totals(columns: Sequence[Sequence[float]]) -> Iterator[float]:
    """Each column's sum and mean, and the sum of two columns' products, as of prices and quantities."""
    for column in columns:
        yield from (sum(column), sum(column) / len(column))
    for one, other in combinations(columns[:MOST_OPERANDS], 2):
        if len(one) == len(other):
            yield sum(a * b for a, b in zip(one, other, strict=True))


@lru_cache(maxsize=8)
def _results(operands: tuple[float, ...], latest: tuple[float, ...]) -> list[float]:
    """The results of one arithmetic step on `operands`, and sums of the `latest` figures, sorted."""
    results = {sum(latest[-count:]) for count in range(3, 9)}
    for value in operands:
        results.update(value * factor**power for factor in (*_CALENDAR, 2, 100) for power in (1, -1))
    for less, more in combinations(sorted(filter(None, operands)), 2):
        change = more - less
        results.update((less + more, change, less * more, more / less, less / more))
        results.update((100 * less / more, 100 * change / less, 100 * change / more))
        for share, base in ((less, more), (more, less)):
            if share < 100:
                part = base * share / 100
                results.update((part, base + part, base - part, base / (1 + share / 100)))
    return sorted(results)


def _count(ordered: Sequence[float], value: float, margin: float) -> int:
    """How many of the values lie within `margin` of `value`."""
    margin += 1e-12 * value
    return bisect_right(ordered, value + margin) - bisect_left(ordered, value - margin)
