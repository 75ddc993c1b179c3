"""What `comeagain train` gains, at its defaults, from 300 labelled answers of a kind that it has not seen.

python -m benchmarks.evidence.own_labels DATA OUT

The answers are Factcheck-GPT's: a claim against one search result. No claim that is trained on is tested on.
"""

import asyncio
import json
import random
import sys
from pathlib import Path

from comeagain import Settings
from comeagain.engine.prompt import Prompt
from comeagain.training.checker.run import Recipe, train
from comeagain.training.evaluation.evidence import EvidenceCase, tables

from .prepare import rows_of
from .report import checked

TRAINED, TESTED = 300, 400


def main(data: Path, out: Path) -> None:
    # Most search results are plainly beside the point, and would flatter any checker.
    rows = [row for row in rows_of(data / "evidence/factcheck_gpt.jsonl.gz") if row["label"] != "irrelevant"]
    rows.sort(key=lambda row: random.Random(row["answer"]).random())
    out.mkdir(parents=True, exist_ok=True)
    (out / "labels.jsonl").write_text("\n".join(map(json.dumps, rows[:TRAINED])))
    if not (out / "checker/checker.json").exists():
        print(train(Recipe([str(out / "labels.jsonl")]), out / "checker", lambda *_: None))
    for name, folder in (("shipped", None), ("trained further", str(out / "checker"))):
        cases = [
            EvidenceCase(
                name, row["answer"], Prompt.of("", context=[row["context"]]), row["answer"], row["wrong"]
            )
            for row in rows[-TESTED:]
        ]
        print(
            *tables(asyncio.run(checked(cases, Settings(checker_model=folder), out))), sep="\n\n", end="\n\n"
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
