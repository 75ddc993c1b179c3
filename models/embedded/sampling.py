"""Chooses tokens, and reports their probabilities before any temperature or penalty."""

import random
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

LOWEST_LOGPROB = -9999.0
NUCLEUS_GUESS = 256


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    end_tokens: frozenset[int] = frozenset()
    alternatives: int | None = None


class Scored(NamedTuple):
    token: int
    logprob: float
    rank: int
    best: list[tuple[int, float]]
    """The likeliest tokens with their logprobs, in order."""


def score(logits: torch.Tensor, tokens: list[int], alternatives: int) -> list[Scored]:
    logprobs = logits.log_softmax(-1, dtype=torch.float32).clamp_(min=LOWEST_LOGPROB)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    ranks = ((logprobs > own).count_nonzero(1) + 1).tolist()
    values, indices = (tensor.tolist() for tensor in logprobs.topk(alternatives))
    best = [list(zip(*pair, strict=True)) for pair in zip(indices, values, strict=True)]
    return list(map(Scored, tokens, own.flatten().tolist(), ranks, best))


def choose(
    logits: torch.Tensor, sampling: Sampling, history: list[int], prompt_length: int, rng: random.Random
) -> int:
    logits = _penalise(logits.to(torch.float32, copy=True), sampling, history, prompt_length)
    if sampling.temperature < 1e-5:
        return int(logits.argmax())
    probabilities = (logits / sampling.temperature).softmax(-1)
    if sampling.min_p:
        probabilities[probabilities < sampling.min_p * probabilities.max()] = 0
    if sampling.top_k <= 0 and sampling.top_p == 1:
        return _draw(probabilities, rng)
    kept, tokens = _likeliest(probabilities, sampling)
    return int(tokens[_draw(kept, rng)])


def _penalise(
    logits: torch.Tensor, sampling: Sampling, history: list[int], prompt_length: int
) -> torch.Tensor:
    if (penalty := sampling.repetition_penalty) != 1:
        seen = list(set(history))
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    shifts = dict(sampling.logit_bias)
    if sampling.presence_penalty or sampling.frequency_penalty:
        for token, count in Counter(history[prompt_length:]).items():
            cost = sampling.presence_penalty + count * sampling.frequency_penalty
            shifts[token] = shifts.get(token, 0.0) - cost
    if shifts:
        logits[list(shifts)] += logits.new_tensor(list(shifts.values()))
    return logits


def _likeliest(probabilities: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
    """The top-k tokens, then the nucleus of those. The whole vocabulary is sorted only if it must be."""
    limited = sampling.top_k > 0
    kept, tokens = probabilities.topk(min(sampling.top_k if limited else NUCLEUS_GUESS, len(probabilities)))
    if limited:
        kept = kept / kept.sum()
    elif kept.sum() < sampling.top_p:
        kept, tokens = probabilities.sort(descending=True)
    return kept[: int((kept.cumsum(0) < sampling.top_p).sum()) + 1], tokens


def _draw(weights: torch.Tensor, rng: random.Random) -> int:
    totals = weights.cumsum(0)
    return int(torch.searchsorted(totals, totals[-1] * (1 - rng.random())))
