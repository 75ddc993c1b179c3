"""Answers that the proxy did not fetch itself: LiteLLM's guardrail calls, and checks that are stored."""

from threading import Event

import pytest

from comeagain import Settings
from comeagain.engine.findings import Verification
from comeagain.engine.policy import NOTICE, REPLACEMENT
from comeagain.engine.prompt import Message
from comeagain.proxy.conversations import Conversations, SavedRequest
from support.backend import MODEL, answering, error, plain, scripted_backend
from support.exchanges import GUESS, QUESTION, SURE, ask, bearer, stored
from support.gateway import GUARDRAIL, forced, guardrail_calls, hand_over, or_forced, tool_call
from support.proxy import free_port, serving

CHECK = "/v1/hallucination/check"
KEYS = {
    "flag": {"key": "flag"},
    "warn": {"key": "warn", "action": "warn"},
    "block": {"key": "block", "action": "block"},
    "shadow": {"key": "shadow", "action": "block", "shadow": True},
    "unsampled": {"key": "unsampled", "sample": 1e-12},
    "ada": {"key": "ada", "role": "reviewer"},
}


@pytest.fixture(autouse=True)
def force_decoding(backend):
    backend.script = or_forced(answering(SURE))


@pytest.fixture(scope="module")
def keyed(shared_backend):
    given = {
        "store": ":memory:",
        "store_text": True,
        "access_log": False,
        "threshold": 0.5,
        "evidence": "off",
    }
    with serving(Settings(upstream=shared_backend.url, keys=KEYS, **given)) as proxy:
        yield proxy


def as_litellm(key):
    return {"x-api-key": key}


def verdict_of(proxy, reply, key=None):
    return stored(proxy, reply["id"], key and bearer(key)).json()["hallucination"]


def test_a_block_gives_litellm_the_replacement_and_only_a_reviewer_the_answer(keyed, backend):
    assert hand_over(keyed, SURE, headers=as_litellm("block"))["action"] == "NONE"
    sender = {"user_api_key_hash": "hash", "user_api_key_end_user_id": "bo", "user_api_key_alias": "shop"}
    reply = hand_over(keyed, GUESS, headers=as_litellm("block"), call_id="one", request_data=sender)
    assert (reply["action"], reply["blocked_reason"], reply["id"]) == ("BLOCKED", REPLACEMENT, "litellm-one")
    assert "Zorblat" not in str(reply) + stored(keyed, reply["id"], bearer("block")).text
    record = stored(keyed, reply["id"], bearer("ada")).json()
    assert (record["prompt"], record["answer"], record["model"]) == (QUESTION, plain(GUESS), MODEL)
    assert (record["user"], record["metadata"]) == ("bo", {"user_api_key_alias": "shop"})
    assert keyed.metric("actions_total", team="block", action="block") >= 1
    assert [message["content"] for message in backend.bodies[-1]["messages"]] == [QUESTION, plain(GUESS)]
    assert "block" not in str(backend.headers)


def test_each_choice_is_judged_and_only_a_flagged_one_gets_the_notice(keyed):
    reply = hand_over(keyed, SURE, GUESS, headers=as_litellm("warn"))
    assert (reply["action"], reply["texts"]) == ("GUARDRAIL_INTERVENED", [SURE, plain(GUESS) + NOTICE])
    assert hand_over(keyed, GUESS, SURE, headers=as_litellm("block"))["action"] == "BLOCKED"


@pytest.mark.parametrize(("key", "would"), [("flag", None), ("shadow", "block")])
def test_flag_and_shadow_reply_before_the_check_is_done(keyed, backend, key, would):
    go = Event()
    backend.script = lambda body: (go, forced(body))
    reply = hand_over(keyed, GUESS, headers=as_litellm(key))
    assert reply["action"] == "NONE"
    go.set()
    verdict = verdict_of(keyed, reply, key)
    assert (verdict["flagged"], verdict["would"]) == (True, would)
    assert keyed.metric("verdicts_total", team=key, outcome="flagged") >= 1


def test_an_answer_outside_the_sample_costs_no_check(keyed, backend):
    assert hand_over(keyed, GUESS, headers=as_litellm("unsampled")) == {"action": "NONE"}
    assert backend.bodies == []


@pytest.mark.parametrize("texts", [[], ["Let me look."]])
def test_a_tool_call_is_scored(keyed, texts):
    def action(city):
        calls = [tool_call(city)]
        reply = hand_over(
            keyed, *texts, tool_calls=calls, question="Rain in Oslo?", headers=as_litellm("block")
        )
        assert reply["hallucination"]["unchecked"] == []
        return reply["action"]

    assert (action("Oslo"), action("Zorblat Quenya")) == ("NONE", "BLOCKED")


def test_spans_count_past_inline_reasoning(keyed):
    text = f"<think>Hm.</think>{plain(GUESS)}"
    spans = hand_over(keyed, text, headers=as_litellm("warn"))["hallucination"]["spans"]
    assert "Zorblat" in "".join(text[span["start"] : span["end"]] for span in spans)


