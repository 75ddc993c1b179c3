import json

import pytest
import typer
from typer.testing import CliRunner

from comeagain.cli.commands import rewrite
from comeagain.cli.commands.eval import reprompt
from comeagain.engine.errors import ComeAgainError
from comeagain.engine.reprompt import worker
from comeagain.training.datasets import read_questions
from support.backend import chat, error, scripted_backend
from support.reprompting import FAITHFUL, QUESTION, model_service, paraphrases_for


def script(body):
    """The model knows the river only when it is asked politely."""
    system, question = body["messages"][0]["content"], body["messages"][-1]["content"]
    text = "It is the Rhone." if question == FAITHFUL[1] else "It is the *Seine*."
    return chat(body, *paraphrases_for(system, body["n"]) or [text] * body["n"])


@pytest.fixture
def backend(monkeypatch):
    with scripted_backend() as backend, model_service(monkeypatch) as url:
        monkeypatch.setenv("COMEAGAIN_MODEL_SERVICE", url)
        backend.script = script
        yield backend


def run(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    return (
        CliRunner()
        .invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "200"})
        .stdout
    )


@pytest.fixture
def evaluate(backend, tmp_path):
    questions = tmp_path / "questions.csv"
    questions.write_text(f"\ufeffQuestion;Answer\r\n{QUESTION};Rhone\r\n\r\n", encoding="utf-8")
    common = ("--upstream", backend.url, "--questions", questions, "--out", tmp_path / "out")
    return lambda *arguments: run(reprompt.command, *common, *arguments)


def changes(output):
    lines = [line.split(" | ") for line in output.split("\n\n")[0].splitlines()[3:]]
    return {f"{cells[0][2:]} {cells[1]}": cells[4].split()[0] for cells in lines}


def test_every_row_is_paired_with_the_question_as_asked(evaluate):
    output = evaluate()
    expected = {
        "oracle": "+100.0",
        "on-flag": "+100.0",
        "confidence": "+100.0",
        "restatements": "+0.0",
        "pauses": "+0.0",
        "resampling": "+0.0",
    }
    assert {f"untuned {row}": change for row, change in expected.items()}.items() <= changes(output).items()
    assert "coverage 5.00 a question, correctness 80%" in output


def test_no_call_is_made_twice_within_a_run_or_after_it(evaluate, backend):
    first = evaluate()
    calls = [json.dumps(body) for body in backend.bodies]
    assert len(calls) == len(set(calls))
    assert evaluate() == first
    assert len(backend.bodies) == len(calls)


def test_the_gate_reads_no_paraphrase_twice(evaluate, monkeypatch):
    gated, gate = [], worker.gate
    monkeypatch.setattr(worker, "gate", lambda *arguments: gated.append(arguments) or gate(*arguments))
    evaluate("--rows", "random,oracle,on-flag")
    assert len(gated) == 1


def test_runs_on_other_checkpoints_join_the_table(evaluate, backend, tmp_path):
    evaluate("--rows", "as-asked")
    backend.script = lambda body: chat(body, "The Rhone.")
    evaluate("--rows", "pauses", "--label", "lora", "--timed", 1)
    assert changes(run(reprompt.command, "--out", tmp_path / "out")) == {"lora pauses": "+100.0"}


def test_a_failed_paraphraser_stops_the_run_and_is_not_taken_for_no_gain(evaluate, backend, tmp_path):
    backend.script = lambda body: error(500, "Down.") if len(body["messages"]) > 2 else script(body)
    with pytest.raises(ComeAgainError, match="Run the command again"):
        evaluate("--rows", "on-flag")
    assert not list((tmp_path / "out").glob("*.json"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--rows", "best"), "no row 'best'"),
        (("--label", "a/b"), "A label names files"),
        (("--start", 5), "no question with a gold answer"),
        (("--distractors", 2), "context column"),
    ],
)
def test_bad_arguments_are_named(evaluate, arguments, message):
    with pytest.raises(ComeAgainError, match=message):
        evaluate(*arguments)


def test_a_long_prompt_has_its_fact_in_the_middle(tmp_path):
    path = tmp_path / "passages.jsonl"
    path.write_text("\n".join(json.dumps({"question": "Who?", "answer": "x", "context": c}) for c in "abcde"))
    (case,) = read_questions(path, start=1, limit=1, system="", distractors=4)
    parts = case.prompt.question.split("\n\n")
    assert (parts[2], sorted(parts[:5]), parts[5]) == ("b", list("abcde"), "Who?")


def test_rewrite_prints_candidates_scores_attributions_and_pauses(backend):
    output = run(rewrite.command, QUESTION, "--upstream", backend.url)
    expected = (
        "Readability",
        *FAITHFUL,
        "comprehension 0.",
        "river 20%",
        "it changes a detail",
        "through [PAUSE]",
    )
    assert [text for text in expected if text not in output] == []


def test_rewrite_prints_json(backend):
    report = json.loads(
        run(rewrite.command, QUESTION, "--upstream", backend.url, "--json", "--pauses", "force")
    )
    assert report["prompt"].count("[PAUSE]") == report["pauses"] > 0
