"""`comeagain tune`: fine-tunes a chat model to read [PAUSE] tokens."""

import shlex
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from ...engine.errors import require_extra
from ...engine.reprompt.pause_token import PAUSE
from ...engine.reprompt.pauses import Pauser
from ...models.tuned import Method, Preset, Teacher, TuningRecipe, TuningRecord, preset_values
from ...runtime import reprompt
from ...runtime.settings import DEFAULT_MODEL, Settings
from ..flags import with_settings
from ..progress import PhaseProgress

DEFAULT = TuningRecipe(model=DEFAULT_MODEL)


def _size(help_text: str, least: float = 1) -> Any:
    """Declare an option that overrides one of the preset's values."""
    return typer.Option(help=help_text, min=least, rich_help_panel="In place of the preset's values")


@with_settings("model", "device", "max_pauses", "pause_placement", "concreteness_ratings")
def command(
    settings: Settings,
    out: Annotated[Path, typer.Option(help="The checkpoint's folder. A run that was stopped carries on.")],
    preset: Annotated[
        Preset, typer.Option(help="quick suits two cores, and full a GPU: add --device cuda.")
    ] = "quick",
    method: Annotated[Method, typer.Option(help="The paper's method, or a baseline.")] = DEFAULT.method,
    teacher: Annotated[
        Teacher,
        typer.Option(
            help="plain imitates the small model, proxy what tuning changed in it, gold the answers."
        ),
    ] = DEFAULT.teacher,
    small_model: Annotated[
        str, typer.Option(help="It must share --model's tokenizer.")
    ] = DEFAULT.small_model,
    squad: Annotated[str, typer.Option(help="SQuAD, as a hub name or a file.")] = DEFAULT.squad,
    commonsense: Annotated[str, typer.Option(help="CommonsenseQA, likewise.")] = DEFAULT.commonsense,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Fixes the examples and their order.")] = 0,
    squad_examples: Annotated[int | None, _size("SQuAD examples for the small model.")] = None,
    examples: Annotated[int | None, _size("CommonsenseQA examples for --model.")] = None,
    passages: Annotated[int | None, _size("SQuAD examples for --model, besides.", least=0)] = None,
    passage_words: Annotated[int | None, _size("The most words kept of a SQuAD passage.")] = None,
    held_out: Annotated[int | None, _size("Questions from each data set to measure accuracy on.")] = None,
    epochs: Annotated[int | None, _size("Passes over the examples.")] = None,
    batch_size: Annotated[int | None, _size("Examples in a step, over all processes.")] = None,
    learning_rate: Annotated[float | None, _size("Of the last layer, or of the adapters.", least=0)] = None,
) -> None:
    """Teach --model to read pause tokens, and write a checkpoint that vLLM can serve."""
    require_extra("Tuning", "tune", "torch", "transformers", "accelerate", "peft")
    reprompt.check_ratings(settings)
    sizes = {
        "squad_examples": squad_examples,
        "examples": examples,
        "passages": passages,
        "passage_words": passage_words,
        "held_out": held_out,
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
    }
    recipe = TuningRecipe(
        model=settings.model or DEFAULT_MODEL,
        small_model=small_model,
        method=method,
        teacher=teacher,
        squad=squad,
        commonsense=commonsense,
        seed=seed,
        **preset_values(preset, method) | {name: size for name, size in sizes.items() if size is not None},
    )
    from ...training.tuning.run import tune

    pauser = Pauser(
        reprompt.load_tagger(settings), cap=settings.max_pauses, placement=settings.pause_placement
    )
    with closing(PhaseProgress()) as report:
        record = tune(recipe, pauser, out, report, settings.device)
    if record:
        typer.echo("\n".join(_summary(record, out)))


def _summary(record: TuningRecord, out: Path) -> list[str]:
    folder = shlex.quote(str(out))
    low, high = record.cuts
    layout = (
        f"--pause-cuts {low},{high} --pause-placement {record.placement} --max-pauses {record.max_pauses}"
    )
    lines = [f"{out} holds {record.recipe.model}, tuned to read {PAUSE} as one token."]
    if accuracy := record.accuracy:
        lines.append(
            f"Right on {accuracy.questions} held-out questions: {accuracy.untuned:.1%} before; after, "
            f"{accuracy.tuned_with_pauses:.1%} with pauses and {accuracy.tuned_without_pauses:.1%} without."
        )
    return [
        *lines,
        f"Serve it:      comeagain serve --model {folder}",
        f"Or with vLLM:  vllm serve {folder}",
        f"               comeagain serve --upstream http://127.0.0.1:8000 {layout}",
    ]
