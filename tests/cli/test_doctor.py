import pytest
from typer.testing import CliRunner

from comeagain.cli.main import build_app
from comeagain.proxy import diagnosis
from support.backend import answering, chat, error, scripted_backend
from support.proxy import free_port


@pytest.fixture(scope="module")
def backend():
    with scripted_backend() as backend:
        yield backend


def doctor(url, *flags):
    result = CliRunner().invoke(
        build_app(("doctor",)), ["doctor", "--upstream", url, "--store", "off", *flags]
    )
    assert not isinstance(result.exception, Exception), result.exception
    return result.exit_code, " ".join(result.output.split())


def reporting(change):
    """A backend whose logprobs are `change(value, temperature)`."""

    def script(body):
        reply = chat(body, "A cat.")
        for entry in (reply["choices"][0]["logprobs"] or {"content": []})["content"]:
            for listed in (entry, *entry["top_logprobs"]):
                listed["logprob"] = change(listed["logprob"], body["temperature"])
        return reply

    return script


@pytest.mark.parametrize(
    ("script", "status", "finding"),
    [
        (reporting(lambda value, _: value), 0, "ok Logprobs Raw"),
        (reporting(lambda value, temperature: value / temperature), 1, "change with the temperature"),
        (reporting(lambda value, _: value + 20), 1, "logits. Fix: Start vLLM with --logprobs-mode"),
        (reporting(lambda *_: 0.0), 1, "exactly 0"),
        (reporting(lambda value, _: value if value > -1 else -9999), 0, "too few are finite"),
        (lambda body: chat(body | {"top_logprobs": 0}, "A cat."), 1, "without alternatives"),
        (lambda body: chat({}, "A cat."), 1, "sends none"),
        (lambda body: error(400, "No\x1b[2J") if "logprobs" in body else chat(body, "A"), 1, "400: No [2J"),
        (lambda body: error(401, "Bad key"), 1, "problem Backend The backend answered 401"),
    ],
)
def test_each_kind_of_logprobs_is_told_apart(backend, script, status, finding):
    backend.script = script
    code, output = doctor(backend.url)
    assert (code, finding in output) == (status, True), output


def test_blocking_with_a_detector_of_another_model_is_a_problem(backend):
    backend.reset()
    assert "note Detector" in doctor(backend.url)[1]
    assert "note Detector" in doctor(backend.url, "--action", "block")[1]
    assert "problem Detector" in doctor(backend.url, "--action", "block", "--detector", "claims")[1]


def test_a_dead_backend_does_not_hide_the_other_findings(monkeypatch):
    monkeypatch.setattr(diagnosis, "is_installed", lambda *modules: "datasets" not in modules)
    nobody = f"127.0.0.1:{free_port()}"
    code, output = doctor(f"http://{nobody}", "--store", f"redis://:secret@{nobody}")
    assert code == 1
    assert all(part in output for part in ("problem Backend", "problem Store", 'pip install ".[tune]"'))
    assert "secret" not in output


@pytest.mark.server
def test_real_vllm_is_healthy_and_its_small_model_is_no_judge(vllm_url):
    code, output = doctor(vllm_url)
    assert (code, "ok Logprobs Raw" in output, "ok Checks" in output) == (0, True, True), output
    assert "failed the exam" in output


def test_an_api_that_gives_no_logprobs_is_named(backend):
    backend.script = lambda body: answering("A cat.")(body | {"include": None})
    output = doctor(backend.url)[1]
    assert "ok Streams" in output and "ok Legacy" in output and "note Responses No logprobs" in output


@pytest.mark.parametrize(
    ("variables", "missing"),
    [
        ({"REPROMPT": "on-flag"}, None),
        ({"REPROMPT": "always", "SELECTION": "comprehension"}, "reprompt"),
        ({"EVIDENCE": "always"}, "evidence"),
        ({"GROUNDED": "true"}, "evidence"),
    ],
)
def test_a_missing_extra_is_a_problem_only_if_the_settings_need_it(backend, monkeypatch, variables, missing):
    backend.reset()
    monkeypatch.setattr("comeagain.engine.errors.find_spec", lambda _: None)
    for name, value in variables.items():
        monkeypatch.setenv(f"COMEAGAIN_{name}", value)
    code, output = doctor(backend.url)
    problem = output.partition("problem Settings")[2].partition("note")[0]
    assert (code, f'".[{missing}]"' in problem) == ((1, True) if missing else (0, False)), output


def test_a_replica_needs_no_models_of_its_own_but_a_service_that_answers(backend, monkeypatch):
    backend.reset()
    monkeypatch.setenv("COMEAGAIN_MODEL_SERVICE", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(diagnosis.reprompt, "check_extras", pytest.fail)
    monkeypatch.setenv("COMEAGAIN_SELECTION", "comprehension")
    code, output = doctor(backend.url, "--reprompt", "on-flag")
    assert (code, "problem Models The model service does not answer" in output) == (1, True)
