import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.draft import Draft
from support.answers import tokens

THOUGHT, SAID = "Perhaps Cusco.", "It is Lima."
ARGUMENTS = '{"order": "A77"}'
NAMED = f'{{"name": "track", "arguments": {ARGUMENTS}}}'


def read(text, **fields):
    return Draft([text], tokens=tokens(text), **fields).answer()


def written(aligned):
    return "".join(aligned.text[start:end] for start, end in zip(aligned.starts, aligned.ends, strict=True))


@pytest.mark.parametrize(
    "form",
    [
        "<think>{}</think>\n\n",
        "{}\n</think>\n\n",
        "<thinking>{}</thinking>",
        "<seed:think>{}</seed:think>",
        "[THINK]{}[/THINK]",
        "◁think▷{}◁/think▷",
        "<think>{}</think>\n<answer>\n",
        "<|START_THINKING|>{}<|END_THINKING|><|START_RESPONSE|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
        "analysis{}assistantfinal",
        "<|channel>thought\n{}<channel|>",
        "Here is my thought process: {} Here is my response: ",
    ],
)
def test_each_familys_inline_reasoning_is_no_part_of_the_answer(form):
    text = form.format(THOUGHT) + SAID
    answer, start = read(text)
    assert (answer.text, text[start:], written(answer)) == (SAID, SAID, SAID)
    assert written(answer.reasoning).strip() == THOUGHT


@pytest.mark.parametrize(
    "text",
    [
        "R1 ends its reasoning with `</think>` and then answers.",
        "It wraps its thoughts in <think> and </think> tags.",
        "Qwen writes <tool_call> before a call.",
        "<think>Never closed, and not cut off.",
        '{"name": "Ada Lovelace", "parameters": {"born": 1815}}',
    ],
)
def test_text_that_only_resembles_markup_is_the_answer(text):
    answer, start = read(text)
    assert (answer.text, start, answer.calls) == (text, 0, [])


def test_reasoning_that_was_cut_off_leaves_no_answer():
    assert read("[THINK]Perhaps", truncated=True)[0].text == ""


@pytest.mark.parametrize(
    "markup",
    [
        f"<tool_call>\n{NAMED}\n</tool_call>",
        f"<tool_call>{NAMED}",
        f"[TOOL_CALLS] [{NAMED}]",
        f"[TOOL_CALLS]track[ARGS]{ARGUMENTS}",
        f"<|python_tag|>{NAMED.replace('arguments', 'parameters')}",
        f"<function=track>{ARGUMENTS}</function>",
        f"<|channel|>commentary to=functions.track <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.track:0<|tool_call_argument_begin|>{ARGUMENTS}"
        "<|tool_call_end|><|tool_calls_section_end|>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>track\n```json\n{ARGUMENTS}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ],
)
def test_each_familys_inline_call_is_a_call(markup):
    answer, _ = read(f"One moment. {markup}")
    (call,) = answer.calls
    assert (answer.text, written(answer), answer.calls_tool) == ("One moment.", "One moment.", True)
    assert (call.name, call.text, written(call)) == ("track", ARGUMENTS, ARGUMENTS)


def test_a_bare_call_and_one_in_tags_are_calls():
    assert [call.text for call in read(NAMED)[0].calls] == [ARGUMENTS]
    answer, _ = read(
        "<tool_call>\n<function=track>\n<parameter=order>\nA77\n</parameter>\n</function>\n</tool_call>"
    )
    assert (answer.text, answer.calls[0].name) == ("", "track")


def test_text_between_calls_keeps_its_place():
    text = f"<tool_call>{NAMED}</tool_call> {SAID} <tool_call>{NAMED}</tool_call>"
    answer, _ = read(text)
    assert (len(answer.calls), answer.text.index(SAID), written(answer).strip()) == (
        2,
        text.index(SAID),
        SAID,
    )


PIECES = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    "[TOOL_CALLS]",
    "<function=f>",
    NAMED,
    "{",
    "}",
]


@given(st.lists(st.sampled_from([*PIECES, '"', "[", "]", " Lima.", "\n", "analysis"]), max_size=12))
def test_any_mix_of_marks_keeps_the_offsets(pieces):
    text = "".join(pieces)
    answer, start = read(text)
    assert all(own.isspace() or own == sent for own, sent in zip(answer.text, text[start:], strict=False))
    for part in (answer, *answer.calls):
        assert all(
            0 <= first < last <= len(part.text) for first, last in zip(part.starts, part.ends, strict=True)
        )
