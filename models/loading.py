"""Loads transformers models by hub name or folder, with errors that a user can act on."""

from typing import Any

import torch
import transformers

from ..engine.errors import ComeAgainError


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def inference_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively. Elsewhere it is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float32
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ComeAgainError(
            f"Cannot load the model {name!r}. Give a Hugging Face model name or a checkpoint folder. {cause}"
        ) from error


def load_tokenizer(name: str) -> Any:
    return load_pretrained(transformers.AutoTokenizer, name)


def load_for_inference(auto_class: Any, name: str, dtype: torch.dtype | None = None, **options: Any) -> Any:
    device = best_device()
    model = load_pretrained(auto_class, name, dtype=dtype or inference_dtype(device), **options)
    return model.to(device).eval().requires_grad_(False)
