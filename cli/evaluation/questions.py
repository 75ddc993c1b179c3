"""The questions on which reprompting is measured."""

import hashlib
import random
from collections.abc import Sequence
from typing import NamedTuple

from ...engine.detect.categories import categorise
from ...engine.detect.words import words_of
from ...engine.errors import ComeAgainError
from ...engine.grading import is_right
from ...engine.prompt import Prompt
from ...engine.verdict import Category
from ..tables import Record, read_records


class Case(NamedTuple):
    question: str
    prompt: Prompt
    gold: list[str]

    @property
    def id(self) -> str:
        """The same in every run that asks the same thing, so that runs can be paired."""
        return hashlib.sha256(repr(self.prompt.messages).encode()).hexdigest()[:16]

    @property
    def category(self) -> Category:
        return categorise(self.gold[0], 0, len(self.gold[0]), set(words_of(self.question)))

    def is_right(self, answer: str) -> bool:
        # An answer that only echoes the question gets no credit for an alias in it.
        return is_right(
            answer, [gold for gold in self.gold if not is_right(self.question, [gold])] or self.gold
        )


def read_cases(source: str, start: int, limit: int, system: str, distractors: int) -> list[Case]:
    records = read_records(source)
    passages = sorted({passage for record in records if (passage := _passage(record))})
    if distractors >= max(1, len(passages)):
        raise ComeAgainError(
            f"{distractors} distractors need more than that many passages in a context column."
        )
    cases = [_case(record, system, passages, distractors) for record in records[start : start + limit]]
    if answerable := {case.id: case for case in cases if case.gold}:
        return list(answerable.values())
    raise ComeAgainError(f"{source} has no question with a gold answer from row {start} on.")


def _case(record: Record, system: str, passages: Sequence[str], distractors: int) -> Case:
    question = record.text("question", "prompt")
    gold = [
        *record.texts("gold", "answer", "answers", separator="|"),
        *record.texts("aliases", separator="|"),
    ]
    document = []
    if passage := _passage(record):
        document = random.Random(passage).sample(
            [other for other in passages if other != passage], distractors
        )
        document.insert(distractors // 2, passage)
    return Case(question, Prompt.of("\n\n".join([*document, question]), system), gold)


def _passage(record: Record) -> str | None:
    return record.optional_text("context", "passage")
