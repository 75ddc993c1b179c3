import pytest

from comeagain.engine.reprompt.pauses import (
    Linguistics,
    TaggedWord,
    concreteness,
    formality,
    measure,
    readability,
)


def test_readability_is_flesch_reading_ease():
    # Nine words, two sentences, eleven syllables.
    expected = 206.835 - 1.015 * 9 / 2 - 84.6 * 11 / 9
    assert readability("The cat sat on the table. It was happy!") == pytest.approx(expected)


def test_formality_weighs_formal_parts_of_speech_against_informal_ones():
    parts = ["article", "adjective", "noun", "preposition", "noun", "verb", "adverb", "conjunction"]
    assert formality([TaggedWord(0, 1, part) for part in parts]) == (100 * (5 - 2) / 8 + 100) / 2


def test_concreteness_is_the_mean_of_the_rated_words():
    assert concreteness([TaggedWord(0, 1, "noun", rating) for rating in (5.0, None, 2.0)]) == 3.5


def test_a_text_without_words_has_neutral_scores():
    assert measure("?! 🙂", []) == Linguistics(100, 50, 3)


def test_bands_cut_where_the_paper_does():
    assert Linguistics(13.68, 70.0, 3.48).bands() == {
        "readability": "low",
        "formality": "mid",
        "concreteness": "high",
    }
    assert Linguistics(52.5, 45.65, 3.04).bands() == {
        "readability": "high",
        "formality": "low",
        "concreteness": "mid",
    }
