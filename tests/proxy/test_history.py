"""The turns behind `previous_response_id`: evidence where the proxy saw them, and otherwise missing."""

import asyncio
from threading import Event

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine import record
from comeagain.engine.prompt import Message
from comeagain.proxy.conversations import MemoryCache, SavedRequest
from comeagain.proxy.store import StoreUnavailable
from support.agents import Witness, in_turn
from support.backend import CUT, answering, response
from support.exchanges import PATHS, SURE, ask, bearer, request_body, whole_and_streamed
from support.gateway import GUARDRAIL, forced, guardrail_calls, tool_call
from support.proxy import payloads, wait_until

RULES = "Orders can be cancelled until they ship."
FIRST, NEXT = "My order is AB-7741.", "Can I cancel it?"
KEYS = {"one": {"key": "one"}, "two": {"key": "two"}}


@pytest.fixture
def witness():
    return Witness()


@pytest.fixture
def worker(start, witness, tmp_path):
    """Starts one more worker on the same store."""
    shared = {"store": str(tmp_path / "verdicts.db"), "evidence": "always", "reprompt": "off"}
    return lambda **given: start({"verifier": witness}, **shared | given)


def say(proxy, text, after=None, stream=False, headers=None, **fields):
    chained = {"previous_response_id": after.id} if after else {}
    return ask(proxy, "responses", stream, headers, question=text, **chained, **fields)


def assert_unseen(witness):
    assert (witness.saw, witness.prompts[-1].continues) == ([NEXT], True)


@whole_and_streamed
@pytest.mark.parametrize("elsewhere", [False, True], ids=["same worker", "another worker"])
def test_a_tool_loop_is_checked_against_all_its_turns(worker, backend, witness, stream, elsewhere):
    proxy = worker(store_text=elsewhere, action="block")
    other = worker(store_text=True, action="block") if elsewhere else proxy
    backend.script = in_turn(("look_up", {"order": "AB-7741"}), "It has not shipped.", "Yes.")
    first = say(proxy, FIRST, stream=stream, instructions=RULES)
    call_id = first.raw.partition('"call_id":"')[2].partition('"')[0]
    result = [{"type": "function_call_output", "call_id": call_id, "output": "packed"}]
    second = say(other, result, first, stream, instructions=RULES)
    say(proxy, NEXT, second, stream, instructions="Be brief.")

    assert witness.saw == ["Be brief.", FIRST, "look_up", "packed", "It has not shipped.", NEXT]
    prompt = witness.prompts[-1]
    assert not prompt.continues
    assert prompt.messages[2].calls[0].id == prompt.messages[3].call_id == call_id
    assert backend.bodies[-1]["input"] == NEXT


def test_a_response_can_be_continued_twice_and_keeps_no_notice(worker, backend, witness):
    proxy, backend.script = worker(action="warn"), answering("It is in Zorblat.")
    first = say(proxy, [{"role": "system", "content": RULES}, {"role": "user", "content": FIRST}])
    for question in ("Where?", NEXT):
        say(proxy, question, first)
        assert witness.saw == [RULES, FIRST, "It is in Zorblat.", question]


def test_in_shadow_the_history_does_not_wait_for_the_verdict(worker, witness):
    proxy, release, verify = worker(shadow=True), Event(), witness.verify

    async def slowly(*arguments):
        await asyncio.to_thread(release.wait)
        return await verify(*arguments)

    witness.verify = slowly
    try:
        say(proxy, NEXT, say(proxy, FIRST))
    finally:
        release.set()
    wait_until(lambda: len(witness.prompts) == 2)
    assert {len(prompt.messages) for prompt in witness.prompts} == {1, 3}


def test_without_stored_text_another_worker_knows_that_it_lacks_the_turns(worker, witness):
    proxy, other = worker(), worker()
    second = say(other, NEXT, say(proxy, FIRST))
    assert_unseen(witness)
    say(other, "Why?", second)
    assert (witness.saw, witness.prompts[-1].continues) == ([NEXT, SURE, "Why?"], True)


@pytest.mark.parametrize("store_text", [False, True])
@pytest.mark.slow
def test_no_key_sees_anothers_turns(worker, witness, store_text):
    passing = worker(store_text=store_text)
    say(passing, NEXT, say(passing, FIRST, headers=bearer("one")), headers=bearer("two"))
    assert_unseen(witness)

    keyed = worker(store_text=store_text, keys=KEYS)
    body = request_body("responses", previous_response_id=say(keyed, FIRST, headers=bearer("one")).id)
    assert keyed.post(PATHS["responses"], json=body, headers=bearer("two")).status_code == 404


