import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.answer import Answer
from comeagain.engine.claims import ClaimReader, find_claims, is_factual
from comeagain.engine.prompt import Message, Prompt
from comeagain.engine.text import sentence_ends

PRICE = Prompt.of("What does Starter cost?")


def claims(text, prompt=PRICE):
    return find_claims(prompt, Answer(text))


@pytest.mark.parametrize(
    "text",
    [
        "Great question! Starter costs $19 a month. Let me know if you need anything else.",
        "I'm sorry, Starter costs $19 a month.",
        "## Prices\n\nStarter costs $19 a month. Was that the plan that ends in 44?",
    ],
)
def test_courtesy_is_set_aside_and_hides_no_claim(text):
    assert [claim.said.rstrip(".") for claim in claims(text)] == ["Starter costs $19 a month"]


def test_a_cell_and_a_field_say_what_they_are_about():
    (cell,) = claims("| Plan | Price |\n|---|---|\n| Starter | $19 |")
    assert cell.text == "Starter, Price: $19"
    *_, field = claims('{"plans": [{"name": "Starter", "monthly_price": 19}]}')
    assert (field.path, field.text) == ("/plans/0/monthly_price", "plans Starter, monthly price: 19")


def test_a_short_reply_to_a_follow_up_stands_alone():
    turns = (*PRICE.messages, Message("assistant", "$19."), Message("user", "And for Pro?"))
    assert [claim.text for claim in claims("$49.", Prompt(turns))] == ["What does Pro cost: $49."]


@pytest.mark.parametrize(
    ("message", "factual"),
    [
        ("Wann wurde der Kölner Dom vollendet?", True),
        ("Escribe un poema sobre el mar.", False),
        (
            "Write a short title for this conversation:\n\nUser: When did Rome fall?\nAssistant: In 476.",
            False,
        ),
        ("Answer as below.\nQ: When did Rome fall?\nA: In 476.\nQ: When did Troy fall?\nA:", True),
    ],
)
def test_a_request_asks_for_facts_or_is_free(message, factual):
    assert is_factual(Prompt.of(message)) == factual


PIECES = [
    "Starter costs $19. ",
    "Thanks! ",
    "\n",
    "\n\n",
    "- ",
    "1. ",
    "# ",
    "| a | 2 |\n",
    "```\n",
    '{"a": ',
    "é😀",
]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_text_gives_claims_that_lie_inside_it(text):
    assert all(0 <= claim.start < claim.end <= len(text) for claim in claims(text))


@given(st.lists(st.sampled_from(PIECES[:7]), max_size=14).map("".join))
def test_a_growing_answer_gives_each_claim_once(text):
    reader, answer = ClaimReader(PRICE), Answer(text)
    found = [claim for end in [*sentence_ends(text), None] for claim in reader.read(answer, end)]
    starts = [claim.start for claim in found]
    assert starts == sorted(set(starts))


@pytest.mark.parametrize("question", ["Where do I send returns", "Who runs the depot", "Is it far"])
def test_a_bare_reply_is_joined_with_any_question(question):
    assert [claim.text for claim in claims("Leeds", Prompt.of(f"{question}?"))] == [f"{question}: Leeds"]


def test_an_admission_hides_no_claim_even_without_a_comma():
    assert claims("I'm not sure but I do know that dogs were first bred in Wales.")
    assert not claims("I'm sorry but I couldn't find the price in the documents.")


@pytest.mark.parametrize(
    ("question", "reply", "claims"),
    [
        ("你会在哪个英格兰北部的城市找到皇家军械博物馆？", "利兹", 1),
        ("在人类中，耳痛被称为什么医学术语？", "耳痛被称为耳痛症。", 1),
        ("Who wrote Emma?", "Let me look that up for you.", 0),
        ("Who wrote Emma?", "What a great question!", 0),
    ],
)
def test_the_only_reply_to_a_question_of_fact_is_a_claim_unless_it_is_surely_none(question, reply, claims):
    assert len(find_claims(Prompt.of(question), Answer(reply))) == claims
