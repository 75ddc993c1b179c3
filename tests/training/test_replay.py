"""From stored traffic to a new policy: export, calibrate, replay and score, against what is served."""

import csv
import json
import math
import random
from contextlib import contextmanager
from pathlib import Path

import pytest

from comeagain import Settings
from comeagain.engine.detect import load_detector
from comeagain.engine.errors import ComeAgainError
from comeagain.engine.findings import Verification
from comeagain.engine.reprompt.choice import lowest_risk
from comeagain.engine.reprompt.report import RepromptReport
from comeagain.engine.verify.report import EvidenceReport
from support.backend import MODEL, chat, scripted_backend
from support.calibration import run, write_config, write_lines
from support.proxy import serving

STAGES = {"evidence": "always", "reprompt": "on-flag"}
AGAIN = "Look again. "


def novel(body):
    """Austen wrote them all. The model is right more often when it is sure, and when it is asked again."""
    question = body["messages"][-1]["content"]
    generator = random.Random(question)
    sure = generator.uniform(0.02, 0.98)
    right = generator.random() < (0.5 if question.startswith(AGAIN) else 0.3) + 0.5 * sure
    reply = chat(body, f"It was {'Austen' if right else 'Hardy'}.")
    entry = reply["choices"][0]["logprobs"]["content"][2]
    entry["logprob"] = entry["top_logprobs"][0]["logprob"] = math.log(sure)
    return reply


class Harsh:
    """Evidence that tells right from wrong fairly well, at a threshold that flags far too much."""

    def has_evidence(self, turn):
        return False

    async def verify(self, turn, answer, end=None):
        noise = random.Random(turn.prompt.question + answer.text).gauss(0, 1.2)
        score = round(1 / (1 + math.exp(-noise - 2 * ("Hardy" in answer.text))), 4)
        report = EvidenceReport(support=1 - score, origins=["index"])
        return Verification(score=score, threshold=0.3, prior=0.3, name="evidence", report=report)

    async def repair(self, turn, flagged, ask):
        index, best = lowest_risk(turn.prompt, flagged, [await ask(AGAIN + turn.prompt.question)])
        return best, RepromptReport(applied=index is not None)


class Unhelpful:
    async def retry(self, turn, flagged, ask):
        return flagged, RepromptReport(reason="no_paraphrase")


@pytest.fixture(scope="module")
def backend():
    with scripted_backend() as backend:
        backend.script = novel
        yield backend


@contextmanager
def traffic(backend, numbers, label=False, **settings):
    settings = Settings(**{"upstream": backend.url, "store": "off"} | settings)
    with serving(settings, verifier=Harsh(), reprompter=Unhelpful()) as proxy:
        proxy.replies = []
        for number in numbers:
            messages = [{"role": "user", "content": f"Who wrote novel {number}?"}]
            reply = proxy.post("/v1/chat/completions", json={"model": MODEL, "messages": messages}).json()
            proxy.replies.append(reply)
            if label:
                proxy.post(
                    f"/v1/hallucination/{reply['id']}/feedback", json={"hallucinated": is_wrong(reply)}
                )
        yield proxy


def served(backend, numbers, **settings):
    with traffic(backend, numbers, **settings) as proxy:
        return proxy.replies


def is_wrong(reply):
    return "Hardy" in reply["choices"][0]["message"]["content"]


def flagged(replies, wrong):
    return [reply["hallucination"]["flagged"] for reply in replies if is_wrong(reply) == wrong]


def exported(backend, folder, count, **settings):
    replies = served(backend, range(count), label=True, store=str(folder / "verdicts.db"), **settings)
    run("export", "--store", folder / "verdicts.db", "--out", folder / "records.jsonl")
    return folder / "records.jsonl", replies


@pytest.fixture(scope="module")
def staged(backend, tmp_path_factory):
    """With evidence and reprompting, and no text."""
    return exported(backend, tmp_path_factory.mktemp("staged"), 300, **STAGES)


@pytest.fixture(scope="module")
def plain(backend, tmp_path_factory):
    """Logprobs alone, with text."""
    return exported(backend, tmp_path_factory.mktemp("plain"), 80, store_text=True, threshold=0.5)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def replay(records, *options, **settings):
    return json.loads(run("replay", records, "--config", write_config(**settings), "--json", *options))


