"""The check of our own help-desk talks, with all their documents in one index and none in the request.

python -m benchmarks.evidence.searched desk|trades OUT [--unfound 0]
"""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from comeagain import Settings
from comeagain.engine.prompt import Prompt
from comeagain.engine.verify import verifier
from comeagain.training.evaluation.evidence import indexed, measure_check

from .sets import written


def main(talks: str, out: Path, unfound: float = verifier.UNFOUND) -> None:
    verifier.UNFOUND = unfound
    cases = [case for case in written(talks) if any(each.text for each in case.prompt.context)]
    documents = {passage.text: "" for case in cases for passage in case.prompt.context}
    cases = [case._replace(group=talks, prompt=Prompt(case.prompt.messages)) for case in cases]
    with TemporaryDirectory() as scratch:
        settings = Settings(index=indexed(documents, Path(scratch), "cpu"), grounded=True)
        print(*asyncio.run(measure_check(settings, cases, out)), sep="\n\n")


if __name__ == "__main__":
    typer.run(main)