def test_an_answer_is_paired_only_with_the_request_of_its_own_key_and_sender(keyed, caplog):
    before, after = guardrail_calls(SURE)
    keyed.post(GUARDRAIL, json=before, headers=as_litellm("warn"))
    keyed.post(
        GUARDRAIL, json=before | {"request_data": {"user_api_key_hash": "x"}}, headers=as_litellm("block")
    )
    reply = keyed.post(GUARDRAIL, json=after, headers=as_litellm("block")).json()
    assert (reply["action"], reply["hallucination"]["flagged"]) == ("BLOCKED", None)
    assert "pre_call" in caplog.text
    assert (
        keyed.post(GUARDRAIL, json=after, headers=as_litellm("warn")).json()["hallucination"]["flagged"]
        is False
    )


def test_a_call_without_an_id_is_served_and_paired_with_no_other(keyed):
    calls = (body | {"litellm_call_id": None} for body in guardrail_calls(SURE))
    replies = [keyed.post(GUARDRAIL, json=body, headers=as_litellm("block")).json() for body in calls]
    assert [reply["action"] for reply in replies] == ["NONE", "BLOCKED"]


def test_a_call_id_that_comes_twice_gets_two_records_and_claims_no_stored_response(keyed):
    made = ask(keyed, "responses", headers=bearer("flag")).id
    first, second = (
        hand_over(keyed, text, headers=as_litellm("warn"), call_id=made) for text in (SURE, GUESS)
    )
    assert [verdict_of(keyed, each, "warn")["flagged"] for each in (first, second)] == [False, True]
    assert keyed.get(f"/v1/responses/{made}", headers=bearer("warn")).status_code == 404


@pytest.mark.parametrize("fault", ["refuses", "does not force-decode", "is down"])
def test_when_the_backend_fails_block_withholds_and_flag_passes(start, keyed, backend, fault):
    backend.script = (lambda body: error(500, "Broken")) if fault == "refuses" else answering(SURE)
    proxy = start(keys=KEYS, upstream=f"http://127.0.0.1:{free_port()}") if fault == "is down" else keyed
    for key, action in (("block", "BLOCKED"), ("flag", "NONE")):
        reply = hand_over(proxy, SURE, headers=as_litellm(key))
        verdict = verdict_of(proxy, reply, key)
        assert (reply["action"], verdict["flagged"], len(verdict["unchecked"])) == (action, None, 1)


def test_the_writer_reads_its_own_answer_if_it_is_served_and_its_table_holds(start, backend):
    backend.models = ["first", "org/second"]
    proxy = start(models={"org/second": {"action": "block"}})
    for named, reader, writer, action in [
        ("hosted_vllm/org/second", "org/second", "org/second", "BLOCKED"),
        ("gpt-4o", "first", "gpt-4o", "NONE"),
    ]:
        reply = hand_over(proxy, GUESS, model=named)
        record = stored(proxy, reply["id"]).json()
        assert (backend.bodies[-1]["model"], record["model"], reply["action"]) == (reader, writer, action)


def test_where_the_backend_checks_keys_it_checks_litellms_and_no_other_backend_sees_it(start, backend):
    backend.key = "vllm-key"
    with scripted_backend() as other:
        other.script = forced
        proxy = start(action="block", models={"large": {"upstream": other.url}})
        assert hand_over(proxy, SURE, headers=as_litellm("vllm-key"))["action"] == "NONE"
        assert hand_over(proxy, SURE, headers=as_litellm("vllm-key"), model="large")["action"] == "NONE"
        assert other.bodies and "vllm-key" not in str(other.headers)
    assert (
        proxy.post(GUARDRAIL, json=guardrail_calls(SURE)[1], headers=as_litellm("wrong")).status_code == 401
    )


def test_litellms_parameters_tighten_the_policy_and_bad_calls_are_told_why(keyed):
    assert (
        hand_over(keyed, GUESS, headers=as_litellm("flag"), options={"action": "block"})["action"]
        == "BLOCKED"
    )
    before, after = guardrail_calls(SURE)
    for key, body, status, cause in [
        ("wrong", before, 401, "key"),
        ("ada", before, 403, "reviewer"),
        ("block", before | {"additional_provider_specific_params": {"action": "flag"}}, 400, "weaker"),
        ("block", after | {"additional_provider_specific_params": {"action": "flag"}}, 400, "weaker"),
        ("block", before | {"additional_provider_specific_params": {"acton": "flag"}}, 400, "acton"),
        ("block", after | {"texts": "Paris"}, 400, "texts"),
        ("block", after | {"texts": ["Paris"] * 129}, 400, "128"),
        ("block", {"texts": ["Paris"]}, 400, "input_type"),
    ]:
        reply = keyed.post(GUARDRAIL, json=body, headers=as_litellm(key))
        assert reply.status_code == status and cause in reply.json()["error"]["message"], reply.text


