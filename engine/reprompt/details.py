"""Checks, word by word, that a paraphrase asks for the same thing as its question.

An entailment model forgives a swapped role, another unit or a lost condition too often to do this alone.
"""

import re
from typing import NamedTuple

from ..text import STOP_WORDS, WORD
from .protect import FORMAT, literal_ranges
from .question import QUESTION_WORD, YES_OR_NO


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each of these changes the answer, and none has a safe synonym.
_DECISIVE = _words(
    """not no never neither nor none without except only first last next most least more less fewer before
    after above below over under between against since until up down out off all both each every or if
    unless than other same again still must should may might will would"""
)
_NUMBERS = _words(
    """two three four five six seven eight nine ten eleven twelve twenty hundred thousand million billion
    half twice once second third fourth fifth"""
)
_REFERENCES = _words(
    "he him his she her hers it its they them their this these those we our my your there then"
)
_KINDS = {
    "who": _words("who whom whose person people individual individuals"),
    "where": _words("where place location"),
    "when": _words("when time date"),
    "why": _words("why reason"),
    "how": _words("how way number amount"),
}
_FRAME = _words(
    """name named called known tell explain identify please know certain kind type sort one whether
    specific particular thing many much s"""
).union(*_KINDS.values())
_PREPOSITIONS = _words("of by from to into for with in on at during about through as")
_SETTINGS = _words("in on at during")
_COPULAS = _words("is are was were")
_IRREGULAR = dict(
    pair.split(":")
    for pair in """won:win wrote:write written:write sang:sing sung:sing ran:run made:make took:take
    taken:take gave:give given:give became:become began:begin begun:begin led:lead held:hold came:come
    went:go got:get sold:sell bought:buy built:build fought:fight flew:fly flown:fly left:leave lost:lose
    met:meet paid:pay said:say saw:see seen:see sent:send shot:shoot spoke:speak spoken:speak stood:stand
    taught:teach told:tell wore:wear worn:wear ate:eat eaten:eat beaten:beat drove:drive driven:drive
    fell:fall grew:grow grown:grow kept:keep meant:mean rode:ride sank:sink sunk:sink found:find
    broke:break broken:break chose:choose chosen:choose drew:draw drawn:draw""".split()  # noqa: SIM905
)
_POLITE = re.compile(r"(?:can|could|would|do) you (?:please )?(?:tell me|know|name|explain) ", re.IGNORECASE)
_SYMBOLS = re.compile(r"[$€£¥%°+=<>*^#]|(?<!\w)-(?=\d)|\w+(?:_\w+)+|\w+\(\)")
_DEMONSTRATIVE = re.compile(r"\b(?:is|was|does|did|of|in|about|for|to|at|do) (that)\b", re.IGNORECASE)


class Term(NamedTuple):
    """A word that carries meaning."""

    stem: str
    lead: tuple[str, ...]
    """The small words between it and the term before."""


class Change(NamedTuple):
    lost: frozenset[str]
    added: frozenset[str]


def keeps_details(question: str, paraphrase: str) -> bool:
    return (
        _keeps_literals(question, paraphrase)
        and _keeps_small_words(question, paraphrase)
        and _facts(question) == _facts(paraphrase)
        and _asks_alike(question, paraphrase)
        and _keeps_roles(_terms(question), _terms(paraphrase))
    )


def changed_terms(question: str, paraphrase: str) -> Change:
    before, after = ({term.stem for term in _terms(text)} for text in (question, paraphrase))
    return Change(frozenset(before - after), frozenset(after - before))


def _keeps_literals(question: str, paraphrase: str) -> bool:
    """Quotations, code, format instructions and names, letter for letter; and no new name."""
    literals = [question[start:end] for start, end in literal_ranges(question)]
    return (
        all(literal in paraphrase for literal in literals)
        and all(rule.lower() in paraphrase.lower() for rule in FORMAT.findall(question))
        and _names(question) <= set(_lower(paraphrase))
        and _names(paraphrase) <= set(_lower(question))
    )


def _names(text: str) -> set[str]:
    """Words that have a capital although no sentence starts there, or that are not English."""
    return {
        _plain(match[0])
        for match in WORD.finditer(text)
        if not _plain(match[0]).isascii()
        or (not match[0].islower() and text[: match.start()].rstrip()[-1:] not in ".?!")
    } - {"i"}


def _keeps_small_words(question: str, paraphrase: str) -> bool:
    before, after = _lower(question), _lower(paraphrase)
    references = _REFERENCES.intersection(before) | set(_DEMONSTRATIVE.findall(question.lower()))
    decisive = [_DECISIVE.intersection(words) for words in (before, after)]
    return references <= set(after) and decisive[0] == decisive[1]


def _facts(text: str) -> set[str]:
    """Symbols, numbers, and the unit that follows each number."""
    facts = set(_SYMBOLS.findall(text))
    for match in WORD.finditer(text):
        word = _plain(match[0])
        if word in _NUMBERS or word[0].isdigit():
            unit = re.match(r"[ -]([a-z]+)", text[match.end() :])
            has_unit = unit and unit[1] not in STOP_WORDS and not re.fullmatch(r"(?:1\d|20)\d\ds?", word)
            facts.add(f"{word} {_stem(unit[1])}" if unit and has_unit else word)
    return facts


