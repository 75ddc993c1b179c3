"""A transformers model, fitted with packed attention and the quickest matrix product of its device."""

from typing import Any

import numpy as np
import torch
import transformers

from ...engine.errors import ComeAgainError
from .attention import Part, PromptPiece, packed_attention
from .cache import Prefill

ATTENTION = "comeagain_packed"
DEFAULT_CONTEXT_WINDOW = 2048
PROBE = [11, 23, 37, 41, 53, 67]

transformers.AttentionInterface.register(ATTENTION, packed_attention)


class PackedLinear(torch.nn.Module):
    """Keeps its weights in oneDNN's own layout, which nearly halves the time of a small batch."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, 64)
        self.bias = linear.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


def pack_linears(module: torch.nn.Module) -> None:
    for name, child in module.named_children():
        if type(child) is torch.nn.Linear:
            setattr(module, name, PackedLinear(child))
        else:
            pack_linears(child)


class Network:
    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self.context_window: int = getattr(config, "max_position_embeddings", DEFAULT_CONTEXT_WINDOW)
        self.vocabulary: int = config.vocab_size
        self._layers: int = config.num_hidden_layers
        self._heads: int = 2 * (getattr(config, "num_key_value_heads", None) or config.num_attention_heads)
        self._head_size = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        self._device, self._dtype = model.device, model.dtype
        self.shares_stems = self._device.type == "cpu" and not getattr(config, "sliding_window", None)
        self._model = model
        expected = model(torch.tensor([PROBE], device=self._device)).logits[0, -1]
        model.set_attn_implementation(ATTENTION)
        if self._device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            pack_linears(model)
        self._check_against(expected)

    def _check_against(self, expected: torch.Tensor) -> None:
        """Fails for a model that remembers earlier tokens by other means than ordinary attention."""
        prefill = Prefill(np.array(PROBE), [], memory=self.new_memory(len(PROBE)).zero_())
        self.logits([PromptPiece(prefill, len(PROBE) - 1)], [])
        prefill.done = len(PROBE) - 1
        error = self.logits([PromptPiece(prefill, 1)], [0])[0] - expected
        if not (prefill.memory[-1].any() and error.std() < 0.2 * expected.std()):
            raise ValueError("it has layers that are not ordinary attention")

    def new_memory(self, length: int) -> torch.Tensor:
        shape = (self._layers, self._heads, length, self._head_size)
        return torch.empty(shape, device=self._device, dtype=self._dtype)

    def logits(self, parts: list[Part], rows: list[int]) -> torch.Tensor:
        """Run the parts as one row of tokens, and apply the output head to `rows` alone."""
        tokens = [token for part in parts for token in part.tokens]
        output = self._model(
            input_ids=torch.tensor([tokens], device=self._device),
            position_ids=torch.cat([part.positions for part in parts])[None],
            logits_to_keep=torch.tensor(rows or [0], device=self._device),
            use_cache=False,
            parts=parts,
        )
        return output.logits[0, : len(rows)]


def fit(model: Any) -> Network:
    try:
        return Network(model)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ComeAgainError(
            f"The embedded backend cannot run {type(model).__name__}: {error}. "
            "Serve this model with vLLM, and give its URL as --upstream."
        ) from error
