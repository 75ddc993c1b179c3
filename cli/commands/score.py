"""`comeagain score`: gives verdicts on answers that already exist."""

import asyncio
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...engine.errors import ComeAgainError
from ...runtime.outputs import check_writable, is_csv, table_writer
from ...runtime.settings import Settings
from ...runtime.tables import SOURCE_HELP
from ...training.scoring import COLUMNS, ScoredRow, read_exchanges, score
from ..flags import with_settings

_SETTINGS = ("upstream", "upstream_key", "model", "evaluator", "evaluator_detector", "detector", "threshold")


@with_settings(*_SETTINGS, "evidence", "index", "grounded", "judge")
def command(
    settings: Settings,
    file: Annotated[str, Argument(help=f"Prompts and answers, or exported records. {SOURCE_HELP}")],
    output: Annotated[Path | None, Option("--output", "-o", help="A .jsonl or .csv file to write.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Score only the first rows.")] = None,
) -> None:
    """Score answers from anywhere, and print a line of JSON for each."""
    exchanges, results = read_exchanges(file, limit), list[ScoredRow]()
    if output:
        check_writable(output, file)

    async def run() -> None:
        with ExitStack() as stack:
            write = None
            async for result in score(settings, exchanges):
                # Open the output at the first result, so a failed start leaves an old file intact.
                write = write or stack.enter_context(table_writer(output, COLUMNS))
                write(result.cells() if is_csv(output) else result.line())
                results.append(result)

    asyncio.run(run())
    counts = Counter(result.verdict.outcome for result in results)
    tally = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in ("flagged", "clear", "unscored"))
    print(f"{tally}.", file=sys.stderr)
    if failed := [result for result in results if result.error]:
        first = failed[0]
        raise ComeAgainError(
            f"{len(failed):,} of {len(results):,} failed. {first.exchange.where}: {first.error}"
        )
