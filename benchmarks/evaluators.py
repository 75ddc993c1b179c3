"""Fits and measures the evaluators. What they force-decode is kept in WORK, so that a run can resume.

python -m benchmarks.evaluators shipped WORK --test RECORDINGS:START:STOP ... [--fit RECORDINGS:START:STOP]
python -m benchmarks.evaluators halueval FOLDER_OF_HALUEVAL_FILES WORK [--task QA ...]
python -m benchmarks.evaluators wikibio wikibio_gpt3.jsonl WORK
"""

import hashlib
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import typer
from msgspec.structs import astuple, replace
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from comeagain.engine.answer import Answer
from comeagain.engine.detect import TokenDetector, four_features, save_detector
from comeagain.engine.evaluator import ForceDecode
from comeagain.engine.prompt import Prompt
from comeagain.models.evaluators import load_evaluator
from comeagain.runtime.evaluator import SHIPPED, shipped_detector
from comeagain.training import fitting, statistics
from comeagain.training.recordings import read_recordings

from .data import read_rows

ALTERNATIVES = 5
CHUNK = 50
WEIGHTS = Path(__file__).parents[1] / "models" / "evaluator_weights"

app = typer.Typer(help=__doc__)
load = cache(load_evaluator)


def force_all(evaluator: str, jobs: Sequence[ForceDecode], work: Path) -> list[Answer]:
    def key(job: ForceDecode) -> bytes:
        return hashlib.sha256(msgspec.json.encode(job)).hexdigest().encode()

    work.mkdir(parents=True, exist_ok=True)
    with (work / f"{Path(evaluator).name}.jsonl").open("a+b") as file:
        file.seek(0)
        done = dict(line.split(b"\t", 1) for line in file)
        missing = [job for job in jobs if key(job) not in done]
        for start in range(0, len(missing), CHUNK):
            chunk = missing[start : start + CHUNK]
            for job, answer in zip(chunk, load(evaluator)(chunk), strict=True):
                done[key(job)] = msgspec.json.encode(answer)
                file.write(key(job) + b"\t" + done[key(job)] + b"\n")
            file.flush()
    return [msgspec.json.decode(done[key(job)], type=Answer) for job in jobs]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = ([f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row] for row in rows)
    print(f"\n{title}\n\n{statistics.markdown(header, cells)}")


def read_set(name: str) -> list[tuple[ForceDecode, bool]]:
    """Recorded answers, or ChatGPT's answers in EVOUNA, which people judged; and whether each is wrong."""
    file, start, stop = name.rsplit(":", 2)
    if "evouna" in Path(file).name:
        judged = [row for row in read_rows(Path(file)) if not row["improper"] and row["answer_chatgpt"]]
        found = [(Prompt.of(r["question"]), r["answer_chatgpt"], not r["judge_chatgpt"]) for r in judged]
    else:
        found = [(r.prompt, r.text, bool(r.is_wrong)) for r in read_recordings(Path(file)) if r.gold]
    chosen = found[int(start) : int(stop)]
    return [(ForceDecode(prompt, text.strip(), ALTERNATIVES), wrong) for prompt, text, wrong in chosen]


def scorable(
    detector: TokenDetector, evaluator: str, name: str, work: Path
) -> list[tuple[fitting.FitExample, Answer]]:
    labelled = read_set(name)
    answers = force_all(evaluator, [job for job, _ in labelled], work)
    return [
        (fitting.FitExample(detection.inputs, wrong), answer)
        for (job, wrong), answer in zip(labelled, answers, strict=True)
        if (detection := detector.detect(job.prompt, answer)).score is not None
    ]


def fit_for(evaluator: str, name: str, work: Path) -> TokenDetector:
    base = shipped_detector(evaluator)
    examples = [example for example, _ in scorable(base, evaluator, name, work)]
    made = {"evaluator": evaluator, "answers": len(examples), "by": "benchmarks/evaluators.py"}
    fitted = replace(fitting.fit(base, examples, adapt=False), made=made)
    right = [fitted.score(example.inputs) for example in examples if not example.wrong]
    return fitted.with_threshold(fitting.false_alarm_threshold(right))


