"""The words of a question that carry its meaning, in a form that survives rewording."""

import re
from typing import NamedTuple

from ..english import BASE_FORMS, STOP_WORDS, word_list, word_set
from ..text import WORD

KINDS = {
    "who": word_set("who whom whose person people individual individuals"),
    "where": word_set("where place location"),
    "when": word_set("when time date"),
    "why": word_set("why reason"),
    "how": word_set("how way number amount"),
}
"""The ways to ask for each kind of answer."""

_FRAME = word_set(
    """name names named called known tell explain identify please know certain kind type sort one whether
    specific particular thing many much s"""
).union(*KINDS.values())
_BASE_FORMS = BASE_FORMS | {"beaten": "beat", "found": "find", "rode": "ride"}

# An entailment model takes "copy" for "move" and "heavier" for "harder", so synonyms come from a list.
_SYNONYMS = word_list(
    """own/possess/owner write/author/writer/pen begin/start/commence end/finish buy/purchase
    build/construct beat/defeat direct/director invent/inventor create/creator paint/painter compose/composer
    discover/discoverer win/winner lead/leader marry/wed happen/occur live/reside get/obtain choose/select
    show/display use/employ need/require help/assist locate/situate main/chief/principal/primary large/big
    largest/biggest larger/bigger fastest/quickest fast/quick famous/renowned film/movie country/nation
    car/automobile doctor/physician illness/disease child/kid job/occupation/profession"""
)


class Term(NamedTuple):
    stem: str
    lead: tuple[str, ...]
    """The small words between it and the term before."""


def terms(text: str) -> list[Term]:
    found, lead = [], []
    for written in WORD.findall(text):
        word = plain(written)
        if word in STOP_WORDS or word in _FRAME:
            lead.append(word)
        else:
            found.append(Term(stem(word), tuple(lead)))
            lead = ["'s"] if written.lower().endswith(("'s", "’s")) else []
    return found


def stems(text: str) -> set[str]:
    return {term.stem for term in terms(text)}


def plain_words(text: str) -> list[str]:
    return [plain(word) for word in WORD.findall(text)]


def plain(word: str) -> str:
    word = word.lower().replace("’", "'")
    return "not" if word.endswith("n't") or word == "cannot" else word.removesuffix("'s")


def stem(word: str) -> str:
    """The same for a word's inflections and its listed synonyms."""
    root = _root(word)
    return _SYNONYM_ROOTS.get(root, root)


def _root(word: str) -> str:
    bare = re.sub(r"(?<=\w\w)(?:ie[sd]|ing|e[sd]|(?<!s)s)$", "", _BASE_FORMS.get(word, word))
    return re.sub(r"([a-z])\1$", r"\1", re.sub(r"(?<=\w\w)[ey]$", "", bare))


_SYNONYM_ROOTS = {
    _root(word): _root(group.partition("/")[0]) for group in _SYNONYMS for word in group.split("/")
}
