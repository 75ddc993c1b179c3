"""What the user docs of commit 746aaf5 show. A program that follows them must keep working."""

import json
import re
from pathlib import Path

import pytest
import typer

from comeagain.cli.main import build_app
from comeagain.proxy import Settings, create_app, score
from comeagain.runtime.config import SettingsSource
from support.backend import MODEL, answering, chat, error, scripted_backend
from support.proxy import payloads, serving

FILES = Path(__file__).parent / "files"
SURFACE = json.loads((FILES / "surface.json").read_text())
QUESTION = {"model": MODEL, "messages": [{"role": "user", "content": "Who founded Glimmerholt?"}]}
GUESS = "It was founded by *John* *Marsh*."
VERDICT_KEYS = {
    *("score", "flagged", "threshold", "calibrated", "reason", "action", "detector", "features", "spans"),
    *("note", "released", "reprompt", "evidence"),
}
RECORD_KEYS = {"id", "model", "created", "hallucination", "hallucinated", "prompt", "answer"}
METRICS = {
    "verdicts_total": "model outcome",
    "hallucination_score_bucket": "model",
    "detector_calibrated": "model",
    "unscored_total": "model reason",
    "spans_total": "model category",
    "actions_total": "model action",
    "feedback_total": "model outcome hallucinated",
    "evidence_total": "model label",
    "requests_total": "route status",
    "requests_in_flight": "",
    "stage_seconds_bucket": "stage",
    "backend_up": "",
    "backend_errors_total": "kind",
}
IDLE_METRICS = ("reprompts", "reprompt_cache", "extra_calls", "extra_tokens", "store_errors", "reloads")


@pytest.fixture(scope="module")
def backend():
    with scripted_backend() as backend:
        yield backend


@pytest.fixture(scope="module")
def running(backend, models, tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "verdicts.db"
    with serving(
        Settings(upstream=backend.url, store=str(store), store_text=True, model_service=models)
    ) as proxy:
        yield proxy


@pytest.fixture
def proxy(running, backend):
    backend.script = answering(GUESS)
    return running


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_each_command_keeps_its_flags(name):
    command = typer.main.get_command(build_app((name.split()[0],)))
    for word in name.split():
        command = command.commands[word]
    flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    assert set(SURFACE["commands"][name].split()) - flags == set()


def test_settings_keep_their_names():
    flags = (flag[2:].replace("-", "_") for flag in SURFACE["commands"]["serve"].split())
    names = {name for name in flags if not name.startswith("no_")} - {"config"}
    assert (names | set(SURFACE["settings"].split())) - set(Settings.model_fields) == set()


def test_the_documented_settings_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("COMEAGAIN_FAIL_CLOSED", "true")
    (tmp_path / "a.toml").write_text(
        'upstream = "http://vllm:8000"\naction = "warn"\napi_keys = ["key-of-the-chat-app"]\n'
        '[models."support-bot"]\naction = "block"\ndetector = "support-bot.json"\nfail_closed = true\n'
        'threshold = 0.5\nhold = "whole"\nnotice = "Careful."\nreplacement = "No."\n'
    )
    settings = SettingsSource({}, tmp_path / "a.toml").load()
    assert (settings.action, settings.fail_closed, settings.models["support-bot"].action) == (
        "warn",
        True,
        "block",
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", QUESTION),
        ("/v1/responses", {"model": MODEL, "input": "Who founded Glimmerholt?"}),
        ("/v1/completions", {"model": MODEL, "prompt": "Who founded Glimmerholt?"}),
    ],
)
def test_each_api_carries_the_verdict_whole_and_streamed(proxy, path, body):
    whole = proxy.post(path, json=body)
    verdict = whole.json()["hallucination"]
    assert verdict.keys() >= VERDICT_KEYS
    assert verdict["flagged"] is True
    assert verdict["features"].keys() >= {"mtp", "avgtp", "mdvtp", "mmdvp"}
    assert verdict["spans"][0].keys() >= {"start", "end", "text", "score", "category"}
    assert whole.headers["x-hallucination-flagged"] == "true"
    assert float(whole.headers["x-hallucination-score"]) == verdict["score"]
    last = payloads(proxy.post(path, json=body | {"stream": True}).text)[-1]
    assert last.get("response", last)["hallucination"]["score"] == verdict["score"]


