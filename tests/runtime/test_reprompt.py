import pytest

from comeagain.engine.errors import ComeAgainError
from comeagain.engine.reprompt.pauses import DEFAULT_CUTS, Cuts
from comeagain.models import language
from comeagain.models.tuned import FILE, TuningRecipe, TuningRecord
from comeagain.runtime import reprompt
from comeagain.runtime.settings import Settings


@pytest.fixture(autouse=True)
def without_spacy(monkeypatch):
    monkeypatch.setattr(language, "PIPELINE", "not_installed")


def test_cuts_come_from_the_checkpoint_then_the_setting_then_the_default(tmp_path):
    TuningRecord(
        recipe=TuningRecipe(model="m"), examples={}, data_digest="", cuts=Cuts(0.1, 0.2), max_pauses=9
    ).write(tmp_path)
    assert reprompt.load_pauser(Settings(model=str(tmp_path), pause_cuts="0.3,0.4")).cuts == (0.1, 0.2)
    assert reprompt.load_pauser(Settings(model="org/name", pause_cuts="0.3,0.4")).cuts == (0.3, 0.4)
    assert reprompt.load_pauser(Settings()).cuts == DEFAULT_CUTS


@pytest.mark.parametrize("cuts", ["0.4,0.3", "0.3", "a,b", "nan,1"])
def test_bad_cuts_are_refused(cuts):
    with pytest.raises(ValueError, match="pause_cuts"):
        Settings(pause_cuts=cuts)


@pytest.mark.parametrize(("text", "cause"), [("{", "Cannot read"), ('{"format": 3}', "has format 3")])
def test_an_unreadable_record_is_named(tmp_path, text, cause):
    (tmp_path / FILE).write_text(text)
    with pytest.raises(ComeAgainError, match=cause):
        reprompt.describe(Settings(model=str(tmp_path)))


def test_start_up_says_how_to_get_the_real_tagger():
    assert "approximate" in reprompt.describe(Settings())[-1]
    assert "python -m spacy download" in reprompt.describe(Settings())[-1]


def test_an_operator_can_bring_ratings(tmp_path):
    path = tmp_path / "ratings.csv"
    path.write_bytes("\ufeffWord;Conc.M\r\nShip;4,5\r\n".encode())
    tag = reprompt.load_tagger(Settings(concreteness_ratings=path))
    assert [word.rating for word in tag("ships dog")] == [4.5, None]


def test_ratings_on_another_scale_are_refused(tmp_path):
    path = tmp_path / "ratings.csv"
    path.write_text("word,rating\nship,5\ndog,640\n")
    with pytest.raises(ComeAgainError, match="line 3: the rating '640' is not a number from 1 to 5"):
        reprompt.read_ratings(path)
