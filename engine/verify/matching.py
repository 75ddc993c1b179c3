"""Lays a claim beside the evidence: which of its words, names and numbers are there, and where."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import pairwise

from .claims import Claim
from .evidence import Evidence, Line
from .terms import NEGATION, Term, spellings, terms

_CLAUSE_BREAK = re.compile(
    r"\b(?:but|however|while|although|though|yet)\b|;"
    r"|(?:,|\band) (?:it|its|they|the|there|all|has|offers)\b|, and\b(?= \w+s\b)",
    re.I,
)
_ADMITS_GAP = re.compile(
    r"\b(?:information|details?|specif\w+|mention\w*|unknown|unclear|listed|data)\b", re.I
)
_UNAVAILABLE = re.compile(r"[^,.;]{0,40}\b(?:is|are)(?: not|n['’]t)\b|\"?: (?:false|no)\b", re.I)


class Match:
    def __init__(self, claim: Claim, evidence: Evidence) -> None:
        self.claim, self.evidence = claim, evidence
        self.asked = terms(claim.question)
        self.keys = keys_of(claim.terms)
        self.near = evidence.nearest(self.keys | keys_of(self.asked))
        self.near_keys = frozenset().union(*(line.keys for line in self.near))
        self.unseen = [term for term in claim.terms if not evidence.has(term)]

    @property
    def premise(self) -> str:
        return " ".join(line.text for line in sorted(self.near))

    @property
    def pair(self) -> tuple[str, str]:
        return self.premise, self.claim.statement

    @cached_property
    def reply(self) -> list[Term]:
        """What the claim adds to its question. A yes, a no or a choice between options adds no word."""
        if not self.claim.terms:
            return self.asked
        new = [term for term in self.claim.terms if term.key not in keys_of(self.asked)]
        return new or (self.claim.terms if " or " in self.claim.question else [])

    @cached_property
    def misplaced(self) -> list[Term]:
        """Names and numbers that the evidence has, but not where it speaks of this."""
        facts = (term for term in self.claim.terms if term.kind != "word" and term not in self.unseen)
        return [term for term in facts if term.key not in self.near_keys]

    @cached_property
    def replaced(self) -> list[Term]:
        """Names and numbers that stand where the evidence has another of their kind."""
        anywhere, nearest = self._fact_slots(self.near), self._fact_slots(self.near[:1])
        found = []
        for term, neighbours in _neighbours(self.claim.terms):
            # The other lines were chosen to hold what the nearest lacks, so they vouch for no number.
            moved = term.kind == "number" and bool(self.near) and term.key not in self.near[0].keys
            slots = anywhere if term in self.unseen else nearest if moved else ()
            if any((term.kind, neighbour) in slots for neighbour in (*neighbours, None)):
                found.append(term)
        return found

    @cached_property
    def on_topic(self) -> float:
        """How much of the claim and its question is in the premise, leaving aside what was replaced."""
        topic = [term for term in (*self.claim.terms, *self.asked) if term not in self.replaced]
        return sum(term.key in self.near_keys for term in topic) / max(len(topic), 1)

    @cached_property
    def switches(self) -> list[tuple[Term, Line]]:
        """The claim's mentions of yes-or-no fields that say the opposite, or are unknown."""
        if not self.evidence.switches:
            return []
        said = set(spellings(self.claim.text, self.claim.terms))
        named = [(line, line.switch) for line in self.evidence.switches if line.switch]
        shared = Counter(key for name in {switch.name for _, switch in named} for key in keys_of(terms(name)))
        mentions: dict[Term, list[tuple[Line, bool]]] = {}
        for line, switch in named:
            if term := self._mention(switch.name, shared, said):
                admitted = switch.value is None and _ADMITS_GAP.search(self.claim.text) is not None
                agrees = admitted or (switch.value is not None and switch.value != self._denies(term))
                mentions.setdefault(term, []).append((line, agrees))
        return [(term, seen[0][0]) for term, seen in mentions.items() if not any(ok for _, ok in seen)]

    def swapped(self, found: Sequence[Term]) -> int:
        """How many unseen terms fill a slot in which the evidence has another: "an hour" for "a day"."""
        slots = {slot for line in self.near for _, slot in _neighbours(line.terms)}
        return sum(slot in slots and not self.evidence.has(term) for term, slot in _neighbours(found))

    def disorder(self, found: Sequence[Term]) -> float:
        """How far `found` departs from the order of the nearest line, as when two roles are exchanged."""
        places = {term.key: term.start for term in self.near[0].terms} if self.near else {}
        order = [places[term.key] for term in found if term.key in places]
        return sum(first > second for first, second in pairwise(order)) / max(len(order), 3)

    def share_in(self, keys: Collection[str], wanted: Sequence[Term]) -> float:
        """How much of `wanted` is among `keys`. Rare words count for more."""
        weights = {term.key: self.evidence.rarity(term.key) for term in wanted}
        return sum(w for key, w in weights.items() if key in keys) / sum(weights.values()) if weights else 1.0

    def _fact_slots(self, lines: Sequence[Line]) -> set[tuple[str, str | None]]:
        """Beside which words `lines` have names and numbers of their own. A bare answer fits any."""
        known = self.keys | keys_of(self.asked)
        return {
            (term.kind, neighbour)
            for line in lines
            for term, neighbours in _neighbours(line.terms)
            if term.kind != "word" and term.key not in known
            for neighbour in ((None,) if self.claim.bare else neighbours)
        }

    def _mention(self, name: str, shared: Counter[str], said: set[str]) -> Term | None:
        words = terms(name)
        telling = {term.key for term in words if shared[term.key] == 1} or keys_of(words)
        ending = "".join(name.split()[-2:])
        if not (telling and telling <= said and words[-1].end == len(name)):
            telling = keys_of(terms(ending)) & said
            if len(words) > 1 and not telling & self.keys:
                telling = {words[-1].key} if telling else set()
        return next((term for term in self.claim.terms if term.key in telling), None)

    def _denies(self, term: Term) -> bool:
        clause = _CLAUSE_BREAK.split(self.claim.text[: term.start])[-1]
        return bool(NEGATION.search(clause) or _UNAVAILABLE.match(self.claim.text, term.end))


def keys_of(found: Sequence[Term]) -> frozenset[str]:
    return frozenset(term.key for term in found)


def _neighbours(found: Sequence[Term]) -> list[tuple[Term, tuple[str, str]]]:
    keys = ["", *(term.key for term in found), ""]
    return [(term, (f"{keys[i]}<", f">{keys[i + 2]}")) for i, term in enumerate(found)]
