import re

from hypothesis import given
from hypothesis import strategies as st

from comeagain.engine.detect.words import locate_words, words_of


@given(st.text("ab A1_'.\n\x1c-é", max_size=30))
def test_the_quick_path_finds_the_same_words_as_the_pattern(text):
    expected = [(match[0], match.start()) for match in re.finditer(r"[^\W_]+", text)]
    assert words_of(text) == [word.lower() for word, _ in expected]
    assert locate_words(text, {"a"}) == [found for found in expected if found[0] != "a"]


def test_each_character_of_an_unspaced_script_is_a_word():
    assert words_of("東京 is 1つ") == ["東", "京", "is", "1", "つ"]