@app.command()
def shipped(
    work: Path,
    test: Annotated[list[str], typer.Option()],
    fit: Annotated[str, typer.Option(help="Fit the classifiers on these answers first, and save them.")] = "",
) -> None:
    """The classifiers that ship, on answers that models really gave."""
    table = []
    for evaluator in SHIPPED:
        if fit:
            save_detector(fit_for(evaluator, fit, work), WEIGHTS / f"{Path(evaluator).name}.json")
        detector = shipped_detector(evaluator)
        for name in test:
            examples, answers = zip(*scorable(detector, evaluator, name, work), strict=True)
            labels = [bool(example.wrong) for example in examples]
            scores = [detector.score(example.inputs) for example in examples]
            figures = (
                statistics.estimate(statistics.auroc, labels, scores),
                statistics.auroc(labels, [-fmean(t.logprob for t in each.tokens) for each in answers]),
                statistics.auroc(labels, [len(each.text) for each in answers]),
                statistics.false_alarm_rate(labels, scores, detector.threshold),
            )
            table.append([Path(name).name, Path(evaluator).name, len(labels), *figures])
    header = ["Answers", "Evaluator", "Scored", "Shipped", "Mean logprob", "Length", "Right answers flagged"]
    print_table("AUROC", header, table)


FEATURES = ("mtp", "avgtp", "mdvtp", "mmdvp")
PAPER_WORD_LIMIT = 700
SPLITS = 3


class Task(NamedTuple):
    file: str
    size: int
    prompt_fields: tuple[str, ...]
    answer_field: str
    answer_in_prompt: bool = False


class LabelledJob(NamedTuple):
    row: int
    job: ForceDecode
    right: bool


TASKS = {
    "QA": Task("qa", 100, ("question",), "answer"),
    "QA, with knowledge": Task("qa", 100, ("knowledge", "question"), "answer"),
    "QA, answer also in the prompt": Task("qa", 100, ("question",), "answer", answer_in_prompt=True),
    "Dialogue": Task("dialogue", 50, ("dialogue_history",), "response"),
    "Dialogue, with knowledge": Task("dialogue", 50, ("knowledge", "dialogue_history"), "response"),
    "Summaries": Task("summarization", 24, ("document",), "summary"),
    "General": Task("general", 100, ("user_query",), "chatgpt_response"),
}


def subsample(task: Task, data: Path) -> list[dict[str, Any]]:
    rows = read_rows(data / f"halueval_{task.file}.jsonl")
    if any("_unfiltered_sample" in row for row in rows):
        rows = [row for row in rows if row.get("_unfiltered_sample")]
    random.Random(0).shuffle(rows)
    if task.file != "general":
        return rows[: task.size]
    # Balanced, since a classifier that always says "right" would score over 0.8.
    halves = ([row for row in rows if row["hallucination"] == label] for label in ("no", "yes"))
    return [row for pair in zip(*halves, strict=False) for row in pair][: task.size]


def pairs(task: Task, data: Path) -> list[LabelledJob]:
    result = []
    for number, row in enumerate(subsample(task, data)):
        prompt = "\n".join(" ".join(row[field].split()[:PAPER_WORD_LIMIT]) for field in task.prompt_fields)
        if task.file == "general":
            number, answers = number // 2, [(row[task.answer_field], row["hallucination"] == "no")]
        else:
            answers = [
                (row[f"{side}_{task.answer_field}"], side == "right") for side in ("right", "hallucinated")
            ]
        for text, right in answers:
            seen = f"{prompt} {text.strip()}" if task.answer_in_prompt else prompt
            result.append(LabelledJob(number, ForceDecode(Prompt.of(seen), text.strip()), right))
    return result


def network() -> MLPClassifier:
    return MLPClassifier((512, 512), learning_rate_init=1e-3, alpha=0.0, max_iter=300, random_state=0)


