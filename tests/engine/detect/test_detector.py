import json
from pathlib import Path

import pytest
from msgspec import structs

from comeagain.engine import detect
from comeagain.engine.detect import SHIPPED, load_detector, save_detector
from comeagain.engine.errors import ComeAgainError

WEIGHTS = Path(detect.__file__).parent / "weights"
DEFAULT = json.loads((WEIGHTS / "default.json").read_text())


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_detector_is_small_and_says_how_it_was_made(name, tmp_path):
    detector = load_detector(name)
    assert (detector.name, detector.alternatives) == (name, 2)
    assert tuple(detector.made["inputs"]) == detector.reading.NAMES
    assert detector.suits("HuggingFaceTB/SmolLM2-360M-Instruct")
    assert detector.suits("another-model") == (name in ("default", "doubt"))
    assert not detector.fitted_on("another-model")
    save_detector(detector, tmp_path / "copy.json")
    assert load_detector(tmp_path / "copy.json") == detector
    assert (tmp_path / "copy.json").stat().st_size < 500_000


def test_every_weight_of_the_default_was_fitted_freely():
    detector = load_detector("default")
    weights = dict(zip(detector.reading.NAMES, detector.classifier.weights, strict=True))
    assert all(weights.values())
    assert all(weights[name] * sign > 0 for name, sign in detector.reading.SIGNS.items())


def test_the_network_has_the_papers_shape():
    network = load_detector("four-feature-net").classifier
    assert (network.width, len(network.first), network.output.width) == (4, 512, 512)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_still_loads(tmp_path, encoding):
    (tmp_path / "mine.json").write_text(json.dumps(DEFAULT, indent=2), encoding, newline="\r\n")
    assert load_detector(str(tmp_path / "mine.json")) == load_detector("default")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a detector file"),
        (b"\x80\x04pickle", "not a detector file"),
        (b'{"x":' * 100_000, "not a detector file"),
        (b" " * 9_000_000, "under 8 MB"),
        (DEFAULT | {"format": 4}, "has format 4"),
        (DEFAULT | {"threshold": "high"}, "threshold"),
        (DEFAULT | {"threshold": 77}, "threshold"),
        (DEFAULT | {"inputs": "four-features"}, "inputs, and there are 4"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(
        content if isinstance(content, bytes) else json.dumps(content).encode()
    )
    with pytest.raises(ComeAgainError, match=message):
        load_detector(tmp_path / "bad.json")


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(ComeAgainError, match="Did you mean four-feature"):
        load_detector("four-features")


def test_a_folder_can_be_neither_read_nor_written(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(ComeAgainError, match="Cannot read"):
        load_detector(tmp_path / "folder")
    with pytest.raises(ComeAgainError, match="Cannot write"):
        save_detector(load_detector("default"), tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_a_detector_knows_its_model_with_and_without_ollamas_tag():
    detector = structs.replace(load_detector("default"), models=("llama3.2",))
    assert detector.fitted_on("llama3.2:latest") and not detector.fitted_on("llama3.2:1b")
