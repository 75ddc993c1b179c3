"""The files that a calibration writes."""

import os
from pathlib import Path

from ...engine.errors import ComeAgainError


def check_writable(path: Path, *others: str | Path | None) -> None:
    """Fail before the work begins if `path` cannot be written, or is one of the `others`."""
    if any(other and Path(other).expanduser().resolve() == path.resolve() for other in others):
        raise ComeAgainError(f"{path} is already in use by this command. Name another file to write.")
    if path.is_dir():
        raise ComeAgainError(f"{path} is a folder. Name a file to write.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ComeAgainError(f"Cannot write {path}: {error.strerror}.") from None
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ComeAgainError(f"Cannot write {path}: permission denied.")


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ComeAgainError(f"Cannot write {path}: {error.strerror}.") from None
