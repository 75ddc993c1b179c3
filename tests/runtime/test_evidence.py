"""What a request with evidence gets from an install without the checker, and how its evidence is read."""

import pytest

from comeagain import Settings
from comeagain.runtime import evidence
from comeagain.runtime.dialects import Chat, Responses
from comeagain.runtime.launch import launched
from support.backend import MODEL, answering, scripted_backend
from support.evidence import SHIP, WHEN
from support.proxy import serving

MESSAGES = [{"role": "system", "content": SHIP}, {"role": "user", "content": WHEN}]


@pytest.mark.parametrize(
    ("settings", "extra", "answer", "flagged"),
    [
        ({}, {}, "It sank in 1915.", False),
        ({}, {}, "It sank in *1915*.", True),
        ({}, {"comeagain": {"context": SHIP}}, "It sank in 1915.", None),
        ({"evidence": "always"}, {}, "It sank in 1915.", None),
    ],
)
def test_without_the_checker_logprobs_decide_unless_a_check_was_asked_for(
    monkeypatch, settings, extra, answer, flagged
):
    monkeypatch.setattr(evidence, "is_installed", lambda *names: False)
    monkeypatch.setattr("comeagain.runtime.children.Child.start", lambda *_: None)
    with (
        scripted_backend() as backend,
        serving(Settings(upstream=backend.url, store="off", **settings)) as proxy,
    ):
        backend.script = answering(answer)
        reply = proxy.post("/v1/chat/completions", json={"model": MODEL, "messages": MESSAGES, **extra})
    verdict = reply.json()["hallucination"]
    assert (verdict["flagged"], verdict["checks"]) == (flagged, ["logprobs"])
    assert verdict["evidence"]["reason"] == "not_installed"
    assert verdict["unchecked"] == [{"stage": "evidence", "reason": "not_installed"}] * (flagged is None)


def test_start_up_says_that_evidence_is_not_checked_without_the_checker(monkeypatch):
    monkeypatch.setattr(evidence, "is_installed", lambda *names: False)
    with scripted_backend() as backend, launched(Settings(upstream=backend.url), serving=True) as plan:
        [line] = [note for note in plan.notes if note.startswith("Evidence")]
    assert "not checked" in line and '".[evidence]"' in line


def test_vllms_documents_are_passages_named_by_their_titles():
    documents = [{"title": "Ships", "text": SHIP}, {"text": " "}, {"contents": "Ice floats.", "rank": 2}]
    prompt = Chat({"messages": MESSAGES[1:], "documents": documents}).prompt(())
    assert [(each.source, each.text) for each in prompt.documents] == [
        ("Ships", f"Ships\n{SHIP}"),
        ("document 3", "Ice floats."),
    ]


def test_a_stored_response_makes_the_evidence_partial():
    assert Responses({"input": WHEN, "previous_response_id": "resp_1"}).prompt(()).continues
    assert not Responses({"input": WHEN}).prompt(()).continues
