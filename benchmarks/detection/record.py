"""Records a model's answers to the question sets. It can be stopped, and resumes where it was."""

import argparse
import asyncio
from pathlib import Path

from comeagain import Settings
from comeagain.runtime.guard import served_model
from comeagain.training.evaluation.detection import RANKS
from comeagain.training.recordings import record

from .questions import SETS


async def main(options: argparse.Namespace) -> None:
    settings = Settings(upstream=options.upstream, reprompt="off", evidence="off")
    async with served_model(settings) as model:
        for name in options.sets:
            questions = SETS[name](options.data)[: options.limit]
            await record(model, questions, options.out / f"{name}.jsonl", RANKS, concurrency=96)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=SETS, metavar="SET")
    parser.add_argument("--data", type=Path, required=True, help="the folder with the public data sets")
    parser.add_argument("--out", type=Path, required=True, help="the folder for SET.jsonl")
    parser.add_argument("--upstream", help="SmolLM2-360M is started if there is none")
    parser.add_argument("--limit", type=int, help="only the first questions of each set")
    asyncio.run(main(parser.parse_args()))
