import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.reprompt.pause_token import PAUSE
from comeagain.engine.reprompt.pauses import DEFAULT_CUTS, Cuts, Pauser, TaggedWord, abstractness, fit_cuts
from comeagain.models.language import Language

TAG = Language({})
QUESTION = "Who were the owners of the ships associated with the Boston Tea Party?"
THREE_CHUNKS = "In spring the ships of many very rich and famous merchants sailed."


def counted(paused):
    return re.sub(r"(?: \[PAUSE\])+", lambda run: f" <{run[0].count(PAUSE)}>", paused.text)


def test_pauses_go_where_the_paper_puts_them():
    paused = Pauser(TAG)(QUESTION)
    assert counted(paused) == "Who were the owners of <5> the ships associated with <5> the Boston Tea Party?"
    assert paused.pauses == 10


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        ("throughout", "It lies in <5> Peru. Who is the mayor of <5> Lima?"),
        ("question", "It lies in Peru. Who is the mayor of <5> Lima?"),
        ("end", "It lies in Peru. Who is the mayor of Lima? <10>"),
    ],
)
def test_pauses_go_where_the_placement_says(placement, expected):
    pauser = Pauser(TAG, cap=10, placement=placement)
    assert counted(pauser("It lies in Peru. Who is the mayor of Lima?")) == expected
    assert pauser("Who is the mayor of Lima?", protected=[(0, 25)]).pauses == 0


def test_abstractness_is_the_mean_of_the_scaled_scores_over_the_length():
    chunk = [TaggedWord(0, 1, "noun", 5.0), TaggedWord(2, 3, "conjunction", 3.0)]
    assert abstractness(chunk) == (0.75 + 0.75) / 2 / 2


def test_high_mid_and_low_abstractness_give_two_five_and_ten():
    paused = Pauser(TAG, Cuts(0.15, 0.3))(THREE_CHUNKS)
    assert (
        counted(paused) == "In <2> spring the ships of <5> many very rich and <10> famous merchants sailed."
    )


@pytest.mark.parametrize(("cap", "room"), [(13, None), (32, 13)])
def test_under_a_limit_the_neediest_chunk_is_served_first(cap, room):
    paused = Pauser(TAG, Cuts(0.15, 0.3), cap)(THREE_CHUNKS, room=room)
    assert counted(paused) == "In <2> spring the ships of many very rich and <10> famous merchants sailed."


def test_a_protected_range_takes_no_pause():
    text = 'Who sang "Bridge over Troubled Water" in 1970?'
    paused = Pauser(TAG)(text, [(text.index('"'), text.rindex('"') + 1)])
    assert counted(paused) == 'Who sang "Bridge over Troubled Water" in <5> 1970?'


@pytest.mark.parametrize(
    "text",
    [
        "What is it known for?",
        "A state-of-the-art and/or cheap sign-in page",
        "",
        f"Tea of {PAUSE} China or India",
    ],
)
def test_some_texts_have_no_place_for_a_pause(text):
    assert Pauser(TAG)(text) == (text, 0)


def test_cuts_lie_one_deviation_either_side_of_the_mean():
    # The chunks score 0.75 and 0.25.
    assert fit_cuts(["In Rome", "Big ships of Spain"], TAG) == (0.25, 0.75)
    assert fit_cuts(["Hello"], TAG) == DEFAULT_CUTS


@given(
    st.lists(st.sampled_from(["of ", "and ", "ships ", " ", "\n", "é", "-", "("]) | st.text(max_size=3)).map(
        "".join
    ),
    st.integers(-3, 40),
    st.integers(0, 30),
)
def test_pauses_change_nothing_else_and_keep_to_their_room(text, room, start):
    paused = Pauser(TAG)(text, [(start, start + 12)], room)
    assert paused.text.replace(f" {PAUSE}", "") == text
    assert paused.text.count(PAUSE) == paused.pauses <= max(room, 0)
    assert text[start : start + 12] in paused.text
