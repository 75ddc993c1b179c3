"""Has claims read by the right model, each pair once a request, and turns what it finds into risks."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from ..entailment import Head, Pair, Reading
from ..odds import sigmoid
from ..stages import Job, Work
from .examination import Examination, Features

WORDS = "words"
"""The scorer that has no model."""
BARE = "bare"
"""The scorer for any model that has none of its own, and across languages, where words cannot be compared."""
FLOOR = 0.01
"""The odds of the worst word in a claim that has none."""
BATCH = 4
"""Pairs in one job. Other requests' jobs can run between two of them."""
LOADING_SECONDS = 600
_LOADING_PAUSE = 30
"""Seconds for which a process that imports torch may not answer."""


class Assessment(NamedTuple):
    log_odds: float
    """That the claim is not supported. Above zero it is flagged."""
    words: dict[str, float]
    """Each term's risk, from 0 to 1."""


class Scorer(Struct, kw_only=True, omit_defaults=True):
    """Two logistic regressions: one for a word, and one for a claim, which also reads its words' risks."""

    word: Features
    claim: Features
    patience: float = 0.0
    """Later claims get more benefit of the doubt, or nearly every long answer would be flagged."""
    head: Head | None = None

    def assess(self, examination: Examination, common: Mapping[str, int]) -> Assessment:
        words = examination.words(common)
        risks = [_dot(self.word, features) for features in words]
        pooled = {
            "worst_word": math.log(FLOOR + sum(map(math.exp, risks))),
            "risky_share": sum(map(sigmoid, risks)) / max(len(risks), 1),
        }
        if examination.misstated:
            # A wrong number makes the model doubt its neighbours too, though the evidence has them.
            risks = [
                -math.inf if own.get("elsewhere") == 0 else r for r, own in zip(risks, words, strict=True)
            ]
        ranked = sorted(zip(risks, (term.key for term in examination.terms), strict=True))
        by_key = {key: sigmoid(risk) for risk, key in ranked}
        return Assessment(
            max(_dot(self.claim, examination.features() | pooled), examination.conflict), by_key
        )


def _dot(weights: Features, features: Features) -> float:
    return weights.get("bias", 0) + sum(weights.get(name, 0) * value for name, value in features.items())


class Weights(Struct):
    common: dict[str, int]
    """In how many documents' sound answers each English word was added."""
    scorers: dict[str, Scorer]
    """By the name of the model that each was fitted for."""


@cache
def shipped_weights() -> Weights:
    return msgspec.json.decode(Path(__file__).with_name("weights.json").read_bytes(), type=Weights)


class Load(Job[bool], frozen=True):
    """Starts to load a model, and says whether it is ready. Checks with other models go on meanwhile."""

    model: str


class Read(Job[list[Reading]], frozen=True):
    """Gives nothing if it reaches a process that is still loading the model."""

    model: str
    pairs: list[Pair]
    expires: float


@dataclass
class Checker:
    work: Work
    weights: Weights
    english: str | None
    """None: there is no model, and claims are checked by their words alone."""
    multilingual: str | None = None
    _loaded: set[str] = field(default_factory=set)

    def model_for(self, examination: Examination) -> str | None:
        return self.english if examination.is_english else self.multilingual or self.english

    def scorer_for(self, examination: Examination) -> Scorer:
        model, scorers = self.model_for(examination), self.weights.scorers
        if model is None:
            return scorers[WORDS]
        if examination.is_foreign or examination.claim.denied:
            return scorers[BARE]
        return scorers.get(model, scorers[BARE])

    async def assess(
        self, examinations: Sequence[Examination], memo: dict[Any, Any], timer: asyncio.Timeout
    ) -> list[Assessment]:
        """`timer` is the check's deadline, which stands still while a model loads."""
        waiting = examinations
        while asked := await asyncio.to_thread(_next_pairs, waiting):
            for model in dict.fromkeys(self.model_for(each) for each, _ in asked):
                own = [(each, pairs) for each, pairs in asked if self.model_for(each) == model]
                if model is not None:
                    await self._read(model, [pair for _, pairs in own for pair in pairs], memo, timer)
                    for each, pairs in own:
                        each.note([memo[model, pair] for pair in pairs])
            waiting = [each for each, _ in asked if self.english]
        common = self.weights.common
        return await asyncio.to_thread(
            lambda: [self.scorer_for(each).assess(each, common) for each in examinations]
        )

    async def _load(self, model: str, timer: asyncio.Timeout) -> None:
        """Only a service that says it is loading gets more time. One that says nothing has hung."""
        now = asyncio.get_running_loop().time
        left, last = (timer.when() or 0) - now(), now() + LOADING_SECONDS
        while not await self.work(Load(model)):
            timer.reschedule(min(last, now() + left + _LOADING_PAUSE))
            await asyncio.sleep(0.1)
        timer.reschedule(now() + left)
        self._loaded.add(model)

    async def _read(
        self, model: str, pairs: list[Pair], memo: dict[Any, Any], timer: asyncio.Timeout
    ) -> None:
        new = sorted(
            {pair for pair in pairs if (model, pair) not in memo}, key=lambda pair: (len(pair[0]), pair)
        )
        if new and model not in self._loaded:
            await self._load(model, timer)

        def expires() -> float:
            return time.time() + (timer.when() or 0) - asyncio.get_running_loop().time()

        for start in range(0, len(new), BATCH):
            batch = new[start : start + BATCH]
            while not (readings := await self.work(Read(model, batch, expires()))):
                await asyncio.sleep(0.1)
                await self._load(model, timer)
            memo.update({(model, pair): reading for pair, reading in zip(batch, readings, strict=True)})


def _next_pairs(examinations: Sequence[Examination]) -> list[tuple[Examination, list[Pair]]]:
    return [(each, pairs) for each in examinations if (pairs := each.next_pairs())]
