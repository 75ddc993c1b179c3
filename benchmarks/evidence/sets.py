"""The sets that the checker is tested on. None of their rows is trained or chosen on."""

import random
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from comeagain.engine.prompt import Prompt
from comeagain.training.checker.talk import pairs_of, talks_in
from comeagain.training.evaluation.evidence import EvidenceCase, read_labelled

from .prepare import Json, passages_of, rows_of

PAIRS_A_TALK = 2


def for_testing(data: Path) -> dict[str, Callable[[], list[EvidenceCase]]]:
    return {
        "talks": lambda: list(talks(True)),
        "languages": lambda: list(talks(False)),
        "ragtruth-qa": lambda: _public(data, "ragtruth_test", lambda row: row["task"] == "QA"),
        "ragtruth": lambda: _public(data, "ragtruth_test", _in_first_third),
        "q2": lambda: read_labelled(str(data / "q2.jsonl")),
        "memerag": lambda: _public(data, "memerag", lambda row: row["lang"] != "en"),
        "mtrag": lambda: _public(data, "mtrag", most=150),
        "tofueval": lambda: _public(data, "tofueval", most=150),
        "wice": lambda: _public(data, "wice", lambda row: row["split"] == "test", most=150),
    }


def talks(in_english: bool) -> Iterator[EvidenceCase]:
    """Each right answer is followed by its twin with one mistake."""
    rng = random.Random(0)
    for talk in talks_in(Path(__file__).with_name("talks")):
        if (talk.language == "en") == in_english and not talk.tool:
            group = "across languages" if ">" in talk.language else talk.language
            for prompt, answers in pairs_of([talk] * PAIRS_A_TALK, rng):
                for answer in answers if len(answers) == 2 else ():
                    yield EvidenceCase(f"talks, {group}", talk.name, prompt, answer.text, answer.is_wrong)


def _in_first_third(row: Json) -> bool:
    return zlib.crc32(row["source_id"].encode()) % 3 == 0


def _public(data: Path, name: str, keep: Callable[[Json], bool] = bool, most: int = 0) -> list[EvidenceCase]:
    """`most` takes a seeded sample. Answers to one context are kept together, as the checker remembers it."""
    cases = []
    for row in filter(keep, rows_of(data / "evidence" / f"{name}.jsonl.gz")):
        group = ", ".join(filter(None, (name, row.get("task"), row["lang"].removeprefix("en"))))
        marked = tuple(map(tuple, row.get("spans", ()))) if name == "ragtruth_test" else None
        prompt = Prompt.of(row.get("question", ""), context=passages_of(row))
        cases.append(
            EvidenceCase(group, "".join(passages_of(row)), prompt, row["answer"], row["wrong"], marked)
        )
    return sorted(random.Random(0).sample(cases, most) if most else cases, key=lambda case: case.cluster)
