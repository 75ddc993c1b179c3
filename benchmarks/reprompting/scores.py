"""Whether the paper's linguistic scores say which prompts a rewrite helps.

python -m benchmarks.reprompting.scores LABEL QUESTIONS RESULTS [LABEL QUESTIONS RESULTS ...]

Each triple names the `always` row that `comeagain eval reprompt` saved in a folder. They are pooled.
"""

import sys
from pathlib import Path

from comeagain.engine.reprompt.pauses import BANDS, measure
from comeagain.engine.text import words
from comeagain.models.language import load_language
from comeagain.training.datasets import read_questions
from comeagain.training.evaluation.reprompt import BASELINE, SavedResults
from comeagain.training.statistics import auroc, estimate, markdown


def main(arguments: list[str]) -> None:
    tag, scores, mended = load_language(), [], []
    for label, file, folder in zip(*[iter(arguments)] * 3, strict=True):
        before, after = (
            SavedResults.open(Path(folder), BASELINE, "as-asked"),
            SavedResults.open(Path(folder), label, "always"),
        )
        for question in read_questions(file):
            found = measure(question.asked, tag(question.asked))
            scores.append([*(-getattr(found, name) for name in BANDS), len(words(question.asked))])
            mended.append(after.outcomes[question.id].right > before.outcomes[question.id].right)
    names = [*(f"Low {name}" for name in BANDS), "Length"]
    rows = (
        [name, estimate(auroc, mended, own)]
        for name, own in zip(names, zip(*scores, strict=True), strict=True)
    )
    print(markdown([f"Of {len(mended)} prompts, {sum(mended)} mended", "AUROC"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