class Refuting:
    """Refutes every answer that has evidence, and notes what it read."""

    def __init__(self):
        self.read = []

    def has_evidence(self, turn):
        return any(message.role == "tool" for message in turn.prompt.messages)

    async def verify(self, turn, answer, end=None):
        self.read.append((turn.prompt.messages[-1].text, [(call.name, call.text) for call in answer.calls]))
        return Verification(score=0.99, name="refuting")


LOOP = [
    {"role": "user", "content": "Rain in my town?"},
    {"role": "assistant", "content": None, "tool_calls": [tool_call("Home")]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Your town is Bergen."},
]


def test_the_evidence_check_reads_the_conversation_and_the_calls_on_both_routes(start):
    verifier = Refuting()
    proxy, calls = start({"verifier": verifier}, action="block"), [tool_call("Oslo")]
    before, after = guardrail_calls(tool_calls=calls)
    proxy.post(GUARDRAIL, json=before | {"structured_messages": LOOP})
    assert proxy.post(GUARDRAIL, json=after).json()["action"] == "BLOCKED"
    checked = proxy.post(CHECK, json={"prompt": LOOP, "answer": {"content": None, "tool_calls": calls}})
    assert checked.json()["hallucination"]["flagged"] is True
    first, *_, last = verifier.read
    assert first == last == ("Your town is Bergen.", [("weather", '{"city": "Oslo"}')])


def test_a_stored_check_feeds_review_and_the_metrics(keyed):
    def count():
        return keyed.metric("verdicts_total", team="flag", model=MODEL, outcome="flagged")

    answer = {"role": "assistant", "content": [{"type": "text", "text": "Looking."}]}
    body = {
        "prompt": QUESTION,
        "answer": answer | {"tool_calls": [tool_call("Zorblat Quenya")]},
        "model": MODEL,
    }
    before = count()
    assert keyed.post(CHECK, json=body, headers=bearer("flag")).json().keys() == {"hallucination"}
    reply = keyed.post(CHECK, json=body | {"store": True}, headers=bearer("flag")).json()
    assert count() == before + 1
    assert reply["hallucination"]["spans"][0]["path"] == "tool_calls/0/city"
    path = f"/v1/hallucination/{reply['id']}"
    assert keyed.post(f"{path}/feedback", json={"hallucinated": True}, headers=bearer("flag")).is_success
    record = keyed.get(path, headers=bearer("ada")).json()
    assert (record["answer"], record["calls"][0]["name"], record["hallucinated"]) == (
        "Looking.",
        "weather",
        True,
    )
    assert record["hallucination"]["score"] == reply["hallucination"]["score"]
    assert keyed.get(path, headers=bearer("warn")).status_code == 404


def test_a_check_that_cannot_be_read_or_stored_is_refused(start):
    proxy = start(store="off")
    for fields, cause in [
        ({"answer": SURE, "store": True}, "store is off"),
        ({"answer": {"role": "user", "content": SURE}}, "role"),
        ({"answer": {"choices": []}}, "needs content or tool_calls"),
        ({"answer": {"content": [{"type": "tool_use", "name": "weather", "input": {}}]}}, "tool_use"),
        ({"answer": {"tool_calls": [{"id": "call_1"}]}}, "name"),
    ]:
        reply = proxy.post(CHECK, json={"prompt": QUESTION} | fields)
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"], reply.text


@pytest.mark.anyio
async def test_the_owner_who_holds_the_most_makes_room_with_what_was_answered():
    kept, asked = Conversations(None, max_bytes=45_000), SavedRequest(MODEL, (Message("user", "x" * 10_000),))
    await kept.put("quiet", "q", asked)
    for key in "aabc":
        await kept.put("busy", key, asked)
    await kept.get("busy", "b")
    await kept.put("busy", "d", asked)
    assert [key for key in "abcd" if await kept.get("busy", key)] == ["a", "c", "d"]
    assert await kept.get("quiet", "q") == asked


@pytest.mark.parametrize(
    ("model", "settings", "action"),
    [
        (MODEL, {"action": "block"}, "BLOCKED"),
        ("has no table", {"action": "block"}, "BLOCKED"),
        ("embedder", {"action": "block"}, "NONE"),
        (MODEL, {"action": "block", "shadow": True}, "NONE"),
        (MODEL, {"action": "warn"}, "NONE"),
    ],
)
def test_a_bare_prompt_is_refused_only_where_its_answer_could_get_round_a_block(
    start, model, settings, action
):
    before, _ = guardrail_calls(SURE)
    bare = before | {"model": model, "structured_messages": None}
    models = {MODEL: {}, "embedder": {"fail_closed": False}}
    assert start(models=models, **settings).post(GUARDRAIL, json=bare).json()["action"] == action
