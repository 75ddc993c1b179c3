import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.entailment import PairScores
from comeagain.engine.reprompt.details import keeps_details
from comeagain.engine.reprompt.gates import gate, word_edits
from comeagain.runtime.reprompt import load_reader
from comeagain.runtime.settings import Settings

WORDS = [
    "Who",
    "which",
    "of",
    "by",
    "Ann's",
    "wife",
    "killed",
    "3",
    "feet",
    "not",
    "'x y'",
    "is",
    "?",
    "é",
    ".",
]


@pytest.fixture(scope="module")
def read():
    return load_reader(Settings())


@pytest.mark.parametrize(
    ("question", "faithful", "changed"),
    [
        ("Who played 59 times?", "Name the person who played 59 times.", "Who played 59 years?"),
        ("Who won in 1912?", "In 1912, who won?", "Who won in 1921?"),
        ("What is new in 3.11.2?", "Tell me what is new in 3.11.2.", "What is new in 3.12.2?"),
        ("Who won on 12.05.2020?", "On 12.05.2020, who won?", "Who won on 13.06.2020?"),
        ("Who won 2 million?", "Name the winner of 2,000,000.", "Who won 2 billion?"),
        ("Who is on at 9:30 pm?", "At 21:30, who is on?", "Who is on at 9:30 am?"),
        ("How far is it in miles?", "How many miles away is it?", "How many kilometres away is it?"),
        ("Which gas is 78% of air?", "Name the gas that is 78% of air.", "Name the gas that is 78 of air."),
        ("Which birds can't fly?", "Name the birds that cannot fly.", "Name the birds that can fly."),
        ("Quel oiseau ne vole pas ?", "Quel oiseau n'a jamais volé ?", "Quel oiseau vole ?"),
        ("Who sang 'Let It Be'?", "Tell me who sang 'Let It Be'.", "Tell me who sang 'Let it be'."),
        ("What does `f(x)` do?", "Tell me what `f(x)` does.", "Tell me what `f(X)` does."),
        ("What is at http://a.org/B?", "Tell me what is at http://a.org/B.", "What is at http://a.org/b?"),
        ("Who won, in one word?", "In one word, who won?", "Who won, in a word?"),
        ("Who leads Iceland?", "Who is Iceland's leader?", "Who leads Ireland?"),
        ("What has vitamin C?", "Vitamin C is in what?", "What has vitamin D?"),
        ("What is 10 - 3?", "Work out 10 - 3.", "What is 3 / 10?"),
        ("How many seconds has a day?", "A day has how many seconds?", "How many minutes has a day?"),
        ("Who leads Austria?", "Who is the Austrian leader?", "Who leads Australia?"),
        ("who wrote frankenstien", "Who is the author of Frankenstein?", "Did Shelley write Frankenstein?"),
    ],
)
def test_details_must_survive(question, faithful, changed):
    assert keeps_details(question, faithful)
    assert not keeps_details(question, changed)


@pytest.mark.slow
def test_each_gate_names_its_rejections(read):
    expected = {
        "Can you tell me how many grams are in a pound?": None,
        "How many grams are in each pound?": "too_close",
        "": "not_a_rewording",
        "Can you tell me how many ounces are in a pound?": "changed_detail",
        "Can you tell me why there are grams in a pound?": "not_entailed",
    }
    candidates = gate("How many grams are in a pound?", [*expected, *expected], read)
    assert [(candidate.text, candidate.rejected) for candidate in candidates] == list(expected.items())


@pytest.mark.parametrize(
    ("question", "faithful", "changed"),
    [
        ("Which team did Peru beat?", "What side was defeated by Peru?", "Name the team that beat Peru."),
        (
            "Who built the old mill?",
            "By whom was the old mill constructed?",
            "By whom was the old mill sold?",
        ),
        ("Which wild cat is largest?", "What is the biggest wild cat?", "What is the biggest cat?"),
        (
            "Qui a construit ce pont ?",
            "Par qui ce pont a-t-il été bâti ?",
            "Par qui ce pont a-t-il été détruit ?",
        ),
    ],
)
@pytest.mark.slow
def test_the_model_passes_free_synonyms_and_stops_a_changed_meaning(read, question, faithful, changed):
    assert [each.rejected for each in gate(question, [faithful, changed], read)] == [None, "not_entailed"]


@pytest.mark.parametrize("failing", [0, 1])
def test_without_a_head_entailment_must_be_sure_both_ways(failing):
    def read(pairs, _):
        return [PairScores(0.9 if index == failing else 0.99, 0, 0) for index in range(len(pairs))]

    (candidate,) = gate("Who wrote Emma?", ["Name the person who wrote Emma."], read)
    assert (candidate.rejected, candidate.entailment) == ("not_entailed", 0.9)


def test_edit_distance_counts_words():
    assert word_edits("Who wrote the novel Emma?", "who penned Emma, then") == 4


@given(*[st.lists(st.sampled_from(WORDS), max_size=9).map(" ".join)] * 2)
def test_any_text_keeps_its_own_details_and_none_gains_a_negation(text, other):
    assert keeps_details(text, text)
    assert ("not" in text.split()) == ("not" in other.split()) or not keeps_details(text, other)
