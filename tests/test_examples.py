"""The recipes' examples, with their own settings and the shipped checker, on plainly wrong answers."""

import json
import os
import subprocess
import sys

import pytest

from comeagain.engine.policy import NOTICE
from support.agents import in_turn
from support.backend import scripted_backend
from support.manual import ROOT, snippet
from support.proxy import serve_process


def run_example(name, models, *steps, question=""):
    """Its lines of output before the verdict, and the verdict."""
    settings = ROOT / "examples" / f"{name}.toml"
    with scripted_backend() as backend:
        backend.script = in_turn(*steps)
        with serve_process(
            "--config", settings, "--upstream", backend.url, "--model-service", models
        ) as proxy:
            done = subprocess.run(
                [sys.executable, settings.with_suffix(".py"), *question.split()],
                env=os.environ | {"OPENAI_BASE_URL": f"{proxy.url}/v1"},
                capture_output=True,
                text=True,
                timeout=180,
            )
    assert done.returncode == 0, done.stderr
    *lines, verdict = done.stdout.splitlines()
    verdict = json.loads(verdict)
    assert verdict["flagged"] and not verdict["unchecked"]
    assert json.loads(snippet(f"recipes-{name}.md", "The verdict", "json")).keys() <= verdict.keys()
    return lines, verdict


def test_chat_warns_of_a_guess(models):
    lines, _ = run_example("chat", models, "It was founded by *Zorblat* *Quenya*.")
    assert lines[-2:] == [NOTICE.strip(), "Doubtful: Zorblat Quenya"]


def test_the_agent_sees_an_invented_order_flagged_before_the_call(models):
    calls = ("find_order", {"email": "ada@example.org"}), ("cancel_order", {"order_id": "ZQ-99731"})
    lines, verdict = run_example(
        "agent", models, *calls, "The order has not shipped, and I have cancelled it."
    )
    assert verdict["evidence"]["sentences"][0]["quote"]
    assert lines[0].endswith('find_order {"email": "ada@example.org"}')
    assert lines[1] == 'flagged=True: cancel_order {"order_id": "ZQ-99731"}'


def test_the_rag_app_is_told_which_page_contradicts_the_answer(models):
    answer = "Annual plans can be refunded in full within 400 days of purchase [1]."
    lines, verdict = run_example("rag", models, answer, question="When can annual plans be refunded?")
    [claim] = verdict["evidence"]["sentences"]
    assert "refunds.md" in claim["source"] and "30 days" in claim["quote"]
    assert NOTICE.strip() in lines


@pytest.mark.parametrize("name", ["chat", "agent", "rag"])
def test_a_recipe_shows_its_examples_settings(name):
    assert snippet(f"recipes-{name}.md", "Run it", "toml") in (ROOT / "examples" / f"{name}.toml").read_text()
