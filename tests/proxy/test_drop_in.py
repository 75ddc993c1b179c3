"""A response is the backend's own plus the verdict, and a request keeps its meaning."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from aiohttp import web

import comeagain.proxy
from comeagain.engine.policy import NOTICE
from support.backend import WIRE, answering, chat, chunk, entries, error, frame, recording
from support.exchanges import GUESS, PATHS, QUESTION, SURE, ask, every_api, request_body, whole_and_streamed
from support.proxy import payloads, wait_until

CHAT = PATHS["chat"]
GUARDED = sorted(path.stem for path in WIRE.glob("*.json") if recording(path.stem)["path"] in PATHS.values())


def replaying(exchange):
    headers = {"content-type": exchange["content_type"]}
    return lambda body: web.Response(
        status=exchange["status"], body=exchange["body"].encode(), headers=headers
    )


def parsed(text):
    return payloads(text) if text.startswith(("data:", "event:")) else [json.loads(text)]


def without(key, value):
    """A delta that has the verdict also has the response's id, for clients that show nothing else."""
    if isinstance(value, dict):
        added = {key, "id"} if key in value and not value.keys() & {"choices", "output"} else {key}
        return {name: without(key, each) for name, each in value.items() if name not in added}
    return [without(key, each) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize("name", GUARDED)
def test_a_response_is_the_backends_own_plus_the_verdict(checking, backend, name):
    exchange = recording(name)
    backend.script = replaying(exchange)
    reply = checking.post(exchange["path"], json=exchange["request"])
    assert reply.status_code == exchange["status"]
    assert without("hallucination", parsed(reply.text)) == parsed(exchange["body"])
    assert ("hallucination" in reply.text) == (exchange["status"] == 200)
    assert reply.text.count("[DONE]") == exchange["body"].count("[DONE]")


@pytest.mark.parametrize(
    "name", [name for name in GUARDED if f"{name}.stream" in GUARDED and "n2" not in name]
)
def test_a_stream_gets_the_verdict_of_the_whole_response(checking, backend, name):
    verdicts = []
    for exchange in (recording(name), recording(f"{name}.stream")):
        backend.script = replaying(exchange)
        events = [
            event.get("response", event)
            for event in parsed(checking.post(exchange["path"], json=exchange["request"]).text)
        ]
        verdicts += [event["hallucination"] for event in events if "hallucination" in event]
    whole, streamed = verdicts
    assert streamed == whole
    assert (
        comeagain.proxy.score(recording(name)["request"], json.loads(recording(name)["body"]), threshold=0.5)
        == whole
    )


@every_api
@whole_and_streamed
def test_logprobs_are_asked_for_and_stripped(proxy, backend, api, stream):
    backend.script = answering(GUESS)
    received = ask(proxy, api, stream)
    assert received.verdict["flagged"] is True
    assert '"logprob"' not in received.raw and "token_logprobs" not in received.raw
    assert "Zorblat" in "".join(
        received.text[span["start"] : span["end"]] for span in received.verdict["spans"]
    )


@pytest.mark.parametrize("name", ["chat-long", "chat-multibyte", "chat-sampled-n2", "chat-tool-call"])
def test_a_client_that_wants_no_logprobs_gets_the_same_verdict_and_text(checking, backend, name):
    exchange = recording(name)
    backend.script, request = replaying(exchange), exchange["request"]
    replies = [checking.post(CHAT, json=request | {"logprobs": wanted}).json() for wanted in (True, False)]
    assert without("logprobs", replies[0]) == without("logprobs", replies[1])
    assert {choice["logprobs"] for choice in replies[1]["choices"]} == {None}


@pytest.mark.parametrize("wanted", [0, 1, 5])
def test_a_client_gets_as_many_alternatives_as_it_asked_for(proxy, backend, wanted):
    reply = proxy.post(CHAT, json=request_body(logprobs=True, top_logprobs=wanted)).json()
    assert {len(entry["top_logprobs"]) for entry in reply["choices"][0]["logprobs"]["content"]} == {wanted}
    assert backend.bodies[0]["top_logprobs"] >= max(2, wanted)


def test_legacy_alternatives_are_cut_to_the_best_and_the_sampled(proxy, backend):
    backend.script = answering(" *Lyon*")
    reply = proxy.post(PATHS["completions"], json=request_body("completions", logprobs=1)).json()
    assert reply["choices"][0]["logprobs"]["top_logprobs"] == [{" Lyon": -4.5, " Oslo": -4.2}]


def test_tools_images_and_unknown_fields_reach_the_backend(proxy, backend):
    content = [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "text", "text": QUESTION},
    ]
    body = request_body(tools=[{"type": "function", "function": {"name": "f"}}], novel={"a": [1.5, None]})
    body["messages"] = [{"role": "user", "content": content, "name": "ann"}]
    proxy.post(CHAT, json=body | {"comeagain": {"action": "warn"}})
    assert without("top_logprobs", without("logprobs", backend.bodies[0])) == body


