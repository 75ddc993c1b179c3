"""warn and block, and what a client may and may not change."""

import json
from importlib.util import find_spec
from threading import Event

import pytest

from comeagain.engine.policy import NOTICE, REPLACEMENT
from support.backend import CUT, MODEL, answering, chat, chunk, entries, frame, plain, response
from support.exchanges import GUESS, PATHS, SURE, ask, every_api, request_body, whole_and_streamed
from support.proxy import payloads

pytestmark = pytest.mark.usefixtures("lone_worker")

CHAT = PATHS["chat"]
SURE_THEN_GUESS = f"{SURE} It was founded by *Zorblat* *Quenya* in *1234*. It lies on the Seine."
ALL_THE_DETAIL = {
    "messages": {"logprobs": True, "top_logprobs": 5, "return_token_ids": True},
    "chat": {"logprobs": True, "top_logprobs": 5, "return_token_ids": True},
    "responses": {"include": ["message.output_text.logprobs"], "top_logprobs": 5},
    "completions": {"logprobs": 5},
}


@every_api
@whole_and_streamed
def test_warn_appends_a_notice_to_flagged_answers_alone(proxy, backend, api, stream):
    for text, expected in ((GUESS, plain(GUESS) + NOTICE), (SURE, SURE)):
        backend.script = answering(text)
        assert ask(proxy, api, stream, comeagain={"action": "warn"}).text == expected


@pytest.mark.parametrize("options", [{}, {"response_format": {"type": "json_object"}}])
@whole_and_streamed
def test_warn_leaves_json_valid(proxy, backend, stream, options):
    backend.script = answering('{"capital": "*Zorblat* *Quenya*"}')
    received = ask(proxy, stream=stream, comeagain={"action": "warn"}, **options)
    assert received.verdict["flagged"] is True
    assert json.loads(received.text) == {"capital": "Zorblat Quenya"}


@every_api
@whole_and_streamed
def test_what_block_withholds_appears_nowhere(blocking, backend, api, stream):
    backend.script = answering(GUESS, **({} if api == "completions" else {"reasoning": "Zorblat perhaps"}))
    received = ask(blocking, api, stream, **ALL_THE_DETAIL[api])
    assert (received.text, received.blocked, received.verdict["released"]) == (REPLACEMENT, True, 0)
    looked_up = blocking.get(f"/v1/hallucination/{received.id}")
    assert looked_up.status_code == 200
    assert "Zorblat" not in received.raw + looked_up.text and "token_ids" not in received.raw


@every_api
@whole_and_streamed
def test_block_passes_a_clear_answer_whole(blocking, backend, api, stream):
    backend.script = answering(f"{SURE} It lies on the Seine.\n\nIt is in Europe.")
    received = ask(blocking, api, stream)
    assert (received.text, received.blocked) == (f"{SURE} It lies on the Seine.\n\nIt is in Europe.", False)


@every_api
def test_a_blocked_stream_keeps_its_clear_sentences(blocking, backend, api):
    backend.script = answering(SURE_THEN_GUESS)
    received = ask(blocking, api, stream=True, **ALL_THE_DETAIL[api])
    assert (received.text, received.verdict["released"]) == (f"{SURE}\n\n{REPLACEMENT}", len(SURE))
    assert not any(word in received.raw for word in ("founded", "Zorblat", "Seine"))


def test_the_sdks_stream_helpers_accept_a_blocked_stream(blocking, backend):
    backend.script = answering(SURE_THEN_GUESS)
    with blocking.sdk.responses.stream(model=MODEL, input="Tell me about Paris.") as stream:
        events = list(stream)
    assert events[-1].response.output_text == f"{SURE}\n\n{REPLACEMENT}"
    chunks = list(blocking.sdk.chat.completions.create(**request_body(stream=True)))
    assert chunks[-1].choices[0].finish_reason == "content_filter"


def test_a_clear_sentence_is_released_while_the_rest_is_written_with_keep_alives(blocking, backend):
    more = Event()
    backend.script = lambda body: [*(frames := chat(body, SURE_THEN_GUESS))[:10], more, *frames[10:]]
    with blocking.stream("POST", CHAT, json=request_body(stream=True)) as reply:
        lines = reply.iter_lines()
        assert any("Paris" in line for line in lines)
        assert any(line.startswith(":") for line in lines)
        more.set()
        assert any("content_filter" in line for line in lines)


