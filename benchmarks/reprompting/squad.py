"""SQuAD's articles as a design split and a test split, and as prompts whose passage stands among others."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Literal, NamedTuple

from comeagain.runtime.rows import Row
from comeagain.training.datasets import question_of
from comeagain.training.recordings import Question

Split = Literal["design", "test"]
Kind = Literal["answerable", "passage missing", "impossible"]
"""An impossible question is one of SQuAD's own, written to look as if its passage answered it."""

TEST_ARTICLES = 6
"""Of the sorted titles, the last are for testing only."""
KINDS: tuple[Kind, ...] = (*["answerable"] * 4, "passage missing", "impossible")
"""The questions that are asked of one set of passages, which has as many passages."""
LONGEST_PASSAGE = 800
SYSTEM = "Answer in one short sentence. If the passages do not answer the question, say so."


class LongPrompt(NamedTuple):
    kind: Kind
    question: Question


def titles_of(rows: Sequence[Row], split: Split) -> list[str]:
    titles = sorted({row.text("title") for row in rows})
    return titles[-TEST_ARTICLES:] if split == "test" else titles[:-TEST_ARTICLES]


def among_distractors(rows: Sequence[Row], split: Split, limit: int) -> list[LongPrompt]:
    """Questions that follow six numbered passages of their article. A third cannot be answered from them.

    Six questions in a row have the same passages, so a prefix cache saves five sixths of the reading. No
    question comes twice, and a larger `limit` only adds questions.
    """
    articles: dict[str, dict[str, list[Row]]] = {title: defaultdict(list) for title in titles_of(rows, split)}
    for row in rows:
        if row.text("title") in articles and len(row.text("context")) <= LONGEST_PASSAGE:
            articles[row.text("title")][row.text("context")].append(row)
    return list(islice(_rounds(list(articles.values())), limit))


def _rounds(articles: Sequence[dict[str, list[Row]]]) -> Iterator[LongPrompt]:
    for seed in count():
        cases = [case for article in articles for case in _one_set(article, random.Random(seed))]
        if not cases:
            return
        yield from cases


def _one_set(article: dict[str, list[Row]], chance: random.Random) -> list[LongPrompt]:
    """A question of each of `KINDS`, each on its own passage. They are taken out of `article`."""
    drawn: dict[str, Row] = {}
    for kind in KINDS:
        fitting = [
            row
            for passage, rows in article.items()
            for row in rows
            if passage not in drawn and bool(row.texts("answers")) != (kind == "impossible")
        ]
        if not fitting or len(article) <= len(KINDS):
            return []
        row = chance.choice(fitting)
        drawn[row.text("context")] = row
        article[row.text("context")].remove(row)
    shown = [passage for passage, kind in zip(drawn, KINDS, strict=True) if kind != "passage missing"]
    shown.append(chance.choice([passage for passage in article if passage not in drawn]))
    chance.shuffle(shown)
    passages = "".join(f"[{number}] {passage}\n\n" for number, passage in enumerate(shown, 1))
    return [
        LongPrompt(
            kind,
            question_of(f"{passages}Question: {row.text('question').strip()}", row.texts("answers"), SYSTEM),
        )
        for kind, row in zip(KINDS, drawn.values(), strict=True)
    ]
