"""Reads a team's labelled answers as examples: a table, or the records that `comeagain export` wrote."""

import json
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec
from msgspec import structs

from ...engine.errors import ComeAgainError
from ...engine.prompt import Prompt
from ...engine.record import from_row, is_exported
from ...engine.text import encodable
from ...runtime.rows import Row
from ...runtime.tables import read_records
from ..datasets import answer_columns, read_evidence, require_label
from .examples import RIGHT, UNKNOWN, WRONG, Example, Labelled, SpanLabel

ANSWERS_A_DRAW = 2


class _Span(msgspec.Struct):
    start: int
    end: int
    label: str = "unsupported|contradicted"
    somewhere: bool = False


@dataclass
class TableSource:
    """Draws training examples from a table, with at most `ANSWERS_A_DRAW` answers each."""

    examples: Sequence[Example]

    def draw(self, rng: random.Random) -> Example:
        prompt, answers = rng.choice(self.examples)
        return Example(prompt, rng.sample(answers, min(len(answers), ANSWERS_A_DRAW)))


def read_examples(source: str) -> list[Example]:
    """Read one example per conversation. Exported records without a label or text are left out."""
    found = (_from_record(row) if is_exported(row.fields) else _from_row(row) for row in read_records(source))
    examples = _grouped(filter(None, found))
    if not examples:
        raise ComeAgainError(
            f"No record in {source} has both a label and its text. Serve with store_text, label some "
            "answers, and export them with --labelled."
        )
    return examples


def _grouped(answers: Iterable[tuple[Prompt, Labelled]]) -> list[Example]:
    by_prompt: dict[Prompt, list[Labelled]] = {}
    for prompt, answer in answers:
        by_prompt.setdefault(prompt, []).append(answer)
    return [Example(*each) for each in by_prompt.items()]


def _from_record(row: Row) -> tuple[Prompt, Labelled] | None:
    record = from_row(row.fields)
    if record.hallucinated is None or record.conversation is None or not (record.answer or "").strip():
        return None
    prompt = structs.replace(
        record.conversation, documents=(*record.passages, *record.conversation.documents)
    )
    return prompt, _whole(record.answer or "", record.hallucinated)


def _from_row(row: Row) -> tuple[Prompt, Labelled]:
    prompt, names = read_evidence(row), answer_columns(row)
    # Span offsets refer to the answer as written, so its white space is not stripped.
    answer = row.text(*names) and encodable(str(row.get(*names)))
    if spans := _spans(row, answer):
        return prompt, Labelled(answer, [SpanLabel(0, len(answer), RIGHT), *spans])
    return prompt, _whole(answer, require_label(row))


def _whole(answer: str, is_wrong: bool) -> Labelled:
    """Label a whole answer as right, or as wrong at an unknown place."""
    return Labelled(answer, [SpanLabel(0, len(answer), WRONG if is_wrong else RIGHT, somewhere=is_wrong)])


def _spans(row: Row, answer: str) -> list[SpanLabel]:
    try:
        given = msgspec.convert(_nested(row, "spans") or [], list[tuple[int, int] | _Span])
    except msgspec.ValidationError as error:
        raise row.error(f'"spans" must be a list such as [[4, 12]]. {error}') from None
    labels = []
    for span in (each if isinstance(each, _Span) else _Span(*each) for each in given):
        if not 0 <= span.start < span.end <= len(answer):
            raise row.error(
                f"the span {span.start} to {span.end} is not in the answer's {len(answer)} characters."
            )
        if not (classes := frozenset(span.label.split("|"))) <= UNKNOWN:
            raise row.error(
                f"a span's label is {span.label[:40]!r}. Use one of: {', '.join(sorted(UNKNOWN))}."
            )
        labels.append(SpanLabel(span.start, span.end, classes, span.somewhere))
    return labels


def _nested(row: Row, name: str) -> object:
    """Return a field's value, parsing it as JSON if it is a string, as in a CSV cell."""
    value = row.get(name)
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise row.error(f'"{name}" is not JSON.') from None
