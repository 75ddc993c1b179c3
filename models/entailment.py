"""Natural language inference with a cross-encoder."""

from collections.abc import Sequence
from functools import cache

import torch
import transformers

from ..engine.entailment import Inference
from ..engine.errors import ComeAgainError
from .loading import load_for_inference, load_tokenizer

BATCH = 16


class CrossEncoder:
    def __init__(self, name: str) -> None:
        self._tokenizer = load_tokenizer(name)
        self._model = load_for_inference(transformers.AutoModelForSequenceClassification, name)
        labels = {label.lower(): index for index, label in self._model.config.id2label.items()}
        if not labels.keys() >= set(Inference._fields):
            raise ComeAgainError(
                f"{name} is not an entailment model: its labels are {', '.join(labels)}, "
                f"not {', '.join(Inference._fields)}."
            )
        self._columns = [labels[label] for label in Inference._fields]

    @torch.inference_mode()
    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[Inference]:
        # Pairs of like length share a batch, so that little of it is padding.
        order = sorted(range(len(pairs)), key=lambda i: len(pairs[i][0]) + len(pairs[i][1]))
        results: dict[int, Inference] = {}
        for start in range(0, len(order), BATCH):
            batch = order[start : start + BATCH]
            premises, hypotheses = ([pairs[i][side] for i in batch] for side in (0, 1))
            inputs = self._tokenizer(
                premises, hypotheses, padding=True, truncation=True, max_length=512, return_tensors="pt"
            )
            logits = self._model(**inputs.to(self._model.device)).logits.float()
            rows = logits.softmax(-1)[:, self._columns].tolist()
            results.update({i: Inference(*row) for i, row in zip(batch, rows, strict=True)})
        return [results[i] for i in range(len(pairs))]


@cache
def load_entailment(name: str) -> CrossEncoder:
    """One copy serves both the paraphrase gate and the evidence check."""
    return CrossEncoder(name)
