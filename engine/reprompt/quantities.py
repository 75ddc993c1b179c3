"""The numbers and units of a question, which a paraphrase may spell otherwise but must not change."""

import math
import re
from string import digits

from ..text import words
from ..verify.figures import Figure, figures

Unit = tuple[str, float]
"""A unit's dimension, such as "length", and its size."""


def _table(text: str) -> dict[str, float]:
    """Parse comma-separated rows, each of several spellings and then the value that they stand for."""
    rows = (row.split() for row in text.split(","))
    return {spelling: float(row[-1]) for row in rows for spelling in row[:-1]}


_UNITS = {
    spelling: (dimension, size)
    for dimension, sizes in {
        "%": "% percent 1",
        "dollar": "$ usd dollar dollars 1",
        "euro": "€ eur euro euros 1",
        "pound": "£ gbp 1",
        "yen": "¥ jpy yen 1",
        "rupee": "₹ inr rupees 1",
        "cent": "¢ cent cents pence 1",
        "time": """ms milliseconds 0.001, sec second seconds 1, min mins minute minutes 60,
            h hr hrs hour hours 3600, day days 86400, week weeks 604800, month months 2629800,
            year years 31557600""",
        "length": """mm 0.001, cm 0.01, m metre metres meter meters 1, inch inches 0.0254,
            ft foot feet 0.3048, km kilometre kilometres kilometer kilometers 1000, mi mile miles 1609.344""",
        "mass": """mcg µg μg microgram micrograms 1e-6, mg milligram milligrams 0.001, g gram grams 1,
            kg kilo kilos kilogram kilograms 1000, oz ounce ounces 28.3495, lb lbs 453.592""",
        "volume": "ml millilitres milliliters 0.001, cl 0.01, l litre litres liter liters 1",
        "data": "kb kilobytes 1e3, mb megabytes 1e6, gb gigabytes 1e9, tb terabytes 1e12",
        "celsius": "°c 1",
        "fahrenheit": "°f 1",
    }.items()
    for spelling, size in _table(sizes).items()
}
_WORD_AFTER = re.compile(r"[ -]?(°[cf]|%|[a-zµμ]+)")


def numbers(text: str) -> set[tuple[object, ...]]:
    """Each figure's value, whether a minus stands before it, and its unit."""
    found = set()
    for figure in figures(text):
        before, after = text[: figure.start][-2:], _WORD_AFTER.match(text[figure.end :].lower())
        sign = "" if before[-1:].isalpha() else before[-1:]
        unit = _UNITS.get(sign) or _UNITS.get(after[1] if after else "")
        is_negative = before.strip() in ("-", "−") and not before.endswith(" ")
        found.add((_value_of(figure), is_negative, unit))
    return found


def _value_of(figure: Figure) -> object:
    """What a figure stands for, however it is spelled. A date or a version, such as 3.11.2, is its parts."""
    if figure.minutes:
        return figure.minutes[0], "minutes"
    return figure.parts if math.isnan(figure.value) else f"{figure.value:.15g}"


def units(text: str) -> set[Unit]:
    """The measures that the text spells out, with or without a number."""
    spelled = (word.lstrip(digits).partition("'")[0] for word in words(text))
    found = (_UNITS.get(word) for word in spelled if len(word) > 3)
    return {unit for unit in found if unit and unit[0] != "%"}
