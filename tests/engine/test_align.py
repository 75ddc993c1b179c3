import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.align import align
from comeagain.engine.answer import Token


def tokens(*texts):
    return [Token(text, -1.0 - position) for position, text in enumerate(texts)]


def written(answer):
    return [answer.text[start:end] for start, end in zip(answer.starts, answer.ends, strict=True)]


pieces = st.lists(
    st.sampled_from(["The", " cap", "ital", " 12", ".", "\n", " 日本", "🙂", " is", "in"]),
    min_size=1,
    max_size=12,
).filter(lambda chosen: "".join(chosen).strip())


@given(
    pieces,
    st.none() | pieces,
    st.booleans(),
    st.sampled_from([[], ["<|im_end|>"], ["<tool", "_call>", "The"]]),
)
def test_the_answers_own_tokens_are_found_among_reasoning_and_markup(visible, thought, shown, after):
    before = ["<think>", *thought, "</think>"] if thought else []
    listed = tokens(*before, *visible, *after)
    answer = align("".join(visible), listed, "".join(thought) if thought and shown else "")
    assert answer.tokens == listed[len(before) : len(before) + len(visible)]
    assert written(answer) == visible
    assert answer.end == (listed[-len(after)] if after else None)
    assert (answer.reasoning is not None) == bool(thought)


@given(
    st.text("ab 日本é🙂", min_size=1, max_size=12).filter(str.strip), st.sampled_from(["empty", "escaped"])
)
def test_every_byte_of_a_split_character_counts_towards_it(text, style):
    decoder, data = codecs.getincrementaldecoder("utf-8")(), text.encode()
    spell = {"empty": lambda byte: decoder.decode(bytes([byte])), "escaped": lambda byte: f"\\x{byte:02x}"}[
        style
    ]
    answer = align(text, tokens(*(chr(byte) if byte < 128 else spell(byte) for byte in data)))
    assert written(answer) == [character for character in text for _ in character.encode()]


@given(
    st.text("ab<> \n日\ufffd", max_size=30),
    st.lists(st.text("ab<> \n日\ufffd", max_size=4), max_size=20),
    st.text("ab ", max_size=5),
)
def test_ranges_are_in_order_and_in_bounds_whatever_the_entries(text, texts, reasoning):
    answer = align(text, tokens(*texts), reasoning)
    assert len(answer.tokens) == len(answer.starts) == len(answer.ends)
    assert all(0 <= start < end <= len(text) for start, end in zip(answer.starts, answer.ends, strict=True))
    assert answer.starts == sorted(answer.starts)
    assert [token.logprob for token in answer.tokens] == sorted(
        {t.logprob for t in answer.tokens}, reverse=True
    )


@pytest.mark.parametrize(
    ("text", "texts", "expected"),
    [
        ("It is Pa", ["It", " is", " Paris"], ["It", " is", " Pa"]),
        ("Paris.", ["\n", " Paris", "."], ["Paris", "."]),
        ("It is 日本 now", ["It", " is", " ", "本", " now"], ["It", " is", " ", "本", " now"]),
        (
            "It is 語 now",
            ["It", " is", " ", "\ufffd", "\ufffd", " now"],
            ["It", " is", " ", "語", "語", " now"],
        ),
        ("It is Paris", ["▁It", "▁is", "▁Paris"], ["It", " is", " Paris"]),
        (
            "Owned by Rotch",
            ["Owned", " by", " [", "PA", "USE", "]", " Rotch"],
            ["Owned", " by", " ", "Rotch"],
        ),
        (
            "First. Then more.",
            ["First", ".", "<call>", "{}", "</call>", " Then", " more", "."],
            ["First", ".", " Then", " more", "."],
        ),
        ("Paris", ["token_id:1", "token_id:2"], []),
    ],
    ids=[
        "stop string",
        "trimmed",
        "entry left out",
        "garbled",
        "sentencepiece",
        "pause",
        "markup inside",
        "unrelated",
    ],
)
def test_entries_that_do_not_spell_the_text(text, texts, expected):
    assert written(align(text, tokens(*texts))) == expected


def test_unmarked_reasoning_that_quotes_the_answer_is_not_taken_for_it():
    listed = tokens("Maybe", " Paris", ".", " So", ":", " Paris")
    assert align("Paris", listed).tokens == listed[-1:]
