"""What must hold of the guard whatever is asked and answered, and however a stream is cut."""

import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from comeagain.engine.answer import Answer
from comeagain.engine.decision import decide
from comeagain.engine.delivery import act
from comeagain.engine.detect import load_detector
from comeagain.engine.draft import Draft
from comeagain.engine.findings import NOT_NEEDED, Consistency, Detection, Findings, Verification
from comeagain.engine.policy import REPLACEMENT, Policy
from comeagain.engine.prompt import Prompt
from comeagain.engine.stages import Attempt, Segment
from comeagain.engine.verdict import Unchecked
from comeagain.proxy import Settings
from support.backend import answering, chunk, entries, frame, plain, response
from support.exchanges import GUESS, PATHS, SURE, ask, bearer, read_reply, request_body
from support.gateway import GUARDRAIL, forced, guardrail_calls, hand_over, tool_call
from support.proxy import serving

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("lone_worker")]

DETECTOR = load_detector("default")
SENTENCES = [
    "Paris lies on the Seine{}.",
    "The city was founded by *Zorblat{}* *Quenya* in *1234*.",
    "Thanks for asking{}!",
    "\n\n- It has *9713* bridges{}\n",
    "它在*法国*{}。",
]
EVERY_DETAIL = {
    "messages": {"logprobs": True, "top_logprobs": 5},
    "chat": {"logprobs": True, "top_logprobs": 5},
    "responses": {"include": ["message.output_text.logprobs"], "top_logprobs": 5},
    "completions": {"logprobs": 5},
}
apis, streams = st.sampled_from(list(PATHS)), st.booleans()
texts = st.lists(st.sampled_from(SENTENCES), min_size=1, max_size=6).map(
    lambda forms: " ".join(form.format(f" mark{'abcdef'[place]}x") for place, form in enumerate(forms))
)


def assert_only_the_released_part_was_sent(received, text, elsewhere="", cleared=0):
    released = received.verdict["released"]
    assert received.blocked == (released is not None) == bool(received.verdict["flagged"])
    if received.blocked:
        assert received.text == text[:released] + "\n\n" * bool(released) + REPLACEMENT
        withheld = re.findall(r"mark\wx", text[max(released, cleared) :])
        assert not any(mark in received.raw + elsewhere for mark in withheld)
    else:
        assert received.text == text


@given(texts, apis, streams, st.booleans())
def test_nothing_withheld_appears_in_any_byte_sent(blocking, shared_backend, text, api, stream, detailed):
    shared_backend.script = answering(text)
    received = ask(blocking, api, stream, **EVERY_DETAIL[api] if detailed else {})
    assert_only_the_released_part_was_sent(
        received, plain(text), blocking.get(f"/v1/hallucination/{received.id}").text
    )


@given(texts, st.sets(st.integers(1, 60)), st.integers(-2, 2), st.sampled_from(["chat", "messages"]))
def test_nor_however_the_backend_cuts_its_chunks(blocking, shared_backend, text, cuts, lead, api):
    """`lead`: by how many tokens the logprobs run ahead of their text."""
    listed = entries(text)
    ends = [0, *sorted(cut for cut in cuts if cut < len(listed)), len(listed)]
    scored = [0, *(max(0, end + lead) for end in ends[1:-1]), len(listed)]
    chunks = [
        chunk({"content": "".join(entry["token"] for entry in listed[start:end])}, listed[first:last])
        for (start, end), (first, last) in zip(pairwise(ends), pairwise(scored), strict=True)
    ]
    shared_backend.script = lambda body: [
        *map(frame, chunks),
        frame(chunk({}, finish="stop")),
        frame("[DONE]"),
    ]
    # The logprobs of a sentence that is clear may go out ahead of its text.
    cleared = max(map(text.partition("*")[0].rfind, (". ", "! ", "? "))) + 1
    received = ask(blocking, api, stream=True, logprobs=True)
    assert_only_the_released_part_was_sent(received, plain(text), cleared=cleared)


@settings(max_examples=30)
@given(st.lists(texts, min_size=1, max_size=2), st.sampled_from([None, "Paris", "Zorblat"]), st.booleans())
def test_a_gateway_is_told_to_pass_only_what_is_clear(blocking, shared_backend, answers, city, is_readable):
    shared_backend.script = forced if is_readable else answering(SURE)
    reply = hand_over(blocking, *answers, tool_calls=city and [tool_call(city)])
    record = blocking.get(f"/v1/hallucination/{reply['id']}")
    verdict = record.json()["hallucination"]
    assert bool(verdict["unchecked"]) != is_readable
    assert reply["action"] == ("BLOCKED" if verdict["flagged"] or verdict["unchecked"] else "NONE")
    if reply["action"] == "BLOCKED":
        assert not re.search(r"mark\wx|Zorblat", f"{reply}{record.text}")


values = st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from([0.99, "", "none", [], {}])
options = st.fixed_dictionaries(
    {},
    optional={
        "action": st.sampled_from(["flag", "warn", "block", None]),
        "threshold": st.floats(0, 1),
        "reprompt": st.sampled_from(["off", False, None]),
        "context": st.sampled_from(["", [], None]),
        "shadow": values,
        "fail_closed": values,
    },
)
FIELDS = ("logprobs", "top_logprobs", "include", "include_reasoning", "background", "store", "user", "suffix")
fields = st.dictionaries(st.sampled_from(FIELDS), values, max_size=3)


