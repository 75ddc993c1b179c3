"""The guard with its real stages: every API, action and reprompt mode, with each stage failing in turn."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from threading import Event

import psutil
import pytest

from comeagain.engine.policy import NOTICE, REPLACEMENT
from support.backend import answering, chat, error, plain, scripted_backend
from support.exchanges import OPENAI, PATHS, ask, bearer, request_body, stored, whole_and_streamed
from support.proxy import COMEAGAIN, Proxy, free_port, serve_process, wait_until

QUESTION = "When does the Harbour Street pool open?"
FACT = "The Harbour Street pool opens at 7 in the morning."
WRONG = "The Harbour Street pool opens at 11 at night."
SECRET = "The staff door code is kept under the kettle."
TEAMS = {
    "flag": {"key": "flag"},
    "warn": {"key": "warn", "action": "warn"},
    "block": {"key": "block", "action": "block"},
    "shadow": {"key": "shadow", "action": "block", "shadow": True},
}
ASKING_LESS = {"paraphrases": 1, "restatements": 1, "reprompt_retries": 1, "attribution_seconds": 0.1}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("handbook")
    (folder / "private-notes.md").write_text(f"{FACT} {SECRET}")
    command = ["index", folder / "private-notes.md", "--index", folder / "index", "--embeddings", "off"]
    subprocess.run([*COMEAGAIN, *map(str, command)], check=True, capture_output=True)
    return folder / "index"


@pytest.fixture(scope="module")
def broken():
    with scripted_backend() as failing, scripted_backend() as hanging:
        failing.script, hanging.script = lambda body: error(500, "Broken"), lambda body: Event()
        yield {"failing": failing.url, "hanging": hanging.url, "dead": f"http://127.0.0.1:{free_port()}"}


@pytest.fixture
def guarded(start, index, models):
    usual = {"index": index, "model_service": models, "evidence_deadline": 120, "reprompt": "off"}
    return lambda **given: start(**usual | ASKING_LESS | given)


QUICK = {"evidence_deadline": 0.05, "reprompt_deadline": 0.05}
FAILURES = {
    "none": (None, lambda urls: {}),
    "logprobs": ("score", lambda urls: {"index": None}),
    "source fails": ("evidence", lambda urls: {"index": None, "searxng_url": urls["failing"]}),
    "source hangs": ("evidence", lambda urls: {"index": None, "searxng_url": urls["hanging"], **QUICK}),
    "models dead": ("evidence", lambda urls: {"model_service": urls["dead"]}),
    "models hang": ("evidence", lambda urls: {"model_service": urls["hanging"], **QUICK}),
    "judge": ("judge", lambda urls: {"judge": "always", "judge_upstream": urls["failing"]}),
    "self-check": (
        "self_check",
        lambda urls: {"index": None, "self_check": "always", "model_service": urls["dead"]},
    ),
}


@pytest.mark.parametrize("reprompt", ["off", "always", "on-flag"])
@pytest.mark.parametrize("failure", FAILURES)
def test_a_confident_wrong_answer_is_never_clear(guarded, backend, broken, failure, reprompt):
    stage, settings = FAILURES[failure]
    # Rewording fails as well, except beside a check that works.
    hurry = {"reprompt_deadline": 0.05} if stage else {}
    proxy = guarded(keys=TEAMS, reprompt=reprompt, **hurry | settings(broken))
    unsaid = {"logprobs": None, "include": None} if failure == "logprobs" else {}

    def script(body):
        # The self-check's other answers must differ, or there would be nothing to compare.
        is_another = stage == "self_check" and "priority" in body
        return answering("It is shut on Sundays." if is_another else WRONG)(body | unsaid)

    backend.script = script

    def check(case):
        team, api, stream = case
        received = ask(proxy, api, stream, bearer(team), question=QUESTION)
        record = stored(proxy, received.id, bearer(team))
        verdict = record.json()["hallucination"]
        assert verdict["flagged"] is not False, case
        assert {each["stage"] for each in verdict["unchecked"]} == ({stage} - {None}), case
        assert received.verdict is None if team == "shadow" else received.verdict["score"] == verdict["score"]
        if team == "block":
            assert received.text == REPLACEMENT and "night" not in received.raw + record.text, case
        else:
            assert received.text == WRONG + NOTICE * bool(team == "warn" and verdict["flagged"]), case
        assert verdict["would"] == ("block" if team == "shadow" else None)
        assert "kettle" not in received.raw + record.text and "private-notes" not in received.raw, case

    # Several at once, since each may wait for a deadline.
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, product(TEAMS, OPENAI, (False, True))))
    assert proxy.metric("verdicts_total", outcome="clear") == 0
    assert proxy.metric("unchecked_total", **{"stage": stage} if stage else {}) == (24 if stage else 0)
    assert proxy.metric("shadow_actions_total", team="shadow", action="block") == 6


@whole_and_streamed
def test_a_supported_answer_passes_a_block(guarded, backend, stream):
    backend.script = answering(FACT)
    received = ask(guarded(action="block"), stream=stream, question=QUESTION)
    assert (received.text, received.verdict["flagged"]) == (FACT, False)


def test_a_stream_with_evidence_is_released_sentence_by_sentence(guarded, backend):
    more = Event()
    backend.script = lambda body: [*(frames := chat(body, f"{FACT} {WRONG}"))[:14], more, *frames[14:]]
    body = request_body(stream=True, question=QUESTION)
    with guarded(action="block").stream("POST", PATHS["chat"], json=body) as reply:
        lines = reply.iter_lines()
        assert any("morning" in line for line in lines)
        more.set()
        rest = "".join(lines)
    assert "content_filter" in rest and "night" not in rest


def test_in_a_burst_nothing_goes_out_unchecked(guarded, backend):
    proxy = guarded(action="block", evidence_deadline=1)
    backend.script = lambda body: chat(body, f"{WRONG[:-1]}, said the notice of {body['user']}.")

    def one(number):
        with Proxy(proxy.url) as client:
            return ask(client, question=QUESTION, user=f"week {number}").text

    with ThreadPoolExecutor(60) as pool:
        assert set(pool.map(one, range(60))) == {REPLACEMENT}
    assert proxy.metric("verdicts_total", outcome="clear") == 0


@pytest.mark.parametrize(("expose", "quotes"), [("own", False), ("flag", False), ("full", True)])
def test_only_full_exposure_quotes_the_index(guarded, backend, expose, quotes):
    proxy, claim = guarded(expose=expose), "The staff door code is kept under the mat."
    backend.script = answering(claim)
    checked = proxy.post(
        "/v1/hallucination/check", json={"prompt": "Where is the staff door code?", "answer": claim}
    )
    for text in (checked.text, ask(proxy, question="Where is the staff door code?").raw):
        assert ("kettle" in text, "private-notes" in text) == (quotes, quotes)


def test_check_asks_the_backend_about_a_key_before_it_reads_the_index(guarded, backend):
    proxy, backend.key = guarded(expose="full"), "good"
    asked = {"prompt": QUESTION, "answer": WRONG, "model": "scripted"}
    replies = [
        proxy.post("/v1/hallucination/check", json=asked, headers=each)
        for each in ({}, bearer("bad"), bearer("good"))
    ]
    assert [reply.status_code for reply in replies] == [401, 401, 200]


def test_repair_does_not_take_a_clients_context_as_support(guarded, backend):
    guess = "The Harbour Street pool was built by *Zorblat* *Quenya*."
    backend.script, proxy = (
        answering(guess),
        guarded(index=None, action="block", reprompt="on-flag", reprompt_deadline=0.05),
    )
    assert ask(proxy, question="Who built the pool?", comeagain={"context": plain(guess)}).blocked


def test_a_repaired_answer_shows_no_passage(guarded, backend):
    backend.script = lambda body: chat(
        body, FACT if "kettle" in json.dumps(body) or FACT in json.dumps(body) else WRONG
    )
    received = ask(guarded(action="block", reprompt="on-flag"), question=QUESTION)
    assert (received.text, received.verdict["evidence"]["repaired"]) == (FACT, True)
    assert "kettle" not in received.raw and "private-notes" not in received.raw


@pytest.mark.slow
def test_a_model_process_that_is_killed_comes_back(backend, index):
    backend.script = answering(FACT)
    flags = ("--upstream", backend.url, "--index", index, "--action", "block", "--threshold", 0.5)
    with serve_process(*flags, "--evidence-deadline", 300) as proxy:
        (child,) = psutil.Process(proxy.process.pid).children()
        os.kill(child.pid, signal.SIGKILL)
        wait_until(lambda: ask(proxy, question=QUESTION).text == FACT, 300)
        assert proxy.get("/healthz").is_success
