import json

import pytest

from comeagain.engine.errors import ComeAgainError
from comeagain.models.language import Language
from comeagain.models.tuned import TuningRecipe
from comeagain.training.tuning.data import TuningExample, draw_splits, read_commonsense, read_squad, shorten
from support.tuning import COMMONSENSE, SQUAD

ASKED = {"question": "Who came?", "answers": [{"text": "Ann", "answer_start": 0}]}
UNANSWERABLE = {"question": "Who left?", "answers": [], "is_impossible": True}
CHOICES = [{"label": label, "text": text} for label, text in zip("ABC", ["sea", "sea", "sky"], strict=True)]


def saved(tmp_path, content):
    path = tmp_path / ("data.csv" if isinstance(content, str) else "data.json")
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return str(path)


@pytest.mark.parametrize(
    "content",
    [
        {
            "version": "v2.0",
            "data": [{"paragraphs": [{"context": "Ann came.", "qas": [ASKED, UNANSWERABLE]}]}],
        },
        {"context": "Ann came.", "question": "Who came?", "answers": {"text": ["Ann"], "answer_start": [0]}},
        "\ufeffContext;Question;Answer\r\nAnn came.;Who came?;Ann\r\n;;\r\n",
    ],
    ids=["authors", "hub", "spreadsheet"],
)
def test_squad_reads_alike_in_each_layout(tmp_path, content):
    assert read_squad(saved(tmp_path, content)) == [TuningExample("Who came?", ("Ann",), "Ann came.")]


@pytest.mark.parametrize(
    "content",
    [
        {"answerKey": "C", "question": {"stem": "Where?", "choices": CHOICES}},
        {
            "answerKey": "C",
            "question": "Where?",
            "choices": {"label": list("ABC"), "text": ["sea", "sea", "sky"]},
        },
        "Question,Choices,Answer Key\nWhere?,sea | sea | sky,c\n",
        "question,choices,answer\nWhere?,\"['sea', 'sky']\",sky\n",
    ],
    ids=["authors", "hub", "spreadsheet", "pandas"],
)
def test_commonsense_reads_alike_in_each_layout(tmp_path, content):
    assert read_commonsense(saved(tmp_path, content)) == [
        TuningExample("Where?", ("sky",), options=("sea", "sky"))
    ]


@pytest.mark.parametrize(
    ("read", "content", "cause"),
    [
        (read_squad, {"context": "A", "question": "B"}, 'no column "answers"'),
        (read_squad, {"data": [1]}, "must list articles"),
        (read_squad, {**ASKED, "context": "word " * 2000}, "longer than 8,000 characters"),
        (read_commonsense, {"question": "A", "choices": CHOICES, "answerKey": "F"}, "'F' is not among"),
        (read_commonsense, {"question": "A", "choices": 5, "answerKey": "A"}, "must be a list"),
    ],
)
def test_bad_data_is_refused_with_its_line_and_cause(tmp_path, read, content, cause):
    with pytest.raises(ComeAgainError, match=f"line 1: .*{cause}"):
        read(saved(tmp_path, content))


RECIPE = TuningRecipe(model="any")


def test_a_short_file_is_used_whole_and_no_held_out_question_is_trained_on():
    splits = draw_splits(read_squad(SQUAD) * 2, read_commonsense(COMMONSENSE), RECIPE, Language({}))
    trained = {example.question for example in splits.squad + splits.commonsense}
    assert (len(splits.squad), len(splits.commonsense), len(splits.held_out)) == (8, 14, 6)
    assert trained.isdisjoint(example.question for example in splits.held_out)


def test_data_with_nowhere_to_pause_is_refused():
    with pytest.raises(ComeAgainError, match="commonsense_qa has 0 usable examples"):
        draw_splits(read_squad(SQUAD), [TuningExample("Why?", ("So",))], RECIPE, Language({}))


def test_a_passage_is_shortened_around_its_answer():
    example = TuningExample(
        "Who?", ("Ann",), "One is far. Two is near. Ann is here. Four is near. Five is far."
    )
    assert shorten(example, 10).passage == "Two is near. Ann is here. Four is near."
    assert shorten(example, 1).passage == "Ann is here."


def test_naming_several_options_is_not_an_answer():
    example = TuningExample("Where?", ("river bank",), options=("river bank", "bank", "sea"))
    assert example.is_answered_by("On the river bank.")
    assert not example.is_answered_by("The river bank or the sea.")
