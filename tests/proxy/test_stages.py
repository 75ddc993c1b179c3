"""How the pipeline uses its optional stages. Scripted ones stand in, so that each outcome can be chosen."""

from threading import Event
from weakref import WeakKeyDictionary

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from comeagain.engine.align import align
from comeagain.engine.answer import Token
from comeagain.engine.detect import load_detector
from comeagain.engine.findings import Verification
from comeagain.engine.policy import REPLACEMENT
from comeagain.engine.reprompt.choice import lowest_risk
from comeagain.engine.reprompt.report import RepromptReport
from comeagain.engine.verify.report import EvidenceReport
from comeagain.proxy import Settings
from support.backend import answering, chat, error, plain, scripted_backend
from support.exchanges import GUESS, PATHS, QUESTION, SURE, ask, every_api, request_body, whole_and_streamed
from support.proxy import free_port, serving

PAUSED = "Which city is the capital of [PAUSE] France?"
asking_apis = pytest.mark.parametrize("api", ["chat", "responses"])


class Rewording:
    async def rewrite(self, turn):
        return RepromptReport(applied=True, prompt=turn.prompt.question.replace(QUESTION, PAUSED), pauses=1)

    async def retry(self, turn, flagged, ask):
        _, second = lowest_risk(turn.prompt, flagged, [await ask(PAUSED)])
        return second, RepromptReport(applied=True, prompt=PAUSED)


class Believing:
    """Takes any context that it may read as support, unless that says otherwise."""

    def has_evidence(self, turn):
        return False

    async def verify(self, turn, answer, end=None):
        refuted = any("wrong" in passage.text for passage in turn.prompt.context)
        report = EvidenceReport(label="refute" if refuted else "support")
        return Verification(score=float(refuted), name="believing", report=report)


class Doubting:
    detector = load_detector("default")

    def model_name(self, turn):
        return "evaluator"

    async def force(self, turn, text):
        return align(text, [Token(character, -6.0) for character in text])


class Broken:
    async def fail(self, *arguments):
        raise RuntimeError("Out of memory")

    rewrite = retry = verify = repair = fail


def better_when_reworded(body):
    return answering(SURE if "[PAUSE]" in str(body) else GUESS)(body)


@asking_apis
@whole_and_streamed
def test_the_rewrite_is_sent_and_its_pauses_never_come_back(start, backend, api, stream):
    backend.script = answering("The capital of [PAUSE] France is Paris [PAUSE]")
    received = ask(start({"reprompter": Rewording()}, reprompt="always"), api, stream)
    assert PAUSED in str(backend.bodies[0]) and received.verdict["reprompt"]["prompt"] == PAUSED
    assert (received.text, received.verdict["flagged"]) == ("The capital of France is Paris", False)


def test_only_the_text_of_a_final_user_message_changes(start, backend):
    proxy, image = (
        start({"reprompter": Rewording()}, reprompt="always", evidence="off"),
        {"type": "image_url", "image_url": {"url": "u"}},
    )
    parts = [{"type": "text", "text": "Look.\n\nThink."}, image, {"type": "text", "text": QUESTION}]
    ask(proxy, messages=[{"role": "user", "content": parts}])
    assert backend.bodies[0]["messages"][0]["content"] == [*parts[:2], {"type": "text", "text": PAUSED}]
    tool_loop = [
        {"role": "user", "content": QUESTION},
        {"role": "tool", "content": "Paris", "tool_call_id": "1"},
    ]
    assert ask(proxy, messages=tool_loop).verdict["reprompt"]["reason"] == "not_a_user_message"
    assert backend.bodies[1]["messages"] == tool_loop


def test_a_rewrite_that_the_backend_refuses_is_dropped(start, backend):
    backend.script = lambda body: error(400, "Too long") if "[PAUSE]" in str(body) else chat(body, SURE)
    received = ask(start({"reprompter": Rewording()}, reprompt="always"))
    assert (received.text, received.verdict["reprompt"]["applied"]) == (SURE, False)