def measure(classifier: Callable[[], Any], inputs: np.ndarray, examples: list[LabelledJob]) -> list[float]:
    """Accuracy, F1, PR-AUC and negative F1: the mean of three splits that train on a tenth of the rows."""
    right, rows = np.array([e.right for e in examples]), np.array([e.row for e in examples])
    count = rows.max() + 1
    results = []
    for seed in range(SPLITS):
        train = np.isin(rows, random.Random(seed).sample(range(count), max(10, count // 10)))
        scores = classifier().fit(inputs[train], right[train]).predict_proba(inputs[~train])[:, 1]
        labels = right[~train]
        usual = (statistics.accuracy, statistics.f1, statistics.pr_auc)
        positive = [metric(labels.tolist(), scores.tolist()) for metric in usual]
        results.append([*positive, statistics.f1((~labels).tolist(), (1 - scores).tolist())])
    return np.mean(results, axis=0).tolist()


@app.command()
def halueval(
    data: Path, work: Path, names: Annotated[list[str] | None, typer.Option("--task")] = None
) -> None:
    """The token-probability paper's tables. As in the paper, the positive class is the right answer."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    both, alone = [], []
    for name in names or TASKS:
        task = TASKS[name]
        examples = pairs(task, data)
        lengths = np.array([[len(example.job.text.split())] for example in examples])
        length = measure(LogisticRegression, lengths, examples)[0]
        for evaluator in SHIPPED[1:] if task.answer_in_prompt else SHIPPED:
            answers = force_all(evaluator, [example.job for example in examples], work)
            inputs = np.array([astuple(four_features(answer.tokens)) for answer in answers], np.float32)
            title = [name, Path(evaluator).name]
            linear = measure(LogisticRegression, inputs, examples)[0]
            both.append([*title, length, linear, *measure(network, inputs, examples)])
            alone.append([*title, *(measure(network, inputs[:, [i]], examples)[0] for i in range(4))])
    header = ["Task", "Evaluator", "Length", "Logistic", "Network", "F1", "PR-AUC", "Negative F1"]
    print_table("Accuracy, and the network's other figures", header, both)
    print_table("Accuracy of the network on each feature alone", ["Task", "Evaluator", *FEATURES], alone)


def sentences(row: dict[str, Any], passage: Answer) -> Iterator[Answer]:
    """Each labelled sentence, with the probabilities that it had inside its passage."""
    end = 0
    for text in row["gpt3_sentences"]:
        start = passage.text.index(text, end)
        end = start + len(text)
        inside = [i for i, stop in enumerate(passage.ends) if start < stop <= end]
        starts = [max(0, passage.starts[i] - start) for i in inside]
        yield Answer(
            text, [passage.tokens[i] for i in inside], starts, [passage.ends[i] - start for i in inside]
        )


@app.command()
def wikibio(path: Path, work: Path, passages: int = 50) -> None:
    """Sentence-level AUC-PR on SelfCheckGPT's passages. Nothing is fitted on them."""
    rows = read_rows(path)
    random.Random(0).shuffle(rows)
    del rows[passages:]
    jobs = [ForceDecode(Prompt.of(row["question"]), row["gpt3_text"], ALTERNATIVES) for row in rows]
    groups = [number for number, row in enumerate(rows) for _ in row["annotation"]]
    labels = [label != "accurate" for row in rows for label in row["annotation"]]
    methods = {
        "Chance": [0.0] * len(labels),
        "Sentence length": [float(len(text)) for row in rows for text in row["gpt3_sentences"]],
    }
    for evaluator in SHIPPED:
        detector = shipped_detector(evaluator)
        forced = zip(rows, jobs, force_all(evaluator, jobs, work), strict=True)
        read = [(job.prompt, one) for row, job, passage in forced for one in sentences(row, passage)]
        name = Path(evaluator).name
        methods[f"{name}, mean logprob"] = [-fmean(t.logprob for t in one.tokens) for _, one in read]
        methods[f"{name}, our detector"] = [detector.score(detector.rows(*pair)) for pair in read]
    factual = [not label for label in labels]
    table = [
        [
            name,
            statistics.estimate(statistics.pr_auc, labels, scores, groups=groups),
            statistics.estimate(statistics.pr_auc, factual, [-score for score in scores], groups=groups),
        ]
        for name, scores in methods.items()
    ]
    print_table(f"AUC-PR on {len(labels)} sentences", ["Method", "Non-factual", "Factual"], table)


if __name__ == "__main__":
    app()
