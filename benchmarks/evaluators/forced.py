"""Force-decodes for the evaluator benchmarks, and keeps the results so that a run can resume."""

import hashlib
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from comeagain.engine.answer import Answer
from comeagain.engine.evaluator import Forcing

EVALUATORS = ("openai-community/gpt2", "facebook/bart-large-cnn")
CHUNK = 50


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def force_all(evaluator: str, jobs: Sequence[Forcing], work: Path) -> list[Answer]:
    work.mkdir(parents=True, exist_ok=True)
    with (work / f"{Path(evaluator).name}.jsonl").open("a+b") as file:
        file.seek(0)
        done = dict(line.split(b"\t", 1) for line in file)
        missing = [job for job in jobs if _key(job) not in done]
        for start in range(0, len(missing), CHUNK):
            chunk = missing[start : start + CHUNK]
            for job, answer in zip(chunk, _load(evaluator)(chunk), strict=True):
                done[_key(job)] = msgspec.json.encode(answer)
                file.write(_key(job) + b"\t" + done[_key(job)] + b"\n")
            file.flush()
    return [msgspec.json.decode(done[_key(job)], type=Answer) for job in jobs]


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(
            "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row) + " |"
        )


def _key(job: Forcing) -> bytes:
    return hashlib.sha256(msgspec.json.encode(job)).hexdigest().encode()


@cache
def _load(evaluator: str) -> Any:
    from comeagain.models.evaluators import load_evaluator

    return load_evaluator(evaluator)