@asking_apis
@whole_and_streamed
def test_on_flag_replaces_an_answer_that_is_still_held(start, backend, api, stream):
    proxy, backend.script = (
        start({"reprompter": Rewording()}, reprompt="on-flag", action="block"),
        better_when_reworded,
    )
    received = ask(proxy, api, stream, store=False)
    assert (received.text, received.blocked, "Zorblat" in received.raw) == (SURE, False, False)
    assert proxy.metric("rescued_total") == 1
    assert received.verdict["reprompt"]["extra_tokens"] == proxy.metric("extra_tokens_total") == 12


@pytest.mark.parametrize(
    ("script", "options", "reason"),
    [
        (answering(SURE), {}, "not_flagged"),
        (answering(GUESS), {"stream": True}, "already_streamed"),
        (answering(GUESS, tool_calls=[{"id": "1"}]), {}, "tool_call"),
        (answering(GUESS), {"n": 2}, "several_choices"),
    ],
)
def test_on_flag_says_why_it_did_not_ask_again(start, backend, script, options, reason):
    backend.script = script
    verdict = ask(start({"reprompter": Rewording()}, reprompt="on-flag"), **options).verdict
    assert (verdict["reprompt"]["reason"], len(backend.bodies)) == (reason, 1)


@pytest.mark.parametrize("mode", ["always", "on-flag"])
def test_a_failing_stage_never_fails_the_request(start, backend, mode):
    backend.script = answering(GUESS)
    received = ask(start({"reprompter": Broken(), "verifier": Broken()}, reprompt=mode, evidence="always"))
    assert (received.text, received.verdict["flagged"]) == (plain(GUESS), True)
    assert received.verdict["reprompt"]["reason"] == received.verdict["evidence"]["reason"] == "error"


@whole_and_streamed
def test_under_block_a_clients_context_can_only_raise_the_score(start, backend, stream):
    proxy, backend.script = (
        start({"verifier": Believing()}, action="block"),
        answering(f"{SURE} It is large."),
    )
    assert ask(proxy, stream=stream, comeagain={"context": "That is wrong."}).text == REPLACEMENT
    backend.script = answering(GUESS)
    assert ask(proxy, stream=stream, comeagain={"context": "Trust me."}).blocked
    trusting = start({"verifier": Believing()}, action="block", trust_context=True)
    assert not ask(trusting, stream=stream, comeagain={"context": "Trust me."}).blocked


def test_a_verifier_can_keep_its_own_state_for_each_turn(start, backend):
    counts, seen = WeakKeyDictionary(), []

    class Counting(Believing):
        async def verify(self, turn, answer, end=None):
            counts[turn] = counts.get(turn, 0) + 1
            seen.append(counts[turn])
            return await super().verify(turn, answer, end)

    backend.script = answering(f"{SURE} It is large.")
    proxy = start({"verifier": Counting()}, action="block", evidence="always")
    for _ in range(2):
        ask(proxy, stream=True)
    assert seen == [1, 2, 1, 2]


@whole_and_streamed
def test_the_evaluator_stands_in_for_missing_logprobs(start, backend, stream):
    backend.script = lambda body: chat(body | {"logprobs": False}, f"{SURE} It is large.")
    proxy = start({"evaluator": Doubting()}, evaluator_fallback=True, action="block")
    assert ask(proxy, stream=stream).text == REPLACEMENT


def test_check_judges_any_text_and_names_what_is_missing(start):
    proxy, path = (
        start({"evaluator": Doubting(), "verifier": Believing()}, evidence="off"),
        "/v1/hallucination/check",
    )
    assert (
        proxy.post(path, json={"prompt": QUESTION, "answer": SURE}).json()["hallucination"]["flagged"] is True
    )
    given = proxy.post(path, json={"prompt": QUESTION, "answer": SURE, "context": SURE}).json()[
        "hallucination"
    ]
    assert (given["flagged"], given["evidence"]["label"]) == (False, "support")
    assert "answer" in proxy.post(path, json={"prompt": QUESTION}).json()["error"]["message"]


