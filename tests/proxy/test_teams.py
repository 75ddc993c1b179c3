"""Shadow, sampling, named keys, exposure and a backend for each model."""

import asyncio
import json
from threading import Event

import pytest

from comeagain.engine.findings import Verification
from comeagain.engine.policy import REPLACEMENT
from support.backend import MODEL, answering, chat, plain, scripted_backend
from support.exchanges import (
    GUESS,
    PATHS,
    SURE,
    ask,
    bearer,
    every_api,
    request_body,
    stored,
    whole_and_streamed,
)
from support.proxy import METRICS_KEY, serve_process, wait_until

CHAT = PATHS["chat"]


class Waiting:
    """Refutes every answer, once it is allowed to."""

    def __init__(self):
        self.go, self.calls = Event(), 0

    def has_evidence(self, turn):
        return False

    async def verify(self, turn, answer, end=None):
        self.calls += 1
        while not self.go.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return Verification(score=0.99, name="waiting")


@every_api
@whole_and_streamed
def test_shadow_answers_at_once_and_unchanged_and_checks_afterwards(start, backend, api, stream):
    verifier = Waiting()
    stages = {"verifier": verifier, "reprompter": object()}  # Any use of it would fail.
    proxy = start(stages, action="block", shadow=True, evidence="always", reprompt="always")
    received = ask(proxy, api, stream)
    assert (received.text, "hallucination" in received.raw, len(backend.bodies)) == (SURE, False, 1)
    verifier.go.set()
    assert stored(proxy, received.id).json()["hallucination"]["would"] == "block"
    assert (proxy.metric("shadow_actions_total", action="block"), proxy.metric("actions_total")) == (1, 0)


def test_what_shadow_has_no_room_for_is_unchecked(start):
    verifier = Waiting()
    proxy = start({"verifier": verifier}, shadow=True, evidence="always", max_shadow_bytes=50_000)
    first, second = (ask(proxy, question="Why? " * 3000).id for _ in range(2))
    verdict = stored(proxy, second).json()["hallucination"]
    assert (verdict["flagged"], verdict["unchecked"]) == (
        None,
        [{"stage": "evidence", "reason": "overloaded"}],
    )
    verifier.go.set()
    assert stored(proxy, first).json()["hallucination"]["flagged"] is True
    assert stored(proxy, ask(proxy, question="Why? " * 3000).id).json()["hallucination"]["flagged"] is True


def test_a_sample_of_requests_gets_the_later_stages(start):
    verifier = Waiting()
    verifier.go.set()
    proxy = start({"verifier": verifier}, evidence="always", sample=0.5)
    reasons = [ask(proxy).verdict["evidence"]["reason"] for _ in range(40)]
    assert set(reasons) == {None, "not_sampled"} and reasons.count(None) == verifier.calls
    assert all(ask(proxy, comeagain={"action": "block"}).blocked for _ in range(10))


def test_sampling_is_refused_where_it_would_let_answers_past_a_block(start):
    with pytest.raises(Exception, match="block would pass unchecked answers"):
        start(sample=0.5, keys={"a": {"key": "a", "action": "block"}})


def test_policy_is_general_then_the_models_then_the_keys(start, backend):
    keys = {"plain": {"key": "plain"}, "strict": {"key": "strict", "action": "block"}}
    proxy = start(
        notice=" General.", models={"scripted:latest": {"action": "warn", "replacement": "No."}}, keys=keys
    )
    backend.script = answering(GUESS)
    assert [ask(proxy, headers=bearer(team)).text for team in keys] == [f"{plain(GUESS)} General.", "No."]
    assert proxy.metric("actions_total", team="strict", action="block") == 1


def test_a_reviewer_reads_a_blocked_answer_and_cannot_chat(start, backend):
    keys = {"support": {"key": "s", "action": "block"}, "quality": {"key": "q", "role": "reviewer"}}
    proxy, backend.script = start(keys=keys, store_text=True), answering(GUESS)
    made = ask(
        proxy, headers=bearer("s") | {"x-request-id": "r-7"}, user="ann", metadata={"plan": "pro", "seats": 3}
    ).id
    record = stored(proxy, made, bearer("q")).json()
    assert (record["team"], record["answer"], record["request_id"]) == ("support", plain(GUESS), "r-7")
    assert (record["user"], record["metadata"]) == ("ann", {"plan": "pro", "seats": "3"})
    assert "Zorblat" not in stored(proxy, made, bearer("s")).text
    for path in (CHAT, "/v1/embeddings", "/v1/hallucination/check"):
        assert proxy.post(path, json=request_body(), headers=bearer("q")).status_code == 403


@every_api
@whole_and_streamed
def test_exposure_holds_in_responses_headers_and_look_ups(start, backend, api, stream):
    proxy = start(keys={level: {"key": level, "expose": level} for level in ("flag", "none")})
    backend.script = answering(GUESS)
    for level, keys in (("flag", {"flagged", "score", "threshold", "action"}), ("none", set())):
        received = ask(proxy, api, stream, bearer(level))
        assert (
            set(received.verdict or ())
            == set(stored(proxy, received.id, bearer(level)).json()["hallucination"] or ())
            == keys
        )
    assert (
        "x-hallucination-flagged" not in proxy.post(CHAT, json=request_body(), headers=bearer("none")).headers
    )
    checked = proxy.post(
        "/v1/hallucination/check", json={"prompt": "Who?", "answer": "Me."}, headers=bearer("none")
    )
    assert checked.status_code == 403


