"""Runs a checker made by `comeagain train`, with an LRU cache of encoded evidence."""

import hashlib
from collections import OrderedDict
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

from ...engine.errors import ComeAgainError
from ...engine.verify.reading import Risk, Stretch, Threshold
from ...engine.verify.windows import Window
from ..loading import load_for_inference, load_tokenizer
from .folder import ADAPTER, Card, read_card
from .network import Adapter, CheckerNetwork, Encoded
from .tokens import Tokenizer

REMEMBERED_TOKENS = 16_000
"""The size of the evidence cache. Each token takes 17 kB in bfloat16, and twice that in float32."""


def load_base(card: Card, device: str) -> tuple[CheckerNetwork, Tokenizer]:
    """Load the base model that `card` names, and its tokenizer."""
    options: dict[str, Any] = {"revision": card.revision} if card.revision else {}
    model = load_for_inference(
        transformers.AutoModelForSequenceClassification, card.base, device=device, **options
    )
    if model.config.model_type != "deberta-v2":
        raise ComeAgainError(f"A checker is built on a DeBERTa-v3 model, and {card.base} is not one.")
    return CheckerNetwork(model.deberta), Tokenizer(load_tokenizer(card.base, **options))


def load_adapter(folder: Path) -> Adapter:
    try:
        return load_file(folder / ADAPTER)
    except (OSError, SafetensorError) as error:
        raise ComeAgainError(f"Cannot read the checker {folder / ADAPTER}: {error}") from None


class TrainedChecker:
    """Our checker, with its adapter merged for inference."""

    def __init__(
        self, network: CheckerNetwork, tokenizer: Tokenizer, adapter: Adapter, threshold: Threshold
    ) -> None:
        self.threshold = threshold
        self._network, self._tokenizer = network.merged(adapter), tokenizer
        self._adapter = self._network.rest_of(adapter)
        self._remembered: OrderedDict[bytes, Encoded] = OrderedDict()

    @classmethod
    def load(cls, folder: Path, device: str = "cpu") -> "TrainedChecker":
        card, adapter = read_card(folder), load_adapter(folder)
        return cls(*load_base(card, device), adapter, card.threshold)

    @torch.inference_mode()
    def read(self, windows: list[Window], question: str, stretch: Stretch, owner: str = "") -> list[Risk]:
        """Return each token's class probabilities. An empty `stretch` only fills the evidence cache."""
        evidence = [self._encoded(window, owner) for window in windows or [()]]
        if not stretch.text:
            return []
        tokens = self._tokenizer.answer(question, stretch)
        shares = self._network.classify(tokens, evidence, self._adapter).softmax(-1).tolist()
        return [
            Risk(*place, *own)
            for place, own in zip(tokens.ranges, shares, strict=True)
            if place[0] < place[1]
        ]

    def _encoded(self, window: Window, owner: str) -> Encoded:
        """Encode a window, or reuse it.

        The cache is per owner, so timing cannot reveal another's evidence.
        """
        key = hashlib.sha256(msgspec.msgpack.encode((owner, window))).digest()
        encoded = self._remembered.pop(key, None)
        if encoded is None:
            encoded = self._network.encode([self._tokenizer.window(window)], self._adapter)
        self._remembered[key] = encoded
        while sum(sum(each.lengths) for each in self._remembered.values()) > REMEMBERED_TOKENS:
            self._remembered.popitem(last=False)
        return encoded
