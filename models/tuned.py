"""The metadata saved with a tuned checkpoint: its training recipe, and how to place pauses for it."""

import os
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from ..engine.errors import ComeAgainError
from ..engine.reprompt.pauses import Cuts, Placement

Method = Literal["reverse-proxy", "lora", "qlora", "qa-lora"]
Teacher = Literal["proxy", "plain", "gold"]
Preset = Literal["quick", "full"]


class TuningRecipe(Struct, frozen=True, kw_only=True):
    """The models, data and hyperparameters of a tuning run. The defaults are the quick preset."""

    model: str
    small_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    method: Method = "reverse-proxy"
    teacher: Teacher = "proxy"
    squad: str = "rajpurkar/squad"
    commonsense: str = "tau/commonsense_qa"
    seed: int = 0
    squad_examples: int = 64
    examples: int = 288
    """The number of CommonsenseQA examples to train on."""
    passages: int = 0
    """The number of SQuAD examples that the large model also trains on."""
    held_out: int = 24
    """The number of examples held out from each data set, to measure accuracy."""
    epochs: int = 1
    batch_size: int = 4
    """The total over all processes."""
    learning_rate: float = 5e-5
    """The learning rate of the last layer, or of the LoRA adapters."""
    passage_words: int = 40
    answer_tokens: int = 20

    @property
    def distils(self) -> bool:
        """Whether the model learns from a teacher's probabilities, and not from gold answers."""
        return self.method == "reverse-proxy" and self.teacher != "gold"


_PRESETS: dict[Preset, dict[str, Any]] = {
    "quick": {},
    "full": {
        "squad_examples": 4000,
        "examples": 8000,
        "held_out": 500,
        "epochs": 2,
        "batch_size": 16,
        "learning_rate": 1e-5,
        "passage_words": 200,
        "answer_tokens": 48,
    },
}


def preset_values(preset: Preset, method: Method) -> dict[str, Any]:
    """Return a preset's values. Adapters start from zero, so they get the QLoRA paper's higher rate."""
    return _PRESETS[preset] | ({} if method == "reverse-proxy" else {"learning_rate": 2e-4})


FILE = "comeagain-tuning.json"
FORMAT = 2
"""Format 1 lacks `passages` and `placement`. Their defaults match how such checkpoints were tuned."""


class Accuracy(msgspec.Struct):
    """The share of held-out questions answered right."""

    questions: int
    untuned: float
    tuned_with_pauses: float
    tuned_without_pauses: float


class _Versioned(msgspec.Struct, kw_only=True):
    format: int = FORMAT


class TuningRecord(_Versioned, kw_only=True):
    """The contents of `comeagain-tuning.json`."""

    recipe: TuningRecipe
    examples: dict[str, int]
    """The number of examples actually drawn for each split."""
    data_digest: str
    cuts: Cuts
    max_pauses: int
    placement: Placement = "throughout"
    accuracy: Accuracy | None = None

    def differences(self, other: Self) -> list[str]:
        """Name the recipe's fields that differ, or if none does, the differences in data and pause layout."""
        chosen = [
            n for n in TuningRecipe.__struct_fields__ if getattr(self.recipe, n) != getattr(other.recipe, n)
        ]
        rest = "data_digest", "cuts", "max_pauses", "placement"
        return chosen or [n for n in rest if getattr(self, n) != getattr(other, n)]

    def write(self, folder: Path) -> None:
        (folder / FILE).write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def read_record(model: str | Path) -> TuningRecord | None:
    """Return the tuning record, or None unless `model` is a folder that `comeagain tune` wrote."""
    path = Path(model, FILE)
    if not os.path.isfile(path):
        return None
    try:
        data = path.read_bytes()
        if (found := msgspec.json.decode(data, type=_Versioned).format) not in (1, FORMAT):
            raise ComeAgainError(f"{path} has format {found}, and this version reads up to {FORMAT}.")
        return msgspec.json.decode(data, type=TuningRecord)
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise ComeAgainError(f"Cannot read the tuning record {path}: {error}") from None