def test_a_promise_holds_on_unseen_traffic_with_evidence_and_reprompting(backend, staged):
    records, before = staged
    assert sum(flagged(before, wrong=False)) > 0.4 * len(flagged(before, wrong=False))
    printed = run(
        "calibrate", "--from-store", "--store", records.with_name("verdicts.db"), "--max-false-alarms", 0.15
    )
    assert "It holds only with: reprompt = on-flag, evidence = always" in printed
    with traffic(backend, range(1000, 1400), detector="detector.json", **STAGES) as proxy:
        right, wrong = flagged(proxy.replies, wrong=False), flagged(proxy.replies, wrong=True)
        assert 0.02 < sum(right) / len(right) <= 0.15
        assert sum(wrong) / len(wrong) > 0.35
        assert all(reply["hallucination"]["calibrated"] for reply in proxy.replies)
        assert proxy.metric("detector_calibrated") == 1


def test_a_calibration_changes_no_answer_and_replay_foretells_its_verdicts(backend, staged):
    records, before = staged
    run("calibrate", records, "--config", write_config(**STAGES), "--max-missed", 0.3)
    after = served(backend, range(300), detector="detector.json", **STAGES)
    assert [reply["choices"] for reply in after] == [reply["choices"] for reply in before]
    foretold = replay(records, "--changes", "changes.jsonl", detector="detector.json", **STAGES)
    assert foretold["figures"]["Right answers flagged"]["after"]["count"] == sum(flagged(after, wrong=False))
    pairs = zip(before, after, strict=True)
    changed = {
        old["id"] for old, new in pairs if old["hallucination"]["flagged"] != new["hallucination"]["flagged"]
    }
    assert {row["id"] for row in rows_of("changes.jsonl")} == changed != set()
    notes = " ".join(foretold["notes"])
    assert "The detector's promise holds" in notes
    assert "300 answers have labels that the detector may have been fitted on" in notes


@pytest.mark.parametrize("other", [{"reprompt": "off"}, {"evidence": "off"}])
def test_under_other_settings_nothing_is_promised_or_called_calibrated(backend, staged, other):
    run("calibrate", staged[0], "--max-false-alarms", 0.15)
    settings = STAGES | other | {"detector": "detector.json"}
    with traffic(backend, range(3), **settings) as proxy:
        assert not any(reply["hallucination"]["calibrated"] for reply in proxy.replies)
        assert proxy.metric("detector_calibrated") == 0
    assert f"does NOT hold under these settings: {next(iter(other))} is off" in str(
        replay(staged[0], **settings)
    )


def test_records_cannot_speak_for_a_stage_that_they_never_had(plain):
    printed = run("calibrate", plain[0], "--evidence", "always")
    assert "cannot speak for the given settings. In theirs, evidence is unset and not always" in printed
    assert load_detector("detector.json").calibration is None


def test_feedback_is_for_one_model_and_one_kind_of_detector(plain):
    rows = rows_of(plain[0])
    mixed = write_lines(Path("mixed.jsonl"), rows + [row | {"model": "other"} for row in rows[:3]])
    with pytest.raises(ComeAgainError, match=r"several models: 'scripted' \(80\), 'other' \(3\)"):
        run("calibrate", mixed)
    with pytest.raises(
        ComeAgainError, match=r"80 scored by another kind of detector \(try --detector default"
    ):
        run("calibrate", mixed, "--model", MODEL, "--detector", "four-feature")
    assert "Left out: 3 from another model" in run("calibrate", mixed, "--model", MODEL)


def test_labels_that_were_picked_for_a_reason_set_no_threshold_and_no_rate(staged):
    rows = rows_of(staged[0])
    sample = [row | {"sampled": True} for row in rows[:150]]
    picked = [row for row in rows[150:] if row["flagged"]]
    both = write_lines(Path("both.jsonl"), sample + picked)
    assert "the 150 labels of the random sample alone" in run("calibrate", both, "--max-false-alarms", 0.15)
    alone = replay(write_lines(Path("sample.jsonl"), sample), **STAGES)["figures"]["Right answers flagged"]
    assert replay(both, **STAGES)["figures"]["Right answers flagged"] == alone


def test_the_same_policy_changes_nothing(staged):
    assert replay(staged[0], **STAGES)["changed"] == 0


