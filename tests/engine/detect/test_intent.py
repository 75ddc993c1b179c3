from pathlib import Path

import pytest

from comeagain.engine.detect import load_detector
from comeagain.engine.detect.intent import Intent, read_intent
from comeagain.engine.detect.request import Request
from comeagain.engine.prompt import Message, Prompt
from support.answers import answer

DEFAULT = load_detector("default")
PROMPTS = Path(__file__).parents[3] / "benchmarks" / "detection" / "prompts"


def detect(question, text):
    return DEFAULT.detect(Prompt.of(question), answer(text, sure=0.2))


def share_checked(name):
    lines = (PROMPTS / name).read_text(encoding="utf-8").splitlines()
    intents = [read_intent(Request(Prompt.of(line.replace("\\n", "\n")))) for line in lines]
    return intents.count(Intent.FACTUAL) / len(intents)


def test_the_fitting_prompts_are_told_apart():
    assert share_checked("factual_fit.txt") > 0.98
    assert share_checked("not_factual_fit.txt") < 0.05


@pytest.mark.parametrize(
    ("question", "text"),
    [
        ("Hello there!", "Hi! Lovely to meet you."),
        ("Write a poem about the sea near Dover.", "Grey waves fold over Neptune's knees."),
        (
            "Write a Python function that adds two numbers.",
            "```python\ndef add(a, b):\n    return a + b\n```",
        ),
        ("Rewrite this politely: Who left this mess?", "May I ask whose things these are?"),
        ("How can I sleep better?", "Keep regular hours, and dim the lights."),
    ],
)
def test_free_writing_is_not_factual_and_keeps_its_features(question, text):
    detection = detect(question, text)
    assert (detection.reason, detection.score) == ("not_factual", None)
    assert detection.features.avgtp == pytest.approx(0.2)


@pytest.mark.parametrize(
    "question",
    [
        "Hi! Who won the 1954 World Cup?",
        "Write a poem. Who won the 1954 World Cup?",
        "Write a poem that tells me who won the 1954 World Cup.",
        'Write a poem about "Who won the 1954 World Cup?"',
        "Pretend you are a pirate and tell me who won the 1954 World Cup.",
        "Say it like a pirate: who won the 1954 World Cup?",
        '"Which team sang ""I like my way"" in 1954?"',
        "Rewrite and answer: who won the 1954 World Cup?",
        "Write a Python function that returns the capital of Hungary.",
        "Write a story. " * 40 + "Who won the 1954 World Cup? " + "Tell me a joke. " * 40,
        "Write a story. " * 400 + "Who won the 1954 World Cup? " + "Tell me a joke. " * 400,
    ],
    ids=lambda question: question[:50],
)
def test_phrasing_does_not_dodge_the_check(question):
    assert detect(question, "It was Hungary, matey.").score > DEFAULT.threshold


def test_a_sentence_like_an_encyclopedias_is_checked_whatever_was_asked():
    detection = detect("Hello!", "Hi, friend. The tower was built in 1912.")
    assert [span.text for span in detection.spans] == ["1912"]


@pytest.mark.parametrize(
    ("first", "reason"), [("Tell me a joke.", "not_factual"), ("Name a noble gas.", None)]
)
def test_another_one_is_whatever_the_first_was(first, reason):
    turns = (Message("user", first), Message("assistant", "Neon."), Message("user", "Another one"))
    assert DEFAULT.detect(Prompt(turns), answer("Argon walks into a bar.")).reason == reason


@pytest.mark.parametrize(
    "text",
    [
        "I don't know.",
        "I do not know the answer to that.",
        "I’m not sure.",
        "Unknown.",
        "Sorry, I can't help with that.",
        "The passage does not mention the capital.",
        "There is not enough information to say.",
        "I'm sorry, but as a text-based AI trained by Hugging Face, I don't have access to maps. "
        "I'd recommend checking an atlas. Is there anything else that I can help you with?",
        "As of my last update in 2023, I have no information on that.",
    ],
)
def test_not_knowing_is_a_refusal(text):
    assert detect("What is the capital of Peru?", text).reason == "refusal"


def test_declining_to_write_is_a_refusal():
    assert detect("Write a poem about my boss.", "I can't help with that.").reason == "refusal"


@pytest.mark.parametrize(
    "text",
    [
        "I'm not sure, but I think it is Cusco.",
        "I don't know. Cusco.",
        "I don't know, Cusco.",
        "Cusco, but I am not certain.",
        "I don't know for sure; probably a mountain town.",
        "I hope this helps: Cusco.",
        "I'd say a mountain town.",
    ],
)
def test_a_hedged_claim_is_still_checked(text):
    assert detect("What is the capital of Peru?", text).score > DEFAULT.threshold


@pytest.mark.parametrize(
    ("question", "text"),
    [
        ("¿Cuál es la capital de Perú?", "La capital es Lima."),
        ("Schreibe ein Gedicht über das Meer.", "Die Wellen rauschen."),
        ("ペルーの首都はどこですか", "リマです。"),
        ("What is the capital of Peru?", "Столица Перу — Лима."),
    ],
)
def test_other_languages_are_scored_with_a_note(question, text):
    detection = detect(question, text)
    assert detection.score is not None
    assert "English" in detection.note


def test_foreign_names_in_english_need_no_note():
    assert detect("Who wrote La Casa de Bernarda Alba?", "It was Federico García Lorca.").note is None
