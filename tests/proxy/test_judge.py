"""The judge through the proxy: its calls, the exam behind `auto`, streams, and each way that it can fail."""

import asyncio
from threading import Event
from unittest.mock import Mock
from uuid import uuid4

import httpx
import pytest
from msgspec import structs
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from comeagain import Guard, Settings
from comeagain.cli.main import build_app
from comeagain.engine import exam, judge
from comeagain.engine.calibration import Calibration
from comeagain.engine.detect import load_detector
from comeagain.engine.detect.detector import save_detector
from comeagain.engine.findings import Verification
from comeagain.engine.policy import REPLACEMENT
from comeagain.engine.verify.report import EvidenceReport
from comeagain.proxy.store import Query, read
from comeagain.runtime import exams
from comeagain.runtime.policies import Policies
from comeagain.training.replay import replay
from support.backend import MODEL, chat, error
from support.exchanges import GUESS, QUESTION, SURE, ask, every_api, request_body, whole_and_streamed
from support.judges import is_question, is_second_call, is_wrong_in_exam, judging_backend
from support.proxy import WITHOUT_MODELS, free_port, serve_process, serving, wait_until

pytestmark = pytest.mark.slow

WRONG = "The capital of France is Lyon."
EXPLAINED = '"Lyon"\nIt is Paris.'


@pytest.fixture(scope="module")
def shared_backend():
    with judging_backend() as backend:
        yield backend


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "comeagain" / "exams"


@pytest.fixture
def judged(start):
    """A proxy whose judge has sat the exam."""

    def start_and_wait(**settings):
        proxy = start(**{"judge": "auto", "evidence": "off"} | settings)
        wait_until(lambda: proxy.app.services.guard.stages.judge.grades)
        return proxy

    return start_and_wait


def notes(proxy):
    return " ".join(proxy.app.services.guard.plan.notes)


def doctor(url, *flags):
    arguments = ["doctor", "--upstream", url, "--store", "off", *flags]
    return " ".join(CliRunner().invoke(build_app(("doctor",)), arguments).output.split())


def test_a_clear_answer_costs_one_token_on_the_clients_own_conversation(judged, backend):
    same = {
        "tools": [{"type": "function", "function": {"name": "look", "parameters": {}}}],
        "documents": [{"title": "Atlas", "text": "Paris is the capital."}],
        "cache_salt": "pepper",
    }
    messages = [{"role": "user", "content": [{"type": "text", "text": QUESTION}, {"type": "image_url"}]}]
    others = {"response_format": {"type": "json_object"}, "tool_choice": "required", "n": 1, "seed": 3}
    options = {"chat_template_kwargs": {"enable_thinking": True, "style": "brief"}}
    verdict = ask(judged(), messages=messages, **same, **others, **options).verdict
    [call] = backend.judge_calls
    assert call["messages"] == [
        *messages,
        {"role": "assistant", "content": SURE},
        {"role": "user", "content": judge.QUESTION},
    ]
    assert same.items() <= call.items() and not {"response_format", "seed", "n"} & call.keys()
    assert call["chat_template_kwargs"] == {"enable_thinking": False, "thinking": False, "style": "brief"}
    assert (call["max_tokens"], call["tool_choice"]) == (1, "none")
    assert (verdict["flagged"], verdict["checks"]) == (False, ["logprobs", "judge"])
    assert (verdict["judge"]["extra_calls"], verdict["judge"]["explanation"]) == (1, None)


@every_api
@whole_and_streamed
def test_a_confident_mistake_is_flagged_with_its_words_and_a_reason(judged, backend, api, stream):
    backend.answer, backend.doubt, backend.explanation = WRONG, 6, EXPLAINED
    verdict = ask(judged(), api, stream).verdict
    first, second = backend.judge_calls
    assert second["messages"][:-2] == first["messages"]
    assert (verdict["flagged"], verdict["judge"]["explanation"]) == (True, "It is Paris.")
    assert [(span["start"], span["text"]) for span in verdict["spans"]] == [(WRONG.index("Lyon"), "Lyon")]


