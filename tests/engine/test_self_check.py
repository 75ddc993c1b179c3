"""Through the proxy and the real entailment model."""

import pytest

from comeagain import Settings
from support.backend import answering, completion, scripted_backend
from support.exchanges import ask
from support.proxy import serving

QUESTION = "Who built the old bridge?"
FIRST = "It was built by Marta Lind."


@pytest.fixture(scope="module")
def served(models):
    with scripted_backend() as backend:
        own = {"self_check": "always", "self_check_deadline": 300, "reprompt": "off", "store": "off"}
        with serving(Settings(upstream=backend.url, model_service=models, **own)) as proxy:
            yield backend, proxy


def verdict_after(served, first, others):
    backend, proxy = served
    texts = iter([first, *others])
    backend.bodies.clear()
    backend.script = lambda body: answering(next(texts))(body)
    return ask(proxy, question=QUESTION).verdict


def test_other_words_for_the_same_fact_agree(served):
    verdict = verdict_after(served, FIRST, ["Marta Lind built it.", "Its builder was Marta Lind.", FIRST])
    assert verdict["flagged"] is False and verdict["self_check"]["agreement"] > 0.8
    assert (verdict["self_check"]["answers"], verdict["self_check"]["extra_calls"]) == (3, 3)
    asked = [body["messages"][-1]["content"] for body in served[0].bodies]
    assert asked.count(QUESTION) == 3 and all(QUESTION in text for text in asked)


def test_other_answers_that_differ_raise_the_score(served):
    others = [f"It was built by {name}." for name in ("Olaf Berg", "Pia Roth", "Jan Novak")]
    agreed, differed = verdict_after(served, FIRST, [FIRST] * 3), verdict_after(served, FIRST, others)
    assert differed["self_check"]["agreement"] < 0.2 and differed["score"] > 3 * agreed["score"]
    assert "Marta Lind" in differed["spans"][0]["text"]


def test_answers_that_only_repeat_the_question_bear_nothing_out(served):
    verdict = verdict_after(served, FIRST, ["The old bridge was built."] * 3)
    assert verdict["self_check"]["agreement"] < 0.2


def test_a_refusal_costs_no_other_answer(served):
    assert verdict_after(served, "I don't know.", [])["reason"] == "refusal"
    assert len(served[0].bodies) == 1


def test_on_flag_delivers_one_of_the_other_answers_and_asks_for_no_more(models):
    own = {"self_check": "doubtful", "self_check_deadline": 300, "escalate_model": "big", "store": "off"}
    with (
        scripted_backend() as backend,
        serving(Settings(upstream=backend.url, model_service=models, **own)) as proxy,
    ):
        received = verdict_after((backend, proxy), "It was built by *Olaf* *Berg*.", [FIRST] * 3)
    assert (received["flagged"], received["reprompt"]["applied"], len(backend.bodies)) == (False, True, 4)


def test_each_answer_of_a_batch_is_compared_with_answers_to_its_own_prompt(served):
    backend, proxy = served
    facts = {"The bridge was built by": " Marta Lind.", "The tower was built by": " Olaf Berg."}

    def script(body):
        prompts = body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]
        replies = [completion(body, next(v for k, v in facts.items() if k in each)) for each in prompts]
        return replies[0] | {"choices": [each["choices"][0] | {"index": n} for n, each in enumerate(replies)]}

    backend.bodies.clear()
    backend.script = script
    reply = proxy.post("/v1/completions", json={"model": "any", "prompt": [*facts]}).json()
    assert [each["hallucination"]["self_check"]["agreement"] for each in reply["choices"]] == [1, 1]
    assert all(isinstance(body["prompt"], str) for body in backend.bodies[1:])


def test_the_start_of_an_answer_is_not_overwritten_by_a_restatement(served):
    backend, proxy = served
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "Well."}]
    backend.bodies.clear()
    backend.script = answering(FIRST)
    ask(proxy, messages=messages)
    assert [body["messages"] for body in backend.bodies] == [messages] * 4