def test_block_at_another_threshold_is_counted_as_it_would_be_served_and_calls_no_backend(backend, plain):
    policy = {"action": "block", "threshold": 0.55}
    replies, asked = served(backend, range(80), **policy), len(backend.bodies)
    blocked = [new["choices"][0]["finish_reason"] == "content_filter" for new in replies]
    outcomes = list(zip(map(is_wrong, plain[1]), blocked, strict=True))
    result = replay(plain[0], upstream=backend.url, **policy)
    right, wrong = (result["figures"][name] for name in ("Right answers blocked", "Wrong answers delivered"))
    assert (right["before"]["count"], wrong["before"]["value"]) == (0, 1)
    assert (right["after"]["count"], wrong["after"]["count"]) == (
        outcomes.count((0, 1)),
        outcomes.count((1, 0)),
    )
    assert 0 < right["after"]["low"] < right["after"]["value"] < right["after"]["high"] < 1
    assert result["thresholds"][55]["Right answers flagged"]["value"] == right["after"]["value"]
    assert len(backend.bodies) == asked


def test_shadow_counts_as_what_it_would_have_done(backend, tmp_path):
    policy = {"action": "block", "threshold": 0.5}
    result = replay(exported(backend, tmp_path, 20, shadow=True, **policy)[0], **policy)
    assert result["changed"] == 0
    assert result["figures"]["All answers blocked"]["before"]["count"] > 0


def test_each_team_is_replayed_under_its_own_table(plain):
    rows = [row | {"team": "ab"[number % 2]} for number, row in enumerate(rows_of(plain[0]))]
    Path("teams.toml").write_text(
        'threshold = 0.5\n[keys.a]\nkey = "1"\naction = "block"\n[keys.b]\nkey = "2"\n'
    )
    run(
        "replay",
        write_lines(Path("teams.jsonl"), rows),
        "--config",
        "teams.toml",
        "--changes",
        "changes.jsonl",
    )
    changes = {(row["team"], row["before"], row["after"]) for row in rows_of("changes.jsonl")}
    assert changes == {("a", "flagged", "blocked")}


def test_a_stage_that_the_policy_adds_is_run_on_the_stored_text(plain, staged, models):
    Path("docs").mkdir()
    Path("docs/novels.txt").write_text("".join(f"Austen wrote novel {n}.\n\n" for n in range(80)))
    run("index", "docs", "--index", "index", "--embeddings", "off")
    result = replay(plain[0], "--limit", 6, index="index", model_service=models)
    assert "6 answers went through a stage that the new policy adds." in result["notes"]
    assert result["figures"]["Wrong answers missed"]["after"]["count"] == 0
    assert "All answers unchecked" not in result["figures"]
    with pytest.raises(ComeAgainError, match=r"No record can be replayed.*300 without the text.*store_text"):
        replay(staged[0], index="index")


def test_users_text_stays_text_in_the_report_the_terminal_and_a_spreadsheet(plain):
    rows = [row | {"prompt": "=1+1<script>\x1b[2J", "conversation": None} for row in rows_of(plain[0])]
    printed = run(
        "replay", write_lines(Path("odd.jsonl"), rows), "--threshold", 0.9, "--changes", "changes.csv"
    )
    page = Path("replay.html").read_text()
    assert "=1+1<script> [2J" in printed
    assert "&lt;script&gt;" in page
    assert "<polygon" in page
    assert not any(part in page for part in ("<script", "src=", "href=", "nan"))
    with open("changes.csv", encoding="utf-8-sig", newline="") as file:
        changes = list(csv.DictReader(file))
    assert changes[0]["prompt"].startswith("'=1+1")
    assert (changes[0]["label"], changes[-1]["label"]) == ("wrong", "right")


def test_a_csv_export_reads_like_json_lines(plain):
    run("export", "--store", plain[0].with_name("verdicts.db"), "--out", "records.csv")
    assert replay("records.csv", threshold=0.8) == replay(plain[0], threshold=0.8)


def test_score_gives_exported_records_their_verdicts_under_new_settings(plain):
    lines = [json.loads(line) for line in run("score", plain[0], "--threshold", 0.8).splitlines()]
    scores = {reply["id"]: reply["hallucination"]["score"] for reply in plain[1]}
    assert {line["id"]: line["hallucination"]["score"] for line in lines} == scores
    assert all(line["hallucination"]["flagged"] == (scores[line["id"]] >= 0.8) for line in lines)


def test_what_is_not_an_export_is_refused_by_name(plain):
    with pytest.raises(ComeAgainError, match=r"does not hold records.*comeagain export"):
        replay(write_lines(Path("questions.jsonl"), [{"question": "Who?"}]))
    with pytest.raises(ComeAgainError, match=r"line 2: .*cannot be read"):
        replay(write_lines(Path("bad.jsonl"), [(row := rows_of(plain[0])[0]), row | {"findings": 3}]))
