"""`comeagain index`: makes a folder of documents searchable as evidence."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from ...engine.errors import ComeAgainError
from ...runtime.retrieval import DEFAULT_EMBEDDINGS, choose_embeddings, open_indexer
from ...runtime.settings import Settings
from ..flags import with_settings

DEFAULT_FOLDER = Path("comeagain-index")

_EMBEDDINGS = typer.Option(
    metavar="MODEL|off",
    help="A sentence-transformers model, to find paraphrases and other languages. An index keeps its own. "
    f"A new one gets {DEFAULT_EMBEDDINGS}, if the evidence extra is installed.",
)


@with_settings("index", "device")
def command(
    settings: Settings,
    documents: Annotated[Path, typer.Argument(metavar="DIR", help="A folder of documents, or one file.")],
    embeddings: Annotated[str | None, _EMBEDDINGS] = None,
) -> None:
    """Index text, Markdown, HTML, PDF, Office, CSV and JSON as evidence. Run it again after changes."""
    if not documents.exists():
        raise ComeAgainError(f"There is no folder or file {documents}.")
    folder = settings.index or DEFAULT_FOLDER
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    with console.status("Loading") as status:
        model = choose_embeddings(folder, embeddings, settings.device, console.print)
        indexer = open_indexer(folder, model, settings.device, console.print)
        tally = indexer.update(documents, lambda name: status.update(Text(f"Indexing {name}")))
    typer.echo(
        f"Files: {tally.indexed:,} indexed, {tally.unchanged:,} unchanged, {tally.removed:,} removed, "
        f"{tally.skipped:,} skipped. Passages in {folder}: {tally.passages:,}."
    )
    if not (tally.passages or tally.removed):
        raise ComeAgainError(f"{documents} has no text to index.")
    if model:
        typer.echo(f"They are found by words, and by meaning with {model}.")
    else:
        typer.echo(
            f"They are found by words alone. To find paraphrases too, add --embeddings {DEFAULT_EMBEDDINGS}"
        )
    typer.echo(f"Check answers against them: comeagain serve --index {shlex.quote(str(folder))}")
