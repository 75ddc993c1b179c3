import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.prompt import Prompt
from comeagain.engine.verify.check import Check, Checker
from comeagain.engine.verify.weights import shipped_weights
from comeagain.models.entailment import load_entailment
from support.evidence import SHIP, WHEN


@pytest.fixture(scope="module", params=["entailment", "words"])
def checker(request):
    weights = shipped_weights()
    return Checker(
        weights, load_entailment(weights.entailment_model) if request.param == "entailment" else None
    )


def check(checker, answer, question="", context=SHIP):
    return checker(Check(Prompt.of(question, context=(context,)), answer))


@pytest.mark.parametrize(
    ("question", "answer", "label", "marked"),
    [
        (WHEN, "1912", "support", []),
        (WHEN, "1915", "refute", ["1915"]),
        (WHEN, "The Titanic sank in 1912.", "support", []),
        (WHEN, "The Titanic sank in 1915.", "refute", ["1915"]),
        ("Who was the captain of the Titanic?", "Edward Smith", "support", []),
        ("Who was the captain of the Titanic?", "Francis Drake", "refute", ["Francis Drake"]),
        ("", "The Titanic was built in Glasgow.", "refute", ["Glasgow"]),
        ("", "The Titanic was not built in Belfast.", "refute", ["The Titanic was not built in Belfast."]),
        ("Was the Titanic built in Belfast?", "Yes.", "support", []),
        ("Was the Titanic built in Belfast?", "No.", "refute", ["No."]),
        ("", "Bananas ripen in Ecuador.", "not_enough_info", ["Bananas ripen in Ecuador"]),
    ],
)
def test_a_sentence_is_labelled_and_its_mistake_is_marked(checker, question, answer, label, marked):
    finding = check(checker, answer, question)
    assert (finding.report.label, [span.text for span in finding.spans]) == (label, marked)
    assert (finding.report.support > 0.5) == (label == "support")


def test_each_sentence_has_its_own_label_and_quote(checker):
    answer = "The Titanic was built in Belfast. Her captain was Edward Smith. About 2,300 people died."
    report = check(checker, answer).report
    assert [(answer[s.start : s.end], s.label, s.quote, s.source) for s in report.sentences[1:]] == [
        ("Her captain was Edward Smith.", "support", "Her captain was Edward Smith.", "context 1"),
        ("About 2,300 people died.", "refute", "About 1,500 people died.", "context 1"),
    ]
    assert report.support <= min(sentence.support for sentence in report.sentences)


def test_the_end_of_long_evidence_is_read(checker):
    padding = " ".join(f"Ship {number} left the harbour on time." for number in range(2000, 5000))
    assert check(checker, "1912", WHEN, f"{padding} The Titanic sank in 1912.").report.label == "support"


def test_a_field_that_says_no_refutes_and_one_that_is_null_does_not(checker):
    record = json.dumps({"name": "Luna", "city": "Oslo", "outdoorSeating": False, "parking": None})
    report = check(checker, "Luna is in Oslo. It has outdoor seating. It has parking.", context=record).report
    assert [sentence.label for sentence in report.sentences] == ["support", "refute", "not_enough_info"]


def test_a_report_without_text_quotes_nothing(checker):
    report = check(checker, "The Titanic sank in 1915.").report.without_text()
    assert [(s.label, s.text, s.quote, s.source) for s in report.sentences] == [("refute", None, None, None)]


def test_a_job_that_has_expired_is_dropped(checker):
    assert checker(Check(Prompt.of(WHEN, context=(SHIP,)), "1912", expires=0)).report.reason == "deadline"


PIECES = [
    '{"a": ',
    "[",
    "null}",
    "Monday ",
    "9:30",
    "-5 pm",
    "No",
    ". ",
    "?",
    "\n",
    "```",
    "東京",
    "ſ",
    "\ud800",
    "٣",
    " ",
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=12).map("".join)


@given(texts, texts, texts)
def test_any_text_gives_a_report_whose_offsets_hold(answer, question, context):
    finding = check(Checker(shipped_weights(), None), answer, question, context)
    assert (finding.report.label is None) != (finding.report.reason is None)
    assert all(
        answer[part.start : part.end] == part.text for part in (*finding.spans, *finding.report.sentences)
    )
