from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.reprompt.pause_token import PauseFilter, without_pauses


@given(st.lists(st.sampled_from([" [PAUSE]", "[PAUSE]", "[", " [PA", "a", " ", "]"]), max_size=8), st.data())
def test_pauses_are_removed_wherever_the_chunks_are_cut(parts, data):
    text, pauses = "".join(parts), PauseFilter()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=10)))
    kept = [pauses.feed(text[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert "".join(kept) + pauses.feed("", last=True) == without_pauses(text)


def test_only_the_pauses_go():
    assert without_pauses("Owned by [PAUSE] [PAUSE] Rotch [1]") == "Owned by Rotch [1]"