@pytest.mark.skipif(not find_spec("torch"), reason="The checker needs torch.")
def test_a_sentence_that_evidence_flags_stops_the_generation_unless_usage_is_wanted(start, backend, models):
    blocking = start(action="block", model_service=models)
    refuted = {"stream": True, "comeagain": {"context": "The capital of France is Lyon."}}
    backend.script = lambda body: [*chat(body, SURE_THEN_GUESS)[:-2], Event()]
    assert ask(blocking, **refuted).blocked
    assert backend.client_left.wait(30)
    backend.script = answering(SURE_THEN_GUESS)
    assert payloads(ask(blocking, **refuted, stream_options={"include_usage": True}).raw)[-1]["usage"]


@pytest.mark.parametrize(
    ("settings", "script"),
    [
        ({"hold": "whole"}, answering(SURE_THEN_GUESS)),
        ({}, answering(f'{{"about": "{SURE_THEN_GUESS}"}}')),
        ({}, answering(f'[\n"{SURE_THEN_GUESS}"]')),
        ({}, answering(f"<think>{SURE_THEN_GUESS}")),
        ({}, answering(SURE_THEN_GUESS, reasoning="Paris first.")),
        ({}, answering(f"<think>Paris first. Then more.</think>{SURE_THEN_GUESS}")),
    ],
    ids=["configured", "json", "json list", "unclosed thinking", "reasoning", "inline reasoning"],
)
def test_some_streams_are_held_whole(start, backend, settings, script):
    backend.script = script
    received = ask(start(action="block", **settings), stream=True)
    assert received.text == REPLACEMENT and "Paris" not in received.raw


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_an_operator_can_let_reasoning_stream(start, backend, api):
    backend.script = answering(GUESS, reasoning="Let me see")
    received = ask(start(action="block", stream_reasoning=True), api, stream=True)
    assert "Let me see" in received.raw and "Zorblat" not in received.raw


def test_tokens_that_run_ahead_of_their_text_are_not_released(blocking, backend):
    listed = entries(f"{SURE} *Zorblat* *Quenya* founded it in *1234*.")
    texts = ["", *(entry["token"] for entry in listed)]
    chunks = [chunk({"content": text}, [entry]) for text, entry in zip(texts, listed, strict=False)]
    backend.script = lambda body: [*map(frame, chunks), frame(chunk({"content": "."}, finish="stop"))]
    received = ask(blocking, stream=True, logprobs=True)
    assert received.blocked and "Zorblat" not in received.raw


def test_only_the_flagged_choice_is_blocked(blocking, backend):
    backend.script = lambda body: chat(body, GUESS, SURE)
    choices = blocking.post(CHAT, json=request_body(n=2)).json()["choices"]
    assert [choice["message"]["content"] for choice in choices] == [REPLACEMENT, SURE]
    assert ask(blocking, stream=True, n=2).text == REPLACEMENT + SURE


def test_a_cut_stream_releases_nothing_unchecked(blocking, backend):
    backend.script = lambda body: [*chat(body, GUESS)[:-2], CUT]
    text = blocking.post(CHAT, json=request_body(stream=True)).text
    assert "Zorblat" not in text and "error" in payloads(text)[-1]


@whole_and_streamed
def test_block_withholds_what_it_could_not_check_unless_the_operator_opts_out(
    blocking, start, backend, stream
):
    backend.script = lambda body: chat(body | {"logprobs": False}, f"{SURE} It lies on the Seine.")
    received = ask(blocking, stream=stream)
    assert received.text == REPLACEMENT
    assert received.verdict["unchecked"] == [{"stage": "score", "reason": "no_logprobs"}]
    assert not ask(start(action="block", fail_closed=False), stream=stream).blocked
    backend.script = answering("", tool_calls=[{"id": "1", "index": 0}])
    assert not ask(blocking, stream=stream).blocked


@pytest.mark.parametrize(
    "options", [{"action": "warn"}, {"threshold": 0.99}, {"treshold": 0.1}, {"threshold": -1}, 3]
)
def test_a_client_cannot_loosen_the_policy(blocking, backend, options):
    reply = blocking.post(CHAT, json=request_body(comeagain=options))
    assert (reply.status_code, reply.json()["error"]["param"], backend.bodies) == (400, "comeagain", [])


def test_a_client_can_tighten_the_policy_and_loosen_it_where_allowed(proxy, start, backend):
    assert ask(proxy, comeagain={"action": "block", "threshold": 0}).blocked
    backend.script = answering(GUESS)
    assert not ask(start(action="block", allow_loosening=True), comeagain={"action": "flag"}).blocked


def test_an_operator_can_lock_options(start):
    reply = start(locked=["context"]).post(CHAT, json=request_body(comeagain={"context": "Paris."}))
    assert "comeagain.context" in reply.json()["error"]["message"]


