"""Checks that a paraphrase keeps who does what to whom, from word order and prepositions."""

from itertools import pairwise

from ..english import word_set
from .terms import Term, plain_words, terms

_SETTINGS = word_set("in on at during")
_PREPOSITIONS = _SETTINGS | word_set("of by from to into for with about through as")
_COPULAS = word_set("is are was were")
_ASKING = word_set("which what many much certain")
_FILLERS = _ASKING | word_set("a an the one")
_ASKED_FOR = "?"


def keeps_roles(question: str, paraphrase: str) -> bool:
    """The two must have the same terms."""
    old, new = _first_uses(question), _first_uses(paraphrase)
    voice_turned = ("by" in plain_words(question)) != ("by" in plain_words(paraphrase))
    if voice_turned and list(old) == list(new):
        # "Who killed Abel?" is not "Who was killed by Abel?".
        return False
    return (
        all(_same_preposition(old[stem], new[stem]) for stem in old)
        and _same_objects(question, paraphrase)
        and all(
            voice_turned or _may_swap(old[a], old[b], new[a], new[b]) for a, b in _swaps(list(old), list(new))
        )
    )


def _first_uses(text: str) -> dict[str, Term]:
    first: dict[str, Term] = {}
    for term in terms(text):
        first.setdefault(term.stem, term)
    return first


def _same_preposition(old: Term, new: Term) -> bool:
    """A flight from Rome must not become a flight to Rome."""
    both = {_preposition(old), _preposition(new)}
    return len(both) == 1 or "" in both or both <= _SETTINGS | {"of"}


def _same_objects(question: str, paraphrase: str) -> bool:
    """What follows "wife of" in one must follow it in the other."""
    old, new = _objects(question), _objects(paraphrase)
    return all(old[link] == new[link] for link in old.keys() & new.keys())


def _objects(text: str) -> dict[tuple[str, str], str]:
    """A stranded preposition, as in "the king she was the wife of", points at what is asked for."""
    objects = {}
    for head, term in pairwise(terms(f"{text} what end")):
        if term.lead and (preposition := term.lead[0]) in _PREPOSITIONS - _SETTINGS:
            named = _preposition(term) == preposition and not _is_asked_for(term)
            objects[head.stem, preposition] = term.stem if named else _ASKED_FOR
    return objects


def _swaps(old: list[str], new: list[str]) -> list[tuple[str, str]]:
    """Neighbouring runs of terms that changed places, each named by its first term."""
    places = [new.index(stem) for stem in old]
    heads = [stem for i, stem in enumerate(old) if i == 0 or places[i] != places[i - 1] + 1]
    new_neighbours = set(pairwise(sorted(heads, key=new.index)))
    return [(first, second) for first, second in pairwise(heads) if (second, first) in new_neighbours]


def _may_swap(first: Term, second: Term, new_first: Term, new_second: Term) -> bool:
    """English may move what is asked for, a phrase with its preposition, and the sides of "is" or "'s"."""
    pairs = ((first, new_first), (second, new_second))
    # In "What causes tides?" a verb follows "what", and it is told by having no determiner once it has moved.
    if any(_is_asked_for(old) and _FILLERS.intersection(new.lead) for old, new in pairs):
        return True
    if any(_preposition(old) == _preposition(new) not in ("", "of") for old, new in pairs):
        return True
    old_link, new_link = set(second.lead), set(new_first.lead)
    if "of" in old_link & new_link:
        return False
    return bool((old_link ^ new_link) & {"of", "'s"} or (old_link & _COPULAS and new_link & _COPULAS))


def _is_asked_for(term: Term) -> bool:
    lead = [word for word in term.lead if word not in ("type", "kind", "sort", "of")]
    return bool(lead) and lead[-1] in _ASKING


def _preposition(term: Term) -> str:
    """The one that governs the term, if any does."""
    lead = [word for word in term.lead if word not in _FILLERS]
    return lead[-1] if lead and lead[-1] in _PREPOSITIONS else ""
