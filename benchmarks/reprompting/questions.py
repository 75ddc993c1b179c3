"""Writes the questions that reprompting is designed and tested on: clean, and made hard to read.

python -m benchmarks.reprompting.questions DATA WORK
"""

import json
import random
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path

from ..data import read_rows

ROWS = {"design": slice(2200, 2400), "test": slice(2500, 3000)}
"""Of TriviaQA. No detector was fitted on the test rows."""
CHATTER = tomllib.loads(Path(__file__).with_name("chatter.toml").read_text())
TYPOS = 0.08
"""The share of longer words that get one."""


def mistyped(word: str, chance: random.Random) -> str:
    if len(word) < 5 or not word.isalpha() or chance.random() > TYPOS:
        return word
    at = chance.randrange(1, len(word) - 1)
    start, letter, following, end = word[:at], word[at], word[at + 1], word[at + 2 :]
    return start + chance.choice([following + letter, following, letter * 2 + following]) + end


def buried(question: str, part: str) -> str:
    chance, chatter = random.Random(question), CHATTER[part]
    asked = " ".join(mistyped(word, chance) for word in question.split())
    asked = asked.lower() if chance.random() < 0.6 else asked
    asked = asked.rstrip("?") if chance.random() < 0.5 else asked
    pieces = [
        *chance.sample(chatter["before"], chance.choice([1, 1, 2])),
        f"{chance.choice(chatter['lead'])} {asked}",
        *chance.sample(chatter["besides"], chance.random() < 0.3),
        *chance.sample(chatter["after"], chance.choice([1, 1, 2])),
    ]
    stops = (" " if piece.endswith("?") else chance.choice([". ", ". ", "... ", ", "]) for piece in pieces)
    return "".join(map(str.__add__, pieces, stops)).rstrip(", ")


def write(path: Path, rows: Iterable[dict]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(data: Path, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    trivia = read_rows(data / "triviaqa.jsonl")
    for part, rows in ROWS.items():
        write(work / f"clean-{part}.jsonl", trivia[rows])
        hard = (row | {"question": buried(row["question"], part)} for row in trivia[rows])
        write(work / f"hard-{part}.jsonl", hard)
    translated = read_rows(data / "questions/mlingconf.jsonl.gz")
    science = (row for row in translated if (row["set"], row["lang"]) == ("mlingconf-sciq", "en"))
    write(work / "science.jsonl", ({"question": row["question"], "gold": row["gold"]} for row in science))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
