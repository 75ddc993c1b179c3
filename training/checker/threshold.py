"""Scores held-out answers as the proxy would, and fits a threshold to a target false-alarm rate."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from ...engine.answer import Call
from ...engine.stages import Backend, Turn
from ...engine.verify.checker import Checker, Load
from ...engine.verify.claims import CheckedClaim
from ...engine.verify.inquiry import Inquiry
from ...engine.verify.reading import Reader, Risks, Threshold, length_of
from ...engine.verify.search import Found
from .examples import Example, Labelled

_SLOPES = np.linspace(0, 0.2, 11)
"""Candidate rises of the threshold per doubling of length.

A steeper slope overfits a few long right answers, and then misses most mistakes in long ones.
"""


class Scored(NamedTuple):
    """A labelled answer, with the checker's result for each of its claims."""

    answer: Labelled
    claims: Sequence[CheckedClaim]

    @property
    def log_odds(self) -> float:
        """The log-odds of the riskiest claim."""
        return max((claim.log_odds for claim in self.claims), default=-10.0)

    def is_flagged(self, threshold: Threshold) -> bool:
        length = length_of(self.answer.text)
        return any(replace(claim, threshold=threshold).margin(length) >= 0 for claim in self.claims)


def local_checker(reader: Reader) -> Checker:
    """Return a `Checker` that runs `reader` in this process. It blocks, so it suits only batch work."""

    async def work(job: Any, /) -> Any:
        return isinstance(job, Load) or Risks(
            reader.read(job.windows, job.question, job.stretch), reader.threshold
        )

    return Checker(work, "local")


def score(reader: Reader, examples: Sequence[Example]) -> list[Scored]:
    """Run the checker on every answer of the examples."""
    checker = local_checker(reader)

    async def read(example: Example) -> list[Scored]:
        inquiry, scored = Inquiry(Turn(example.prompt, cast(Backend, None)), checker, Found([], []), None), []
        async with asyncio.timeout(3600) as timer:
            for answer in example.answers:
                if answer.tool:
                    claims = await inquiry.read_call(Call(answer.text, name=answer.tool), 0, timer)
                else:
                    claims = await inquiry.read_text(answer.text, 0, [], timer)
                scored.append(Scored(answer, claims))
        return scored

    with asyncio.Runner() as runner:
        return [each for example in examples for each in runner.run(read(example))]


def fit_threshold(scored: Sequence[Scored], false_alarms: float) -> Threshold:
    """Fit the threshold by quantile regression of the right answers' worst log-odds on their length."""
    right = [each for each in scored if not each.answer.is_wrong]
    log_odds = np.array([each.log_odds for each in right])
    lengths = np.array([length_of(each.answer.text) for each in right])

    def fitted(slope: float) -> tuple[float, Threshold]:
        residuals = log_odds - slope * lengths
        base = float(np.quantile(residuals, 1 - false_alarms, method="higher")) + 0.001
        errors = residuals - base
        pinball = np.maximum((1 - false_alarms) * errors, -false_alarms * errors).sum()
        return float(pinball), Threshold(round(base, 3), round(float(slope), 3))

    return min(map(fitted, _SLOPES), key=lambda each: each[0])[1]
