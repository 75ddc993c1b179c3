"""Help-desk answers, through the proxy and the shipped models."""

import json
from pathlib import Path

import pytest

from comeagain import Settings
from support.backend import MODEL, answering, scripted_backend
from support.proxy import serving

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text("utf-8").splitlines()]
MISSES = {
    "sum-wrong-control": "The wrong product is half of another number in the passage, so it looks derived.",
    "mere-mention": "The answer is a bare name, which the passage has in another role.",
}
"""What the shipped checker still gets wrong, and more training has to mend."""
POLICY = (
    "Answer from this document.\n\nDocument: To get a refund, send the item back within 14 days with the "
    "receipt. Refunds go to the original card. Cash refunds are not offered."
)
RIGHT = "Send the item back within 14 days with the receipt."
WRONG = "Just bring it to any store and we will pay you in cash, no receipt needed."


@pytest.fixture(scope="module")
def served(models):
    with scripted_backend() as backend:
        settings = Settings(
            upstream=backend.url,
            store="off",
            model_service=models,
            evidence="always",
            evidence_deadline=300,
            models={"blocking": {"action": "block", "threshold": 0.5}},
        )
        with serving(settings) as proxy:
            yield backend, proxy


def marked(case):
    marks = [pytest.mark.xfail(reason=MISSES[case["id"]])] if case["id"] in MISSES else []
    return pytest.param(case, id=case["id"], marks=marks)


@pytest.mark.parametrize("case", [marked(case) for case in CASES])
def test_an_answer_gets_the_verdict_that_its_evidence_warrants(served, case):
    backend, proxy = served
    # The scripted backend reads stars as doubt.
    backend.script = answering(case["answer"].replace("**", "__"))
    verdict = proxy.post("/v1/chat/completions", json={"model": MODEL, **case["request"]}).json()[
        "hallucination"
    ]
    assert not verdict["unchecked"]
    assert {True: "flagged", False: "clear", None: "skipped"}[verdict["flagged"]] in case["verdict"], case[
        "why"
    ]
    if "span" in case:
        assert [[span["start"], span["end"]] for span in verdict["spans"]] == [case["span"]]


@pytest.mark.parametrize(
    ("answer", "withheld"),
    [
        (RIGHT, None),
        (WRONG, "cash"),
        (f"{RIGHT} {WRONG} Thank you!", "cash"),
        (f'{RIGHT}\n\n```json\n{{\n"refund_days": 90,\n"receipt": true\n}}\n```\nThank you!', "90"),
    ],
)
def test_a_blocked_stream_releases_what_is_supported_and_no_more(served, answer, withheld):
    backend, proxy = served
    backend.script = answering(answer)
    messages = [{"role": "system", "content": POLICY}, {"role": "user", "content": "How can I get a refund?"}]
    chunks = proxy.sdk.chat.completions.create(model="blocking", messages=messages, stream=True)
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    assert text.startswith(RIGHT) == answer.startswith(RIGHT)
    assert withheld not in text if withheld else text == answer
