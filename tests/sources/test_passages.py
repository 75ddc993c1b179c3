from hypothesis import given
from hypothesis import strategies as st

from comeagain.sources.passages import HEADING_CHARACTERS, PASSAGE_CHARACTERS, cut


@given(st.lists(st.sampled_from(["Otters float. ", "word " * 90, "字" * 700, "\n", "\n\n"])).map("".join))
def test_cutting_loses_nothing_and_bounds_each_passage(text):
    passages = list(cut(text))
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert all(0 < len(each) <= PASSAGE_CHARACTERS + HEADING_CHARACTERS for each in passages)
