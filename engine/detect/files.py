"""Reads and writes detector files."""

import difflib
from pathlib import Path

import msgspec

from ..errors import ComeAgainError
from .detector import FORMAT, TokenDetector

SHIPPED = ("default", "four-feature", "four-feature-net")
_LARGEST = 8 * 2**20


class _Header(msgspec.Struct):
    format: int


def load_detector(name_or_path: str | Path) -> TokenDetector:
    if name_or_path in SHIPPED:
        data = Path(__file__).parent.joinpath("weights", f"{name_or_path}.json").read_bytes()
    else:
        data = _read(Path(name_or_path).expanduser())
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Header).format) != FORMAT:
            raise ComeAgainError(
                f"The detector {name_or_path} has format {found}, and this version reads format {FORMAT}. "
                "Make it again with `comeagain calibrate`."
            )
        return msgspec.json.decode(text, type=TokenDetector)
    except (ValueError, RecursionError) as error:
        raise ComeAgainError(
            f"{name_or_path} is not a detector file, such as `comeagain calibrate` writes. {error}."
        ) from None


def save_detector(detector: TokenDetector, path: str | Path) -> None:
    """A running server that reloads the file never sees half of it."""
    path = Path(path)
    data = msgspec.json.format(msgspec.json.encode(detector), indent=1) + b"\n"
    partial = path.parent / f"{path.name}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        raise ComeAgainError(f"Cannot write the detector to {path}: {error.strerror}.") from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except FileNotFoundError:
        nearest = difflib.get_close_matches(str(path), SHIPPED, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise ComeAgainError(
            f"There is no detector {str(path)!r}. Give {', '.join(SHIPPED)} or a detector file.{hint}"
        ) from None
    except OSError as error:
        raise ComeAgainError(f"Cannot read the detector {path}: {error.strerror}.") from None
    if len(data) > _LARGEST:
        raise ComeAgainError(f"{path} is not a detector file: those are under {_LARGEST // 2**20} MB.")
    return data
