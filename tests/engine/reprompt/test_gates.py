import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.entailment import Inference
from comeagain.engine.reprompt.details import keeps_details
from comeagain.engine.reprompt.gates import as_statement, gate, word_edits
from comeagain.models.entailment import load_entailment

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


@pytest.mark.parametrize(
    ("question", "faithful", "changed"),
    [
        (
            "Ann was the wife of which king?",
            "Name the king Ann was the wife of.",
            "Which king was the wife of Ann?",
        ),
        ("Which team did Brazil beat?", "Brazil beat which team?", "Which team beat Brazil?"),
        ("What causes tides?", "Tell me what causes tides.", "Tell me what tides cause."),
        (
            "What is the base of soup?",
            "Tell me what the base of soup is.",
            "Tell me what soup is the base of.",
        ),
        ("Who won the final?", "Tell me who won the final.", "Tell me who won the semifinal."),
        ("How old is Ann?", "Tell me how old Ann is.", "Tell me how Ann is old."),
        ("Who killed Abel?", "Abel was killed by whom?", "Who was killed by Abel?"),
        ("What flies from Oslo to Rome?", "What flies to Rome from Oslo?", "What flies from Rome to Oslo?"),
        ("Who played 59 times?", "Name the person who played 59 times.", "Who played 59 years?"),
        ("Which gas is 78% of air?", "Name the gas that is 78% of air.", "Name the gas that is 78 of air."),
        ("Which birds can't fly?", "Name the birds that cannot fly.", "Name the birds that can fly."),
        ("Which wild cat is largest?", "Name the wild cat that is biggest.", "Which cat is largest?"),
        ("Who sang 'Let It Be'?", "Tell me who sang 'Let It Be'.", "Tell me who sang 'Let it be'."),
        ("What does `f(x)` do?", "Tell me what `f(x)` does.", "Tell me what `f(X)` does."),
        ("What is at http://a.org/B?", "Tell me what is at http://a.org/B.", "What is at http://a.org/b?"),
        ("When did she marry him?", "Tell me when she married him.", "Tell me when she married."),
        ("Who won, in one word?", "In one word, who won?", "Who won, in a word?"),
        ("Where was Ann born?", "Name the place where Ann was born.", "When was Ann born?"),
        ("Is tin a metal?", "Can you tell me whether tin is a metal?", "Tin is a metal."),
        ("Who is the pope?", "Tell me who the pope is.", "Tell me who the pope was."),
        ("What does déjà mean?", "Tell me what déjà means.", "Tell me what deja means."),
    ],
)
def test_details_must_survive(question, faithful, changed):
    assert keeps_details(question, faithful)
    assert not keeps_details(question, changed)


def test_each_gate_names_its_rejections():
    expected = {
        "Can you tell me how many grams are in a pound?": None,
        "How many grams are in one pound?": "too_close",
        "": "not_a_rewording",
        "Can you tell me how many ounces are in a pound?": "changed_detail",
        "Can you tell me how many pounds are in a gram?": "not_entailed",
    }
    entail = load_entailment("cross-encoder/nli-deberta-v3-small")
    candidates = gate("How many grams are in a pound?", [*expected, *expected], entail)
    assert [(candidate.text, candidate.rejected) for candidate in candidates] == list(expected.items())


@pytest.mark.parametrize("failing", [0, 1])
def test_entailment_must_hold_both_ways(failing):
    def entail(pairs):
        return [Inference(0.1 if index == failing else 0.99, 0, 0) for index in range(len(pairs))]

    (candidate,) = gate("Who wrote Emma?", ["Name the person who wrote Emma."], entail)
    assert (candidate.rejected, candidate.entailment) == ("not_entailed", 0.1)


@pytest.mark.parametrize(
    "wording",
    [
        "Which river flows through Lyon?",
        "Name the river that flows through Lyon.",
        "Can you tell me which river flows through Lyon?",
        "What is the name of the river that flows through Lyon?",
        "A certain river flows through Lyon. Which river is it?",
        "The river that flows through Lyon is called what?",
    ],
)
def test_every_form_becomes_a_statement(wording):
    assert as_statement(wording) == "Some river flows through Lyon."


def test_edit_distance_counts_words():
    assert word_edits("Who wrote the novel Emma?", "who penned Emma, then") == 4


@given(*[st.lists(st.sampled_from(WORDS), max_size=9).map(" ".join)] * 2)
def test_any_text_keeps_its_own_details_and_none_gains_a_negation(text, other):
    assert keeps_details(text, text)
    assert ("not" in text.split()) == ("not" in other.split()) or not keeps_details(text, other)
