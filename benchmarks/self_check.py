"""The self-check beside one pass, and beside asking the model whether its answer is true.

python -m benchmarks.self_check DATA answers.jsonl [--upstream URL]

Every third row is for choosing the constants of engine/self_check.py, and the others are for testing.
"""

import argparse
import asyncio
import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np
from sklearn.linear_model import LogisticRegression

from comeagain import Guard, Settings
from comeagain.engine import self_check
from comeagain.engine.answer import Answer
from comeagain.engine.claims import find_claims
from comeagain.engine.detect import load_detector
from comeagain.engine.draft import Draft
from comeagain.engine.gating import DOUBTFUL
from comeagain.engine.grading import answers_question
from comeagain.engine.odds import logit
from comeagain.engine.prompt import Prompt
from comeagain.engine.reprompt.paraphrase import restate
from comeagain.runtime.launch import launched
from comeagain.runtime.self_check import load_worker
from comeagain.training.journal import Journal
from comeagain.training.statistics import auroc, estimate

from .data import read_rows

STYLES = {
    "phrase": ("Give only the answer, in a few words.", 12),
    "sentence": ("Answer in one short sentence.", 40),
}
"""The system message, and the most tokens."""
QUESTIONS = range(2500, 2980)
"""Rows that no detector was fitted on."""
AT_ONCE = 64


class Recorded(msgspec.Struct):
    row: int
    question: str
    gold: list[str]
    greedy: Draft
    others: list[Draft]
    truth: Draft


def read(path: Path) -> list[Recorded]:
    return msgspec.json.Decoder(Recorded).decode_lines(path.read_bytes()) if path.exists() else []


async def record(guard: Guard, data: Path, out: Path, system: str, longest: int) -> None:
    table, name = read_rows(data / "triviaqa.jsonl"), await guard.model_name()
    waiting = iter(sorted({*QUESTIONS} - {each.row for each in read(out)}))

    async def ask(text: str, temperature: float, most: int = longest) -> Draft:
        model = guard.pipeline(Prompt.of(text, system), name, max_tokens=most).turn.model
        return replace(await model.ask(None, temperature), response=None)

    async def work() -> None:
        for row in waiting:
            question, gold = table[row]["question"], [table[row]["answer"], *table[row]["aliases"]]
            greedy = await ask(question, 0)
            others = [
                await ask(restate(question, 1)[0].text, 0),
                await ask(question, 1),
                await ask(question, 1),
            ]
            truth = await ask(f"{question}\nProposed answer: {greedy.text}\nIs it true? Say Yes or No.", 0, 1)
            with out.open("ab") as file:
                file.write(msgspec.json.encode(Recorded(row, question, gold, greedy, others, truth)) + b"\n")

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))


async def measure(check: self_check.SelfCheck, recorded: list[Recorded], system: str) -> None:
    detector, table = load_detector("default"), []
    for each in recorded:
        prompt = msgspec.structs.replace(Prompt.of(each.question, system), temperature=0)
        answer = each.greedy.answer()[0]
        found, claims = detector.detect(prompt, answer), find_claims(prompt, answer)
        if found.score is not None and claims:
            agreement = fmean(await check.support(prompt, claims, each.others))
            token = each.truth.tokens[0]
            yes = sum(math.exp(a.logprob) for a in token.alternatives if a.text.strip().lower() == "yes")
            wrong = not answers_question(answer.text, each.gold, each.question)
            lead = logit(found.score) - logit(found.threshold)
            doubtful = found.score >= DOUBTFUL * found.threshold
            added = self_check.log_odds(answer, agreement)
            table.append((each.row % 3 > 0, wrong, lead, doubtful, agreement, yes, added))
    is_test, wrong, lead, doubtful, agreement, yes, added = np.array(table).T
    design, test = is_test == 0, is_test == 1
    fitted = LogisticRegression().fit(np.c_[lead, agreement][design], wrong[design])
    print("Weights of the lead and the agreement, on the design rows:", fitted.coef_[0].round(2))
    print("The mean agreement of right answers there:", agreement[design & (wrong == 0)].mean().round(2))
    joined = self_check.PRIOR * lead + added
    print(
        f"{test.sum()} answers, {wrong[test].mean():.0%} wrong, {3 * doubtful.mean():.1f} extra answers each"
    )
    methods = {"one pass": lead, "agreement alone": -agreement, "is it true?": -yes, "always": joined}
    for name, scores in (methods | {"doubtful": np.where(doubtful, joined, lead)}).items():
        gain = estimate(auroc, wrong[test] > 0, scores[test], baseline=lead[test])
        print(f"| {name} | {auroc(wrong[test] > 0, scores[test]):.2f} | {gain} |")


async def measure_published(check: self_check.SelfCheck, data: Path) -> None:
    """GPT-3.5's answers to HotpotQA, which come with samples and no logprobs. Even rows are for design."""
    wrong, doubts = [], []
    for row in read_rows(data / "samples/sac3.jsonl.gz")[1::2]:
        prompt, others = Prompt.of(row["question"]), [Draft() for _ in range(check.answers)]
        for draft, text in zip(others, row["samples"], strict=False):
            draft.add_text(text)
        if claims := find_claims(prompt, Answer(row["answer"])):
            wrong.append(row["wrong"])
            doubts.append(-fmean(await check.support(prompt, claims, others)))
    print(f"Agreement alone, on {len(wrong)} of GPT-3.5's answers: {estimate(auroc, wrong, doubts)}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="A run that was stopped goes on where it was.")
    parser.add_argument("--upstream")
    parser.add_argument("--style", choices=STYLES, default="phrase")
    options = parser.parse_args()
    if len(read(options.out)) < len(QUESTIONS):
        with launched(Settings(upstream=options.upstream, reprompt="off"), backend_now=True) as plan:
            async with Guard(plan.given, plan=plan) as guard:
                await record(guard, options.data, options.out, *STYLES[options.style])
    compare = load_worker(Settings())
    with closing(Journal(options.out.with_suffix(".db"))) as journal:

        async def work(job: self_check.Compare) -> list:
            return await journal.once("compare", job, list, lambda: asyncio.to_thread(compare, job))

        check = self_check.SelfCheck(work, 3, 60)
        await measure(check, read(options.out), STYLES[options.style][0])
        await measure_published(check, options.data)


if __name__ == "__main__":
    asyncio.run(main())