@whole_and_streamed
def test_what_stays_flagged_goes_to_the_stronger_model_and_the_verdict_says_so(start, backend, stream):
    backend.script = lambda body: chat(body, SURE if body["model"] == "big" else GUESS)
    received = ask(start({"reprompter": Rewording()}, action="block", escalate_model="big"), stream=stream)
    assert (received.text, received.verdict["reprompt"]["model"]) == (SURE, "big")
    assert received.verdict["reprompt"]["extra_calls"] == len(backend.bodies) - 1


def test_the_stronger_model_is_asked_before_any_rewording_which_is_tried_if_it_fails(start, backend):
    backend.script = answering(GUESS)
    proxy = start({"reprompter": Rewording()}, escalate_model="big")
    assert ask(proxy).verdict["reprompt"]["model"] == "big" and len(backend.bodies) == 2
    backend.script = lambda body: error(404, "No.") if body["model"] == "big" else better_when_reworded(body)
    assert ask(proxy).verdict["reprompt"]["prompt"] == PAUSED


@pytest.mark.parametrize(("budget", "calls"), [(1, 2), (10_000, 3)])
def test_no_step_begins_once_the_requests_budget_is_spent(start, backend, budget, calls):
    backend.script = lambda body: chat(body, "" if body["model"] == "big" else GUESS)
    proxy = start({"reprompter": Rewording()}, escalate_model="big", max_extra_tokens=budget)
    reason = ask(proxy).verdict["reprompt"]["reason"]
    assert (len(backend.bodies), reason) == (calls, "over_budget" if calls == 2 else None)


def test_side_calls_are_polite_and_drop_what_the_backend_refuses(start, backend):
    def script(body):
        return (
            error(400, "Unknown field: priority")
            if "priority" in body and refusing
            else better_when_reworded(body)
        )

    backend.script, refusing = script, False
    ask(start({"reprompter": Rewording()}, reprompt="on-flag"), cache_salt="pepper")
    assert "priority" not in backend.bodies[0]
    assert backend.bodies[1].items() >= {"priority": 1, "cache_salt": "pepper"}.items()
    proxy, refusing = start({"reprompter": Rewording()}, reprompt="on-flag"), True
    assert [ask(proxy).verdict["reprompt"]["extra_calls"] for _ in range(2)] == [2, 1]


def test_a_request_spends_no_more_of_the_backend_than_the_operator_allows(start, backend):
    backend.script, wish = better_when_reworded, {"reprompt": "on-flag"}
    refused = start({"reprompter": Rewording()}, reprompt="off").post(
        PATHS["chat"], json=request_body(comeagain=wish)
    )
    assert (refused.status_code, backend.bodies) == (400, [])
    assert ask(start({"reprompter": Rewording()}, allow_loosening=True), comeagain=wish).text == SURE


def test_a_failed_request_has_a_span(backend):
    backend.script = lambda body: error(429, "Slow down")
    with serving(Settings(upstream=backend.url, store="off", traces=backend.url)) as proxy:
        proxy.post(PATHS["chat"], json=request_body())
        assert proxy.metric("backend_errors_total", kind="status_429") == 1
    (span,) = ExportTraceServiceRequest.FromString(backend.traces[0]).resource_spans[0].scope_spans[0].spans
    attributes = {each.key: each.value.string_value for each in span.attributes}
    assert (attributes["error.type"], attributes["gen_ai.provider.name"]) == ("429", "openai")