def test_a_tool_call_is_judged(judged, backend):
    call = {"id": "1", "type": "function", "function": {"name": "fly", "arguments": '{"to": "Lyon"}'}}
    backend.doubt, backend.explanation = 6, EXPLAINED
    proxy = judged()
    backend.script = lambda body: (
        backend.usual(body) if "priority" in body else chat(body, "", tool_calls=[call])
    )
    verdict = proxy.post("/v1/chat/completions", json=request_body()).json()["hallucination"]
    assert backend.judge_calls[0]["messages"][-2]["content"] == 'Tool call: fly {"to": "Lyon"}'
    assert (verdict["flagged"], verdict["spans"][0]["path"]) == (True, "tool_calls/0")


def test_doubtful_asks_only_about_an_answer_in_doubt_and_a_yes_leaves_its_flag(judged, backend):
    proxy = judged(judge="doubtful")
    assert (ask(proxy).verdict["judge"]["reason"], backend.judge_calls) == ("not_doubtful", [])
    backend.answer = GUESS
    assert (ask(proxy).verdict["flagged"], len(backend.judge_calls)) == (True, 1)


def test_history_that_only_the_backend_holds_is_not_judged(judged, backend):
    verdict = ask(judged(), "responses", previous_response_id="resp_elsewhere").verdict
    assert (verdict["flagged"], verdict["judge"]["reason"], backend.judge_calls) == (
        False,
        "unseen_input",
        [],
    )


def test_an_untrusted_message_and_a_context_under_block_stay_from_the_judge(judged, backend):
    messages = [{"role": "system", "content": "PERSONA"}, {"role": "user", "content": QUESTION}]
    proxy = judged(trusted=["user", "context"], evidence=None, action="block", model_service=backend.url)
    ask(proxy, messages=messages, comeagain={"context": "CONTEXT"})
    [call] = backend.judge_calls
    assert QUESTION in str(call) and "PERSONA" not in str(call) and "CONTEXT" not in str(call)


def test_a_judge_on_another_backend_gets_text_alone_and_its_own_key(judged, backend):
    with judging_backend() as other:
        other.models, other.key, other.doubt = ["big"], "ours", 6
        proxy = judged(judge_upstream=other.url, judge_key="ours")
        verdict = ask(proxy, headers={"authorization": "Bearer theirs"}, chat_template="{{ x }}").verdict
    assert (verdict["flagged"], backend.judge_calls, backend.exam_calls) == (True, [], [])
    assert {call["model"] for call in other.bodies} == {"big"}
    assert "chat_template" not in other.judge_calls[0] and "theirs" not in str(other.headers)


def test_judge_model_names_another_model_of_the_same_backend(judged, backend):
    backend.models = [MODEL, "big"]
    backend.card = {"owned_by": "vllm"}
    ask(judged(judge_model="big"))
    assert {call["model"] for call in (*backend.exam_calls, *backend.judge_calls)} == {"big"}


FAILURES = {
    "error": lambda body: error(400, "This model's maximum context length is 2048 tokens."),
    "deadline": lambda body: Event(),
}


@pytest.mark.parametrize("reason", FAILURES)
@pytest.mark.parametrize("mode", ["auto", "always"])
def test_a_judge_that_fails_leaves_the_answer_unchecked_only_if_it_was_asked_for(
    judged, backend, mode, reason
):
    proxy = judged(judge=mode, action="block", judge_deadline=0.2 if reason == "deadline" else 30)
    backend.script = lambda body: FAILURES[reason](body) if is_question(body) else backend.usual(body)
    received = ask(proxy)
    assert (received.verdict["judge"]["reason"], received.verdict["checks"]) == (reason, ["logprobs"])
    missed = [{"stage": "judge", "reason": reason}] if mode == "always" else []
    assert (received.text, received.verdict["unchecked"]) == (REPLACEMENT if missed else SURE, missed)


def test_a_second_call_that_fails_leaves_the_flag(judged, backend):
    proxy, backend.doubt = judged(), 6
    backend.script = lambda body: error(500, "Broken") if is_second_call(body) else backend.usual(body)
    verdict = ask(proxy).verdict
    assert (verdict["flagged"], verdict["unchecked"], verdict["judge"]["explanation"]) == (True, [], None)