def test_json_that_fast_parsers_refuse_keeps_its_meaning_both_ways(proxy, backend):
    odd = {"cut": "\ud83d", "big": 2**80, "low": float("-inf"), "huge": 1e308}
    backend.script = lambda body: chat(body, SURE) | odd
    reply = proxy.post(CHAT, content=json.dumps(request_body(question="Who is \ud83d?", **odd)))
    assert odd.items() <= backend.bodies[0].items()
    assert odd.items() <= json.loads(reply.content).items()


@whole_and_streamed
def test_half_an_emoji_in_the_answer_is_scored(proxy, backend, stream):
    backend.script = answering("It is *Zorblat\ud83d*.")
    assert ask(proxy, stream=stream).verdict["flagged"] is True


@whole_and_streamed
def test_the_backends_errors_and_headers_pass(proxy, backend, stream):
    headers = {"retry-after": "7", "x-should-retry": "false", "x-request-id": "theirs"}
    backend.script = lambda body: error(429, "Slow down", headers)
    reply = proxy.post(CHAT, json=request_body(stream=stream))
    assert (reply.status_code, reply.json()["error"]["message"]) == (429, "Slow down")
    assert headers.items() <= dict(reply.headers).items()
    assert len(backend.bodies) == 1


def test_a_whole_response_has_the_verdict_in_headers_and_a_fresh_length(proxy, backend):
    reply = proxy.post(CHAT, json=request_body())
    assert reply.headers["x-hallucination-flagged"] == "false"
    assert float(reply.headers["x-hallucination-score"]) == reply.json()["hallucination"]["score"]
    assert int(reply.headers["content-length"]) == len(reply.content)


@whole_and_streamed
def test_each_choice_has_a_verdict_and_the_top_level_the_riskiest(proxy, backend, stream):
    backend.script = lambda body: chat(body, GUESS, SURE)
    events = parsed(proxy.post(CHAT, json=request_body(stream=stream, n=2)).text)
    own = [
        choice["hallucination"]
        for event in events
        for choice in event["choices"]
        if "hallucination" in choice
    ]
    assert [verdict["flagged"] for verdict in own] == [True, False]
    assert events[-1]["hallucination"] == own[0]


@whole_and_streamed
def test_reasoning_is_forwarded_and_not_scored_as_the_answer(proxy, backend, stream):
    backend.script = answering(SURE, reasoning="*Hmm* *maybe* *think*")
    received = ask(proxy, stream=stream)
    assert "Hmm maybe think" in received.raw
    assert received.verdict["features"]["mtp"] > 0.99


def test_spans_count_in_the_text_after_inline_reasoning_or_an_echoed_prompt(proxy, backend):
    backend.script = answering(f"<think>*Hmm*</think>{GUESS}")
    thinking = ask(proxy)
    backend.script = answering(f" {GUESS}")
    for received in (thinking, ask(proxy, "completions", echo=True)):
        assert [received.text[s["start"] : s["end"]] for s in received.verdict["spans"]] == ["Zorblat Quenya"]


def test_comments_long_lines_and_the_usage_chunk_pass_in_order(proxy, backend):
    long = chunk({"content": ""}) | {"padding": "x" * 300_000}
    backend.script = lambda body: [b": ping\r\n\r\n", frame(long), *chat(body, SURE)]
    text = proxy.post(CHAT, json=request_body(stream=True, stream_options={"include_usage": True})).text
    assert text.startswith(": ping\n\n")
    assert payloads(text)[0] == long
    assert payloads(text)[-1]["choices"] == [] and text.endswith("data: [DONE]\n\n")


