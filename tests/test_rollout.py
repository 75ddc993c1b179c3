"""docs/rollout.md, step by step: the real commands, index, checker, store and vLLM."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from comeagain.engine.grading import answers_question
from comeagain.engine.policy import REPLACEMENT
from support.exchanges import bearer
from support.proxy import COMEAGAIN, METRICS_KEY, serve_process, wait_until

pytestmark = [pytest.mark.server, pytest.mark.timeout(1200)]

EXAMPLES = Path(__file__).parents[1] / "examples"
ROWS = csv.DictReader((EXAMPLES / "questions.csv").read_text().splitlines())
GOLD = {row["question"]: row["answer"].split("|") for row in ROWS}
REVIEWER = bearer("change-me-2")


def test_a_team_goes_from_shadow_to_block(vllm_url, tmp_path):
    def run(*command):
        done = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def records():
        return proxy.get("/v1/hallucination/sample?limit=200", headers=REVIEWER).json()["data"]

    def help_desk():
        return run(sys.executable, EXAMPLES / "help_desk.py", f"{proxy.url}/v1")

    run(*COMEAGAIN, "index", EXAMPLES / "help-centre")
    config, settings = tmp_path / "comeagain.toml", (EXAMPLES / "rollout.toml").read_text()
    config.write_text(settings)
    with serve_process(
        "--config", config, "--upstream", vllm_url, "--metrics-key", METRICS_KEY, cwd=tmp_path
    ) as proxy:
        assert REPLACEMENT not in help_desk()
        wait_until(lambda: len(records()) == len(GOLD), 600)
        assert proxy.metric("unchecked_total") == 0
        assert 0 < proxy.metric("shadow_actions_total", team="support", action="block") < len(GOLD)

        for record in records():
            wrong = not answers_question(record["answer"], GOLD[record["prompt"]], record["prompt"])
            label = {"hallucinated": wrong, "sampled": True}
            url = f"/v1/hallucination/{record['id']}/feedback"
            assert proxy.post(url, json=label, headers=REVIEWER).is_success

        promise = ("--team", "support", "--max-false-alarms", 0.3)
        report = run(*COMEAGAIN, "calibrate", "--from-store", "--config", config, *promise)
        assert "at most 30% of right answers are flagged" in report

        candidate = settings.replace("shadow = true", 'detector = "detector.json"')
        (tmp_path / "candidate.toml").write_text(candidate)
        run(*COMEAGAIN, "export", "--config", config, "--out", "traffic.jsonl")
        replayed = run(*COMEAGAIN, "replay", "traffic.jsonl", "--config", "candidate.toml", "--json")
        print(report, replayed)
        assert json.loads(replayed) and (tmp_path / "replay.html").exists()

        config.write_text(candidate)
        wait_until(lambda: proxy.metric("reloads_total", result="ok"))
        blocked = help_desk().count(REPLACEMENT)
        assert 0 < blocked == proxy.metric("actions_total", team="support", action="block") < len(GOLD)
        assert proxy.metric("detector_calibrated", team="support") == 1
