"""`comeagain eval detection`: how well a detector tells wrong answers from right ones."""

import asyncio
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec import structs
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from ....engine.detect import load_detector
from ....engine.errors import ComeAgainError, require_extra
from ....runtime.outputs import check_writable
from ....runtime.settings import Settings
from ....runtime.tables import SOURCE_HELP
from ....training.datasets import Asking, read_cases
from ....training.recordings import read_recordings
from ...flags import with_settings

if TYPE_CHECKING:
    from ....training.evaluation.detection import Comparison


ANSWERS = Path("eval.answers.jsonl")


@with_settings("upstream", "upstream_key", "model", "detector", "threshold")
def command(
    settings: Settings,
    data: Annotated[
        str, Argument(help=f"Questions with gold answers, labelled answers or recorded ones. {SOURCE_HELP}")
    ],
    limit: Annotated[int | None, Option(min=1, help="Use only the first rows.")] = None,
    system: Annotated[str | None, Option(help="The system message to ask with.")] = None,
    temperature: Annotated[float, Option(min=0, max=2, help="The temperature to ask at.")] = 0.0,
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 128,
    answers: Annotated[
        Path, Option(help="Keeps the model's answers, so that a stopped run resumes.")
    ] = ANSWERS,
    fit_on: Annotated[
        list[Path] | None, Option(help="Recorded answers to fit the baselines on.", show_default="five-fold")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Compare a detector with baselines: length, mean logprob, four features and WEPR. Intervals are 95%."""
    require_extra("Evaluation", "fit", "sklearn")
    from ....training.evaluation.detection import answer_cases, compare

    detector = load_detector(settings.detector)
    seen = [recording for path in fit_on or () for recording in read_recordings(path)]
    cases = read_cases(data, limit, Asking(system, temperature, max_tokens))
    if not any(case.has_truth for case in cases):
        raise ComeAgainError(f'{data} has no gold answers or labels. Add a column "answer" or "wrong".')
    recordings = [case.recorded for case in cases if case.recorded]
    if unanswered := [case for case in cases if case.has_truth and not case.recorded]:
        check_writable(answers, data)
        recordings += asyncio.run(answer_cases(settings, unanswered, answers))
    comparison = compare(detector, settings.threshold, recordings, seen)
    if as_json:
        _print_json(comparison)
    else:
        _print_table(comparison, cross_validated=not seen)


def _print_json(comparison: "Comparison") -> None:
    figures = {
        method: {name: estimate._asdict() for name, estimate in metrics.items()}
        for method, metrics in comparison.figures.items()
    }
    print(json.dumps(structs.asdict(comparison) | {"figures": figures, "lead": comparison.lead._asdict()}))


def _print_table(comparison: "Comparison", *, cross_validated: bool) -> None:
    from ....training.evaluation.detection import RANKS
    from ....training.labels import with_left_out

    table = Table("", *next(iter(comparison.figures.values())), box=None, pad_edge=False)
    for method, metrics in comparison.figures.items():
        table.add_row(method, *(f"{e.value:.3f}\n{e.low:.2f}-{e.high:.2f}" for e in metrics.values()))
    Console(markup=False, highlight=False, emoji=False).print(table)
    fitted = "cross-validated on these answers" if cross_validated else "fitted on the answers given"
    size = f"{comparison.answers} answers, {comparison.wrong} of them wrong."
    notes = [
        with_left_out(size, comparison.left_out),
        f"Lead in AUROC over {comparison.rival}: {comparison.lead}.",
        f"The detector flags {comparison.false_alarms:.0%} of right answers "
        f"and {1 - comparison.missed:.0%} of wrong ones.",
        f"The baselines were {fitted}. Their thresholds flag 15% of right answers.",
    ]
    if comparison.ranks < RANKS:
        notes.append(
            f"WEPR is meant to read {RANKS} alternatives, and these answers have {comparison.ranks}."
        )
    print("", *notes, sep="\n")