@pytest.mark.parametrize("header", ["api-key", "x-api-key"])
def test_keys_passed_through_in_other_headers_own_their_records(start, header):
    proxy = start(store_text=True)
    made = ask(proxy, headers={header: "ann"}).id
    lists = [
        proxy.get("/v1/hallucination/recent", headers=each).text
        for each in ({header: "ann"}, {header: "bob"}, {})
    ]
    assert [made in each for each in lists] == [True, False, False]


@whole_and_streamed
def test_two_answers_with_one_id_are_labelled_apart(start, backend, stream):
    def same_id(text):
        def script(body):
            made = chat(body, text)
            if not stream:
                return made | {"id": "chatcmpl-7"}
            old = json.loads(made[0][6:])["id"].encode()
            return [each.replace(old, b"chatcmpl-7") for each in made]

        return script

    proxy, ids = start(), []
    for text in (GUESS, SURE):
        backend.script = same_id(text)
        ids.append(ask(proxy, stream=stream).id)
    labelled = [proxy.post(f"/v1/hallucination/{each}/feedback", json={"hallucinated": True}) for each in ids]
    assert ids[0] == "chatcmpl-7"
    assert [reply.json()["hallucination"]["flagged"] for reply in labelled] == [True, False]


def test_each_model_may_have_its_own_backend(start, backend):
    with scripted_backend() as big:
        big.models, big.key = ["big", "unrouted"], "secret"
        proxy = start(models={"big": {"upstream": big.url, "upstream_key": "secret"}})
        ask(proxy, model="big")
        proxy.post("/v1/embeddings", json={"model": "big", "input": "x"})
        assert (len(big.bodies), backend.bodies) == (2, [])
        assert [model["id"] for model in proxy.get("/v1/models").json()["data"]] == ["scripted", "big"]
    assert [model["id"] for model in proxy.get("/v1/models").json()["data"]] == ["scripted"]
    assert proxy.get("/readyz").is_success


@pytest.mark.slow
def test_a_rotated_key_keeps_its_records_without_a_restart(backend, tmp_path):
    config = tmp_path / "settings.toml"
    config.write_text('[keys.support]\nkey = "old"')
    with serve_process("--upstream", backend.url, "--config", config) as proxy:
        made = ask(proxy, headers=bearer("old")).id
        config.write_text('[keys.support]\nkey = "new"')
        assert stored(proxy, made, bearer("new")).json()["team"] == "support"
        assert proxy.get("/v1/models", headers=bearer("old")).status_code == 401
        with scripted_backend() as own:
            config.write_text(f'[keys.support]\nkey = "new"\n[models.private]\nupstream = "{own.url}"')
            wait_until(lambda: proxy.metric("reloads_total", result="ok") == 2)
            ask(proxy, headers=bearer("new"), model="private")
            assert (len(own.bodies), len(backend.bodies)) == (1, 1)
        config.write_text("")
        wait_until(lambda: proxy.metric("reloads_total", result="failed"))
        assert (proxy.get("/v1/models").status_code, proxy.metric("last_reload_ok")) == (401, 0)


@every_api
@whole_and_streamed
def test_a_block_answers_json_where_json_was_asked_for(start, backend, api, stream):
    proxy = start(action="block", replacement_json={"error": "unsure"})
    backend.script = answering('{"capital": "*Zorblat* *Quenya*"}')
    assert json.loads(ask(proxy, api, stream).text) == {"error": "unsure"}
    backend.script = answering(GUESS)
    assert ask(proxy, api, stream).text == REPLACEMENT


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Quelle est la capitale de la France ?", "Non."),
        ("Was ist die Hauptstadt von Frankreich?", "Nein."),
        ("フランスの首都はどこですか？", "No."),
    ],
)
def test_the_replacement_is_in_the_users_language_or_else_the_first(start, backend, question, expected):
    proxy = start(action="block", replacement={"en": "No.", "fr": "Non.", "de": "Nein."})
    backend.script = answering(GUESS)
    assert ask(proxy, question=question).text == expected


def test_a_proxy_with_keys_names_no_team_or_model_in_its_open_metrics(start, backend):
    proxy = start(keys={team: {"key": team} for team in ("legal", "sales")}, metrics_key=None)
    for team, answer in (("legal", GUESS), ("sales", GUESS), ("sales", SURE)):
        backend.script = answering(answer)
        assert proxy.post(CHAT, json=request_body("chat"), headers=bearer(team)).is_success
    wait_until(lambda: proxy.metric("verdicts_total") == 3)
    assert proxy.metric("verdicts_total", team="all", model="all", outcome="flagged") == 2
    assert proxy.metric("hallucination_score_bucket", le="+Inf") == 3
    text = proxy.get("/metrics").text
    assert [name for name in ("legal", "sales", MODEL) if name in text] == []
    series = [line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series))


def test_only_the_metrics_key_reads_the_metrics_once_it_is_set(start, backend):
    proxy, backend.script = start(keys={"legal": {"key": "legal"}}, metrics_key=METRICS_KEY), answering(SURE)
    sent = ({}, bearer("legal"), bearer(METRICS_KEY))
    assert [proxy.get("/metrics", headers=each).status_code for each in sent] == [401, 401, 200]
    assert [proxy.post(CHAT, json=request_body("chat"), headers=each).status_code for each in sent] == [
        401,
        200,
        401,
    ]
    assert wait_until(lambda: proxy.metric("verdicts_total", team="legal", model=MODEL))
