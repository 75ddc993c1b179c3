"""Reads the tuning examples from files in SQuAD's or CommonsenseQA's format, then samples and splits them."""

import ast
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from string import ascii_uppercase
from typing import Any

from msgspec import Struct, structs

from ...engine.errors import ComeAgainError
from ...engine.grading import is_right
from ...engine.reprompt.pause_token import PAUSE
from ...engine.reprompt.pauses import Tagger, find_sites
from ...engine.text import sentences
from ...models.tuned import TuningRecipe
from ...runtime.rows import Row
from ...runtime.tables import read_records

# Several system messages, so that what the model learns does not depend on one of them.
INSTRUCTIONS = ("Answer briefly.", "Reply with a sentence.", "You are a helpful assistant.")


class TuningExample(Struct, frozen=True):
    question: str
    gold: tuple[str, ...]
    passage: str = ""
    options: tuple[str, ...] = ()
    instruction: str = INSTRUCTIONS[0]

    @property
    def text(self) -> str:
        options = f"Options: {', '.join(self.options)}" if self.options else ""
        return "\n".join(part for part in (self.passage, self.question, options) if part)

    def is_answered_by(self, answer: str) -> bool:
        """Whether `answer` gives a gold answer and names no other option."""
        others = [option for option in self.options if not is_right(self.gold[0], [option])]
        return is_right(answer, self.gold) and not is_right(answer, others)


class Splits(Struct, frozen=True):
    squad: list[TuningExample]
    commonsense: list[TuningExample]
    held_out: list[TuningExample]


def draw_splits(
    squad: Sequence[TuningExample], commonsense: Sequence[TuningExample], recipe: TuningRecipe, tag: Tagger
) -> Splits:
    """Sample the training sets and the held-out set, from examples that have a place for a pause."""
    passages = (shorten(example, recipe.passage_words) for example in _shuffled(squad, recipe.seed))
    wanted = max(recipe.squad_examples, recipe.passages)
    reading, reading_test = _split(_pausable(passages, tag), wanted, recipe, recipe.squad)
    questions = _pausable(_shuffled(commonsense, recipe.seed), tag)
    asking, asking_test = _split(questions, recipe.examples, recipe, recipe.commonsense)
    # Real prompts seldom list options, so half are asked without them.
    asking = [structs.replace(e, options=()) if index % 2 else e for index, e in enumerate(asking)]
    return Splits(_instructed(reading), _instructed(asking), reading_test + asking_test)


def shorten(example: TuningExample, words: int) -> TuningExample:
    """Shorten the passage to the sentence with the answer, plus as many neighbours as fit in `words`."""
    pieces = [example.passage[start:end] for start, end in sentences(example.passage)]
    first = last = next((i for i, piece in enumerate(pieces) if example.gold[0] in piece), None)
    if first is None or last is None:
        return example
    for index in sorted(range(len(pieces)), key=lambda i, middle=first: abs(i - middle)):
        wider = min(first, index), max(last, index)
        if sum(len(piece.split()) for piece in pieces[wider[0] : wider[1] + 1]) <= words:
            first, last = wider
    return structs.replace(example, passage=" ".join(pieces[first : last + 1]))


def _shuffled(examples: Sequence[TuningExample], seed: int) -> list[TuningExample]:
    distinct = list({example.text: example for example in examples}.values())
    return random.Random(seed).sample(distinct, len(distinct))


def _pausable(examples: Iterable[TuningExample], tag: Tagger) -> Iterator[TuningExample]:
    """Keep the examples that have a place for a pause, since others teach nothing about pauses."""
    return (e for e in examples if PAUSE not in e.text and any(find_sites(e.text, tag(e.text))))


def _split(
    examples: Iterator[TuningExample], count: int, recipe: TuningRecipe, source: str
) -> tuple[list[TuningExample], list[TuningExample]]:
    drawn = list(islice(examples, recipe.held_out + count))
    if len(drawn) < 2:
        raise ComeAgainError(
            f"{source} has {len(drawn)} usable examples, and tuning needs at least 2. "
            "Each needs an answer, and a preposition or conjunction to pause after."
        )
    short = len(drawn) < recipe.held_out + count
    held = min(recipe.held_out, max(1, len(drawn) // 4)) if short else recipe.held_out
    return drawn[held : held + count], drawn[:held]


def _instructed(examples: Sequence[TuningExample]) -> list[TuningExample]:
    return [structs.replace(e, instruction=text) for e, text in zip(examples, cycle(INSTRUCTIONS))]


LONGEST = 8000
"""The most characters in one example."""


def read_squad(source: str) -> list[TuningExample]:
    """Read examples in SQuAD's format, leaving out the unanswerable questions of SQuAD 2.0."""
    examples = []
    for record in (row for outer in read_records(source) for row in _squad_rows(outer)):
        names = ("answers", "answer")
        if record.column(*names) is None:
            record.require(*names)
        if gold := tuple(record.texts(*names)):
            example = TuningExample(record.text("question"), gold, passage=record.text("context", "passage"))
            examples.append(_bounded(example, record))
    return examples


def read_commonsense(source: str) -> list[TuningExample]:
    return [_bounded(_commonsense_example(record), record) for record in read_records(source)]


def _squad_rows(record: Row) -> Iterator[Row]:
    """Yield a row per question, flattening the original file's articles and paragraphs if they are nested."""
    if record.column("data") is None:
        yield record
        return
    try:
        for article in record.get("data"):
            for paragraph in article["paragraphs"]:
                for row in paragraph["qas"]:
                    yield Row(record.where, {**row, "context": paragraph["context"]})
    except (KeyError, TypeError):
        raise record.error(
            '"data" must list articles with "paragraphs", each with "context" and "qas".'
        ) from None


def _commonsense_example(record: Row) -> TuningExample:
    question: Any = record.require("question")
    if isinstance(question, dict):
        # The original files nest the choices inside the question, and the hub's copy does not.
        record = Row(record.where, {**record.fields, **question})
    labelled = _labelled_choices(record)
    options = tuple(dict.fromkeys(labelled.values()))
    if key := record.optional_text("answerkey", "answer_key"):
        gold = labelled.get(key.upper())
        if gold is None:
            raise record.error(f"the answer key {key[:40]!r} is not among the choices' labels.")
    else:
        gold = record.text("answer", "answerkey")
    return TuningExample(record.text("stem", "question"), (gold,), options=options)


def _labelled_choices(record: Row) -> dict[str, str]:
    """Map each choice's label to its text. Repeated choices are kept, so that every label resolves."""
    choices: Any = record.get("choices", "options") or []
    try:
        if isinstance(choices, str):
            choices = ast.literal_eval(choices.strip()) if choices.strip()[0] in "[{" else choices.split("|")
        if isinstance(choices, dict):
            pairs = zip(choices["label"], choices["text"], strict=True)
        elif all(isinstance(choice, dict) for choice in choices):
            pairs = ((choice["label"], choice["text"]) for choice in choices)
        else:
            pairs = zip(ascii_uppercase, choices, strict=False)
        return {str(label).upper(): Row(record.where, {"text": text}).text("text") for label, text in pairs}
    except (KeyError, TypeError, ValueError, SyntaxError, RecursionError, MemoryError):
        raise record.error(
            '"choices" must be a list, labels with texts, or texts separated by "|".'
        ) from None


def _bounded(example: TuningExample, record: Row) -> TuningExample:
    if len(example.text) + len(example.gold[0]) > LONGEST:
        raise record.error(f"the example is longer than {LONGEST:,} characters, which is the limit.")
    return example
