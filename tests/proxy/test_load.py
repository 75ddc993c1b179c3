"""No client can take the proxy's memory or its slots, and real services' quirks are met."""

import asyncio
import gzip
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import pytest
from aiohttp import web

from comeagain import Guard, Settings
from comeagain.engine.policy import MAX_PASSAGES, NOTICE
from comeagain.engine.prompt import Prompt
from comeagain.proxy import relay
from comeagain.proxy.relay import CROWD, Pacer
from comeagain.training.journal import deliver
from support.backend import answering, chat, chunk, entries, error, frame, plain
from support.exchanges import GUESS, PATHS, SURE, ask, request_body, whole_and_streamed
from support.proxy import payloads, raw_request, serve_process, wait_until

CHAT = PATHS["chat"]


@pytest.mark.parametrize(
    "image", ["x" * 300_000, "x" * 80_000 + "🙂", [[]] * 5000], ids=["text", "emoji", "lists"]
)
def test_bodies_that_are_large_once_decoded_wait_their_turn_and_small_ones_still_pass(start, backend, image):
    proxy, large = start(max_buffered_bytes=500_000), request_body(image=image)
    backend.script = lambda body: Event() if "image" in body else chat(body, SURE)
    with raw_request(proxy, large):
        wait_until(lambda: backend.bodies)
        assert proxy.post(CHAT, json=large).status_code == 429
        assert ask(proxy).text == SURE
    backend.script = answering(SURE)
    wait_until(lambda: proxy.post(CHAT, json=large).is_success)


@pytest.mark.parametrize(
    ("encoding", "data", "status"),
    [
        ("gzip", gzip.compress(json.dumps(request_body()).encode()), 200),
        ("gzip", gzip.compress(b" " * 10**7), 413),
        ("gzip", gzip.compress(json.dumps(request_body()).encode())[:-9], 400),
        ("br", b"x", 415),
    ],
    ids=["gzip", "bomb", "cut", "brotli"],
)
def test_a_compressed_body_is_read_within_the_limit(start, encoding, data, status):
    reply = start(max_body_bytes=100_000).post(CHAT, content=data, headers={"content-encoding": encoding})
    assert reply.status_code == status


@pytest.mark.slow
def test_clients_that_neither_send_nor_read_are_dropped(backend):
    backend.script = lambda body: [frame(chunk({}) | {"padding": "x" * 100_000})] * 2000
    with serve_process("--upstream", backend.url, "--client-timeout", 0.5) as proxy, ExitStack() as open_:
        address = "127.0.0.1", proxy.base_url.port
        silent, halting = (open_.enter_context(socket.create_connection(address, 30)) for _ in range(2))
        halting.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nhost:")
        open_.enter_context(raw_request(proxy, request_body(stream=True)))
        assert backend.client_left.wait(30)
        assert silent.recv(1) == halting.recv(1) == b""
        wait_until(lambda: proxy.metric("requests_in_flight") == 0)


@pytest.mark.slow
def test_headers_that_never_end_are_dropped_long_before_the_timeout(backend):
    with (
        serve_process("--upstream", backend.url, "--client-timeout", 3600) as proxy,
        socket.create_connection(("127.0.0.1", proxy.base_url.port), 30) as endless,
    ):
        endless.sendall(b"GET /healthz HTTP/1.1\r\nx: ")
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                endless.sendall(b"x" * 100_000)
        assert ask(proxy, headers={"x-token": "x" * 7000}).text == SURE


@pytest.mark.slow
def test_when_the_time_to_drain_is_over_clients_get_an_error_in_our_shape(backend):
    backend.script = lambda body: (
        [frame(chunk({"content": "The"})), Event()] if body.get("stream") else Event()
    )
    with (
        serve_process("--upstream", backend.url, "--drain-seconds", 1) as proxy,
        raw_request(proxy, request_body()) as whole,
        proxy.stream("POST", CHAT, json=request_body(stream=True)) as streamed,
    ):
        wait_until(lambda: len(backend.bodies) == 2)
        proxy.process.send_signal(signal.SIGTERM)
        assert payloads(streamed.read().decode())[-1]["error"]["code"] == "shutting_down"
        with whole.makefile("rb") as reply:
            assert b" 503 " in reply.readline() and b"shutting_down" in reply.read()
        proxy.process.wait(30)
        assert "traceback" not in proxy.log().lower()


@pytest.mark.parametrize(
    ("given", "target"),
    [
        ("", CHAT),
        ("/v1/", CHAT),
        ("/gateway", f"/gateway{CHAT}"),
        ("/v1beta/openai", "/v1beta/openai/chat/completions"),
        (
            "/openai/deployments/x?api-version=2024-10-21",
            "/openai/deployments/x/chat/completions?api-version=2024-10-21",
        ),
    ],
)
def test_the_upstream_is_a_base_url_as_in_the_sdk(start, backend, given, target):
    backend.script = lambda body: (
        chat(body, SURE) if backend.requests[-1].path_qs == target else web.Response(status=404)
    )
    assert ask(start(upstream=backend.url + given)).text == SURE


