"""How much of the gap to a stronger model escalation closes, where the small one gets half right.

python -m benchmarks.reprompting.escalation SETTINGS.toml OUT QUESTIONS...

The settings name both models' backends, and `escalate_model`.
"""

import asyncio
import random
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from comeagain.engine.stages import Attempt
from comeagain.runtime.config import SettingsSource
from comeagain.training.datasets import read_questions
from comeagain.training.journal import AT_ONCE, Journal, deliver
from comeagain.training.recordings import Question, in_parallel
from comeagain.training.statistics import estimate_mean, markdown

EACH = 250


async def main(config: Path, out: Path, *files: Path) -> None:
    settings = SettingsSource({}, config).load()
    pool = [each for file in files for each in read_questions(file)]
    random.Random(0).shuffle(pool)
    with closing(Journal(out / "calls.db")) as journal:
        async with journal.guard(settings) as guard:
            small = await guard.model_name()

            async def answers(questions: list[Question], model: str, mode: str) -> list[Attempt]:
                policy = replace(guard.policies.of(model), reprompt=mode)
                return await in_parallel(
                    lambda each: deliver(journal.pipeline(guard, each, model, policy)),
                    questions,
                    AT_ONCE,
                    model,
                )

            def rights(questions: list[Question], attempts: list[Attempt]) -> list[bool]:
                return [q.is_right(each.answer.text) for q, each in zip(questions, attempts, strict=True)]

            known = dict(
                zip((each.id for each in pool), rights(pool, await answers(pool, small, "off")), strict=True)
            )
            mix = [
                q for kind in (True, False) for q in [each for each in pool if known[each.id] == kind][:EACH]
            ]
            alone = [known[each.id] for each in mix]
            stronger = await answers(mix, settings.escalate_model, "off")
            served = await answers(mix, small, "on-flag")
    ceiling, reports = np.array(rights(mix, stronger)), [each.verdict.reprompt for each in served]
    share = fmean(bool(report.model) for report in reports)
    ways = {
        "The small model": (alone, 0),
        "Escalation at random": (share * ceiling + (1 - share) * np.array(alone), share),
        "Escalation of flagged answers": (rights(mix, served), share),
        "The stronger model": (ceiling, 1),
    }

    def row(name: str) -> list[str]:
        right, escalated = ways[name]
        gain = estimate_mean(list(right), baseline=alone)
        closed = gain.value / (ceiling.mean() - fmean(alone))
        return [name, f"{fmean(right):.1%}", gain.percent("+"), f"{closed:.0%}", f"{escalated:.0%}"]

    print(
        markdown([f"Of {len(mix)} questions", "Right", "Change", "Gap closed", "Escalated"], map(row, ways))
    )
    print(f"{fmean(report.extra_tokens for report in reports):.0f} extra tokens a question")


if __name__ == "__main__":
    asyncio.run(main(*map(Path, sys.argv[1:])))
