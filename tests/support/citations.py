"""Three passages to cite, and a scripted checker that supports just the words that it is shown."""

import re

from comeagain.engine.answer import Answer
from comeagain.engine.policy import Grounding
from comeagain.engine.stages import Turn
from comeagain.engine.verify.checker import Checker, Load
from comeagain.engine.verify.reading import CLASSES, Risk, Risks, Threshold
from comeagain.engine.verify.search import Search
from comeagain.engine.verify.verifier import EvidenceStage

DOGS = "Dogs travel free in the lounge."
BIKES = "Bicycles cost nine euros each way."
CABINS = "Cabins sleep four people."
PASSAGES = {"dogs.md": DOGS, "bikes.md": BIKES, "cabins.md": CABINS}
NUMBERED = f"Answer from these passages.\n\n[1] {DOGS}\n[2] {BIKES}\n[3] {CABINS}"
QUESTION = "What should I know?"
GLUE = {"according", "to", "and", "says", "that", "see", "source", "sources", "thanks"}


class WordChecker:
    def __init__(self):
        self.jobs, self.threshold = [], Threshold()

    async def __call__(self, job):
        if isinstance(job, Load):
            return True
        self.jobs.append(job)
        shown = " ".join(piece.text for window in job.windows for piece in window).lower()
        risks = []
        for word in re.finditer(r"\w+", job.stretch.text.lower()):
            found = "no_claim" if word[0] in GLUE else "supported" if word[0] in shown else "unsupported"
            risks.append(Risk(*word.span(), *(0.96 if name == found else 0.01 for name in CLASSES)))
        return Risks(risks, self.threshold)


class Check:
    """The evidence stage, for one request."""

    def __init__(self, prompt, **grounding):
        self.checker = WordChecker()
        self._verifier = EvidenceStage(Checker(self.checker, "scripted"), Search(), 60).open()
        self._turn = Turn(prompt, None, grounding=Grounding(**grounding))

    async def __call__(self, answer, end=None):
        return await self._verifier.verify(self._turn, Answer(answer), end)


def spans_of(finding):
    return [(span.kind, span.text, span.source) for span in finding.spans]
