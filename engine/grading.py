"""Decides whether an answer agrees with a gold answer: whole words, and numbers by their value."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

from .text import NUMBER_WORDS

_ARTICLES = frozenset({"a", "an", "the"})
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8, "億": 8}

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han have no spaces, and Korean joins its particles to a name.
_UNSPACED = (
    r"\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
)
_VOWEL_SIGNS = "".join(c for c in map(chr, range(0x900, 0x1800)) if unicodedata.category(c).startswith("M"))
_LETTER = rf"[^\W\d_{_UNSPACED}]"
# Optional in Latin, Greek, Cyrillic, Hebrew and Arabic. The marks of other scripts make another word.
_ACCENTS = re.compile(r"[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c2\u064b-\u065f]")
_RAISED = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞²³¹⁰-⁹])")
_SYMBOLS = str.maketrans("−–’٫٬⁄", "--'.,/")
_TOKEN = re.compile(
    rf"""
    # A dash straight after a word or a number joins them, as in "COVID-19" and "1939-1945".
    (?P<minus> (?<!{_LETTER}) (?<![\d-]) (?<!\d[^,;:(=、]) -[$€£¥]? | minus\ )?
    (?P<number> \d{{1,3}} (?:[ ']\d{{3}})+ (?:[.,]\d+)? (?!\d) | (?:(?<![\w.])\.)? \d+ (?:[.,:/]\d+)* )
    (?P<decade> (?<=0) '?s\b )?
    | (?=\w)[{_UNSPACED}] [{_VOWEL_SIGNS}]*
    | {_LETTER} (?:{_LETTER}|[\d{_VOWEL_SIGNS}])*
    """,
    re.VERBOSE,
)
_GROUPED = re.compile(r"(?!0)\d{1,3}([,. '])(?:\d{2,3}\1)*\d{3}(?:(?!\1)[.,]\d+)?")


def is_right(answer: str, gold: Iterable[str]) -> bool:
    """Whether any gold answer appears in `answer`."""
    aliases = list(gold)
    for dot_groups in (False, True):
        padded = f" {normalise(answer, dot_groups)} "
        if any((plain := normalise(alias, dot_groups)) and f" {plain} " in padded for alias in aliases):
            return True
    return False


def answers_question(answer: str, gold: Sequence[str], question: str) -> bool:
    """Like `is_right`, but repeating the question earns nothing.

    Gold answers that the question contains are ignored, unless it contains them all.
    """
    fresh = [alias for alias in gold if not is_right(question, [alias])]
    return is_right(answer, fresh or gold)


def normalise(text: str, dot_groups: bool = False) -> str:
    """Lower-case words without accents, articles or punctuation, and each number in one spelling.

    `dot_groups` reads "1.500" as much of Europe does.
    """
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", _RAISED.sub(" ", text).casefold()))
    words: list[str | Decimal] = []
    for token in _tokens(unicodedata.normalize("NFC", plain).translate(_SYMBOLS), dot_groups):
        last = words[-1] if words else None
        if isinstance(token, Decimal):
            words.append(token)
        elif isinstance(last, Decimal) and token in _POWERS:
            words[-1] = last.scaleb(_POWERS[token])
        elif isinstance(last, Decimal) and last in range(20, 100, 10) and 0 < NUMBER_WORDS.get(token, 0) < 10:
            words[-1] = last + NUMBER_WORDS[token]
        else:
            words.append(Decimal(NUMBER_WORDS[token]) if token in NUMBER_WORDS else token)
    spelled = [word if isinstance(word, str) else _digits(word) for word in words]
    return " ".join([word for word in spelled if word not in _ARTICLES] or spelled)


def _tokens(text: str, dot_groups: bool) -> Iterator[str | Decimal]:
    for match in _TOKEN.finditer(text):
        if not (number := match["number"]):
            yield match[0]
        elif match["decade"]:
            yield f"{number}s"
        elif (value := _value(number, dot_groups)) is not None:
            yield value.copy_negate() if match["minus"] and value else value
        elif re.fullmatch(r"\d{1,3}[:/]\d{1,3}", number):
            yield f"-{number}" if match["minus"] else number
        else:
            yield from map(Decimal, re.findall(r"\d+", number))


def _value(number: str, dot_groups: bool) -> Decimal | None:
    """The value of a written number. None for a date, a time, a fraction or a list."""
    if (grouped := _GROUPED.fullmatch(number)) and (dot_groups or not re.fullmatch(r"\d+\.\d+", number)):
        number = number.replace(grouped[1], "")
    return Decimal(number.replace(",", ".")) if re.fullmatch(r"\d*[.,]?\d+", number) else None


def _digits(value: Decimal) -> str:
    written = f"{value:f}"
    return written.rstrip("0").rstrip(".") if "." in written else written
