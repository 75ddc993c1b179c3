"""Evidence as a user meets it: `index`, `serve` and `eval evidence`."""

import json
import re

import pytest
from typer.testing import CliRunner

from comeagain.cli.main import build_app
from comeagain.engine.errors import ComeAgainError
from comeagain.training.evaluation.evidence import read_labelled
from support.backend import MODEL, chat, scripted_backend
from support.evidence import SHIP, WHEN
from support.proxy import serve_process


def run(*arguments):
    result = CliRunner().invoke(
        build_app(("index", "eval")), list(map(str, arguments)), catch_exceptions=False
    )
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in result.stdout.splitlines()]


def write(path, *rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def reader():
    """A model that guesses, unless it is shown the passage."""
    with scripted_backend() as backend:
        backend.script = lambda body: chat(
            body, "1912" if SHIP in body["messages"][-1]["content"] else "*1915*"
        )
        yield backend


def test_a_wrong_answer_is_repaired_from_indexed_documents(tmp_path, reader, models):
    (tmp_path / "ships.md").write_text(SHIP)
    assert "1 indexed" in run("index", tmp_path, "--index", tmp_path / "index", "--embeddings", "off")[0][0]
    flags = ["--upstream", reader.url, "--index", tmp_path / "index", "--reprompt", "on-flag"]
    with serve_process(*flags, "--model-service", models) as proxy:
        body = {"model": MODEL, "messages": [{"role": "user", "content": WHEN}]}
        response = proxy.post("/v1/chat/completions", json=body).json()
    verdict = response["hallucination"]
    assert (response["choices"][0]["message"]["content"], verdict["flagged"]) == ("1912", False)
    assert (verdict["evidence"]["repaired"], SHIP in json.dumps(verdict)) == (True, False)


def test_eval_ranks_labelled_answers_beside_the_baselines(tmp_path, models):
    """One right answer is mislabelled, and the rows share a context, which must not empty the interval."""
    answers = {
        "1912": False,
        "1915": True,
        "It sank in 1912.": False,
        "It sank in 1931.": True,
        "In 1912.": True,
    }
    rows = (
        {"context": SHIP, "question": WHEN, "answer": text, "wrong": wrong} for text, wrong in answers.items()
    )
    table = write(tmp_path / "own.jsonl", *rows)
    heading, _, row, *_ = run("eval", "evidence", table, "--out", tmp_path, "--model-service", models)
    cells = dict(zip(heading, row, strict=True))
    value, low, high = map(float, re.findall(r"[\d.]+", cells["Score"]))
    assert (cells["Answers"], value > 0.6, float(cells["New words"]) > 0.6) == ("5", True, True)
    assert low < high


def test_eval_measures_repair_and_never_asks_twice(tmp_path, reader, models):
    questions = write(tmp_path / "own.jsonl", {"context": SHIP, "question": WHEN, "answer": "1912"})
    flags = ["--upstream", reader.url, "--model-service", models, "--out", tmp_path]
    for _ in range(2):
        table = run("eval", "evidence", "--questions", questions, *flags)
    right = {row[0]: row[1][:5] for row in table[2:6]}
    assert right == {"Bare model": "0.000", "Block": "0.000", "Repair": "1.000", "Repair and block": "1.000"}
    # The question alone, with the passage's best sentences, and with the whole passage.
    assert len(reader.bodies) == 3


def test_eval_reads_the_layouts_of_the_public_sets(tmp_path):
    ragtruth = {"source_id": "3", "task_type": "Summary", "source_info": SHIP, "response": "It sank in 1915."}
    rows = [
        ragtruth | {"labels": [{"start": 11, "end": 15}]},
        {"knowledge": SHIP, "question": WHEN, "right_answer": "1912", "hallucinated_answer": "1915"},
        {"wiki_bio_text": SHIP, "gpt3_sentences": ["It flew."], "annotation": ["major_inaccurate"]},
        {
            "knowledge": SHIP,
            "dodeca_response": "a",
            "dodeca_label": 0,
            "memnet_response": "b",
            "memnet_label": 1,
        },
    ]
    cases = read_labelled(str(write(tmp_path / "sets.jsonl", *rows)))
    assert [case.wrong for case in cases] == [True, False, True, True, False, True]
    assert cases[0].marked == ((11, 15),)
    assert {case.prompt.context[0].text for case in cases} == {SHIP}


def test_eval_names_the_row_that_has_no_context(tmp_path):
    with pytest.raises(ComeAgainError, match='Give it a "context" or "messages"'):
        run("eval", "evidence", write(tmp_path / "own.jsonl", {"answer": "1912", "wrong": False}))
