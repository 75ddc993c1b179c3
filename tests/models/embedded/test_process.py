import pytest

from comeagain.engine.errors import ComeAgainError
from comeagain.runtime.settings import Settings
from support.embedded import embedded_backend


def test_an_unknown_model_is_one_clear_error(tmp_path, capfd):
    settings = Settings(model=str(tmp_path))
    with pytest.raises(ComeAgainError, match="Cannot load the model"), embedded_backend(settings):
        pass
    assert "Traceback" not in capfd.readouterr().err
