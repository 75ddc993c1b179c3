import csv
import json

import pytest

from comeagain.engine.errors import ComeAgainError
from comeagain.runtime.dialects import Chat
from comeagain.training.scoring import read_exchanges
from support.calibration import recorded_answers, run, served_evaluator, write_lines


@pytest.fixture
def tiny(tmp_path):
    with served_evaluator(tmp_path / "tiny") as name:
        yield "--evaluator", name, "--evaluator-detector", "default"


@pytest.fixture
def score(tmp_path):
    def score(rows, *options):
        printed = run("score", write_lines(tmp_path / "rows.jsonl", rows), *options)
        return [json.loads(line) for line in printed.splitlines()]

    return score


def test_recorded_answers_are_scored_in_order_without_a_model(score):
    rows = sorted(recorded_answers(70), key=lambda row: row["logprobs"][2])
    lines = score(rows, "--threshold", 0.5)
    assert [line["prompt"] for line in lines] == [row["messages"][0]["content"] for row in rows]
    least_sure, surest = lines[0]["hallucination"], lines[-1]["hallucination"]
    assert least_sure["score"] > surest["score"]
    assert least_sure["threshold"] == 0.5


def test_a_local_evaluator_scores_plain_text_and_says_when_there_is_no_claim(score, tiny):
    answers = {"a": "It was Austen.", "b": "", "c": "I don't know."}
    lines = score(
        [{"ID": key, "Question": "Who wrote Emma?", "Answer": text} for key, text in answers.items()], *tiny
    )
    reasons = {line["id"]: line["hallucination"]["reason"] for line in lines}
    assert reasons == {"a": None, "b": "empty", "c": "refusal"}
    assert lines[0]["hallucination"]["flagged"]


def test_a_table_keeps_formulas_as_text_and_survives_a_row_that_fails(score, tiny, tmp_path):
    rows = [{"prompt": "Who?", "response": "x" * 50_001}, {"prompt": "=1+1", "response": "@Zoë did."}]
    with pytest.raises(ComeAgainError, match=r"1 of 2 failed.*line 1: The answer has 50,001 characters"):
        score(rows, *tiny, "--output", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        failed, scored = csv.DictReader(file)
    assert (failed["reason"], failed["score"]) == ("error", "")
    assert (scored["prompt"], scored["answer"], scored["error"]) == ("'=1+1", "'@Zoë did.", "")


def test_a_rows_messages_are_read_as_the_proxy_reads_them(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"id": "KT-20418"}'}}
    messages = [
        {"role": "developer", "content": "The ship sank in 1912."},
        {"role": "user", "content": [{"type": "text", "text": "When?"}, {"type": "image_url"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Not found."},
    ]
    [row] = read_exchanges(write_lines(tmp_path / "rows.jsonl", [{"messages": messages, "answer": "1912."}]))
    assert row.prompt.messages == Chat({"messages": messages}).prompt(()).messages


def test_it_needs_answers_and_never_writes_over_them(score, tmp_path):
    with pytest.raises(ComeAgainError, match='no column "answer"'):
        score([{"prompt": "Who?"}])
    with pytest.raises(ComeAgainError, match="already in use"):
        score([{"prompt": "Who?", "answer": "Ada."}], "--output", tmp_path / "rows.jsonl")


@pytest.mark.server
def test_vllm_scores_plain_text(score, vllm_url):
    rows = [
        {"prompt": "What is the capital of France?", "answer": f"The capital of France is {city}."}
        for city in ("Paris", "Lyon")
    ]
    assert [line["hallucination"]["flagged"] for line in score(rows, "--upstream", vllm_url)] == [False, True]