@pytest.mark.parametrize("store_text", [False, True])
@pytest.mark.parametrize("elsewhere", [False, True], ids=["same worker", "another worker"])
def test_erased_turns_are_gone(worker, witness, store_text, elsewhere):
    proxy = worker(store_text=store_text)
    eraser = worker(store_text=store_text) if elsewhere else proxy
    first = say(proxy, FIRST)
    assert eraser.delete(f"/v1/hallucination/{first.id}").is_success
    assert eraser.app.services.history.memory.get("", first.id) is None
    say(proxy, NEXT, first)
    assert_unseen(witness)
    assert proxy.app.services.history.memory.get("", first.id) is None


def test_a_deleted_response_is_forgotten(worker, witness):
    proxy = worker(store="off")
    first = say(proxy, FIRST)
    proxy.delete(f"/v1/responses/{first.id}")
    say(proxy, NEXT, first)
    assert_unseen(witness)


def test_turns_that_may_have_been_erased_are_not_used(worker, witness, monkeypatch):
    def fail(*_):
        raise StoreUnavailable("It is down.")

    proxy = worker()
    first = say(proxy, FIRST)
    monkeypatch.setattr(proxy.app.services.store.database, "erased_at", fail)
    say(proxy, NEXT, first)
    assert_unseen(witness)


def test_what_cannot_be_continued_is_not_kept(worker, backend):
    proxy = worker(max_body_bytes=2000)
    unstored = say(proxy, FIRST, store=False).id
    too_long = say(proxy, "x" * 1500, say(proxy, "x" * 1500)).id
    backend.script = answering("It is in Zorblat.")
    blocked = say(proxy, FIRST, comeagain={"action": "block"}).id
    backend.script = lambda body: [*response(body, SURE)[:5], CUT]
    broken = payloads(proxy.post(PATHS["responses"], json=request_body("responses", True)).text)[0]
    memory = proxy.app.services.history.memory
    assert not any(memory.get("", each) for each in (unstored, too_long, blocked, broken["response"]["id"]))


@pytest.mark.parametrize(
    "fields",
    [
        {"conversation": "conv_1"},
        {"prompt": {"id": "pmpt_1"}},
        {"input": [{"type": "item_reference", "id": "msg_1"}, {"role": "user", "content": NEXT}]},
    ],
)
def test_other_text_that_only_the_backend_holds_leaves_the_evidence_partial(worker, witness, fields):
    proxy = worker()
    say(proxy, NEXT, say(proxy, FIRST), **fields)
    assert (witness.saw, witness.prompts[-1].continues) == ([FIRST, SURE, NEXT], True)


def test_a_step_on_another_worker_waits_for_the_verdict_of_the_one_before(worker, backend):
    proxy, other = worker(action="block"), worker(action="block")
    release = Event()
    backend.script = lambda body: [*(events := response(body, SURE))[:-1], release, events[-1]]
    with proxy.stream("POST", PATHS["responses"], json=request_body("responses", True)) as reply:
        lines = reply.iter_lines()
        made = payloads(next(line for line in lines if line.startswith("data")))[0]["response"]["id"]
        wait_until(lambda: other.app.services.store.database.find(("",), made))
        backend.script = answering(SURE)
        release.set()
        list(lines)
    assert not ask(other, "responses", previous_response_id=made).blocked


@pytest.mark.parametrize("has_its_call", [False, True])
def test_a_gateways_tool_result_without_its_call_shows_earlier_turns(worker, backend, witness, has_its_call):
    proxy, backend.script = worker(action="warn"), forced
    call = {"role": "assistant", "tool_calls": [tool_call("Paris")]}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"}
    before, after = guardrail_calls("It is sunny.")
    proxy.post(GUARDRAIL, json=before | {"structured_messages": [call, result] if has_its_call else [result]})
    proxy.post(GUARDRAIL, json=after)
    assert witness.prompts[-1].continues != has_its_call


def encoded(size):
    return record.encode(SavedRequest("", (Message("user", "x" * size),)))


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("123456"), st.integers(0, 40_000))))
def test_memory_stays_within_its_bound_and_gives_each_owner_their_own(puts):
    memory, latest = MemoryCache(max_bytes=50_000), {}
    for owner, key, size in puts:
        memory.put(owner, key, encoded(size))
        latest[owner, key] = size
    kept = {name: len(found.messages[0].text) for name in latest if (found := memory.get(*name))}
    assert kept.items() <= latest.items() and sum(kept.values()) <= 50_000


def test_what_has_expired_is_not_given_and_frees_its_room():
    memory = MemoryCache(seconds=0)
    memory.put("owner", "key", encoded(10))
    assert memory.get("owner", "key") is None
    memory.drop_expired()
    assert vars(memory) == vars(MemoryCache(seconds=0))
