"""Cross-encoders that read a premise and a hypothesis: entailment models, and checkers such as MiniCheck."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
import transformers

from ..engine.entailment import Inference, LinearProbe, Pair, PairScores, inference_of
from ..engine.errors import ComeAgainError
from .loading import load_for_inference, load_pretrained, load_tokenizer

LONGEST = 512
BATCH_TOKENS = 1024


class Encoding(NamedTuple):
    inference: Inference
    states: torch.Tensor
    """The first token's hidden states in the requested layers, concatenated."""


class CrossEncoder:
    """A sequence classifier that scores (premise, hypothesis) pairs in batches. It is thread-safe."""

    def __init__(self, name: str, device: str) -> None:
        config = load_pretrained(transformers.AutoConfig, name)
        self._labels = [config.id2label[index].lower() for index in range(config.num_labels)]
        self.is_three_way = set(self._labels) == set(Inference._fields)
        inference_of(dict.fromkeys(self._labels, 0))
        # For any other model, transformers would make up a classifier with random weights.
        if not all(each.endswith("ForSequenceClassification") for each in config.architectures or ()):
            raise ComeAgainError(
                f"{name} cannot check claims: {config.architectures[0]} is not a sequence classifier. "
                "A chat model can be the judge_model."
            )
        self._tokenizer = load_tokenizer(name)
        self._model = load_for_inference(transformers.AutoModelForSequenceClassification, name, device=device)
        # A fast tokenizer keeps its truncation settings as state, so threads cannot share it.
        self._turn = threading.Lock()

    def __call__(self, pairs: Sequence[Pair]) -> list[Inference]:
        return [encoding.inference for encoding in self.encode(pairs)]

    def read(self, pairs: Sequence[Pair], head: LinearProbe | None = None) -> list[PairScores]:
        """Return each pair's class probabilities, plus the output of the linear probe `head` if given."""
        if head is None:
            return [PairScores(*inference) for inference in self(pairs)]
        return [probe(encoding, head) for encoding in self.encode(pairs, head.layers)]

    def encode(self, pairs: Sequence[Pair], layers: Sequence[int] = ()) -> list[Encoding]:
        done: dict[Pair, Encoding] = {}
        for batch in _batches(pairs):
            with self._turn:
                done.update(zip(batch, self._encode(batch, layers), strict=True))
        return [done[pair] for pair in pairs]

    @torch.inference_mode()
    def _encode(self, pairs: list[Pair], layers: Sequence[int]) -> list[Encoding]:
        inputs = self._tokenizer(
            pairs, truncation=True, max_length=LONGEST, padding=True, return_tensors="pt"
        )
        output = self._model(**inputs.to(self._model.device), output_hidden_states=bool(layers))
        encodings = []
        for row, logits in enumerate(output.logits.float()):
            kept = [output.hidden_states[layer][row, 0] for layer in layers]
            states = torch.cat(kept).float().cpu() if kept else torch.empty(0)
            encodings.append(Encoding(self._inference(logits), states))
        return encodings

    def _inference(self, logits: torch.Tensor) -> Inference:
        shares = logits.softmax(0) if len(logits) > 1 else logits.sigmoid()
        return inference_of(dict(zip(self._labels, shares.tolist(), strict=True)))


def probe(encoding: Encoding, head: LinearProbe) -> PairScores:
    """Apply the linear probe `head` to the hidden states, and return its output with the probabilities."""
    return PairScores(
        *encoding.inference, float(torch.tensor(head.pair[:-1]) @ encoding.states) + head.pair[-1]
    )


def _batches(pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
    """Batch the distinct pairs by similar length, to minimise padding."""
    batch: list[Pair] = []
    shortest = 0
    for tokens, pair in sorted({(len("".join(pair)) // 4 + 1, pair) for pair in pairs}):
        if batch and (tokens * (len(batch) + 1) > BATCH_TOKENS or tokens > shortest + 50):
            yield batch
            batch = []
        shortest = shortest if batch else tokens
        batch.append(pair)
    if batch:
        yield batch


_load_once = cache(CrossEncoder)
_loading: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


def load_checker(name: str, device: str = "cpu") -> CrossEncoder:
    """Load a cross-encoder once for all stages. Each name has its own lock, so other loads do not wait."""
    with _loading[name]:
        return _load_once(name, device)


def load_entailment(name: str, device: str = "cpu") -> CrossEncoder:
    """Load a cross-encoder, and require the three entailment labels."""
    if not (model := load_checker(name, device)).is_three_way:
        raise ComeAgainError(
            f"{name} is not an entailment model, which has the labels {', '.join(Inference._fields)}. "
            "A model with two labels can be the checker_model."
        )
    return model
