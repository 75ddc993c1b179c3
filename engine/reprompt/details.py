"""Checks that a paraphrase keeps a question's literals, names, numbers, units and negation.

An entailment model too often misses a change in these. Everything that takes understanding is left to it.
"""

import re
from collections import Counter
from difflib import SequenceMatcher

from ..text import WORD, sentences, words
from .message import FORMAT, literal_ranges
from .quantities import Unit, numbers, units

_NEGATION = re.compile(
    r"""n['’]t\b | [不没沒未] | ない | ません | \bn['’](?=\w)
    | \b(?:not|no|never|none|neither|nor|cannot|without | nicht|kein\w*|nie|ohne | ne|jamais|sans|aucune?
    | nunca|sin|ning[uú]n\w* | non|senza | não|sem | niet|geen|zonder | не|нет|без | bez | değil)\b""",
    re.IGNORECASE | re.VERBOSE,
)
_SYMBOL = re.compile(r"[$€£¥%°+=<>*^#]|\w+(?:_\w+)+|\w+\(\)|(?<=\d )[-/×÷](?= \d)")
_MISTYPED = 0.8
"""The least similarity at which two spellings count as one name."""


def keeps_details(question: str, paraphrase: str, language: str | None = "en") -> bool:
    literals = [question[start:end] for start, end in literal_ranges(question)]
    return (
        all(literal in paraphrase for literal in literals)
        and all(rule.lower() in paraphrase.lower() for rule in FORMAT.findall(question))
        and set(_SYMBOL.findall(question)) == set(_SYMBOL.findall(paraphrase))
        and numbers(question) == numbers(paraphrase)
        and _same_units(units(question), units(paraphrase))
        and bool(_NEGATION.search(question)) == bool(_NEGATION.search(paraphrase))
        # In German every noun has a capital.
        and (
            language == "de" or (_has_names_of(question, paraphrase) and _has_names_of(paraphrase, question))
        )
    )


def _same_units(before: set[Unit], after: set[Unit]) -> bool:
    """Whether the units agree.

    A unit of time may be missing on one side, since "each month" can become "monthly". It may not change.
    """
    changed = before ^ after
    return all(kind == "time" for kind, _ in changed) and (changed <= before or changed <= after)


def _has_names_of(source: str, other: str) -> bool:
    """Whether `other` has every name in `source`. A name is a capitalised word that starts no sentence."""
    starts, given = {start for start, _ in sentences(source)}, _spellings(other)
    names = (
        match[0]
        for match in WORD.finditer(source)
        if match[0] != match[0].lower() and match[0].replace("’", "'").partition("'")[0] != "I"
        if WORD.search(source, max(start for start in starts if start <= match.start()), match.start())
    )
    return all(any(_is_same(part, word) for word in given) for name in names for part in _spellings(name))


def _spellings(text: str) -> list[str]:
    """The words of a text, without what an apostrophe joins on, as in "Ann's" and "d'Europe"."""
    return [max(word.split("'"), key=len) for word in words(text)]


def _is_same(name: str, word: str) -> bool:
    """Whether two words are one name, apart from an ending ("Russia", "Russian") or a typo."""
    shorter, longer = sorted((name, word), key=len)
    if name == word or len(shorter) < 4:
        return name == word
    if longer.startswith(shorter[:-1]) and len(longer) - len(shorter) <= 3:
        return len(shorter) > 4 or longer.startswith(shorter)
    # A typo drops, doubles or swaps letters. A different letter makes another name: Iceland, Ireland.
    slips = Counter(shorter) <= Counter(longer) and len(longer) - len(shorter) <= 1
    return slips and name[0] == word[0] and SequenceMatcher(None, name, word).ratio() >= _MISTYPED
