"""A fitted detector, and its file."""

import difflib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct, structs

from ..answer import Answer
from ..calibration import Calibration
from ..errors import ComeAgainError
from ..findings import Detection
from ..odds import as_score
from ..prompt import Prompt
from ..text import bare_name
from .classifiers import Linear, Network
from .earlier.claims import ClaimReading, discount
from .earlier.doubt import DoubtReading
from .key_words import KeyWordReading
from .reading import FourFeatureReading, Reading

FORMAT = 3
"""Format 2 added `thresholds` and `calibration`, and 3 the `key-words` inputs. All read as they are."""
EARLIER_DEFAULTS = ("doubt", "claims")
"""The default detectors of earlier releases, each named after its inputs."""
SHIPPED = ("default", "four-feature", "four-feature-net", *EARLIER_DEFAULTS)
_LARGEST = 8 * 2**20

Inputs = Literal["key-words", "doubt", "claims", "four-features"]
Threshold = Annotated[float, Meta(ge=0, le=1)]
READINGS: dict[Inputs, type[Reading]] = {
    "key-words": KeyWordReading,
    "doubt": DoubtReading,
    "claims": ClaimReading,
    "four-features": FourFeatureReading,
}


class TokenDetector(Struct, frozen=True, kw_only=True):
    """The content of a detector file: a classifier over logprobs, its thresholds and any calibration."""

    format: int = FORMAT
    name: str
    threshold: Threshold
    thresholds: dict[str, Threshold] = {}
    """Thresholds by kind of answer and temperature. Any other answer uses `threshold`."""
    alternatives: Annotated[int, Meta(ge=0, le=20)] = 2
    models: tuple[str, ...] = ()
    """The models for which its score is a probability."""
    made: dict[str, Any] = {}
    """How it was made, for people to read."""
    inputs: Inputs
    classifier: Linear | Network
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        if self.classifier.width != (count := len(self.reading.NAMES)):
            raise ValueError(f"Its classifier reads {self.classifier.width} inputs, and there are {count}")

    @property
    def reading(self) -> type[Reading]:
        return READINGS[self.inputs]

    @property
    def width(self) -> int:
        """How many values a row of its inputs has."""
        return len(self.reading.NAMES) + self.reading.UNWEIGHED

    def fitted_on(self, model: str) -> bool:
        return bare_name(model) in map(bare_name, self.models)

    def suits(self, model: str) -> bool:
        """Whether the thresholds apply to `model`.

        If the detector names no model, they were chosen across many.
        """
        return not self.models or self.fitted_on(model)

    def read(self, prompt: Prompt, strict: bool = False) -> Reading:
        """Start scoring one answer.

        With `strict`, a request for fiction or code is scored too if it holds a question of fact.
        """
        return READINGS[self.inputs](self, prompt, strict=strict)

    def detect(self, prompt: Prompt, answer: Answer) -> Detection:
        return self.read(prompt).finish(answer)

    def rows(self, prompt: Prompt, answer: Answer) -> list[list[float]]:
        """The classifier's inputs, even for a refusal or a poem. Empty without usable tokens."""
        return self.reading(self, prompt, check_all=True).finish(answer).inputs

    def score(self, rows: Sequence[Sequence[float]]) -> float:
        """The score of the answer that gave these input rows."""
        return as_score(max(self.classifier.logit(row) - discount(i) for i, row in enumerate(rows)))

    def threshold_for(self, rows: Sequence[Sequence[float]]) -> float:
        """The threshold of the answer that gave these input rows."""
        return self.thresholds.get(self.reading.group(rows[0]), self.threshold) if rows else self.threshold

    def with_threshold(self, threshold: float) -> Self:
        """The same classifier, with one threshold for every answer."""
        return structs.replace(self, threshold=threshold, thresholds={})


def load_detector(name_or_path: str | Path) -> TokenDetector:
    """Load a shipped detector by its name, or a detector file by its path."""
    if name_or_path in SHIPPED:
        data = Path(__file__).parent.joinpath("weights", f"{name_or_path}.json").read_bytes()
    else:
        data = _read(Path(os.path.expanduser(name_or_path)))
    try:
        content = json.loads(data)  # It knows byte order marks and UTF-16, which Windows editors write.
        if (found := msgspec.convert(content, _Header).format) not in range(1, FORMAT + 1):
            raise ComeAgainError(
                f"The detector {name_or_path} has format {found}, and this version reads 1 to {FORMAT}. "
                "Upgrade, or make it again with `comeagain calibrate`."
            )
        return msgspec.json.decode(json.dumps(content | {"format": FORMAT}), type=TokenDetector)
    except (ValueError, RecursionError) as error:
        raise ComeAgainError(
            f"{name_or_path} is not a detector file, such as `comeagain calibrate` writes. {error}."
        ) from None


def save_detector(detector: TokenDetector, path: str | Path) -> None:
    """Write a detector file atomically, so that a server which reloads it never sees half of it."""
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


class _Header(Struct):
    format: int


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
