"""`comeagain serve` and `comeagain ask` as processes."""

import json
import signal
import socket
import subprocess
from importlib.metadata import version
from threading import Event

import psutil
import pytest

from comeagain.engine.policy import NOTICE
from support.backend import answering, chat, scripted_backend
from support.exchanges import GUESS, PATHS, QUESTION, SURE, ask, request_body
from support.proxy import COMEAGAIN, Proxy, free_port, raw_request, serve_process, wait_until


@pytest.fixture
def backend():
    with scripted_backend() as backend:
        yield backend


def run(*arguments):
    return subprocess.run([*COMEAGAIN, *map(str, arguments)], capture_output=True, text=True, timeout=200)


def assert_one_message(result, cause):
    assert result.returncode == 1
    assert cause in result.stderr and len(result.stderr.splitlines()) == 1, result.stderr


def test_what_stops_a_start_is_one_clear_message(backend):
    serve = ("serve", "--upstream", backend.url, "--store", "off", "--port")
    assert_one_message(run(*serve, 0, "--threshold", "2"), "--threshold")
    assert_one_message(run(*serve, 0, "--detector", "nope"), "nope")
    assert_one_message(run(*serve, 0, "--model", "nope"), "It serves scripted")
    assert_one_message(run(*serve, 0, "--action", "block", "--detector", "claims"), "explicit --threshold")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_message(run(*serve, taken.getsockname()[1]), "already in use")
    assert_one_message(run("ask", "Hi", "--upstream", f"http://127.0.0.1:{free_port()}"), "Is it running at")


def test_the_version_is_printed():
    assert run("--version").stdout == f"comeagain {version('comeagain')}\n"


def test_the_proxy_starts_before_its_backend_and_says_so():
    with serve_process("--upstream", f"http://127.0.0.1:{free_port()}") as proxy:
        assert "cannot be reached" in proxy.log() and "Traceback" not in proxy.log()
        assert proxy.get("/readyz").status_code == 503


def test_ask_prints_the_answer_the_prompt_and_the_verdict(backend):
    backend.script = answering(GUESS)
    printed = run("ask", QUESTION, "--upstream", backend.url).stdout
    assert all(
        part in printed
        for part in ("France is Zorblat Quenya.", QUESTION, "Flagged. ", "Quenya", "Average token")
    )


def refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port))


def test_sigterm_drains_an_open_stream_and_leaves_no_child(backend):
    more = Event()
    backend.script = lambda body: [*chat(body, SURE)[:3], more, *chat(body, SURE)[3:]]
    with serve_process("--upstream", backend.url) as proxy:
        children = psutil.Process(proxy.process.pid).children()
        with proxy.stream("POST", PATHS["chat"], json=request_body(stream=True)) as reply:
            proxy.process.send_signal(signal.SIGTERM)
            wait_until(lambda: refuses(proxy.base_url.port))
            more.set()
            assert b"hallucination" in reply.read()
        assert proxy.process.wait(30) == 0
        assert not any(child.is_running() for child in children)


def test_metrics_are_exact_and_verdicts_found_with_several_workers(backend):
    with serve_process("--upstream", backend.url, "--workers", 2) as proxy:
        for _ in range(20):
            with Proxy(proxy.url) as asking, Proxy(proxy.url) as looking:
                assert looking.get(f"/v1/hallucination/{ask(asking).id}").status_code == 200
        assert proxy.metric("verdicts_total", outcome="clear") == 20


def test_the_policy_follows_its_file_and_a_bad_file_keeps_the_old_one(backend, tmp_path):
    backend.script, config = answering(GUESS), tmp_path / "settings.toml"
    config.write_text('action = "flag"')
    with serve_process("--upstream", backend.url, "--config", config) as proxy:
        config.write_text('action = "warn"\ndetector = "four-feature"\nthreshold = 0.1')
        wait_until(lambda: ask(proxy).text.endswith(NOTICE))
        config.write_text('detector = "missing.json"')
        wait_until(lambda: proxy.metric("reloads_total", result="failed"))
        assert ask(proxy).verdict["detector"] == "four-feature"
        assert any(
            "missing.json" in json.loads(line)["message"]
            for line in proxy.log().splitlines()
            if line[0] == "{"
        )


def workers_of(proxy):
    children = psutil.Process(proxy.process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


@pytest.mark.server
def test_a_dead_workers_requests_are_not_in_flight_and_workers_die_with_their_parent(backend):
    backend.script = lambda body: Event()
    with serve_process("--upstream", backend.url, "--workers", 2, "--store", "off") as proxy:
        proxy.headers["connection"] = "close"
        with raw_request(proxy, request_body()):
            wait_until(lambda: proxy.metric("requests_in_flight") == 1)
            for worker in workers_of(proxy):
                worker.kill()
            assert backend.client_left.wait(30)
        wait_until(lambda: proxy.metric("requests_in_flight") == 0)
        workers = workers_of(proxy)
        proxy.process.kill()
        wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in workers))
        assert refuses(proxy.base_url.port)


def has_torch(process):
    return any("libtorch" in each.path for each in process.memory_maps())


def test_the_embedded_model_answers_with_a_verdict_and_every_child_dies_with_its_parent():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with serve_process("--model", model, "--reprompt", "off") as proxy:
        received = ask(proxy, stream=True, model=model, temperature=0, max_tokens=10)
        assert "Paris" in received.text and received.verdict["flagged"] is False
        assert proxy.metric("verdicts_total", model=model, outcome="clear") == 1
        checked = proxy.post("/v1/hallucination/check", json={"prompt": QUESTION, "answer": "It is Bolton."})
        assert checked.json()["hallucination"]["score"] > received.verdict["score"]
        parent = psutil.Process(proxy.process.pid)
        children = parent.children()
        assert any(map(has_torch, children)) and not has_torch(parent)
        proxy.process.kill()
        wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
