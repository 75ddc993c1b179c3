"""A failing backend, a leaving client or a bad request ends in a clear error, never a hang."""

import json
from threading import Event, Timer

import openai
import pytest
from aiohttp import web

from support.backend import CUT, answering, chat, chunk, frame, scripted_backend
from support.exchanges import PATHS, SURE, ask, every_api, every_openai_api, request_body, whole_and_streamed
from support.proxy import free_port, payloads, raw_request, wait_until

CHAT = PATHS["chat"]


@pytest.mark.slow
def test_a_backend_that_is_down_gives_502_and_is_used_again_once_it_is_back(start):
    port = free_port()
    proxy = start(upstream=f"http://127.0.0.1:{port}/v1")
    for _ in range(2):
        reply = proxy.post(CHAT, json=request_body())
        assert (reply.status_code, reply.json()["error"]["code"]) == (502, "backend_unreachable")
        assert proxy.metric("backend_up") == 0
        assert (proxy.get("/healthz").status_code, proxy.get("/readyz").status_code) == (200, 503)
        with scripted_backend(port):
            assert ask(proxy).text == SURE
            assert (proxy.get("/readyz").status_code, proxy.metric("backend_up")) == (200, 1)
    assert proxy.metric("backend_errors_total", kind="unreachable") == 2


def test_a_silent_backend_times_out_and_is_not_asked_twice(start, backend):
    proxy, backend.script = start(timeout=0.3), lambda body: Event()
    assert proxy.post(CHAT, json=request_body()).status_code == 504
    backend.script = lambda body: [frame(chunk({"content": "The"})), Event()]
    assert (
        payloads(proxy.post(CHAT, json=request_body(stream=True)).text)[-1]["error"]["code"]
        == "backend_timeout"
    )
    assert len(backend.bodies) == 2


@pytest.mark.slow
def test_a_stream_may_outlast_the_timeout_while_it_keeps_coming(start, backend):
    def slowly(body):
        for _ in range(30):
            Timer(0.1, (pause := Event()).set).start()
            yield from (frame(chunk({"content": "so "})), pause)
        yield from (frame(chunk({}, finish="stop")), b"data: [DONE]\n\n")

    proxy, backend.script = start(timeout=2), slowly
    assert ask(proxy, stream=True).text == "so " * 30


@pytest.mark.parametrize(
    "garbage",
    [
        b"<html>",
        b"[]",
        b"{}",
        b'{"choices": [1], "output": 1}',
        b'{"choices": [{"message": 1}]}',
        b"[" * 99_999,
    ],
    ids=range(6),
)
@every_api
def test_garbage_is_a_502(proxy, backend, api, garbage):
    backend.script = lambda body: web.Response(body=garbage, content_type="application/json")
    reply = proxy.post(PATHS[api], json=request_body(api))
    assert (reply.status_code, reply.json()["error"]["code"]) == (502, "backend_bad_response")


@pytest.mark.parametrize(
    "ending",
    [
        [CUT],
        [],
        [frame("[DONE]")],
        [frame("{oops")],
        [b'data: {"cut'],
        [frame({"error": {"message": "Engine died"}})],
    ],
    ids=["cut", "ended", "done too soon", "garbage", "half a frame", "reported"],
)
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The SDK's word on legacy completions.
@every_openai_api
def test_a_broken_stream_never_looks_complete(proxy, backend, api, ending):
    backend.script = lambda body: [*answering(SURE)(body)[:5], *ending]
    sdk = proxy.sdk
    create = {"chat": sdk.chat.completions, "responses": sdk.responses, "completions": sdk.completions}[
        api
    ].create
    with pytest.raises(openai.APIError, match=r"backend|Engine died") as raised:
        list(create(**request_body(api, stream=True)))
    assert not isinstance(raised.value, openai.APIConnectionError)


@whole_and_streamed
def test_a_client_that_leaves_stops_the_generation(start, backend, stream):
    proxy = start()
    backend.script = lambda body: [frame(chunk({"content": "The"})), Event()] if stream else Event()
    with raw_request(proxy, request_body(stream=stream)):
        wait_until(lambda: backend.bodies)
    assert backend.client_left.wait(30)
    wait_until(lambda: proxy.metric("requests_total", status="499") == 1)
    assert proxy.metric("requests_in_flight") == 0


def test_a_gateways_error_page_becomes_an_openai_error(proxy, backend):
    backend.script = lambda body: web.Response(status=503, text="<h1>Down</h1>", headers={"retry-after": "3"})
    reply = proxy.post(CHAT, json=request_body())
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "3")
    assert reply.json()["error"]["type"] == "server_error"


def test_a_slow_reader_holds_the_backend_back(proxy, backend):
    frames, padded = 2000, frame(chunk({}) | {"padding": "x" * 100_000})
    backend.script = lambda body: [padded] * frames
    with raw_request(proxy, request_body(stream=True)):
        wait_until(lambda: backend.sent)
        seen = [-1] * 20
        wait_until(lambda: seen.append(backend.sent) or seen[-1] == seen[-20])
        assert backend.sent < frames / 4


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", "invalid_json"),
        (b"[]", "invalid_json"),
        (b"\xff{", "invalid_json"),
        (b'{"a":' * 200 + b"1" + b"}" * 200, "too_deep"),
        (b"[" * 10**5, "too_deep"),
        (b'{"a":[' + b"[]," * 10**6 + b"[]]}", "too_many_values"),
        (b'{"messages":[' + b'{"role":"user"},' * 30_000 + b"{}]}", "too_many_values"),
    ],
    ids=range(7),
)
def test_a_bad_body_is_a_400(proxy, body, code):
    reply = proxy.post(CHAT, content=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, code)