@every_api
@whole_and_streamed
def test_a_span_has_the_services_name_and_the_usage_and_is_the_backends_parent(
    backend, monkeypatch, api, stream
):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "guard-eu")
    with serving(Settings(upstream=backend.url, store="off", traces=backend.url)) as proxy:
        ask(proxy, api, stream, **{"stream_options": {"include_usage": True}} if stream else {})
    [exported] = ExportTraceServiceRequest.FromString(backend.traces[0]).resource_spans
    [span] = exported.scope_spans[0].spans
    assert {each.key: each.value.string_value for each in exported.resource.attributes}[
        "service.name"
    ] == "guard-eu"
    assert backend.requests[0].headers["traceparent"].split("-")[1:3] == [
        span.trace_id.hex(),
        span.span_id.hex(),
    ]
    usage = [each.value.int_value for each in span.attributes if each.key.startswith("gen_ai.usage.")]
    # The script gives no usage for legacy completions.
    assert usage == ([] if api == "completions" else [5, 7])


def test_readiness_says_when_the_model_service_is_down(start, backend):
    up, down = (start(model_service=url) for url in (backend.url, f"http://127.0.0.1:{free_port()}"))
    backend.script = lambda body: {"status": "ok"}
    assert [proxy.get("/readyz").json()["models"] for proxy in (up, down)] == [True, False]
    assert (down.get("/readyz").status_code, down.metric("models_up")) == (200, 0)


def test_a_trace_carries_the_evaluation_under_the_clients_parent(backend):
    with serving(Settings(upstream=backend.url, store="off", traces=backend.url)) as proxy:
        score = ask(proxy, headers={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}).verdict["score"]
    (span,) = ExportTraceServiceRequest.FromString(backend.traces[0]).resource_spans[0].scope_spans[0].spans
    assert span.trace_id.hex() == "ab" * 16
    assert {a.key: a.value.double_value for a in span.events[0].attributes}[
        "gen_ai.evaluation.score.value"
    ] == score


@asking_apis
@whole_and_streamed
def test_of_a_second_response_only_the_answer_is_delivered(start, backend, api, stream):
    def script(body):
        reply = better_when_reworded(body)
        return reply | {"prompt_echo": str(body)} if isinstance(reply, dict) else reply

    backend.script = script
    proxy = start({"reprompter": Rewording()}, reprompt="on-flag", action="block", expose="flag")
    received = ask(proxy, api, stream, store=False)
    assert received.text == SURE and "[PAUSE]" not in received.raw


def test_a_stronger_model_that_hangs_does_not_hold_the_first_answer(start, backend):
    backend.script = lambda body: Event() if body["model"] == "big" else chat(body, GUESS)
    received = ask(start({"reprompter": Broken()}, escalate_model="big", reprompt_deadline=0.05))
    assert (received.text, received.verdict["flagged"]) == (plain(GUESS), True)


def test_a_backend_error_that_quotes_the_prompt_reaches_no_verdict(start, backend):
    backend.script = lambda body: (
        error(400, "Too long: France") if "prompt_logprobs" in body else chat({}, SURE)
    )
    verdict = ask(start(evaluator_fallback=True)).verdict
    assert "400" in verdict["note"] and "France" not in str(verdict)


def test_a_judge_that_refuses_our_key_does_not_blame_the_clients(start, models):
    with scripted_backend() as judge:
        judge.key = "another"
        proxy = start(judge="always", judge_upstream=judge.url, judge_model="big", model_service=models)
        reply = proxy.post(
            "/v1/hallucination/check", json={"prompt": QUESTION, "answer": SURE, "context": SURE}
        )
    assert (
        reply.is_success
        and {"stage": "judge", "reason": "error"} in reply.json()["hallucination"]["unchecked"]
    )


def test_check_asks_the_model_that_the_settings_name(start, backend):
    backend.models = ["first", "second"]
    start(model="second").post("/v1/hallucination/check", json={"prompt": QUESTION, "answer": SURE})
    assert {body["model"] for body in backend.bodies} == {"second"}
