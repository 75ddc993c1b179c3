"""Loads transformers models by hub name or folder, with errors that a user can act on."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from ..engine.errors import ComeAgainError
from .hub import from_cache_or_hub

_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spiece.model",
    "spm.model",
    "merges.txt",
    "vocab.txt",
)

# In bfloat16, torch caches a kernel and its buffers for each input length that it has seen. At the default
# capacity of 1,024, these caches take several GB.
for _variable in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "128")


def as_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise ComeAgainError(
            f"Cannot use the device {name!r}. Set --device to cpu, mps, cuda or a GPU such as cuda:1. {cause}"
        ) from error


def inference_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the device supports it natively, and else float32, which beats emulation."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """Call `from_pretrained`, cache first. A default model uses its pinned revision unless one is given."""
    key_files = _VOCABULARIES if "Tokenizer" in auto_class.__name__ else ("config.json",)
    try:
        with _without_garbage_collection():
            return from_cache_or_hub(auto_class.from_pretrained, name, key_files, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ComeAgainError(
            f"Cannot load the model {name!r}. Give a Hugging Face model name or a checkpoint folder. {cause}"
        ) from error


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pauses the collector, which a vocabulary's many small lists would trigger again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def load_tokenizer(name: str, **options: Any) -> Any:
    return load_pretrained(transformers.AutoTokenizer, name, **options)


def load_for_inference(
    auto_class: Any, name: str, dtype: torch.dtype | None = None, *, device: str = "cpu", **options: Any
) -> Any:
    place = as_device(device)
    model = load_pretrained(auto_class, name, dtype=dtype or inference_dtype(place), **options)
    return model.to(place).eval().requires_grad_(False)
