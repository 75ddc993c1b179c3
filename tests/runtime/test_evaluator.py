import pytest
from msgspec.structs import replace

from comeagain.engine.detect import load_detector, save_detector
from comeagain.engine.errors import ComeAgainError
from comeagain.engine.prompt import Prompt
from comeagain.engine.stages import Turn
from comeagain.runtime import evaluator
from comeagain.runtime.guard import served_model
from comeagain.runtime.local_models import scheduler_of
from comeagain.runtime.settings import Settings
from support.calibration import tiny_evaluator

pytestmark = pytest.mark.anyio
FRANCE = Prompt.of("What is the capital of France?")


@pytest.mark.parametrize("name", ["gpt2", "openai-community/gpt2", "bart-large-cnn"])
def test_a_shipped_classifier_is_found_and_does_not_claim_to_be_calibrated(name):
    detector = evaluator.build(Settings(evaluator=name), work=pytest.fail).detector
    assert detector.name == evaluator.detector_name(name)
    assert not detector.fitted_on(evaluator.full_name(name))


def test_an_evaluator_without_a_classifier_names_the_command_that_fits_one():
    with pytest.raises(ComeAgainError, match="comeagain calibrate DATA --evaluator org/other"):
        evaluator.check_extras(Settings(evaluator="org/other"))


def test_the_classifier_of_another_evaluator_is_refused(tmp_path):
    save_detector(replace(load_detector("default"), made={"evaluator": "org/other"}), tmp_path / "d.json")
    with pytest.raises(ComeAgainError, match="fitted for the evaluator org/other, not gpt2"):
        evaluator.check_extras(Settings(evaluator="gpt2", evaluator_detector=str(tmp_path / "d.json")))


@pytest.mark.slow
async def test_a_local_model_scores_text_without_the_backend(tmp_path):
    settings = Settings(evaluator=tiny_evaluator(tmp_path), evaluator_detector="default")
    stage = evaluator.build(settings, scheduler_of("evaluator", settings).run)
    answer = await stage.force(Turn(FRANCE, model=None), "It is Lyon.")
    assert 0 < stage.detector.read(FRANCE).finish(answer).score <= 1
    with pytest.raises(ComeAgainError, match="50,001 characters"):
        await stage.force(Turn(FRANCE, model=None), "x" * 50_001)


@pytest.mark.server
async def test_vllm_finds_a_wrong_capital_riskier_than_the_right_one(vllm_url):
    settings = Settings(upstream=vllm_url)
    stage = evaluator.build(settings, work=pytest.fail)
    async with served_model(settings) as model:
        texts = [f"The capital of France is {city}." for city in ("Paris", "Lyon")]
        answers = [await stage.force(Turn(FRANCE, model), text) for text in texts]
    right, wrong = (stage.detector.read(FRANCE).finish(answer).score for answer in answers)
    assert right < stage.detector.threshold <= wrong
