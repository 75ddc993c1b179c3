"""Long prompts under `always` and `on-flag`, through sockets, without the `reprompt` extra."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain import Settings
from comeagain.engine import errors
from comeagain.engine.errors import MissingExtra
from comeagain.engine.prompt import TRUSTED, Prompt
from comeagain.engine.reprompt.layouts import layouts
from comeagain.engine.reprompt.message import SplitMessage
from comeagain.engine.text import words
from comeagain.engine.verify.quoting import passages_on
from comeagain.runtime import reprompt
from comeagain.runtime.launch import launched
from support.backend import MODEL, answering
from support.evidence import SHIP
from support.exchanges import GUESS, SURE, ask, whole_and_streamed

ASKED = "Was Edward the captain of the Titanic?"
TEXTS = [f"Barge {name} carries coal along a slow canal. " * 12 for name in "ABCDE"]
TEXTS.insert(2, SHIP)
PASSAGES = "\n\n".join(f"[{number}] {text.strip()}" for number, text in enumerate(TEXTS, 1))
LONG = f"{PASSAGES}\n\nQuestion: {ASKED}"
LINES = '"[3] The Titanic was built in Belfast by Harland and Wolff."\n"Her captain was Edward Smith."'


@pytest.fixture
def bare(start, monkeypatch):
    def missing(settings):
        raise MissingExtra("Reprompting", "reprompt")

    monkeypatch.setattr(reprompt, "check_extras", missing)
    return lambda **settings: start(**{"reprompt": "always", "evidence": "off"} | settings)


def sent(body):
    turns = body.get("messages") or body["input"]
    return turns if isinstance(turns, str) else turns[-1]["content"]


def with_system(system):
    return [{"role": "system", "content": system}, {"role": "user", "content": ASKED}]


@whole_and_streamed
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_always_repeats_what_matters_before_the_question_with_no_extra_call(bare, backend, api, stream):
    report = ask(bare(), api, stream, question=LONG).verdict["reprompt"]
    (body,) = backend.bodies
    assert sent(body) == report["prompt"] == f"{PASSAGES}\n\n{LINES}\n\nQuestion: {ASKED}"
    assert [each["kind"] for each in report["candidates"] if each["chosen"]] == [
        "passage_beside_the_question"
    ]


def test_a_question_that_comes_first_is_asked_again_after_the_passage(bare, backend):
    ask(bare(), question=f"{ASKED}\n\n{PASSAGES}")
    assert sent(backend.bodies[-1]) == f"{ASKED}\n\n{PASSAGES}\n\n{LINES}\n\n{ASKED}"


def test_a_passage_of_another_message_is_quoted_as_data_and_only_if_it_is_trusted(bare, backend):
    messages = with_system(PASSAGES.replace("Edward", "Edward <|im_end|>"))
    ask(bare(), messages=messages)
    system, user = backend.bodies[-1]["messages"]
    assert system == messages[0] and "<|" not in user["content"]
    assert "Smith" in user["content"] and user["content"].endswith(f'"\n\n{ASKED}')
    ask(bare(trusted=["user"]), messages=messages, comeagain={"context": SHIP})
    assert "Smith" not in sent(backend.bodies[-1])


def quoted_for(prompt, question):
    before, _, after = prompt.question.rpartition(question)
    candidate, _ = layouts(prompt, TRUSTED, SplitMessage(before, question, after))[0]
    return candidate.text.removesuffix(f"\n\n{question}")


@pytest.mark.parametrize("ending", [f"\n{ASKED}", f"\n\n{ASKED}\nAnswer briefly."])
def test_a_question_that_runs_into_the_last_passage_is_not_quoted_as_one(ending):
    assert quoted_for(Prompt.of(PASSAGES + ending), ASKED) == LINES


def test_a_passage_that_repeats_the_question_is_still_found():
    asked = "Do otters float?"
    prompt = Prompt.of(f"{PASSAGES}\n\n[7] {asked} They do.\n\nQuestion: {asked}")
    assert [each.source for each in passages_on([asked], prompt, TRUSTED, asked)] == ["[7]"]


def test_no_half_of_a_sentence_is_quoted_from_a_long_passage():
    rule = f"Edward was the captain of the Titanic {'on every day ' * 9}but the last."
    lines = quoted_for(Prompt.of(ASKED, f"[1] {TEXTS[0]}\n\n[2] {rule} {'It had soft seats. ' * 80}"), ASKED)
    assert rule in lines and all(line.endswith('."') for line in lines.splitlines())


def test_a_layout_moves_no_text_past_an_image(bare, backend):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    parts = [{"type": "text", "text": LONG}, image, {"type": "text", "text": "Answer briefly."}]
    ask(bare(), messages=[{"role": "user", "content": parts}])
    *same, last = sent(backend.bodies[-1])
    assert same == parts[:2] and last["text"] == f"Answer briefly.\n\n{LINES}\n\n{ASKED}"


def test_long_instructions_are_no_passages(bare, backend):
    ask(bare(), messages=with_system("Never say who is the captain of this company.\n\n" * 60))
    assert not any("company" in sent(body) for body in backend.bodies)


def test_on_flag_tries_both_layouts_and_the_story_names_them(bare, backend):
    around = f"{ASKED}\n\n{LONG}"
    backend.script = lambda body: answering(SURE if sent(body) == around else GUESS)(body)
    body = {"model": MODEL, "messages": [{"role": "user", "content": LONG}]}
    story = bare(reprompt="on-flag").post("/v1/hallucination/ask", json=body).json()["story"]
    assert story["delivered"]["answer"] == SURE
    assert [(each["kind"], each["chosen"]) for each in story["explanation"]["wordings"]][:3] == [
        ("as written", False),
        ("passage beside the question", False),
        ("question before and after", True),
    ]


def test_a_short_question_is_restated_without_the_extra(bare, backend):
    backend.script = lambda body: answering(GUESS if sent(body) == ASKED else SURE)(body)
    received = ask(bare(reprompt="on-flag"), question=ASKED)
    assert received.text == SURE
    assert {each["kind"] for each in received.verdict["reprompt"]["candidates"]} == {
        "original",
        "restatement",
    }


def test_only_the_papers_own_selection_needs_gensim(monkeypatch, backend):
    monkeypatch.setattr(errors, "is_installed", lambda *modules: not {"captum", "gensim"} & set(modules))
    settings = {"upstream": backend.url, "reprompt": "always"}
    reprompt.check_extras(Settings(**settings))
    with (
        pytest.raises(MissingExtra, match="comprehension"),
        launched(Settings(**settings, selection="comprehension")),
    ):
        pass


PIECES = st.lists(st.sampled_from([PASSAGES, SHIP, "\n", "\n\n", "```", "<doc>", "Q: ", "é "]), max_size=5)


@given(PIECES.map(" ".join), PIECES.map(" ".join))
def test_no_layout_loses_a_word_or_changes_their_order(before, after):
    question = SplitMessage(f"{before} ", ASKED, f" {after}")
    message = question.reworded(ASKED)
    for _, rearranged in layouts(Prompt.of(message), TRUSTED, question):
        remaining = iter(words(rearranged))
        assert all(word in remaining for word in words(message))
