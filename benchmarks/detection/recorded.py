"""Recorded answers with logprobs, split by question into those to fit on and those to test on."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from comeagain.training.recordings import Recording, read_recordings

TEMPERATURES = {"xia": 1.0, "bios": 1.0, "songs": 0.0, "mmlu": 0.0}
"""Only xia's licence allows fitting."""


def load(data: Path, ours: Path) -> dict[str, list[Recording]]:
    """`ours` holds what record.py wrote."""
    sets: dict[str, list[Recording]] = {}
    for name, temperature in TEMPERATURES.items():
        for row in _rows(data / "recorded" / f"{name}.jsonl.gz"):
            if row["style"] != "abstains":
                key = row["style"] if name == "xia" else name
                sets.setdefault(key, []).append(_converted(row, temperature))
    for path in sorted((data / "answers").glob("*.jsonl.gz")):
        name = path.name.removesuffix(".jsonl.gz")
        model = f"smollm2-{name.split('-')[1]}"
        sets[name] = [Recording(model=model, **row) for row in _rows(path)]
    return sets | {path.stem: read_recordings(path) for path in sorted(ours.glob("*.jsonl"))}


def split(sets: dict[str, list[Recording]], testing: bool) -> dict[str, list[Recording]]:
    def is_tested(name: str, recording: Recording) -> bool:
        if name in ("bios", "songs", "mmlu") or name.endswith("-test"):
            return True
        return (
            name != "choices" and f"{name}-test" not in sets and zlib.crc32(recording.asked.encode()) % 3 == 0
        )

    parts = {name: [each for each in own if is_tested(name, each) == testing] for name, own in sets.items()}
    return {name: own for name, own in parts.items() if own}


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    return (json.loads(line) for line in gzip.decompress(path.read_bytes()).split(b"\n") if line)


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
