"""The real Codex CLI, configured as docs/clients.md says."""

import json
import os
import select
import socket
import subprocess
from pathlib import Path

import pytest

from comeagain import Settings
from comeagain.engine.policy import REPLACEMENT
from support.agents import Witness, in_turn
from support.backend import MODEL, scripted_backend
from support.manual import snippet
from support.proxy import serving

pytestmark = pytest.mark.server

CODEX = Path(__file__).parent / "node" / "node_modules" / ".bin" / "codex"
OFFLINE = """
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel = {exporter = "none", metrics_exporter = "none", trace_exporter = "none"}
features = {apps = false, plugins = false, remote_plugin = false, daemon_auto_start = false, daemon_updates = false, shell_snapshot = false}
"""  # noqa: E501


def plan(step):
    return "update_plan", {"plan": [{"step": step, "status": "pending"}]}


@pytest.fixture(scope="module")
def served():
    with scripted_backend() as backend:
        given = {"action": "block", "evidence": "always", "reprompt": "off"}
        with serving(Settings(upstream=backend.url, store=":memory:", **given), verifier=Witness()) as proxy:
            yield backend, proxy


def codex(proxy, home):
    """The events of one turn. A call to any other host would end at `door`, and fail the test."""
    config = snippet("clients.md", "Codex", "toml").replace("http://127.0.0.1:8080", proxy.url)
    (home / "config.toml").write_text(OFFLINE + config.replace("my-model", MODEL))
    with socket.create_server(("127.0.0.1", 0)) as door:
        address = f"http://127.0.0.1:{door.getsockname()[1]}"
        variables = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), address)
        variables |= {"NO_PROXY": "127.0.0.1", "PATH": os.environ["PATH"], "COMEAGAIN_KEY": "none"}
        variables |= dict.fromkeys(("HOME", "CODEX_HOME"), str(home))
        command = [CODEX, "exec", "--json", "--skip-git-repo-check", "--sandbox", "read-only", "Where is it?"]
        done = subprocess.run(
            command, cwd=home, env=variables, input="", capture_output=True, text=True, timeout=120
        )
        assert not select.select([door], [], [], 0)[0], door.accept()[0].recv(200)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("last", "shown"),
    [
        ("It is in Leeds.", "It is in Leeds."),
        ("It is in Zorblat.", REPLACEMENT),
        (plan("Zorblat"), REPLACEMENT),
    ],
    ids=["clear", "blocked answer", "blocked call"],
)
def test_codex_shows_the_end_of_a_loop_once_and_does_not_ask_again(served, tmp_path, last, shown):
    backend, proxy = served
    backend.reset()
    backend.script = in_turn(plan("Look"), last)
    events = codex(proxy, tmp_path)
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    assert [item["text"] for item in items if item["type"] == "agent_message"] == [shown]
    assert events[-1]["type"] == "turn.completed" and "Zorblat" not in json.dumps(events)
    assert [body["input"][-1]["type"] for body in backend.bodies] == ["message", "function_call_output"]
