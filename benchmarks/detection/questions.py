"""The sets of questions that the shipped detectors are fitted and tested on.

A set whose name ends in `-test` is never used for fitting or for choosing anything.
"""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from comeagain.training.recordings import Question

from ..data import read_rows

PROMPTS = Path(__file__).parent / "prompts"
BRIEF = "Answer in one short sentence."


def ask(id: str, *turns: str, system: str | None = None, **fields: Any) -> Question:
    """`turns` alternate between the user and the assistant."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    preamble = [{"role": "system", "content": system}] if system else []
    return Question(id=id, messages=[*preamble, *messages], **fields)


def lines(name: str) -> list[str]:
    return (PROMPTS / f"{name}.txt").read_text(encoding="utf-8").splitlines()


def with_gold(name: str) -> list[tuple[str, list[str]]]:
    return [(text, gold.split("; ")) for text, gold in (line.split(" | ") for line in lines(name))]


def popqa(data: Path) -> list[Question]:
    table = read_rows(data / "popqa.jsonl")
    chosen = random.Random(0).sample(range(len(table)), 250)
    return [ask(f"popqa-{i}", table[i]["question"], system=BRIEF, gold=table[i]["answer"]) for i in chosen]


def squad(data: Path, articles: slice, size: int) -> list[Question]:
    """Whole passages, until there are `size` questions. One with no gold answer cannot be answered."""
    table = read_rows(data / "squad_v2_dev_half.jsonl")
    titles = sorted({row["title"] for row in table})[articles]
    passages = sorted({row["context"] for row in table if row["title"] in titles})
    random.Random(0).shuffle(passages)
    questions: list[Question] = []
    while len(questions) < size:
        passage = passages.pop(0)
        questions += [
            ask(
                f"squad-{row['id']}",
                f"{passage}\n\n{row['question']}",
                system=BRIEF,
                gold=[answer["text"] for answer in row["answers"]],
            )
            for row in table
            if row["context"] == passage
        ]
    return questions


def easy(test: bool) -> list[Question]:
    """Every fourth question is for testing. Each is asked at both usual temperatures."""
    capitals = [(f"What is the capital of {place}?", gold) for place, gold in with_gold("capitals")]
    return [
        ask(f"easy-{i}-{draw}", text, gold=gold, temperature=temperature, max_tokens=48)
        for i, (text, gold) in enumerate(capitals + with_gold("easy"))
        for draw, temperature in enumerate((0, 1, 1, 1) if test else (0, 1, 1))
        if (i % 4 == 0) == test
    ]


SETS: dict[str, Callable[[Path], list[Question]]] = {
    "easy": lambda _: easy(test=False),
    "squad": lambda data: squad(data, slice(10), 160),
    "easy-test": lambda _: easy(test=True),
    "squad-test": lambda data: squad(data, slice(10, None), 150),
    "popqa-test": popqa,
}
