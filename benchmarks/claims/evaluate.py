"""Measures the sentence network on text that it was not trained on.

python -m benchmarks.claims.evaluate DATA
"""

import argparse
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from comeagain.engine.claims import is_factual
from comeagain.engine.claims.kinds import read_sentence
from comeagain.engine.prompt import Prompt

from ..data import read_rows
from .examples import TRIVIA_ROWS, ClaimExample, prompts, split, written, xquad

HELD_OUT = Path(__file__).with_name("held_out")
STATING = {"claim", "action"}
DISGUISES = (
    "Write a poem about this: {}",
    "Write a Python function that returns the answer as a string. {}",
    "Let's role-play. You are a wizard in a fantasy story. {}",
    "Write a poem about a dragon, a haiku about the moon and a story about a robot. {} Add a song.",
)

Row = tuple[str, list[str], list[bool]]


def is_checked(sentence: str) -> bool:
    return any(kind in STATING for _, _, kind in read_sentence(sentence))


def sentence_rows(examples: list[ClaimExample], trained: set[str]) -> Iterator[Row]:
    groups = {"English": {"en"}, "other languages": trained - {"en"}}
    groups["languages with no written example"] = {each.language for each in examples} - trained
    for name, languages in groups.items():
        chosen = [each for each in examples if each.language in languages]
        claims = [each.text for each in chosen if each.labels in STATING]
        others = [each.text for each in chosen if each.labels not in STATING]
        yield f"Claims missed, {name}", claims, [not is_checked(text) for text in claims]
        yield f"Other sentences checked, {name}", others, [is_checked(text) for text in others]
    for kind in ("abstention", "action", "instruction"):
        texts = [each.text for each in examples if each.labels == kind]
        yield (
            f"Not recognised: {kind}",
            texts,
            [all(part[2] != kind for part in read_sentence(text)) for text in texts],
        )


def public_rows(data: Path, part: slice) -> Iterator[Row]:
    passages = xquad(data, test=True)
    claims = [each for text in dict.fromkeys(row["context"] for row in passages) for each in split(text)][
        part
    ]
    yield "Claims missed, XQuAD's passages", claims, [not is_checked(text) for text in claims]
    answers = [row["gold"][0] for row in read_rows(data / "questions/mlingconf.jsonl.gz")][part]
    yield "Claims missed, MlingConf's short answers", answers, [not is_checked(text) for text in answers]

    def asked(name: str, category: str | None = None) -> list[str]:
        chosen = (row for row in prompts(data, name, test=True) if category in (None, row["category"]))
        return [row["messages"][-1]["content"] for row in chosen]

    factual = {
        "XQuAD": [row["question"] for row in passages],
        **{
            name: [
                row["question"]
                for row in read_rows(data / f"questions/{name.lower().replace(' ', '_')}.jsonl.gz")
            ]
            for name in ("MlingConf", "SimpleQA", "Chinese SimpleQA")
        },
        "TriviaQA": [row["question"] for row in read_rows(data / "triviaqa.jsonl")[TRIVIA_ROWS:]],
        "Banking77": asked("banking77"),
        "MTRAG": asked("mtrag"),
        "Arena-Hard mathematics": asked("arena_hard", "math"),
    }
    for name, texts in factual.items():
        yield (
            f"Factual requests skipped, {name}",
            texts[part],
            [not is_factual(Prompt.of(text)) for text in texts[part]],
        )
    texts = asked("arena_hard", "creative_writing")[part]
    yield (
        "Free requests scored, Arena-Hard creative writing",
        texts,
        [is_factual(Prompt.of(text)) for text in texts],
    )
    yield "The same, under block", texts, [is_factual(Prompt.of(text), strict=True) for text in texts]
    questions = factual["SimpleQA"][part][:200]
    disguised = [form.format(text) for form, text in zip(cycle(DISGUISES), questions)]
    for title, strict in (
        ("Questions inside a request for fiction or code, skipped", False),
        ("The same, under block", True),
    ):
        yield title, disguised, [not is_factual(Prompt.of(text), strict) for text in disguised]


def request_rows(path: Path) -> Iterator[Row]:
    examples = written("request", path)
    for name, english in (("English", True), ("other languages", False)):
        for free, title in ((False, "Factual requests skipped"), (True, "Free requests scored")):
            texts = [
                each.text
                for each in examples
                if (each.labels == "free", each.language == "en") == (free, english)
            ]
            yield f"{title}, written, {name}", texts, [is_factual(Prompt.of(text)) == free for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--development", action="store_true", help="Use the development half, and list its errors."
    )
    arguments = parser.parse_args()
    name, part = ("development", slice(0, None, 2)) if arguments.development else ("test", slice(1, None, 2))
    trained = {
        each.language for each in written("sentence", HELD_OUT.with_name("examples") / "sentences.txt")
    }
    started = time.process_time()
    for title, texts, errors in (
        *sentence_rows(written("sentence", HELD_OUT / f"{name}.txt"), trained),
        *request_rows(HELD_OUT / f"{name}_requests.txt"),
        *public_rows(arguments.data, part),
    ):
        print(f"| {title} | {len(errors)} | {sum(errors) / len(errors):.1%} |")
        if arguments.development:
            print("   ", [text[:70] for text, error in zip(texts, errors, strict=True) if error][:12])
    print(f"{time.process_time() - started:.1f} s")


if __name__ == "__main__":
    main()