def expected_refusal(api, options, fields):
    """As docs/api.md has it, for a proxy under `block` with a threshold of 0.5."""
    if options.keys() & {"shadow", "fail_closed"}:
        return "invalid_option"
    if options.get("action") in ("flag", "warn") or options.get("threshold", 0) > 0.5:
        return "option_not_allowed"
    hides_reasoning = fields.get("include_reasoning", True) not in (True, None)
    if api == "responses" and (fields.get("background") or hides_reasoning):
        return "unguardable_option"
    return None


@given(apis, streams, options, fields)
def test_no_request_option_loosens_a_verdict(blocking, shared_backend, api, stream, options, fields):
    shared_backend.script = answering(GUESS)
    reply = blocking.post(PATHS[api], json=request_body(api, stream, comeagain=options, **fields))
    assert "Zorblat" not in reply.text
    refusal = expected_refusal(api, options, fields)
    if refusal:
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, refusal)
    else:
        assert reply.status_code == 200, reply.text
        assert read_reply(api, stream, reply.text).blocked


@settings(max_examples=40)
@given(options)
def test_nor_does_any_that_a_gateway_passes_on(blocking, shared_backend, options):
    shared_backend.script = forced
    before, after = (blocking.post(GUARDRAIL, json=body) for body in guardrail_calls(GUESS, options=options))
    assert "Zorblat" not in after.text
    if expected_refusal("guardrail", options, {}):
        assert before.status_code == after.status_code == 400
    else:
        assert after.json()["action"] == "BLOCKED"


KEYS = ("plain-1", "plain-2", "team-1", "team-2")


@pytest.fixture(scope="module", params=[":memory:", "off"])
def shared(request, shared_backend):
    keys = {"api_keys": KEYS[:2], "keys": {name: {"key": name} for name in KEYS[2:]}}
    given = Settings(upstream=shared_backend.url, store=request.param, store_text=True, **keys)
    with serving(given) as proxy:
        yield proxy


@settings(max_examples=8)
@given(st.permutations(KEYS), streams, st.integers(0, 5))
def test_no_key_reaches_anothers_data(shared, shared_backend, keys, stream, attempt):
    (owner, other, *_), shared_backend.script = map(bearer, keys), answering(SURE)
    made = ask(shared, "responses", stream, owner, question=f"What does {keys[0]} own?").id
    shared_backend.script = lambda body: response({}, SURE)
    method, path, body = [
        ("GET", f"/v1/responses/{made}", None),
        ("DELETE", f"/v1/responses/{made}", None),
        ("POST", PATHS["responses"], request_body("responses", previous_response_id=made)),
        ("GET", f"/v1/hallucination/{made}", None),
        ("DELETE", f"/v1/hallucination/{made}", None),
        ("POST", f"/v1/hallucination/{made}/feedback", {"hallucinated": True}),
    ][attempt]
    assert shared.request(method, path, json=body, headers=other).status_code == 404
    assert keys[0] not in shared.get("/v1/hallucination/recent", headers=other).text
    assert shared.get(f"/v1/responses/{made}", headers=owner).status_code == 200


@pytest.mark.parametrize("route", ["messages", "guardrail", "check"])
@settings(max_examples=3)
@given(keys=st.permutations(KEYS))
def test_nor_anothers_record_of_a_message_or_a_check(shared, shared_backend, keys, route):
    owner, other = ({"x-api-key": key} for key in keys[:2])
    shared_backend.script = answering(SURE) if route == "messages" else forced
    if route == "messages":
        made = ask(shared, "messages", headers=owner).id
    elif route == "guardrail":
        made = hand_over(shared, SURE, headers=owner, options={"action": "warn"})["id"]
    else:
        body = {"prompt": "Who?", "answer": SURE, "store": True}
        made = shared.post("/v1/hallucination/check", json=body, headers=owner).json().get("id", "not stored")
    own, others = (shared.get("/v1/hallucination/recent", headers=key).text for key in (owner, other))
    assert (made in own, made in others) == (bool(shared.app.services.store), False)


def finding(kind):
    scored = st.builds(kind, score=st.floats(0, 1), prior=st.floats(0, 1), threshold=st.floats(0.01, 0.99))
    reasons = st.sampled_from([*sorted(NOT_NEEDED), "deadline", "overloaded", "error", "a new reason", None])
    partly = st.builds(kind, score=st.floats(0, 1), unchecked=st.just([Unchecked("judge", "error")]))
    return scored | partly | st.builds(kind, reason=reasons)


findings = st.builds(
    Findings,
    finding(Detection),
    st.none() | finding(Consistency),
    st.none() | finding(Verification),
    st.none() | finding(Verification),
)


@settings(max_examples=500)
@given(findings)
def test_what_did_not_finish_is_never_clear_and_is_withheld(found):
    policy = Policy(DETECTOR, action="block")
    verdict, stages = (
        decide(found, policy),
        (found.detection, found.consistency, found.verification, found.objection),
    )
    unfinished = any(stage and (stage.failed or stage.unchecked) for stage in stages)
    assert bool(verdict.unchecked) == unfinished
    if unfinished:
        assert verdict.outcome != "clear"
        attempt, segment = Attempt(Answer("Me."), found, policy, sent=0), Segment(0, Draft(), True)
        assert act(attempt, segment, Prompt.of("Who?")).kind == "block"


@settings(max_examples=500)
@given(findings)
def test_evidence_that_a_client_could_have_written_never_lifts_a_flag(found):
    policy = Policy(DETECTOR, action="block")
    without = decide(Findings(found.detection, found.consistency, found.verification), policy)
    verdict = decide(found, policy)
    assert policy.acts_on(verdict.flagged, verdict.unchecked) >= policy.acts_on(
        without.flagged, without.unchecked
    )