def test_request_options_warn_and_block(proxy):
    def ask(**options):
        return proxy.post("/v1/chat/completions", json=QUESTION | {"comeagain": options}).json()

    warned = ask(action="warn", reprompt="off")["choices"][0]["message"]["content"]
    assert warned.endswith("(This answer may be inaccurate. Please check it against a reliable source.)")
    blocked = ask(action="block", threshold=0.1)
    assert blocked["choices"][0]["message"]["content"] == "I can't give a reliable answer to that."
    assert (blocked["choices"][0]["finish_reason"], blocked["hallucination"]["released"]) == (
        "content_filter",
        0,
    )


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("{", "invalid_json"),
        ('{"a":' * 200 + "1" + "}" * 200, "too_deep"),
        (json.dumps(QUESTION | {"comeagain": {"action": "shout"}}), "invalid_option"),
        (json.dumps(QUESTION | {"comeagain": {"threshold": 1}}), "option_not_allowed"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_keep_their_shape_and_code(proxy, body, code):
    reply = proxy.post("/v1/chat/completions", content=body)
    assert reply.json()["error"].keys() >= {"message", "type", "param", "code"}
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, code)


def test_verdicts_are_looked_up_listed_and_labelled(proxy):
    reply = proxy.post("/v1/chat/completions", json=QUESTION).json()
    route = f"/v1/hallucination/{reply['id']}"
    assert proxy.get(route).json()["hallucination"] == reply["hallucination"]
    labelled = proxy.post(f"{route}/feedback", content='{"hallucinated": true}').json()
    assert labelled.keys() >= RECORD_KEYS
    assert proxy.get("/v1/hallucination/recent?limit=50").json()["data"][0] == labelled
    assert (labelled["hallucinated"], labelled["answer"]) == (True, "It was founded by John Marsh.")
    assert (
        sum(bucket["flagged"] for bucket in proxy.get("/v1/hallucination/rate?minutes=60").json()["data"]) > 0
    )


def test_other_routes_are_open_or_closed_as_they_were(proxy, backend):
    backend.script = lambda body: {"data": [{"embedding": [1.0]}]}
    assert proxy.post("/v1/embeddings", json={"input": "a"}).json() == backend.script({})
    paths = ("/v1/models", "/healthz", "/readyz", "/metrics", "/", "/tokenize")
    assert [proxy.get(path).status_code for path in paths] == [200] * 5 + [404]


def test_any_text_is_checked_against_its_context(proxy):
    # As the docs' curl command sends it, with a form's content type.
    body = {
        "prompt": "When did the Titanic sink?",
        "answer": "In 1921.",
        "context": "The Titanic sank in 1912.",
    }
    headers = {"content-type": "application/x-www-form-urlencoded"}
    verdict = proxy.post("/v1/hallucination/check", content=json.dumps(body), headers=headers).json()
    verdict = verdict["hallucination"]
    assert verdict.keys() >= VERDICT_KEYS
    assert verdict["flagged"] is True
    assert verdict["evidence"].keys() >= {
        "label",
        "support",
        "sentences",
        "reason",
        "note",
        "repaired",
        "citations",
    }
    assert verdict["evidence"]["sentences"][0].keys() >= {
        "start",
        "end",
        "text",
        "label",
        "support",
        "quote",
        "source",
    }


def test_metrics_keep_their_names_and_labels(proxy, backend):
    options = {"comeagain": {"context": "Glimmerholt was founded by Ada Lane."}}
    reply = proxy.post("/v1/chat/completions", json=QUESTION | options).json()
    proxy.post(f"/v1/hallucination/{reply['id']}/feedback", json={"hallucinated": True})
    for backend.script in (answering(""), lambda body: error(503, "Down")):
        proxy.post("/v1/chat/completions", json=QUESTION)
    text = proxy.get("/metrics").text
    for name, labels in METRICS.items():
        series = re.search(rf"^comeagain_{name}\b(\S*)", text, re.MULTILINE)
        assert series, name
        assert set(re.findall(r"(\w+)=", series[1])) >= set(labels.split()), name
    assert [name for name in IDLE_METRICS if f"# TYPE comeagain_{name}_total counter" not in text] == []


def test_python_gets_an_app_and_a_verdict_as_a_dict():
    stages = dict.fromkeys(("reprompter", "verifier", "evaluator"))
    assert callable(
        create_app(Settings(upstream="http://localhost:8000", action="warn", store="off"), **stages)
    )
    request = QUESTION | {"logprobs": True, "top_logprobs": 2}
    verdict = score(request, chat(request, GUESS), detector="four-feature", threshold=0.25)
    assert verdict.keys() >= VERDICT_KEYS
    assert (verdict["flagged"], verdict["detector"], verdict["threshold"]) == (True, "four-feature", 0.25)
    assert score(request, chat(request, "It was founded by John Marsh."))["flagged"] is False
