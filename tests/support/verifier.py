"""The real evidence stage, with a scripted checker and a scripted index."""

import re

from comeagain.engine.prompt import Passage
from comeagain.engine.verify.checker import Checker, Load
from comeagain.engine.verify.reading import CLASSES, Risk, Risks, Threshold
from comeagain.engine.verify.search import Search, SourceError
from comeagain.engine.verify.verifier import EvidenceStage

WORDS = {
    "1915": "contradicted",
    "Bloggs": "contradicted",
    "ballroom": "unsupported",
    "Austen": "outside",
    "Belfast": "unsupported",
}


class Model:
    """Gives each word the class that `WORDS` names, unless its evidence has the word. It keeps the jobs."""

    def __init__(self, sureness=0.96, threshold=(0, 0)):
        self.jobs, self.sureness, self.threshold = [], sureness, Threshold(*threshold)

    async def __call__(self, job):
        if isinstance(job, Load):
            return True
        self.jobs.append(job)
        risks = []
        for word in re.finditer(r"\w+", job.stretch.text):
            found = "supported" if word[0] in shown(job) else WORDS.get(word[0], "supported")
            found = "no_claim" if word[0] == "Thanks" else found
            shares = (self.sureness if name == found else (1 - self.sureness) / 4 for name in CLASSES)
            risks.append(Risk(*word.span(), *shares))
        return Risks(risks, self.threshold)


def shown(job):
    return " ".join(piece.text for window in job.windows for piece in window)


class Source:
    name = "The index"

    def __init__(self, *texts, fails=False):
        self.passages, self.fails = [Passage(text, "ships.md", "index") for text in texts], fails

    async def search(self, query, seconds):
        if self.fails:
            raise SourceError("is broken")
        return self.passages


def stage(model=None, source=None, deadline=60):
    search = Search(index=source and (lambda folder: source))
    return EvidenceStage(Checker(model or Model(), "scripted"), search, deadline)


def verifier(*arguments, **options):
    return stage(*arguments, **options).open()