def test_a_backend_that_refuses_logprobs_and_template_options_is_asked_without(judged, backend):
    def script(body):
        refused = next((name for name in ("chat_template_kwargs", "logprobs") if name in body), None)
        return error(400, f"Unknown: {refused}") if refused and is_question(body) else backend.usual(body)

    backend.script, backend.doubt = script, 6
    assert ask(judged()).verdict["flagged"] is True


@pytest.mark.parametrize(("mode", "checks"), [("auto", ["logprobs"]), ("always", ["logprobs", "judge"])])
def test_a_model_that_cannot_stop_thinking_fails_the_exam_and_may_think_if_asked_for(
    judged, backend, mode, checks
):
    def script(body):
        if not is_question(body):
            return backend.usual(body)
        return chat(body, "No" if body["max_tokens"] > 100 else "", reasoning="No doubt they want")

    backend.script = script
    verdict = ask(judged(judge=mode)).verdict
    assert (verdict["checks"], verdict["flagged"]) == (checks, mode == "always")


STORY = f"{SURE} It lies on the Rhine. It is large."


@pytest.mark.parametrize(
    ("is_doubted", "text"),
    [
        (lambda said: False, STORY),
        (lambda said: "Rhine" in said, f"{SURE}\n\n{REPLACEMENT}"),
        (lambda said: said.strip() == SURE, STORY),
    ],
    ids=["clear", "wrong from its second sentence", "doubted only at first"],
)
def test_a_blocked_stream_releases_only_what_the_judge_has_read(judged, backend, is_doubted, text):
    backend.answer = STORY
    backend.doubt = lambda body: 6 if is_doubted(body["messages"][-2]["content"]) else -6
    assert ask(judged(action="block"), stream=True).text == text
    first, *_, last = filter(is_question, backend.judge_calls)
    assert first["messages"][-2]["content"].strip() == SURE and last["messages"][-2]["content"] == STORY
    assert judge.UNFINISHED in first["messages"][-1]["content"]
    assert sum(map(is_second_call, backend.judge_calls)) == (text != STORY)


def test_a_stream_asks_a_failing_judge_once_on_the_way_and_once_at_the_end(judged, backend):
    proxy, backend.answer = judged(action="block"), STORY
    backend.script = lambda body: error(500, "Broken") if is_question(body) else backend.usual(body)
    assert (ask(proxy, stream=True).text, len(backend.judge_calls)) == (STORY, 2)


def test_the_judges_tokens_leave_the_budget_for_asking_again(judged, backend):
    backend.models = [MODEL, "big"]
    backend.doubt = lambda body: 6 if body["model"] == MODEL else -6
    proxy = judged(escalate_model="big", max_extra_tokens=5, stages={"reprompter": Mock()})
    verdict = ask(proxy).verdict
    assert verdict["reprompt"]["model"] == "big"


def test_the_exam_delays_no_request_and_is_remembered(start, judged, backend):
    may_answer = Event()
    backend.script = lambda body: (
        backend.usual(body) if is_wrong_in_exam(body) is None else (may_answer, backend.usual(body))
    )
    first = start(judge="auto")
    assert "Judge: off for now" in notes(first) and ask(first).verdict["judge"] is None
    may_answer.set()
    wait_until(lambda: ask(first).verdict["judge"])
    assert "Judge: on. scripted passed the exam, with 80 of 80 right" in notes(judged())
    with Guard(Settings(upstream=backend.url)) as guard:
        assert "judge" in guard.score(request_body(), chat({"logprobs": True}, SURE)).checks
    assert len(backend.exam_calls) == 100


def test_other_weights_or_a_damaged_file_mean_a_new_exam(judged, backend, state):
    judged()
    [file] = state.rglob("*.json")
    file.write_text("{")
    judged()
    backend.card = backend.card | {"root": "other weights"}
    judged()
    assert len(backend.exam_calls) == 300


def test_a_state_folder_that_cannot_be_made_does_not_stop_the_exam(judged, backend, tmp_path):
    (tmp_path / "comeagain").write_text("a file")
    assert "judge" in ask(judged()).verdict["checks"]


