"""How answers, requests and evidence are read, before anything is judged."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.prompt import Message, Prompt
from comeagain.engine.verify.claims import claims
from comeagain.engine.verify.evidence import Evidence
from comeagain.engine.verify.gather import gather
from comeagain.engine.verify.hours import hours_differ
from comeagain.engine.verify.passages import HEADING_CHARACTERS, PASSAGE_CHARACTERS, cut
from comeagain.engine.verify.report import Passage
from comeagain.engine.verify.request import question_of
from comeagain.engine.verify.terms import terms
from support.evidence import SHIP, WHEN


@pytest.mark.parametrize(
    ("written", "repeated", "matches"),
    [
        ("1,500 died", "1500", True),
        ("4.0 stars", "four", True),
        ("the 15th", "15", True),
        ("closes at 21:00", "9 p.m.", True),
        ("2022-01-15", "January 15, 2022", True),
        ("the United States", "U.S.", True),
        ("free Wi-Fi", "WiFi", True),
        ("Céloron sank it", "Celeron", False),
        ("Céloron sank it", "Celoron sinks", True),
        ("closes at 9 pm", "9 am", False),
        ("1.5 tonnes", "15", False),
        ("120000", "120001", False),
    ],
)
def test_other_spellings_match_and_other_values_do_not(written, repeated, matches):
    assert all(map(Evidence([Passage(written, "")]).has, terms(repeated))) is matches


@pytest.mark.parametrize(
    ("question", "answer", "statement"),
    [
        (WHEN, "1912", "the Titanic sink: 1912."),
        ("Who was her captain?", "Edward Smith.", "Edward Smith was her captain."),
        ("Was the ship built in Belfast?", "No.", "the ship was built in Belfast."),
        (WHEN, "The Titanic sank in 1912.", "The Titanic sank in 1912."),
    ],
)
def test_a_bare_answer_is_read_with_its_question(question, answer, statement):
    assert [claim.statement for claim in claims(answer, question)] == [statement]


def test_code_courtesies_and_admissions_are_not_claims():
    answer = "Sure!\n```py\nyear = 1999\n```\nIt sank.\nI don't know why.\nAnything else?"
    assert [claim.text for claim in claims(answer, "")] == ["It sank."]


def test_the_values_of_json_are_claims_and_its_keys_are_not():
    first, second = claims('```json\n{"sinkingYear": 1912}\n```\nIt sank.', "")
    assert ([term.key for term in first.terms], second.text) == (["1912"], "It sank.")


@pytest.mark.parametrize(
    ("message", "question"),
    [
        (f"{SHIP}\n\n{WHEN}", WHEN),
        (f"Question: {WHEN}\nContext: {SHIP * 30}\nAnswer:", WHEN),
        ("capital of Peru", "capital of Peru"),
        (f"Summarise this.\n{SHIP}", ""),
    ],
)
def test_the_question_is_found_among_the_passages(message, question):
    assert question_of(Prompt.of(message)) == question


@pytest.mark.parametrize(
    ("messages", "sources"),
    [
        ([("system", f"Use the following context: {SHIP}"), ("user", WHEN)], ["message 1 (system)"]),
        ([("user", f"{SHIP}\n{WHEN}")], ["message 1 (user)"]),
        ([("user", f"Summarise this: {SHIP}")], ["message 1 (user)"]),
        ([("user", "The Titanic sank in 1912. When did it sink?")], ["message 1 (user)"]),
        ([("user", WHEN), ("assistant", ""), ("tool", '{"year": 1912}')], ["message 3 (tool)"]),
        ([("user", "Hello."), ("assistant", SHIP), ("user", WHEN)], []),
        ([("system", "You are a Titanic expert. Answer briefly."), ("user", WHEN)], []),
        ([("system", "The shop opens at nine on weekdays."), ("user", WHEN)], []),
        ([("user", f"I saw a film about the Titanic sinking. {WHEN}")], []),
        ([("user", "Titanic sinking year")], []),
    ],
)
def test_only_what_a_request_states_on_the_subject_is_evidence(messages, sources):
    passages, _ = gather(Prompt(tuple(Message(*message) for message in messages)), "1915", ())
    assert [passage.source for passage in passages] == sources


def test_search_results_on_another_subject_are_dropped():
    stray, apt = Passage("A kitchen sink is made of steel.", "a"), Passage(SHIP, "b")
    assert gather(Prompt.of(WHEN), "1912", [stray, apt]) == ([apt], "search")
    assert gather(Prompt.of(WHEN), "1912", [stray]) == ([], "search")


@pytest.mark.parametrize(
    "text", ['{"items": [{"name": "Tea", "unitPrice": 3}]}', "{'items': [{'name': 'Tea', 'unit_Price': 3}]}"]
)
def test_the_fields_of_a_record_stay_together(text):
    assert [line.text for line in Evidence([Passage(text, "")]).lines] == ["items: name: Tea, unit Price: 3"]


@pytest.mark.parametrize(
    ("claim", "differs"),
    [
        ("It is open 9 am to 5 pm on Mondays and Tuesdays, and 10 am to 2 pm on Wednesday.", False),
        ("It is open Monday through Wednesday from 9 am to 5 pm.", True),
        ("It is open seven days a week.", True),
        ("It is closed on Sundays.", False),
    ],
)
def test_days_must_go_with_their_own_hours(claim, differs):
    assert hours_differ(claim, "Monday: 9:00-17:00, Tuesday: 9:00-17:00, Wednesday: 10:00-14:00") is differs


@given(
    st.lists(st.sampled_from(["Word. ", "word " * 90, "x" * 1500, "\n\n", "\n", " "]), max_size=20).map(
        "".join
    )
)
def test_cutting_loses_nothing(text):
    pieces = list(cut(text))
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(0 < len(piece) <= PASSAGE_CHARACTERS + HEADING_CHARACTERS for piece in pieces)
