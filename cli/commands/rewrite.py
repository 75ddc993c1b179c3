"""`comeagain rewrite`: shows how a prompt would be reworded, and why."""

import asyncio
import textwrap
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.text import Text

from ...engine.errors import ComeAgainError
from ...engine.explanation import because
from ...engine.prompt import Prompt
from ...engine.reprompt.pause_token import PAUSE
from ...engine.reprompt.pauses import Linguistics, Paused, measure
from ...engine.reprompt.report import Candidate, RepromptReport
from ...engine.reprompt.worker import Pause, Score
from ...runtime import reprompt
from ...runtime.guard import Guard
from ...runtime.launch import launched
from ...runtime.settings import Settings
from ..flags import with_settings


@with_settings("upstream", "upstream_key", "model", "device", "model_service", *reprompt.SETTINGS)
def command(
    settings: Settings,
    prompt: Annotated[str, typer.Argument(help="The user's message.")],
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Show a prompt's paraphrases, with their scores, word attributions and pauses."""
    if not prompt.strip():
        raise ComeAgainError('The prompt is empty. Try: comeagain rewrite "Who wrote Emma?"')
    with launched(settings.model_copy(update={"reprompt": "always"}), serving=True) as plan:
        report, paused = asyncio.run(_rewrite(Guard(plan.given, plan=plan), prompt))
    if json:
        typer.echo(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        scores = measure(prompt, reprompt.load_tagger(settings)(prompt))
        _show(scores, report, paused, Console(markup=False, highlight=False, emoji=False))


async def _rewrite(guard: Guard, prompt: str) -> tuple[RepromptReport, Paused]:
    """Return the report of reprompting in `always` mode, and the prompt with pauses inserted.

    Word attributions are computed for display even when the selection method does not use them.
    """
    async with guard:
        turn = guard.pipeline(Prompt.of(prompt), await guard.model_name()).turn
        report = await reprompt.build(guard.settings, guard.work).rewrite(turn)
        report.extra_calls, report.extra_tokens = turn.model.spent.calls, turn.model.spent.tokens
        if not report.methods and len(kept := [each for each in report.candidates if not each.rejected]) > 1:
            scored = await guard.work(Score(tuple(kept), guard.settings.attribution_seconds))
            rejected = [each for each in report.candidates if each.rejected]
            report.candidates, report.methods = scored.candidates + rejected, scored.methods
        return report, await guard.work(Pause(report.prompt or prompt))


def _show(scores: Linguistics, report: RepromptReport, paused: Paused, console: Console) -> None:
    described = (f"{name} {getattr(scores, name):.1f} ({band})" for name, band in scores.bands().items())
    console.print(", ".join(described).capitalize(), end="\n\n")
    for candidate in report.candidates:
        _show_candidate(candidate, console)
    methods = ", ".join(report.methods).upper() or "none"
    console.print(f"\nAttribution: {methods}. Took {report.seconds:.1f} s and {report.extra_calls} calls.")
    if report.prompt:
        console.print(f"Sent: {report.prompt}")
    else:
        cure = " Raise --reprompt-deadline." if report.reason == "deadline" else ""
        console.print(f"Sent as written: {because(report.reason or 'original_best')}.{cure}")
    if paused.pauses:
        console.print(f"To a model tuned for {PAUSE}: {paused.text}")


def _show_candidate(candidate: Candidate, console: Console) -> None:
    text = candidate.text or ""
    style = "bold green" if candidate.chosen else "dim" if candidate.rejected else ""
    console.print(Text(f"{'*' if candidate.chosen else 'x' if candidate.rejected else '-'} {text}", style))
    notes = ["original"] if candidate.original else []
    notes += [f"rejected: {because(candidate.rejected)}"] if candidate.rejected else []
    for name in ("confidence", "comprehension", "distance", "topic", "entailment"):
        if (value := getattr(candidate, name)) is not None:
            notes.append(f"{name} {value:.3f}")
    words = "  ".join(f"{text[word.start : word.end]} {word.weight:.0%}" for word in candidate.words)
    for line in filter(None, (", ".join(notes), words)):
        console.print(textwrap.indent(textwrap.fill(line, max(20, console.width - 4)), "    "), style="dim")
