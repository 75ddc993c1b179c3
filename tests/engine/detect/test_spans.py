import pytest

from comeagain.engine.detect import load_detector
from comeagain.engine.prompt import Prompt
from support.answers import answer

DEFAULT = load_detector("default")


def spans(question, marked):
    return DEFAULT.detect(Prompt.of(question), answer(marked)).spans


@pytest.mark.parametrize(
    ("question", "marked", "text", "category"),
    [
        ("Who built it?", "It was Edwin<0.05> Lutyens.", "Edwin Lutyens", "person"),
        ("Tell me about the hall.", "It was built by Lutyens<0.05>.", "Lutyens", "person"),
        ("Tell me about the hall.", "It honours Queen<0.05> Anne.", "Queen Anne", "person"),
        ("Tell me about the hall.", "It stands in Rio<0.05> de Janeiro.", "Rio de Janeiro", "location"),
        ("Who launched it?", "It was NASA<0.05>.", "NASA", "other"),
        ("Who won the cup?", "Uruguay<0.05> won.", "Uruguay", "location"),
        ("Which city is it?", "It is Zorvath<0.05>.", "Zorvath", "location"),
        ("When was it built?", "In 1912<0.05>.", "1912", "time"),
        ("When was it built?", "On 4<0.05> July 1776.", "4 July 1776", "time"),
        ("When was it built?", "In March<0.05>.", "March", "time"),
        ("How many live there?", "About 1,000<0.05>,000.", "1,000,000", "number"),
        ("How many rooms has it?", "It has 1912<0.05>.", "1912", "number"),
        ("How many rooms has it?", "It has seven<0.05>.", "seven", "number"),
        ("What is it made of?", "It is made of basalt<0.05>.", "basalt", "other"),
    ],
)
def test_the_doubtful_words_have_a_category(question, marked, text, category):
    assert [(span.text, span.category) for span in spans(question, marked)] == [(text, category)]


def test_offsets_count_code_points():
    (span,) = spans("Who painted it?", "🙂 “It” was Miró<0.05>.")
    assert (span.start, span.end, span.text) == (11, 15, "Miró")


def test_the_least_likely_span_carries_the_score():
    detection = DEFAULT.detect(Prompt.of("Who built it?"), answer("Wren<0.3> did, in Oslo, in 1912<0.02>."))
    name, year = detection.spans
    assert (name.text, year.text) == ("Wren", "1912")
    assert name.score < year.score == detection.score


def test_a_very_long_answer_keeps_its_riskiest_spans_in_order():
    found = spans("List them.", " ".join(f"Then came Name{n}<0.001>." for n in range(120)))
    assert len(found) == 50
    assert [span.start for span in found] == sorted(span.start for span in found)
