"""`comeagain eval evidence`: measures the evidence check, and the repair of flagged answers."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from ....engine.errors import ComeAgainError, require_extra
from ....runtime import evidence
from ....runtime.settings import Settings
from ....runtime.tables import SOURCE_HELP, read_records
from ...flags import with_settings

RESULTS = Path("evidence-results")


@with_settings(
    "upstream",
    "upstream_key",
    "model",
    "detector",
    "threshold",
    "device",
    "model_service",
    "entailment_model",
    "multilingual_model",
    "checker_model",
    "checker_url",
    "judge",
    "judge_model",
    "judge_upstream",
)
def command(
    settings: Settings,
    answers: Annotated[
        list[str] | None,
        typer.Argument(help=f"Columns context or messages, answer, wrong, and maybe question. {SOURCE_HELP}"),
    ] = None,
    questions: Annotated[
        str | None, typer.Option(help="Columns question, answer and context: measure repair on a model.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use a seeded sample of this many rows.")] = None,
    reprompted: Annotated[int, typer.Option(min=0, help="Also ask this many questions reprompted.")] = 0,
    out: Annotated[Path, typer.Option(help="Keeps model results, so that a stopped run resumes.")] = RESULTS,
) -> None:
    """Compare the evidence check with simpler methods, or measure how much repair improves answers."""
    require_extra("Evaluation", "fit", "scipy")
    from ....training.evaluation.evidence import measure_check, read_labelled
    from ....training.evaluation.repair import measure_repair

    if not (answers or questions):
        raise ComeAgainError("Give a file of labelled answers, or --questions.")
    cases = [case for source in answers or () for case in read_labelled(source, limit)]
    rows = read_records(questions) if questions else []
    typer.echo(" ".join(evidence.describe(settings)), err=True)
    if cases:
        typer.echo("\n\n".join(asyncio.run(measure_check(settings, cases, out))) + "\n")
    if rows:
        typer.echo("\n\n".join(asyncio.run(measure_repair(settings, rows, limit, reprompted, out)).tables()))
