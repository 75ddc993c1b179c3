import msgspec
import pytest

from comeagain.engine.errors import ComeAgainError
from comeagain.engine.prompt import Prompt
from comeagain.runtime.dialects import Chat
from comeagain.training.checker.tables import read_examples
from comeagain.training.datasets import Asking, read_cases, read_questions
from comeagain.training.evaluation.evidence import read_labelled
from comeagain.training.recordings import Recording, read_recordings
from comeagain.training.scoring import read_exchanges
from support.calibration import write_lines


@pytest.fixture
def read(tmp_path):
    return lambda row, asking=None: read_cases(write_lines(tmp_path / "a.jsonl", [row]), asking=asking)[0]


@pytest.mark.parametrize(
    ("columns", "text", "gold", "wrong"),
    [
        ({}, None, None, None),
        ({"answer": "Ada"}, None, ["Ada"], None),
        ({"answer": "Ada", "aliases": ["Lovelace"]}, None, ["Lovelace", "Ada"], None),
        ({"gold": "Ada|Lovelace"}, None, ["Ada", "Lovelace"], None),
        ({"gold": "Ada", "answer": "Bob"}, "Bob", ["Ada"], None),
        ({"answer": "Ada", "response": "Bob"}, "Bob", ["Ada"], None),
        ({"response": "Bob"}, "Bob", None, None),
        ({"answer": "Bob", "Hallucinated": "yes"}, "Bob", None, True),
        ({"answer": "Bob", "correct": 1}, "Bob", None, False),
        ({"answer": "Bob", "correct": "incorrect"}, "Bob", None, True),
        ({"answer": "Bob", "label": "Hallucinated"}, "Bob", None, True),
    ],
)
def test_the_columns_decide_what_a_row_means(read, columns, text, gold, wrong):
    case = read({"question": "Who?", **columns})
    assert (case.text, case.question.gold, case.question.wrong) == (text, gold, wrong)


def test_a_passage_goes_before_its_question(read):
    case = read({"question": "Who?", "context": "Ada did."}, Asking(system="Be brief."))
    assert case.question.prompt.messages == Prompt.of("Ada did.\n\nWho?", "Be brief.").messages


@pytest.mark.parametrize(
    "column", [{"contexts": ["Ada did."]}, {"context": {"text": "Ada did.", "source": "a"}}]
)
def test_a_context_may_be_a_list_or_an_object(read, column):
    assert read({"question": "Who?", **column}).question.prompt.question == "Ada did.\n\nWho?"


def test_questions_are_buried_among_other_passages_whatever_their_title(tmp_path):
    rows = [{"title": "Force", "question": f"Q{n}?", "context": f"P{n}.", "answer": "A|B"} for n in range(4)]
    path = write_lines(tmp_path / "a.jsonl", [*rows, {"question": "Without a gold answer?"}])
    questions = read_questions(path, start=1, distractors=2)
    parts = [each.prompt.question.split("\n\n") for each in questions]
    assert [(each[1], each[3], len(set(each))) for each in parts] == [
        (f"P{n}.", f"Q{n}?", 4) for n in (1, 2, 3)
    ]
    assert questions[0].gold == ["A", "B"]
    with pytest.raises(ComeAgainError, match="4 distractors need more"):
        read_questions(path, distractors=4)


def test_a_conversation_may_have_content_parts(read):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Who?"}]}]
    assert read({"messages": messages}).question.prompt.messages == Prompt.of("Who?").messages


CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"id": "KT-20418"}'}}
TOOL_LOOP = [
    {"role": "developer", "content": "Use the tools."},
    {"role": "user", "content": [{"type": "text", "text": "Where is it?"}, {"type": "image_url"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Not found."},
]


def test_tool_calls_survive_in_the_recorded_answers(read, tmp_path):
    question = read({"messages": TOOL_LOOP}).question
    recorded = Recording(**msgspec.structs.asdict(question), text="Lost.", tokens=["Lost."], logprobs=[-1])
    [again] = read_recordings(write_lines(tmp_path / "answers.jsonl", [msgspec.to_builtins(recorded)]))
    assert again.prompt.messages == Chat({"messages": TOOL_LOOP}).prompt(()).messages


def test_a_conversation_gets_the_passages_that_it_does_not_quote(read):
    messages = [{"role": "system", "content": "Notes: Ada did."}, {"role": "user", "content": "Who?"}]
    case = read({"messages": messages, "contexts": ["Ada did.", "Bob helped."]})
    assert case.question.prompt.messages == Prompt.of("Bob helped.\n\nWho?", "Notes: Ada did.").messages


@pytest.mark.parametrize(
    "columns",
    [
        {"answer": "Lost.", "wrong": "yes"},
        {"answer": "The gold answer.", "response": "Lost.", "correct": False},
        {"completion": "Lost.", "label": "hallucinated"},
    ],
)
def test_every_command_reads_a_labelled_row_alike(tmp_path, columns):
    path = str(write_lines(tmp_path / "a.jsonl", [{"messages": TOOL_LOOP, **columns}]))
    messages = Chat({"messages": TOOL_LOOP}).prompt(()).messages
    [case], [measured], [scored] = read_cases(path), read_labelled(path), read_exchanges(path)
    [(prompt, [trained])] = read_examples(path)
    assert (case.question.prompt.messages, case.text, case.question.wrong) == (messages, "Lost.", True)
    assert (measured.prompt.messages, measured.answer, measured.wrong) == (messages, "Lost.", True)
    assert (prompt.messages, trained.text, trained.is_wrong) == (messages, "Lost.", True)
    assert (scored.prompt.messages, scored.answer) == (messages, "Lost.")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Who?", "answer": "Bob", "label": 1}, "could mean either"),
        ({"question": "Who?", "wrong": True}, 'no column "answer"'),
        ({"messages": "Who?"}, "must be a JSON list"),
        ({"messages": [{"role": "System", "content": "Ada did."}, *TOOL_LOOP]}, "role is 'System'"),
        ({"messages": []}, "no message from the user"),
        ({"question": "Who?", "tokens": ["a"], "logprobs": [0]}, "not a recorded answer"),
    ],
)
def test_a_row_that_could_be_misread_is_an_error(read, row, message):
    with pytest.raises(ComeAgainError, match=f"line 1: .*{message}"):
        read(row)
