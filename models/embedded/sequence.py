"""Generation state for one choice of a request: sampling, logprobs, detokenization and stop strings."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
import transformers

from .requests import Generation

LOWEST_LOGPROB = -9999.0
UNFINISHED = "\ufffd"
LONGEST_CHARACTER = 4


class RankedToken(NamedTuple):
    """A token with its logprob and its rank in the model's distribution."""

    token: int
    logprob: float
    rank: int
    best: list[tuple[int, float]]
    """The likeliest tokens with their logprobs, in order."""


def score(logits: torch.Tensor, tokens: list[int], alternatives: int) -> list[RankedToken]:
    """Return each token's logprob, rank and alternatives, before temperature or penalties, as vLLM does."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32).clamp_(min=LOWEST_LOGPROB)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    ranks = ((logprobs > own).count_nonzero(1) + 1).tolist()
    values, indices = (tensor.tolist() for tensor in logprobs.topk(alternatives))
    best = [list(zip(*pair, strict=True)) for pair in zip(indices, values, strict=True)]
    return list(map(RankedToken, tokens, own.flatten().tolist(), ranks, best))


class TokenDecoder:
    """Decodes token ids to text, and knows the special and end-of-sequence tokens."""

    def __init__(self, tokenizer: Any, ends: frozenset[int]) -> None:
        self._tokenizer, self.ends = tokenizer, ends
        self.special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        # Some tokenizers drop the space before the first word, so always decode after a dummy word.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self.spell = cache(lambda token: self.decode([token]).rstrip(UNFINISHED))

    def decode(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(self._anchor + tokens, clean_up_tokenization_spaces=False)
        return text[self._anchor_length :]


class Speller:
    """Detokenizes incrementally.

    A token that ends mid-character gives "", and a later token gives its text.
    """

    def __init__(self, vocabulary: TokenDecoder) -> None:
        self._vocabulary = vocabulary
        self._held: list[int] = []

    def spell(self, token: int) -> str:
        if token in self._vocabulary.special:
            return self._vocabulary.spell(token)
        self._held.append(token)
        text = self._vocabulary.decode(self._held)
        if text.endswith(UNFINISHED) and len(self._held) < 2 * LONGEST_CHARACTER:
            return ""
        self._held.clear()
        return text


class StopFilter:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self.hit: str | None = None

    def release(self, piece: str, last: bool) -> str:
        """Add `piece`, and return the text that is now safe to send. Sets `hit` on finding a stop string."""
        text = self._held + piece
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            end, self.hit = min(found)
            return text[:end]
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = len(text) if last else next(doubtful, len(text))
        self._held = text[end:]
        return text[:end]


@dataclass(slots=True)
class GeneratedToken:
    """One generated token."""

    choice: int
    spelling: str
    text: str
    """The text to send to the client now. It excludes special tokens and stop strings."""
    scored: RankedToken | None
    finish_reason: Literal["stop", "length"] | None
    stop_reason: str | None


class Sequence:
    """One choice being generated. It samples its own tokens, and passes each to `deliver`."""

    def __init__(
        self,
        choice: int,
        prompt: list[int],
        request: Generation,
        vocabulary: TokenDecoder,
        deliver: Callable[[GeneratedToken | Exception], object],
    ) -> None:
        self.choice, self.prompt, self.request, self.deliver = choice, prompt, request, deliver
        self.tokens = list(prompt)
        self.prompt_scores: list[RankedToken] = []
        """The prompt's logprobs, starting at its second token."""
        self.ended = False
        self._vocabulary = vocabulary
        self._speller = Speller(vocabulary)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        self._stops = StopFilter(tuple(filter(None, stops)))
        # Each sequence has its own random generator, so that other sequences do not disturb its seed.
        self._random = random.Random(None if request.seed is None else request.seed + choice)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def needs_prompt_scores(self) -> bool:
        return self.request.prompt_logprobs is not None and len(self.prompt_scores) < len(self.prompt) - 1

    def score_prompt(self, logits: torch.Tensor) -> None:
        """Record prompt logprobs from the logits of the next prefill chunk."""
        if following := self.prompt[len(self.prompt_scores) + 1 :][: len(logits)]:
            self.prompt_scores += score(
                logits[: len(following)], following, self.request.prompt_logprobs or 0
            )

    def advance(self, logits: torch.Tensor) -> None:
        """Sample the next token from `logits`, check whether to stop, and deliver the step."""
        request, vocabulary = self.request, self._vocabulary
        token = self._choose(logits[None].to("cpu", copy=True))
        self.tokens.append(token)
        spelling = self._speller.spell(token)
        is_end = token in vocabulary.ends and not request.ignore_eos
        is_full = self.generated == request.max_tokens
        text = self._stops.release(
            "" if is_end or token in vocabulary.special else spelling, is_end or is_full
        )
        reason = "stop" if is_end or self._stops.hit else "length" if is_full else None
        if reason:
            self.ended = True
        wanted = request.alternatives
        scored = None if wanted is None else score(logits[None], [token], wanted)[0]
        self.deliver(GeneratedToken(self.choice, spelling, text, scored, reason, self._stops.hit))

    def _choose(self, scores: Any) -> int:
        """Sample a token, applying penalties, temperature and filters in vLLM's order."""
        request = self.request
        history: Any = torch.tensor([self.tokens])
        if request.repetition_penalty not in (None, 1):
            scores = transformers.RepetitionPenaltyLogitsProcessor(request.repetition_penalty)(
                history, scores
            )
        shifts: dict[int, float] = dict(request.logit_bias)
        if request.presence_penalty or request.frequency_penalty:
            for token, count in Counter(self.tokens[len(self.prompt) :]).items():
                cost = request.presence_penalty + count * request.frequency_penalty
                shifts[token] = shifts.get(token, 0.0) - cost
        scores[0, list(shifts)] += torch.tensor(list(shifts.values()))
        if (temperature := request.temperature or 0) < 1e-5:
            return int(scores.argmax())
        scores = scores / temperature
        if request.min_p:
            scores = transformers.MinPLogitsWarper(request.min_p)(history, scores)
        if request.top_k and request.top_k > 0:
            scores = transformers.TopKLogitsWarper(request.top_k)(history, scores)
        if request.top_p and request.top_p < 1:
            scores = transformers.TopPLogitsWarper(request.top_p)(history, scores)
        totals = scores[0].softmax(-1).cumsum(0)
        return int(torch.searchsorted(totals, totals[-1] * (1 - self._random.random())))
