"""Shows how far tuning has come: bars on a terminal, and a line each tenth of the way in a log."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


class PhaseProgress:
    def __init__(self, bars: progress.Progress) -> None:
        self._bars = bars
        self._tasks: dict[str, progress.TaskID] = {}
        self._logged: set[tuple[str, int]] = set()

    def __call__(self, title: str, done: int, total: int, loss: float | None) -> None:
        note = "" if loss is None else f"loss {loss:.3f}"
        if title not in self._tasks:
            self._tasks[title] = self._bars.add_task(title, total=total, completed=done, note=note)
        self._bars.update(self._tasks[title], completed=done, note=note)
        if self._bars.disable and (tenth := (title, 10 * done // total)) not in self._logged:
            self._logged.add(tenth)
            self._bars.console.out(f"{title}: {done}/{total} {note}".rstrip(), highlight=False)


@contextmanager
def show_progress() -> Iterator[PhaseProgress]:
    console = Console(stderr=True)
    columns = *progress.Progress.get_default_columns(), progress.TextColumn("{task.fields[note]}")
    with progress.Progress(*columns, console=console, disable=not console.is_terminal) as bars:
        yield PhaseProgress(bars)
