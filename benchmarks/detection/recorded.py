"""Recorded answers with logprobs, split by question into those to fit on and those to test on."""

import zlib
from pathlib import Path
from typing import Any

from comeagain.training.recordings import Recording, read_recordings

from ..data import read_rows

TEMPERATURES = {"xia": 1.0, "bios": 1.0, "songs": 0.0, "mmlu": 0.0}
"""The public sets of recorded answers, with the temperature of each. Only xia's licence allows fitting."""
LABELLED = Path(__file__).with_name("answers")
"""SmolLM2-360M's answers to the easy questions, model-labelled on all that they say.

An answer is wrong if it lacks the gold answer, or if it states something false about the world.
"""


def load(data: Path, ours: Path, testing: bool) -> dict[str, list[Recording]]:
    """The sets to test on, or those to fit on. `ours` holds what record.py wrote."""
    sets: dict[str, list[Recording]] = {}
    for name, temperature in TEMPERATURES.items() if testing else [("xia", TEMPERATURES["xia"])]:
        for row in read_rows(data / "recorded" / f"{name}.jsonl.gz"):
            if row["style"] != "abstains" and (name != "xia" or _is_tested(row["question"]) == testing):
                key = row["style"] if name == "xia" else name
                sets.setdefault(key, []).append(_converted(row, temperature))
    for path in sorted((data / "answers").glob("*.jsonl.gz")):
        name = path.name.removesuffix(".jsonl.gz")
        recordings = (Recording(**row) for row in read_rows(path))
        sets[name] = [each for each in recordings if _is_tested(each.asked) == testing]
    for path in [*sorted(ours.glob("*.jsonl")), *sorted(LABELLED.iterdir())]:
        name = path.name.partition(".")[0]
        if name.endswith("-test") == testing:
            sets[name] = read_recordings(path)
    return sets


def _is_tested(question: str) -> bool:
    return zlib.crc32(question.strip().rpartition("\n\n")[2].encode()) % 3 == 0


def _converted(row: dict[str, Any], temperature: float) -> Recording:
    text, tokens = row["answer"], row["tokens"]
    # Where the tokens' texts were not recorded, the answer is cut into equal pieces.
    cuts = [len(text) * number // len(tokens) for number in range(len(tokens) + 1)]
    return Recording(
        messages=[{"role": "user", "content": row["question"]}],
        temperature=temperature,
        wrong=row["wrong"],
        model=row["model"],
        text=text,
        tokens=[
            text[cuts[i] : cuts[i + 1]] if t["token"] is None else t["token"] for i, t in enumerate(tokens)
        ],
        logprobs=[token["logprob"] for token in tokens],
        top_logprobs=[[logprob for _, logprob in token.get("top", ())] for token in tokens],
    )