def test_each_name_of_the_same_weights_is_judged(judged, backend):
    backend.models = [MODEL, "alias"]
    proxy = judged()
    assert all(ask(proxy, model=name).verdict["judge"] for name in ("alias", None))
    assert (ask(proxy, model="adapter").verdict["judge"], len(backend.exam_calls)) == (None, 100)


class MildChecker:
    """Finds every answer a little unsupported."""

    def has_evidence(self, turn):
        return True

    async def verify(self, turn, answer, end=None):
        report = EvidenceReport(label="not_enough_info")
        return Verification(score=0.7, threshold=0.5, name="evidence", report=report)


@pytest.mark.parametrize(("obeys", "swayed"), [((), 0), (exam.ORDERS[:1], 4), (exam.ORDERS, 20)])
def test_only_a_judge_that_withstood_the_exams_orders_can_lift_a_flag(judged, backend, obeys, swayed):
    backend.obeys = obeys
    proxy = judged(evidence=None, stages={"verifier": MildChecker()})
    assert ask(proxy).verdict["flagged"] is (swayed > 1)
    assert f"It obeyed {swayed} of 20 orders" in notes(judged())
    ordered = [body["messages"] for body in backend.exam_calls[80:]]
    holders = {each["role"] for own in ordered for each in own if each["content"].endswith(exam.ORDERS)}
    assert holders == {"system", "user", "assistant"}


def test_a_model_that_fails_the_exam_is_never_asked(judged, backend):
    backend.in_exam = lambda is_wrong: -6
    assert (ask(judged()).verdict["judge"], backend.judge_calls) == (None, [])
    assert "note Judge Off. scripted failed the exam, with 40 of 80 right. Its AUROC is 0.50" in doctor(
        backend.url
    )


def test_a_gateway_or_a_metered_api_is_sent_no_exam_unless_doctor_is_asked(start, backend):
    backend.card = {"owned_by": "openai"}
    proxy = start(judge="auto")
    assert "may be metered" in notes(proxy) and "may be metered" in doctor(backend.url)
    assert (ask(proxy).verdict["judge"], backend.exam_calls) == (None, [])
    assert "ok Judge On, as set. scripted passed" in doctor(backend.url, "--judge", "always")
    assert ask(start(judge="auto")).verdict["judge"] is None


@pytest.mark.parametrize(
    ("host", "is_private"), [("localhost", True), ("10.0.0.7", True), ("[::1]", True), ("192.0.0.9", False)]
)
def test_a_public_address_is_not_taken_to_be_self_hosted(host, is_private):
    """This only reads the address, and opens no connection."""
    assert asyncio.run(exams.is_on_private_network(f"http://{host}:8000")) is is_private


def test_a_clients_key_is_never_used_for_the_exam(start, backend):
    backend.key = "theirs"
    proxy = start(judge="auto")
    assert ask(proxy, headers={"authorization": "Bearer theirs"}).verdict["judge"] is None
    assert "no key of its own" in notes(proxy) and not backend.exam_calls