@pytest.mark.parametrize(
    "value", [None, 3, "text", [3], [{"role": [], "content": [{"text": 1}]}], {"a": 1}], ids=str
)
@every_openai_api
@pytest.mark.slow
def test_a_malformed_request_is_left_for_the_backend_to_refuse(proxy, backend, api, value):
    backend.script = lambda body: web.json_response({"error": {"message": "Bad"}}, status=422)
    names = (
        "model",
        "messages",
        "input",
        "prompt",
        "n",
        "include",
        "text",
        "response_format",
        "top_logprobs",
    )
    body = dict.fromkeys(names, value) | {"comeagain": {"action": "block", "context": "Paris."}}
    assert proxy.post(PATHS[api], json=body).status_code == 422


def test_a_large_body_is_refused_before_it_is_read(start):
    proxy = start(max_body_bytes=1000)
    with raw_request(proxy, {}, length=10**9) as connection:
        assert b" 413 " in connection.recv(4096)
    assert proxy.post(CHAT, content=iter([b" " * 600] * 2)).status_code == 413


def test_an_endless_response_is_cut_off(start, backend):
    backend.script = lambda body: [b"data: " + b"x" * 5000]
    text = start(max_response_bytes=1000).post(CHAT, json=request_body(stream=True)).text
    assert "max_response_bytes" in payloads(text)[-1]["error"]["message"]


def test_too_many_requests_at_once_get_429(start, backend):
    proxy, backend.script = start(max_concurrency=1), lambda body: Event()
    with raw_request(proxy, request_body()):
        wait_until(lambda: backend.bodies)
        reply = proxy.post(CHAT, json=request_body())
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert proxy.get("/healthz").status_code == 200


@pytest.mark.parametrize(
    "target",
    [
        "/sleep",
        "/invocations",
        "/v1/messages/batches",
        "/v1/chat/completions/",
        "/v1/chat/completions/batch",
        "/v1/responses/a/input_items",
        "/v1/models/../../sleep",
        "/v1/models/%2e%2e/%2e%2e/sleep",
        "/v1/responses/../cancel",
    ],
)
def test_other_routes_are_closed(proxy, backend, target):
    for method in ("GET", "POST"):
        with raw_request(proxy, {}, target, method) as connection:
            assert b" 404 " in connection.recv(4096)
    assert backend.requests == []


def test_models_embeddings_and_listed_routes_are_forwarded_without_a_verdict(start, backend):
    proxy, backend.script = start(forward=["/v1/audio/*", "/invocations"]), lambda body: {"got": body}
    assert proxy.get("/v1/models").json()["data"] == [{"id": "scripted", "max_model_len": 2048}]
    for path in ("/v1/embeddings", "/v1/audio/speech?voice=a", "/invocations"):
        assert proxy.post(path, json={"input": "x"}).json() == {"got": {"input": "x"}}
        assert backend.requests[-1].path_qs == path


def test_client_keys_are_required_and_not_passed_on(start, backend):
    proxy = start(api_keys=["ours"])
    for headers in ({}, {"authorization": "Bearer wrong"}):
        assert proxy.post(CHAT, json=request_body(), headers=headers).status_code == 401
        assert proxy.get("/v1/models", headers=headers).status_code == 401
    ask(proxy, headers={"authorization": "Bearer ours"})
    assert [request.headers.get("authorization") for request in backend.requests] == [None]


@pytest.mark.parametrize(
    ("settings", "sent"), [({}, "Bearer client"), ({"upstream_key": "set"}, "Bearer set")]
)
def test_the_backends_key_is_configured_or_passed_through(start, backend, settings, sent):
    ask(start(**settings), headers={"authorization": "Bearer client"})
    assert backend.requests[0].headers.getall("authorization") == [sent]


def test_logs_hold_the_request_id_and_no_key_or_text(start, backend, capsys):
    proxy = start(access_log=True)
    ask(
        proxy,
        question="Who is Secretia?",
        headers={"authorization": "Bearer sk-hidden", "x-request-id": "r-1"},
    )
    logged = wait_until(lambda: capsys.readouterr().err)
    assert json.loads(logged).items() >= {"request_id": "r-1", "route": CHAT, "status": 200}.items()
    assert not any(secret in logged for secret in ("Secretia", "sk-hidden", "Paris"))


def test_cors_is_off_unless_an_origin_is_listed(proxy, start):
    asking = {"origin": "https://app.example", "access-control-request-method": "POST"}
    assert "access-control-allow-origin" not in proxy.options(CHAT, headers=asking).headers
    allowed = start(cors_origins=["https://app.example"], api_keys=["k"]).options(CHAT, headers=asking)
    assert allowed.headers["access-control-allow-origin"] == "https://app.example"


def test_verdicts_are_counted_under_a_bounded_set_of_models(start, backend):
    proxy, backend.script = start(), lambda body: chat(body, SURE) | {"model": body["model"]}
    for number in range(60):
        ask(proxy, model=f'm"{number}')
    assert proxy.metric("verdicts_total", outcome="clear") == proxy.metric("hallucination_score_count") == 60
    assert proxy.metric("verdicts_total", model="other") == 10
    assert proxy.metric("stage_seconds_count", stage="score") == 60


def test_a_stream_that_ends_before_its_second_choice_is_an_error(proxy, backend):
    backend.script = lambda body: chat(body, SURE)[:-1]
    assert "error" in payloads(proxy.post(CHAT, json=request_body(stream=True, n=2)).text)[-1]


def test_a_stalled_upload_gives_up_its_place(start):
    with raw_request(start(timeout=0.2), {}, length=100) as connection:
        assert b" 408 " in connection.recv(4096)