def test_the_environments_http_proxy_is_used(start, backend, monkeypatch):
    monkeypatch.setenv("http_proxy", backend.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert ask(start(upstream="http://vllm.invalid")).text == SURE
    assert backend.requests[-1].headers["host"] == "vllm.invalid"


def test_a_late_word_from_azures_content_filter_passes(blocking, backend):
    late = chunk({"content": "Unchecked"}, finish="content_filter")
    backend.script = lambda body: [*chat(body, SURE)[:-1], frame(late), frame("[DONE]")]
    text = blocking.post(CHAT, json=request_body(stream=True)).text
    assert payloads(text)[-1]["choices"][0]["finish_reason"] == "content_filter" and "Unchecked" not in text


@pytest.mark.parametrize("kept", [f"Lyon.{NOTICE}\n", f"Lyon. {NOTICE.strip()} (edited)"])
def test_a_notice_is_taken_out_of_the_history_wherever_the_app_left_it(proxy, backend, kept):
    ask(proxy, messages=[{"role": "assistant", "content": kept}, {"role": "user", "content": "Sure?"}])
    assert "inaccurate" not in json.dumps(backend.bodies[0]) and "Lyon." in json.dumps(backend.bodies[0])


@whole_and_streamed
def test_warn_adds_nothing_in_the_middle_of_a_users_file(proxy, backend, stream):
    backend.script = answering(GUESS)
    received = ask(proxy, "completions", stream, suffix="\nThe end.", comeagain={"action": "warn"})
    assert (received.text, received.verdict["flagged"]) == (plain(GUESS), True)


def test_a_wish_for_all_alternatives_is_left_alone(proxy, backend):
    ask(proxy, logprobs=True, top_logprobs=-1)
    assert backend.bodies[0]["top_logprobs"] == -1


@pytest.mark.parametrize("alternatives", [1, 5])
def test_a_very_long_answer_is_scored_and_keeps_the_logprobs_that_were_asked_for(
    proxy, backend, alternatives
):
    backend.script = answering(text := f"{SURE} " * 1500 + GUESS)
    request = request_body(logprobs=True, top_logprobs=alternatives)
    reply = proxy.post(CHAT, json=request).json()
    assert "Zorblat" in reply["hallucination"]["spans"][-1]["text"]
    assert reply["choices"][0]["logprobs"] == chat(request, text)["choices"][0]["logprobs"]


def test_togethers_bare_streamed_logprobs_are_read(start, backend):
    def piece(entry):
        payload = chunk({"content": entry["token"]})
        payload["choices"][0]["logprobs"] = round(entry["logprob"], 2)
        return frame(payload)

    backend.script = lambda body: [
        *map(piece, entries(GUESS)),
        frame(chunk({}, finish="stop")),
        frame("[DONE]"),
    ]
    received = ask(start(), stream=True)
    assert received.verdict["flagged"] and "Zorblat" in received.verdict["spans"][0]["text"]
    assert {each["choices"][0]["logprobs"] for each in payloads(received.raw)} == {None}


def test_our_own_requests_are_sent_again_to_a_model_that_refuses_max_tokens(start, backend):
    refusal = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    backend.script = lambda body: error(400, refusal) if "max_tokens" in body else chat(body, SURE)

    async def complete():
        async with Guard(Settings(upstream=backend.url)) as guard:
            return await deliver(guard.pipeline(Prompt.of("Who?"), max_tokens=9))

    assert asyncio.run(complete()).answer.text == SURE and backend.bodies[-1]["max_completion_tokens"] == 9
    assert start().post(CHAT, json=request_body(max_tokens=9)).status_code == 400


def test_a_context_of_too_many_passages_is_refused(proxy):
    reply = proxy.post(CHAT, json=request_body(comeagain={"context": ["a"] * (MAX_PASSAGES + 1)}))
    assert reply.status_code == 400 and str(MAX_PASSAGES) in reply.text


def test_a_crowd_of_streams_is_paced_and_each_arrives_whole(start, backend, monkeypatch):
    monkeypatch.setattr(relay, "UNPACED", 0)
    ticks, tick, crowded = [], Pacer._tick, Event()
    monkeypatch.setattr(Pacer, "_tick", lambda pacer: ticks.append(tick(pacer)))

    def script(body):
        first, *rest = chat(body, GUESS)
        return [first, crowded, *rest]

    proxy, backend.script = start(), script
    with ThreadPoolExecutor(CROWD + 8) as pool:
        streams = [pool.submit(ask, proxy, stream=True) for _ in range(CROWD + 8)]
        wait_until(lambda: ticks)
        crowded.set()
    assert {(each.result().text, each.result().verdict["flagged"]) for each in streams} == {
        (plain(GUESS), True)
    }
