import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from comeagain.engine.errors import ComeAgainError
from comeagain.training.tuning.model import ARCHITECTURES, PauseModel, Vocabulary, check_models
from support.tuning import tiny_recipe, write_model

FAMILIES = sorted(
    family for family, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in ARCHITECTURES
)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_listed_architecture_trains_and_saves_what_it_learnt(tmp_path, family):
    name = write_model(tmp_path / "base", family)
    vocabulary = Vocabulary(name)
    model = PauseModel(name, vocabulary, torch.device("cpu"))
    model.unfreeze("reverse-proxy")
    prompt = [5, 6, vocabulary.pause, 7]
    model([prompt], [[8]]).square().mean().backward()
    model.pause.data += 0.1 * model.pause.grad.sign()
    learnt = model.answer([prompt], 2)[1][:1]
    model.merge()
    model.save(tmp_path / "out")
    served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(
        torch.tensor([prompt])
    ).logits
    assert model.pause.grad.any()
    torch.testing.assert_close(served[:, -1, : vocabulary.pause].float(), learnt, atol=0.1, rtol=0)


def test_reading_up_to_the_first_pause_apart_changes_no_gradient(tiny, monkeypatch):
    monkeypatch.setattr("comeagain.training.tuning.model.inference_dtype", lambda _: torch.float32)
    model = PauseModel(tiny, Vocabulary(tiny), torch.device("cpu"))
    model.unfreeze("reverse-proxy")
    pause = model.vocabulary.pause

    def gradients():
        loss = model([[5, 6, 7, pause, 8], [9, 8, 7, 6, 5, pause]], [[8, 9], [3]]).square().mean()
        return torch.autograd.grad(loss, list(model.trainable().values()))

    apart = gradients()
    monkeypatch.setattr(model, "_read_up_to_pauses", lambda *_: (0, None))
    torch.testing.assert_close(apart, gradients())


def test_a_small_model_with_another_tokenizer_is_refused_unless_unused(tiny, tmp_path):
    other = write_model(tmp_path, size=300)
    check_models(tiny_recipe(tiny, small_model=other, method="lora"))
    with pytest.raises(ComeAgainError, match="their tokenizers differ"):
        check_models(tiny_recipe(tiny, small_model=other))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"family": "gemma2"}, "Gemma2ForCausalLM, which vLLM is not known to load"),
        ({"template": None}, "no chat template"),
        ({"quantization_config": {"quant_method": "awq"}}, "is quantised"),
    ],
)
def test_a_model_that_could_not_be_served_is_refused(tmp_path, options, cause):
    with pytest.raises(ComeAgainError, match=cause):
        check_models(tiny_recipe(write_model(tmp_path, **options)))


def test_a_tuned_model_is_not_tuned_again(tmp_path):
    Vocabulary(write_model(tmp_path)).tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ComeAgainError, match="already has a"):
        check_models(tiny_recipe(str(tmp_path)))
