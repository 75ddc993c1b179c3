import pytest

from comeagain.proxy import Settings
from support.backend import MODEL, scripted_backend
from support.proxy import free_port, payloads, serving

ASK = {"model": MODEL, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
ANN, BOB = ({"authorization": f"Bearer {key}"} for key in ("ann", "bob"))


@pytest.fixture(scope="module")
def backend():
    with scripted_backend() as backend:
        yield backend


@pytest.fixture(scope="module")
def proxy(backend):
    with serving(Settings(upstream=backend.url, store=":memory:", api_keys=["ann", "bob"])) as proxy:
        proxy.headers.update(ANN)
        yield proxy


def test_a_streamed_verdict_is_looked_up_and_labelled_by_its_owner_alone(proxy):
    last = payloads(proxy.post("/v1/chat/completions", json=ASK | {"stream": True}).text)[-1]
    path = f"/v1/hallucination/{last['id']}"
    assert proxy.get(path).json()["hallucination"] == last["hallucination"]
    assert proxy.post(f"{path}/feedback", json={"hallucinated": True}).json()["hallucinated"] is True
    assert proxy.post(f"{path}/feedback", json={"hallucinated": False}, headers=BOB).status_code == 404
    [listed] = proxy.get("/v1/hallucination/recent").json()["data"]
    assert (listed["id"], listed["hallucinated"], listed["answer"]) == (last["id"], True, None)
    assert proxy.get("/v1/hallucination/recent", headers=BOB).json()["data"] == []
    rate = proxy.get("/v1/hallucination/rate?minutes=1440").json()
    assert (len(rate["data"]), rate["step"], sum(bucket["clear"] for bucket in rate["data"])) == (60, 1440, 1)


@pytest.mark.parametrize("body", [b"", b"{}", b'{"hallucinated": "yes"}', b"\xff", b'{"a":' + b"[" * 100_000])
def test_malformed_feedback_is_told_the_right_form(proxy, body):
    reply = proxy.post("/v1/hallucination/any/feedback", content=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_feedback")


@pytest.mark.parametrize("query", ["recent?limit=0", "recent?limit=201", "rate?minutes=²", "rate?minutes=-1"])
def test_a_bad_number_is_told_its_range(proxy, query):
    assert "whole number from 1 to" in proxy.get(f"/v1/hallucination/{query}").json()["error"]["message"]


def test_a_dead_redis_fails_look_ups_but_no_chat_request(backend):
    with serving(Settings(upstream=backend.url, store=f"redis://127.0.0.1:{free_port()}")) as proxy:
        answer = proxy.post("/v1/chat/completions", json=ASK).json()
        assert answer["hallucination"]["flagged"] is False
        assert proxy.get(f"/v1/hallucination/{answer['id']}").status_code == 503
        assert proxy.metric("store_errors_total", operation="write") == 1