def _asks_alike(question: str, paraphrase: str) -> bool:
    """Both ask for a person, or both for a place, and so on."""
    kinds = _kind(question), _kind(paraphrase)
    if "whether" in kinds or "" in kinds:
        return kinds[0] == kinds[1]
    before, after = set(_lower(question)), set(_lower(paraphrase))
    if (
        any((word in before) != (word in after) for word in ("many", "much"))
        and "number" not in before | after
    ):
        return False
    # "Who was it?" may follow "a certain king", which the check on terms has already tied to the question.
    return all(
        kind not in _KINDS or _KINDS[kind] & other or (kind == "who" and other & {"which", "name"})
        for kind, other in zip(kinds, (after - {"name"}, before), strict=True)
    )


def _kind(text: str) -> str:
    """The question word, "whether" for yes or no, and nothing for a statement."""
    text = _POLITE.sub("", text.lower(), count=1)
    if text.startswith(("whether ", "if ")) or (YES_OR_NO.match(text) and text.endswith("?")):
        return "whether"
    if text.startswith(("name ", "identify ")):
        return "what"
    found = QUESTION_WORD.findall(text)
    if not found:
        return ""
    # A later "who", "where" or "when" beside a "which" or "what" only opens a clause.
    if not text.startswith(found[0]) and {"which", "what"}.intersection(found):
        return "what"
    return "who" if found[0].startswith("who") else found[0]


def _terms(text: str) -> list[Term]:
    terms, lead = [], []
    for written in WORD.findall(text):
        word = _plain(written)
        if word in STOP_WORDS or word in _FRAME:
            lead.append(word)
            continue
        terms.append(Term(_stem(word), tuple(lead)))
        lead = ["'s"] if written.lower().endswith(("'s", "’s")) else []
    return terms


def _keeps_roles(before: list[Term], after: list[Term]) -> bool:
    """Neighbours may change places only in the ways that English allows without a change of meaning."""
    stems = [term.stem for term in before], [term.stem for term in after]
    shared = [term for term in before if stems[0].count(term.stem) == 1 and term.stem in stems[1]]
    moved = {term.stem: term for term in reversed(after)}
    runs = _runs(shared, [stem for stem in dict.fromkeys(stems[1]) if any(stem == t.stem for t in shared)])
    for (first, first_place), (second, second_place) in zip(runs, runs[1:], strict=False):
        if second_place == first_place - 1 and not _may_swap(
            first, second, moved[first.stem], moved[second.stem]
        ):
            return False
    return all(_keeps_preposition(term, moved[term.stem], stems) for term in shared)


def _runs(terms: list[Term], new_order: list[str]) -> list[tuple[Term, int]]:
    """The first term of each run that stayed together, with the run's rank in the new order."""
    places = [new_order.index(term.stem) for term in terms]
    heads = [i for i, place in enumerate(places) if i == 0 or place != places[i - 1] + 1]
    ranks = sorted(places[i] for i in heads)
    return [(terms[i], ranks.index(places[i])) for i in heads]


def _may_swap(first: Term, second: Term, new_first: Term, new_second: Term) -> bool:
    asked_about = any({"which", "what", "many", "much"}.intersection(term.lead) for term in (first, second))
    adjunct = any(
        _preposition(old) == _preposition(new) not in ("", "of", "by")
        for old, new in ((first, new_first), (second, new_second))
    )
    old_link, new_link = set(second.lead), set(new_first.lead)
    if old_link & new_link & {"of", "by"} and not asked_about:
        return False
    turned = bool((old_link ^ new_link) & {"by", "of", "'s"})
    equated = bool(old_link & _COPULAS and new_link & _COPULAS)
    return asked_about or adjunct or turned or equated


def _keeps_preposition(old: Term, new: Term, stems: tuple[list[str], list[str]]) -> bool:
    was, now = _preposition(old), _preposition(new)
    if was and now:
        return was == now or {was, now} <= _SETTINGS | {"of"}
    # "Who killed Abel?" is not "Who was killed by Abel?".
    earlier = [order[: order.index(old.stem)][-1:] for order in stems]
    return "by" not in (was, now) or earlier[0] != earlier[1] or "which" in old.lead or "what" in old.lead


def _preposition(term: Term) -> str:
    """The one that governs the term."""
    lead = [word for word in term.lead if word not in ("a", "an", "the", "which", "what", "certain")]
    return lead[-1] if lead and lead[-1] in _PREPOSITIONS else ""


def _lower(text: str) -> list[str]:
    return [_plain(word) for word in WORD.findall(text)]


def _plain(word: str) -> str:
    word = word.lower().replace("’", "'")
    return "not" if word.endswith("n't") or word == "cannot" else word.removesuffix("'s")


def _stem(word: str) -> str:
    stem = re.sub(r"(?<=\w\w)(?:ie[sd]|ing|e[sd]|e|y|(?<!s)s)$", "", _IRREGULAR.get(word, word))
    return re.sub(r"([a-z])\1$", r"\1", stem)