def test_flag_passes_each_chunk_on_before_the_next_exists(proxy, backend):
    more = Event()
    backend.script = lambda body: [*chat(body, SURE)[:2], more, *chat(body, SURE)[2:]]
    with proxy.stream("POST", CHAT, json=request_body(stream=True)) as reply:
        lines = reply.iter_lines()
        assert any('"The"' in line for line in lines)
        more.set()
        assert any("hallucination" in line for line in lines)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"logprob": -9999.0}, "bad_logprobs"),
        ({"logprob": float("-inf")}, "bad_logprobs"),
        ({"top_logprobs": None, "bytes": None}, None),
        ({"logprob": 0.0, "top_logprobs": []}, "bad_logprobs"),
        ({"logprob": 17.5}, "bad_logprobs"),
        ({"logprob": "high"}, "bad_logprobs"),
        ({"token": "token_id:7"}, "bad_logprobs"),
    ],
)
def test_odd_entries_give_a_finite_score_or_a_reason(proxy, backend, change, reason):
    text = "Paris is in France and has stood on the Seine since about 250 BC. " * 5

    def script(body):
        reply = chat(body, text)
        reply["choices"][0]["logprobs"]["content"] = [entry | change for entry in entries(text)]
        return reply

    backend.script = script
    verdict = ask(proxy).verdict
    assert verdict["reason"] == reason
    assert verdict["score"] is None if reason else 0 <= verdict["score"] <= 1


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({}, "empty"),
        ({"refusal": "No."}, "refusal"),
        ({"tool_calls": [{"id": "1", "index": 0}]}, "tool_call"),
    ],
)
@whole_and_streamed
def test_what_has_nothing_to_check_is_unscored_and_never_safe(proxy, backend, stream, message, reason):
    backend.script = answering("", **message)
    verdict = ask(proxy, stream=stream).verdict
    assert (verdict["flagged"], verdict["score"], verdict["reason"]) == (None, None, reason)


def test_our_verdicts_and_notices_are_taken_out_of_the_history(proxy, backend):
    earlier = {"role": "assistant", "content": f"Lyon.{NOTICE}", "hallucination": {"flagged": True}}
    proxy.post(CHAT, json={"messages": [earlier, {"role": "user", "content": "Sure?"}]})
    assert backend.bodies[0]["messages"][0] == {"role": "assistant", "content": "Lyon."}


def test_no_hidden_pool_limits_requests_at_once(proxy, backend):
    go = Event()
    backend.script = lambda body: [go, *chat(body, SURE)]
    clients = [type(proxy)(proxy.url) for _ in range(130)]
    with ThreadPoolExecutor(len(clients)) as pool:
        answers = [pool.submit(ask, client, stream=True) for client in clients]
        try:
            wait_until(lambda: len(backend.bodies) == len(clients))
        finally:
            go.set()
    for client in clients:
        client.close()
    assert {answer.result().text for answer in answers} == {SURE}


def rejecting_logprobs(body):
    refused = body.get("logprobs") and body.get("tools")
    return error(400, "logprobs is not supported with tools") if refused else chat(body, SURE)


@whole_and_streamed
def test_a_rejection_of_logprobs_is_answered_unscored_and_remembered(start, backend, stream):
    proxy, backend.script = start(), rejecting_logprobs
    for calls in (2, 3):
        received = ask(proxy, stream=stream, tools=[{"type": "function"}])
        assert (received.text, received.verdict["reason"], len(backend.bodies)) == (
            SURE,
            "no_logprobs",
            calls,
        )
    assert ask(proxy, stream=stream).verdict["flagged"] is False


def test_one_client_cannot_switch_scoring_off_for_another(start, backend):
    def script(body):
        provoked = body.get("logprobs") and "poison" in body["messages"][0]["content"]
        return error(400, "No logprobs for you") if provoked else chat(body, SURE)

    proxy, backend.script = start(), script
    assert (
        ask(proxy, question="poison", headers={"authorization": "Bearer a"}).verdict["reason"]
        == "no_logprobs"
    )
    assert ask(proxy, headers={"authorization": "Bearer b"}).verdict["flagged"] is False


def test_an_omission_of_logprobs_is_not_remembered(start, backend):
    proxy, backend.script = start(), lambda body: chat({}, SURE)
    assert [ask(proxy).verdict["reason"] for _ in range(2)] == ["no_logprobs"] * 2
    assert all(body["logprobs"] for body in backend.bodies)
