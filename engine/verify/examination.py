"""One claim beside the evidence: what a model is given to read, and what is found about each of its words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from statistics import fmean

from ..claims import Claim
from ..entailment import Pair, Reading
from ..odds import logit
from ..text import language_of, words
from .evidence import Evidence, Line, Term, terms
from .quantities import Quantity, agrees, derive, is_near, quantities, respelled

ENOUGH = 0.7
"""The entailment at which no more of the evidence is read."""
NOT_AT_ALL = 0.05
LOOKS, BLIND_LOOKS = 2, 8
"""The most premises for one claim. Across languages, words cannot point to the right lines."""
SENTENCE_WORDS = 4
SAME_SUBJECT = 0.3
"""The share of a claim's wording that lines on its subject hold."""

Features = dict[str, float]


@dataclass(slots=True)
class Look:
    lines: list[Line]
    """The nearest to the claim first."""
    premise: str
    derived: list[Quantity]
    reading: Reading | None = None


class Examination:
    """It does no reading itself: `next_pairs` asks for it, and `note` takes the results."""

    def __init__(self, claim: Claim, evidence: Evidence, question: str = "") -> None:
        self.claim, self.evidence, self.question = claim, evidence, question
        self.text = claim.said if _is_sentence(claim) else claim.text
        self.in_place: Reading | None = None
        """Of a sentence together with its question or heading, which may say what its "it" is."""
        self.quantities = quantities(self.text)
        self.terms = terms(self.text, evidence.language)
        self.language = self._language()
        self.looks: list[Look] = []
        most = BLIND_LOOKS if self.is_foreign else LOOKS
        self._premises = islice(evidence.premises(claim.text, question), most)

    @property
    def is_foreign(self) -> bool:
        return self.language != self.evidence.language

    @property
    def is_english(self) -> bool:
        return self.language == self.evidence.language == "en"

    def next_pairs(self) -> list[Pair]:
        """None once the claim is borne out, or there is no more to read."""
        if self.looks and (reading := self.looks[-1].reading) and reading.entailment >= ENOUGH:
            return []
        if (lines := next(self._premises, None)) is None:
            return []
        texts = [self.text] if self.looks or self.text == self.claim.text else [self.text, self.claim.text]
        self.looks.append(self._look(lines))
        return [(_sendable(self.looks[-1].premise), _sendable(text)) for text in texts]

    def note(self, readings: Sequence[Reading]) -> None:
        own, *joined = readings
        if self.claim.denied:
            own = Reading(own.contradiction, own.neutral, own.entailment)
        self.looks[-1].reading, self.in_place = own, joined[0] if joined else self.in_place

    @cached_property
    def best(self) -> Look:
        """The look that bears the claim out or, failing that, says most about it."""

        def weight(look: Look) -> float:
            return look.reading.entailment + 0.1 * look.reading.contradiction if look.reading else 0

        return max(self.looks, key=weight)

    @cached_property
    def nearness(self) -> float:
        """How much of the claim's wording the lines that were read first hold, its quantities aside."""
        keys = [term.key for term in self.terms if self._quantity_at(term) is None]
        return self.evidence.share(keys, self.looks[0].lines)

    @cached_property
    def quoted(self) -> list[Line]:
        """The nearest line, and a second of the same passage if it holds much that the first lacks."""
        first, *others = self.best.lines
        lacking = [term.key for term in self.terms if term.key not in first.known]
        others = [line for line in others if line.passage is first.passage]
        second = max(others, key=lambda line: self.evidence.share(lacking, [line]), default=None)
        return [first, second] if second and self.evidence.share(lacking, [second]) >= 0.5 else [first]

    @property
    def unfound(self) -> float:
        """How much of what the claim adds to its question the quoted lines lack, by weight."""
        evidence, asked = self.evidence, set(self.evidence.keys(self.question))
        added = [term for term in self.terms if term.key not in asked]
        stated = [
            term.key
            for term in added
            if (each := self._quantity_at(term))
            and (each in self.best.derived or any(line.states(each) for line in self.quoted))
        ]
        return 1 - evidence.share([term.key for term in added], self.quoted, stated) if added else 0

    def words(self, common: Mapping[str, int]) -> list[Features]:
        """For each term. `common` counts how often sound answers add each word to their evidence."""
        evidence, asked = self.evidence, set(self.evidence.keys(self.question))
        near = frozenset().union(*(line.known for line in self.looks[0].lines))
        keys = [term.key for term in self.terms]
        paired = {key for pair in pairwise(keys) if pair in evidence.pairs for key in pair}
        joined = {key for pair in pairwise(keys) if "".join(pair) in evidence.places for key in pair}
        tokens = self.best.reading.tokens if self.best.reading else []
        found = []
        for term in self.terms:
            if quantity := self._quantity_at(term):
                features = {self._standing(quantity): 1.0}
            elif term.key in evidence.places or term.key in joined:
                features = {
                    "elsewhere": float(term.key not in near),
                    "unpaired": float(term.key not in paired),
                }
                features |= self._switches(term)
            elif term.key in asked:
                features = {"asked": 1.0}
            else:
                written = self.text[term.start : term.end]
                is_name = any(map(str.isdigit, written)) or (term.start > 0 and written[0].isupper())
                novelty = 1 / (1 + common.get(term.key, 0) / 2)
                features = {"unseen": 1.0, "novel": novelty, "name": novelty * is_name}
            doubts = [doubt for start, end, doubt in tokens if start < term.end and term.start < end]
            found.append(features | {"doubt": fmean(doubts or [0])})
        return found

    def features(self) -> Features:
        """Of the claim as a whole."""
        found = {
            "missing": float(bool(self.misstated)),
            "far": 1 - self.nearness,
            "length": math.log1p(len(self.terms)),
            # The question's words are in the evidence whatever the reply, and make it look borne out.
            "reply": float(self._is_reply),
            "reply_off_topic": self._off_topic,
        }
        if (best := self.best.reading) and (first := self.looks[0].reading):
            found |= {
                "unentailed": -logit(best.entailment),
                "unentailed_share": 1 - best.entailment,
                "contradiction": logit(best.contradiction),
                "contradiction_share": best.contradiction,
                "first_unentailed": -logit(first.entailment),
                "first_contradiction": first.contradiction,
                "doubt": best.doubt,
                "contradiction_in_place": self.in_place.contradiction if self.in_place else 0,
                "neutral_in_place": self.in_place.neutral if self.in_place else 0,
            }
        return found

    @property
    def _is_reply(self) -> bool:
        return self.text.endswith(f": {self.claim.said}") and self.text.startswith(self.question[:12] or "?")

    @cached_property
    def _off_topic(self) -> float:
        """For a bare reply, the share of its question's words that the evidence lacks."""
        asked = self.evidence.keys(self.question) if self._is_reply else []
        return fmean([key not in self.evidence.places for key in asked] or [0])

    @property
    def conflict(self) -> float:
        """The least log-odds of a claim that the evidence contradicts. One changed word can do that.

        Most mistakes in the sets that are fitted on are additions, so a fit alone gives this too little say.
        """
        if self.misstated and self.nearness >= 0.5:
            return 1.0
        if self.is_foreign:
            return -math.inf
        # Evidence that is silent on the question cannot bear out a reply, though it may name it.
        if self._off_topic >= 0.5 and (reading := self.best.reading) and reading.entailment < NOT_AT_ALL:
            return 1.0
        if self.nearness < SAME_SUBJECT:
            return -math.inf
        own, joined = (
            logit(each.contradiction) if each else -math.inf for each in (self.best.reading, self.in_place)
        )
        return max(own - 1, joined - 2)

    @property
    def is_aside(self) -> bool:
        """The quick classifier errs towards checking, and the encoder knows better. A number is a claim."""
        reading = self.looks[0].reading
        return bool(reading and reading.aside > 0) and self.text == self.claim.said and not self.quantities

    @property
    def is_refuted(self) -> bool:
        """Models find contradictions between unrelated sentences, so the subject must be the same."""
        readings = [self.in_place, *(look.reading for look in self.looks)]
        contradiction = max(reading.contradiction if reading else 0 for reading in readings)
        if self.is_foreign:
            return contradiction >= 0.9
        replaced = any(line.rivals(each) for line in self.looks[0].lines for each in self.misstated)
        return (contradiction >= 0.5 and self.nearness >= SAME_SUBJECT) or (
            replaced and self.nearness >= 2 * SAME_SUBJECT
        )

    @cached_property
    def misstated(self) -> list[Quantity]:
        """The claim's numbers, dates and times that the evidence neither states nor gives by a sum."""
        return [each for each in self.quantities if self._standing(each) == "missing"]

    def _language(self) -> str:
        """A few words are too few to tell by, and a claim made of the evidence's words is in its language."""
        seen = sum(term.key in self.evidence.places for term in self.terms if not term.key[0].isdigit())
        lettered = sum(not term.key[0].isdigit() for term in self.terms)
        if 3 * seen >= 2 * lettered:
            return self.evidence.language
        sample = self.text if lettered >= 6 else f"{self.question} {self.text}"
        return language_of(sample) or self.evidence.language

    def _look(self, lines: list[Line]) -> Look:
        """Models neither convert nor calculate, so the premise uses the claim's units, and does sums."""
        formulas = {}
        for result in self.quantities:
            if not (any(line.states(result) for line in lines) or self._was_asked(result)):
                given = [each for line in lines for each in line.quantities]
                chosen = [*self._asked, *(each for each in self.quantities if each is not result)]
                if formula := derive(result, given, chosen):
                    formulas[result] = f" {formula}."
        premise = respelled(self.evidence.written(lines), self.quantities) + "".join(formulas.values())
        return Look(lines, premise, list(formulas))

    @cached_property
    def _asked(self) -> list[Quantity]:
        return quantities(self.question)

    def _was_asked(self, claimed: Quantity) -> bool:
        return any(agrees(claimed, each) for each in self._asked)

    def _quantity_at(self, term: Term) -> Quantity | None:
        return next(
            (each for each in self.quantities if each.start < term.end and term.start < each.end), None
        )

    def _standing(self, claimed: Quantity) -> str:
        if any(line.states(claimed) for line in self.evidence.lines):
            return "stated"
        if claimed in self.best.derived or self._was_asked(claimed):
            return "derived"
        given = (each for look in self.looks for line in look.lines for each in line.quantities)
        if any(is_near(claimed, each) for each in given):
            return "rounded"
        # "Three reviews" and "step 2" count things that the evidence lists.
        counts = claimed.kind == "number" and claimed.values[0] <= 10 and not claimed.dimension
        return "counted" if counts else "missing"

    def _switches(self, term: Term) -> Features:
        """A word that only a field's name holds says nothing until the field's value is read."""
        lines = [self.evidence.lines[place] for place in self.evidence.places.get(term.key, ())]
        values = {line.switch for line in lines if term.key in line.keys[-3:] or not line.switch}
        if "yes" in values:
            return {}
        return {f"field_{value}": 1 / math.sqrt(len(lines)) for value in values if value}


def _is_sentence(claim: Claim) -> bool:
    """A whole sentence is read alone, since the evidence need not bear out the question's own words."""
    said = claim.said
    return said.endswith(tuple(".!。！")) and said in claim.text and len(words(said)) >= SENTENCE_WORDS


def _sendable(text: str) -> str:
    """JSON can carry half a surrogate pair, which cannot be sent or tokenized."""
    return text.encode(errors="replace").decode()
