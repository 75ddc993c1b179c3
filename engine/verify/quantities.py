"""Numbers, dates, times and units: what is exact in a claim, and what entailment models are bad at."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Literal, NamedTuple

ROUNDING = 0.02
"""The most that rounding may change a value, as a share of it: 187.46 for 187.4567, but not 3 for 2.5."""
ROUGHLY = 0.1
MOST_OPERANDS = 12
SMALL = 12
"""Almost any passage has two numbers that give a bare number up to this."""


def _table(text: str) -> dict[str, float]:
    """From rows of spellings, each ending in what they stand for."""
    rows = (row.split() for row in text.split(","))
    return {spelling: float(row[-1]) for row in rows for spelling in row[:-1]}


_COUNTING = """two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen""".split()  # noqa: SIM905
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_SPELLED = {word: value for value, word in enumerate(["one", *_COUNTING], 1)} | {
    word: 10 * value for value, word in enumerate(_TENS, 2)
}
_MONTHS = """january february march april may june july august september october november
december""".split()  # noqa: SIM905
_MAGNITUDES = _table(
    """hundred 1e2, thousand tausend mille mil 千 1e3, 万 萬 1e4, lakh 1e5, crore 1e7, 亿 億 1e8,
    million millions millionen millón millones milhão milhões milione milioni miljoen mio mn 1e6,
    billion billions bn milliard milliards milliarde milliarden miliardi miljard mrd 1e9, trillion tn 1e12"""
)
_LETTERS = _table("k K 1e3, M 1e6, B 1e9")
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
_MONEY = ("dollar", "euro", "pound")


def _any(spellings: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))


_MONTH = rf"(?-i:(?=[A-Z]))(?:{_any([*_MONTHS, *(month[:3] for month in _MONTHS), 'sept'])})\b\.?"
_ORDINAL = r"(?:st|nd|rd|th)?"
_QUANTITY = re.compile(
    rf"""(?:(?<![a-z\d])(?<!\d[.,])|(?<=\dT))(?:
      (?P<iso>\d{{4}}(?:[-/]\d\d?[-/]\d\d?|年\d\d?月\d\d?日))(?!\d)
    | (?P<numeric>\d\d?[./]\d\d?[./]\d{{4}})(?!\d)
    | (?P<named>{_MONTH}[ ]\d\d?{_ORDINAL}\b|\d\d?{_ORDINAL}\.?[ ](?:of[ ])?{_MONTH})
      (?:,?[ ](?P<year>\d{{4}})\b)?
    | (?P<hour>[012]?\d)(?::(?P<minute>[0-5]?\d)(?::\d\d)?(?!\d)|(?=[ ]?[ap]\.?m\b))
      (?:[ ]?(?P<half>[ap])(?:\.m\.|m\b))?
    | (?P<sign>(?<![\w%)])(?<!\d[ ])[-−])?(?:(?P<currency>[$€£¥₹]|usd|eur|gbp)[ ]?)?
      (?P<amount>
        (?:(?P<digits>\d{{1,3}}(?:[ \u00a0\u202f']\d{{3}})+(?!\d)(?:[.,]\d+)?|\d+(?:[.,]\d+)*)
          |(?P<spelled>(?:{_any(_TENS)})-(?:{_any(["one", *_COUNTING[:8]])})|{_any([*_COUNTING, *_TENS])}
            |one(?=[ -](?:{_any([*_MAGNITUDES, *_UNITS])})\b))\b)
        (?:[ ]?(?P<magnitude>{_any(list(_MAGNITUDES))})(?![a-z])
          |(?P<letter>(?-i:[kKMB])|(?(currency)[mb]|(?!)))\b)?
      )(?:[ -]?(?P<unit>{_any(list(_UNITS))})(?![a-zà-ÿ'’]))?
    )""",
    re.IGNORECASE | re.VERBOSE,
)


class Quantity(NamedTuple):
    start: int
    end: int
    text: str
    kind: Literal["number", "date", "clock"]
    values: tuple[float, ...]
    """Each way to read it: 1,500 is 1500 or 1.5. A date is YYYYMMDD or MMDD, and a clock counts minutes."""
    parts: tuple[float, ...]
    """The plain numbers in it, by which a language whose words are not known here still matches."""
    amount: str = ""
    """A number without its sign and unit."""
    step: float = 1.0
    """What its last digit counts."""
    dimension: str = ""
    size: float = 1.0
    """Of its unit, in the dimension's own."""
    negative: bool = False


def quantities(text: str) -> list[Quantity]:
    return [found for match in _QUANTITY.finditer(text) if (found := _read(match))]


def units(text: str) -> set[tuple[str, float]]:
    """The measures that the text spells out, with or without a number."""
    found = (_UNITS.get(word) for word in re.findall(r"[a-z]{4,}", text.lower()))
    return {unit for unit in found if unit and unit[0] != "%"}


def _read(match: re.Match[str]) -> Quantity | None:
    place = (*match.span(), match[0])
    if match["amount"]:
        return _number(match)
    parts = [int(part) for part in re.findall(r"\d+", match[0])]
    if match["hour"]:
        hour, minute = int(match["hour"]), int(match["minute"] or 0)
        if match["half"]:
            hours = [hour % 12 + 12 * (match["half"].lower() == "p")]
        else:
            hours = [hour % 24, hour + 12] if 0 < hour < 12 else [hour % 24]
        return Quantity(*place, "clock", tuple(60 * each + minute for each in hours), (hour, *hours, minute))
    if match["named"]:
        name = re.findall(r"[A-Z][A-Za-z]{2}", match[0])[0].lower()
        month = next((number for number, each in enumerate(_MONTHS, 1) if each.startswith(name)), 0)
        dates = [(int(match["year"] or 0), month, parts[0])]
    else:
        dates = [parts] if match["iso"] else [parts[::-1], (parts[2], parts[0], parts[1])]
    values = tuple(10000 * year + 100 * month + day for year, month, day in dates)
    return Quantity(*place, "date", values, tuple(parts))


def _number(match: re.Match[str]) -> Quantity | None:
    if match["spelled"]:
        readings = [str(sum(_SPELLED.get(word, 0) for word in match["spelled"].lower().split("-")))]
    elif not (readings := _readings(re.sub(r"[^\d.,]", "", match["digits"]))):
        return None
    letter = match["letter"] or ""
    scale = _MAGNITUDES.get((match["magnitude"] or "").lower()) or _LETTERS.get(letter.upper(), 1)
    dimension, size = _UNITS.get((match["currency"] or match["unit"] or "").lower(), ("", 1))
    end = match.end("amount") if match["currency"] else match.end()
    plain = tuple(map(float, readings))
    # "2 300" may be two numbers.
    apart = (
        map(float, match["digits"].split()) if re.fullmatch(r"\d+(?: \d+)+", match["digits"] or "") else ()
    )
    return Quantity(
        match.start(),
        end,
        match.string[match.start() : end],
        "number",
        tuple(value * scale for value in plain),
        tuple(apart),
        match["amount"],
        scale * 10 ** -len(readings[0].partition(".")[2]),
        dimension,
        size,
        bool(match["sign"]),
    )


def _readings(digits: str) -> list[str]:
    """With a decimal point, the English way first. None for a version number or a long identifier."""
    found = [
        digits.replace(group, "").replace(point, ".")
        for group, point in (",.", ".,")
        if re.fullmatch(
            rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}})(?:[{point}]\d+)?", digits
        )
    ]
    return list(dict.fromkeys(found)) if len(digits) <= 15 else []


def agrees(claimed: Quantity, given: Quantity, in_cents: bool = False) -> bool:
    """Whether `claimed` says what `given` does, but for spelling, unit, rounding and sign."""
    if claimed.kind != given.kind:
        if claimed.kind == "number":
            return not claimed.dimension and claimed.values[0] in given.parts
        return given.kind == "number" and not given.dimension and _is_part(claimed, given)
    if claimed.kind != "number":
        return any(
            mine == theirs or (claimed.kind == "date" and min(mine, theirs) == max(mine, theirs) % 10000)
            for mine in claimed.values
            for theirs in given.values
        )
    if claimed.values[0] in given.parts or any(part in given.values for part in claimed.parts):
        return True
    return any(
        _rounds_to(mine, theirs, claimed.step)
        for theirs in _converted(given, claimed, in_cents)
        for mine in claimed.values
    )


def is_near(claimed: Quantity, given: Quantity) -> bool:
    """A round number beside a close value. Whether it says "about" or "over" is the model's to read."""
    if claimed.kind != "number" or given.kind != "number" or claimed.values[0] % (10 * claimed.step):
        return False
    mine = claimed.values[0]
    return any(abs(mine - theirs) <= ROUGHLY * theirs for theirs in _converted(given, claimed, False))


def _is_part(claimed: Quantity, given: Quantity) -> bool:
    if claimed.kind == "date":
        return given.values[0] == claimed.values[0] % 100
    return 60 * given.values[0] in claimed.values or claimed.parts[0] == given.values[0]


def _rounds_to(rounded: float, exact: float, step: float) -> bool:
    return abs(rounded - exact) <= min(step / 2, ROUNDING * exact) + 1e-9 * exact


def _converted(given: Quantity, into: Quantity, in_cents: bool) -> Iterator[float]:
    for value in given.values:
        if given.dimension == into.dimension:
            yield value * given.size / into.size
        elif not (given.dimension and into.dimension):
            yield value
            if into.dimension == "%" and value < 1:
                yield value * 100
            if in_cents and not given.dimension:
                yield value / 100
        elif given.dimension == "cent" and into.dimension in _MONEY:
            yield value / 100
        elif given.dimension in _MONEY and into.dimension == "cent":
            yield value * 100
        elif (given.dimension, into.dimension) == ("celsius", "fahrenheit"):
            yield abs((-value if given.negative else value) * 1.8 + 32)
        elif (given.dimension, into.dimension) == ("fahrenheit", "celsius"):
            yield abs(((-value if given.negative else value) - 32) / 1.8)


def counts_cents(text: str) -> bool:
    """As in a field named `price_cents`."""
    return re.search(r"(?i)\bcents\b", text) is not None


def respelled(text: str, claimed: Sequence[Quantity]) -> str:
    """`text`, with each quantity that a claim repeats spelled as the claim spells it."""
    pieces, done, in_cents = [], 0, counts_cents(text)
    for given in quantities(text) if claimed else ():
        same = [each for each in claimed if each.kind == given.kind and agrees(each, given, in_cents)]
        spelling = given.text
        if same and all(each.text != given.text for each in same):
            spelling = _spelling(same[0], given)
        if given.negative and same and not same[0].negative:
            spelling = f"minus {spelling.lstrip('-−')}"
        pieces += [text[done : given.start], spelling]
        done = given.end
    return "".join([*pieces, text[done:]])


def _spelling(claimed: Quantity, given: Quantity) -> str:
    """It must not lend the evidence a year, a unit or a sign that only the claim has."""
    if given.kind == "date":
        return claimed.text if set(claimed.values) & set(given.values) else given.text
    if given.kind == "clock":
        return claimed.text
    if claimed.parts or given.parts:
        return given.text
    rescaled = not _rounds_to(claimed.values[0], given.values[0], claimed.step)
    if claimed.dimension and (given.dimension or rescaled):
        return "-" * given.negative + claimed.text.lstrip("-−")
    return given.text.replace(given.amount, claimed.amount)


def derive(result: Quantity, given: Sequence[Quantity], chosen: Sequence[Quantity]) -> str | None:
    """The sum, difference, multiple or share that gives `result`, as a formula.

    `given` are the evidence's numbers, and `chosen` those of the question and the claim. A factor must be
    one of the latter, and terms must have one unit, or most small numbers could be made from any passage.
    """
    if result.kind != "number" or (result.values[0] <= SMALL and not result.dimension):
        return None
    given, chosen = (_distinct(each) for each in (given, chosen))
    alike = [each for each in _distinct([*given, *chosen]) if each.dimension in ("", result.dimension)]
    for value, formula in _calculations(alike, given, chosen, result):
        if _rounds_to(result.values[0], value, result.step):
            return f"{formula} = {result.text}"
    return None


def _distinct(found: Sequence[Quantity]) -> list[Quantity]:
    numbers = {(each.values[0], each.dimension): each for each in found if each.kind == "number"}
    return [each for each in numbers.values() if each.values[0]][:MOST_OPERANDS]


def _calculations(
    alike: Sequence[Quantity], given: Sequence[Quantity], chosen: Sequence[Quantity], result: Quantity
) -> Iterator[tuple[float, str]]:
    def value(each: Quantity) -> float:
        return each.values[0] * (each.size / result.size if each.dimension else 1)

    for base in alike:
        for share in (each for each in (*given, *chosen) if each.dimension == "%" and each is not base):
            part = value(base) * share.values[0] / 100
            yield part, f"{share.text} of {base.text}"
            yield value(base) - part, f"{base.text} less {share.text}"
            yield value(base) + part, f"{base.text} plus {share.text}"
        counts = [each for each in chosen if each is not base and each.dimension not in ("%", *_MONEY)]
        for count in counts:
            yield value(base) * count.values[0], f"{count.text} × {base.text}"
            yield value(base) / count.values[0], f"{base.text} ÷ {count.text}"
        for one, other in combinations(counts, 2):
            product = value(base) * one.values[0] * other.values[0]
            yield product, f"{one.text} × {other.text} × {base.text}"
    for count in (2, 3):
        for terms in combinations(alike, count):
            if len({each.dimension for each in terms}) == 1:
                yield sum(map(value, terms)), " + ".join(each.text for each in terms)
                if count == 2:
                    less, more = sorted(terms, key=value)
                    yield value(more) - value(less), f"{more.text} − {less.text}"
