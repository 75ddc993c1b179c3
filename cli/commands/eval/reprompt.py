"""`comeagain eval reprompt`: measures how each reprompting method changes accuracy."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from ....engine.errors import require_extra
from ....runtime import reprompt
from ....runtime.settings import Settings
from ....runtime.tables import SOURCE_HELP
from ....training.datasets import SYSTEM, read_questions
from ...flags import with_settings

RESULTS = Path("reprompt-results")


@with_settings(
    "upstream",
    "upstream_key",
    "model",
    "detector",
    "threshold",
    "device",
    "model_service",
    *reprompt.SETTINGS,
)
def command(
    settings: Settings,
    questions: Annotated[
        str | None,
        typer.Option(help=f"Columns question and answer; optionally aliases and context. {SOURCE_HELP}"),
    ] = None,
    out: Annotated[
        Path, typer.Option(help="Where results gather. Runs that share it share work and a table.")
    ] = RESULTS,
    rows: Annotated[str, typer.Option(help="Ways of asking, separated by commas. By default, most.")] = "",
    label: Annotated[str, typer.Option(help="The model's name in the table. By default, untuned.")] = "",
    start: Annotated[int, typer.Option(min=0, help="Skip this many questions.")] = 0,
    limit: Annotated[int, typer.Option(min=1, help="Use this many questions.")] = 600,
    system: Annotated[str, typer.Option(help="The system message.")] = SYSTEM,
    distractors: Annotated[int, typer.Option(min=0, help="Bury each context among this many others.")] = 0,
    timed: Annotated[int, typer.Option(min=0, help="Also ask this many one at a time, for the latency.")] = 0,
) -> None:
    """Measure what reprompting does to accuracy. Without --questions, print the saved results."""
    require_extra("Evaluation", "fit", "scipy")
    from ....training.evaluation.reprompt import BASELINE, USUAL_ROWS, SavedResults, evaluate, tables

    wanted = [
        SavedResults.open(out, label or BASELINE, name.strip())
        for name in (rows.split(",") if rows else USUAL_ROWS)
    ]
    if questions:
        asked = read_questions(questions, start, limit, system, distractors)
        asyncio.run(evaluate(settings, asked, wanted, out, timed))
    typer.echo(tables(out))