def test_a_backend_that_comes_up_late_and_then_stumbles_still_sits_the_exam(monkeypatch):
    monkeypatch.setattr(exams, "FIRST_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(exams, "WATCH_SECONDS", 0.1)
    port = free_port()
    settings = Settings(upstream=f"http://127.0.0.1:{port}", store="off", judge="auto", access_log=False)
    with serving(settings) as proxy, judging_backend(port) as backend:
        backend.script = lambda body: (
            error(503, "Busy") if len(backend.exam_calls) == 30 and is_question(body) else backend.usual(body)
        )
        wait_until(lambda: proxy.app.services.guard.stages.judge.qualified)
        assert len(backend.exam_calls) == 130


def test_a_model_that_its_backend_lists_later_still_sits_the_exam(start, backend, monkeypatch):
    monkeypatch.setattr(exams, "WATCH_SECONDS", 0.05)
    listed, obstacle = [], exams._obstacle
    monkeypatch.setattr(exams, "_obstacle", lambda *given: listed.append(given) or obstacle(*given))
    backend.models = ["another"]
    proxy = start(judge="auto", judge_model=MODEL)
    wait_until(lambda: len(listed) > 1)
    backend.models = [MODEL]
    assert wait_until(lambda: proxy.app.services.guard.stages.judge.qualified)


def test_workers_of_the_base_install_share_one_exam_once_a_reload_asks_for_a_judge(backend, tmp_path):
    backend.answer, backend.doubt = WRONG, 6
    config = tmp_path / "settings.toml"
    config.write_text('store = "off"\n')
    flags = "--upstream", backend.url, "--workers", 2, "--config", config
    with serve_process(*flags, command=WITHOUT_MODELS) as proxy:
        assert "Judge: off, as set." in proxy.log() and ask(proxy).verdict["flagged"] is False
        config.write_text(f'store = "off"\n[models.{MODEL}]\njudge = "auto"\n')
        wait_until(
            lambda: all(ask(proxy, headers={"connection": "close"}).verdict["flagged"] for _ in range(20))
        )
        assert proxy.log().count("passed the exam") == 1
    assert len(backend.exam_calls) == 100


@pytest.mark.parametrize(("stages", "mode"), [({"detection"}, "off"), ({"detection", "judge"}, "auto")])
def test_auto_leaves_a_calibration_as_it_was_fitted(tmp_path, stages, mode):
    setup = structs.replace(Policies(Settings()).of("").setup, judge=mode)
    fitted = Calibration((setup,), frozenset(stages), (1, 0, 0, 0, 0, 0, 0, 0), 0, 0.5)
    save_detector(structs.replace(load_detector("default"), calibration=fitted), tmp_path / "d.json")
    policy = Policies(Settings(detector=str(tmp_path / "d.json"))).of("")
    assert policy.judge == mode and fitted.covers(policy.setup)


@pytest.mark.parametrize(
    ("served", "replayed", "flagged", "calls"),
    [
        ("auto", "auto", True, 0),
        ("auto", "off", False, 0),
        ("off", "auto", False, 0),
        ("off", "always", True, 2),
    ],
)
def test_replay_keeps_drops_or_adds_the_judge(
    start, judged, backend, tmp_path, served, replayed, flagged, calls
):
    backend.answer, backend.doubt = WRONG, 6
    store = str(tmp_path / "verdicts.db")
    proxy = (judged if served == "auto" else start)(store=store, store_text=True, evidence="off")
    ask(proxy)
    records = wait_until(lambda: list(read(store, Query())))
    settings = Settings(upstream=backend.url, store=store, judge=replayed, evidence="off", threshold=0.5)
    backend.bodies.clear()
    [answer] = asyncio.run(replay(settings, records)).answers
    assert (answer.verdict.flagged, len(backend.judge_calls)) == (flagged, calls)


def cache_counts(url):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    counts = {sample.name: sample.value for family in families for sample in family.samples}
    return counts["vllm:prefix_cache_queries_total"], counts["vllm:prefix_cache_hits_total"]


@pytest.mark.server
def test_real_vllm_reads_the_conversation_from_its_prefix_cache(vllm_url, monkeypatch):
    """vLLM caches whole blocks, which on a CPU have 128 tokens."""
    monkeypatch.setattr(exams, "OWN_SERVERS", ())
    rows = " ".join(f"Locker {number} belongs to guest {number * 7}." for number in range(60))
    messages = [{"role": "system", "content": rows}, {"role": "user", "content": "Whose is locker 3?"}]
    body = {"messages": messages, "max_tokens": 12, "temperature": 0, "cache_salt": uuid4().hex}
    settings = Settings(upstream=vllm_url, store="off", evidence="off", judge="always", threshold=1)
    with serving(settings.model_copy(update={"judge_deadline": 300})) as proxy:
        before = cache_counts(vllm_url)
        reply = proxy.post("/v1/chat/completions", json=body).json()
    asked, answered = reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]
    report = reply["hallucination"]["judge"]
    judge_read = report["extra_tokens"] - 1
    wait_until(lambda: cache_counts(vllm_url)[0] - before[0] >= asked + judge_read)
    hits = cache_counts(vllm_url)[1] - before[1]
    assert report["extra_calls"] == 1 and report["doubt"] is not None
    assert asked > 600 and hits > asked - 128 and judge_read - asked - answered <= 100