def test_block_on_a_model_that_the_detector_does_not_know_needs_a_threshold(start):
    own = {"threshold": None, "detector": "four-feature"}
    asked = start(**own).post(CHAT, json=request_body(stream=True, comeagain={"action": "block"}))
    imposed = start(**own, action="block").post(CHAT, json=request_body())
    assert asked.json()["error"]["code"] == imposed.json()["error"]["code"] == "threshold_needed"
    assert start(threshold=None, action="block").post(CHAT, json=request_body()).status_code == 200


@whole_and_streamed
def test_hiding_the_reasoning_does_not_dodge_the_check(blocking, backend, stream):
    def as_vllm_does(text):
        return lambda body: chat(
            body | {"logprobs": body["include_reasoning"]}, text, reasoning="Private thought"
        )

    backend.script = as_vllm_does(GUESS)
    assert ask(blocking, stream=stream, include_reasoning=False, logprobs=False).blocked
    backend.script = as_vllm_does(SURE)
    assert "Private" not in ask(blocking, stream=stream, include_reasoning=False, logprobs=True).raw


@pytest.mark.parametrize(
    ("api", "option"),
    [
        ("chat", {"return_tokens_as_token_ids": True}),
        ("chat", {"echo": True}),
        ("completions", {"use_beam_search": True}),
        ("responses", {"background": True}),
        ("responses", {"include_reasoning": False}),
    ],
)
def test_options_that_would_prevent_the_check_are_refused(blocking, backend, api, option):
    reply = blocking.post(PATHS[api], json=request_body(api, **option))
    assert (reply.status_code, [reply.json()["error"]["param"]]) == (400, list(option))


@whole_and_streamed
def test_a_model_keeps_its_policy_under_an_alias(start, backend, stream):
    proxy, backend.script = (
        start(models={MODEL: {"action": "block"}, "other": {"action": "warn"}}),
        answering(GUESS),
    )
    assert ask(proxy, stream=stream).blocked
    assert ask(proxy, stream=stream, model="alias").blocked
    assert ask(proxy, stream=stream, model="other").blocked


def test_a_stored_response_does_not_get_round_a_block(blocking, backend):
    passed = ask(blocking, "responses").id
    backend.script = answering(GUESS)
    blocked = ask(blocking, "responses").id
    backend.script = lambda body: response({}, SURE)
    assert blocking.get(f"/v1/responses/{passed}").json()["hallucination"]["flagged"] is False
    for response_id in (blocked, "resp_unknown"):
        assert blocking.get(f"/v1/responses/{response_id}").status_code == 403
        assert blocking.post(f"/v1/responses/{response_id}/cancel").status_code == 403
        chained = request_body("responses", previous_response_id=response_id)
        assert blocking.post(PATHS["responses"], json=chained).status_code == 403
        assert blocking.delete(f"/v1/responses/{response_id}").status_code == 200


def test_only_its_own_key_reaches_a_stored_response(start, backend):
    proxy, ann, bob = (
        start(api_keys=["ann", "bob"]),
        *({"authorization": f"Bearer {k}"} for k in ("ann", "bob")),
    )
    path = f"/v1/responses/{ask(proxy, 'responses', headers=ann).id}"
    backend.script = lambda body: response({}, SURE)
    assert [proxy.delete(path, headers=key).status_code for key in (bob, ann)] == [404, 200]


def test_a_background_response_is_never_reported_as_checked(proxy, backend):
    backend.script = lambda body: response({}, "") | {"status": "queued", "output": []}
    assert ask(proxy, "responses", background=True).verdict["reason"] == "no_logprobs"
    assert "include" not in backend.bodies[0]
    warned = request_body("responses", background=True, comeagain={"action": "warn"})
    assert proxy.post(PATHS["responses"], json=warned).status_code == 400


def test_sentences_wait_for_logprobs_that_come_at_the_end(blocking, backend):
    texts = [frame(chunk({"content": entry["token"]})) for entry in entries(SURE_THEN_GUESS)]
    backend.script = lambda body: [*texts, frame(chunk({}, entries(SURE_THEN_GUESS), "stop"))]
    received = ask(blocking, stream=True)
    assert received.text.removeprefix(f"{SURE}\n\n") == REPLACEMENT and "Zorblat" not in received.raw


def test_a_blocked_stream_still_names_the_speaker_and_gives_the_usage(blocking, backend):
    first = chunk({"role": "assistant", "content": plain(GUESS)}, entries(GUESS))
    last = chunk({}) | {"usage": {"total_tokens": 9}}
    backend.script = lambda body: [*map(frame, (first, chunk({}, finish="stop"), last)), frame("[DONE]")]
    blocked, usage = payloads(ask(blocking, stream=True, stream_options={"include_usage": True}).raw)
    assert (blocked["choices"][0]["delta"]["role"], usage["usage"]) == ("assistant", last["usage"])
