"""Blatantly wrong citations, through the proxy and the shipped checker."""

import json

import pytest

from comeagain import Settings
from support.backend import answering, scripted_backend
from support.citations import BIKES, DOGS, NUMBERED, QUESTION
from support.manual import snippet
from support.proxy import serving


@pytest.fixture(scope="module")
def served(models):
    with scripted_backend() as backend:
        settings = Settings(
            upstream=backend.url,
            store="off",
            model_service=models,
            judge="off",
            evidence="always",
            evidence_deadline=300,
            models={"blocking": {"action": "block", "threshold": 0.5}},
        )
        with serving(settings) as proxy:
            yield backend, proxy


def test_the_manuals_example_names_the_chunk_that_should_have_been_cited(served):
    _, proxy = served
    request = json.loads(snippet("evidence.md", "Check citations", "sh").split("'")[-2])
    expected = json.loads(snippet("evidence.md", "Check citations", "json"))["hallucination"]
    verdict = proxy.post("/v1/hallucination/check", json=request).json()["hallucination"]
    (span,), (sentence,) = verdict["spans"], verdict["evidence"]["sentences"]
    assert verdict["flagged"]
    assert span.items() >= expected["spans"][0].items()
    assert sentence.items() >= expected["evidence"]["sentences"][0].items()


@pytest.mark.parametrize(("cited", "is_withheld"), [("[2]", False), ("[3]", True), ("[12]", True)])
def test_a_held_stream_withholds_a_wrong_citation(served, cited, is_withheld):
    backend, proxy = served
    answer = f"{DOGS[:-1]} [1]. {BIKES[:-1]} {cited}. Have a good trip!"
    backend.script = answering(answer)
    messages = [{"role": "system", "content": NUMBERED}, {"role": "user", "content": QUESTION}]
    chunks = proxy.sdk.chat.completions.create(model="blocking", messages=messages, stream=True)
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    assert text.startswith(f"{DOGS[:-1]} [1].")
    assert "Bicycles" not in text if is_withheld else text == answer


@pytest.mark.parametrize("gap", [" ", "\n"])
@pytest.mark.parametrize("cited", ["[2]", "[12]"])
def test_a_held_sentence_waits_for_a_citation_after_its_full_stop(served, cited, gap):
    backend, proxy = served
    answer = f"{DOGS}{gap}[1]{gap}{BIKES}{gap}{cited}{gap}Have a good trip!"
    backend.script = answering(answer)
    messages = [{"role": "system", "content": NUMBERED}, {"role": "user", "content": QUESTION}]
    chunks = proxy.sdk.chat.completions.create(model="blocking", messages=messages, stream=True)
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    assert text.startswith(DOGS)
    assert text == answer if cited == "[2]" else "Bicycles" not in text
