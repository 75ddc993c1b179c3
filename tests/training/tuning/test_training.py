import pytest
import torch

from comeagain.engine.reprompt.pauses import Pauser
from comeagain.models.language import Language
from comeagain.training.tuning.data import TuningExample
from comeagain.training.tuning.model import PauseModel, Vocabulary
from comeagain.training.tuning.training import Distiller, divergence, gold_sample
from support.tuning import TEMPLATE, tiny_recipe, write_model

PAUSER = Pauser(Language({}))
EXAMPLES = [
    TuningExample("Who built the bridge over the Arle?", ("Agnes",)),
    TuningExample("What is in a hive?", ("bees",)),
]


@pytest.fixture
def models(tiny, tmp_path):
    vocabulary = Vocabulary(tiny)
    student, small = (
        PauseModel(name, vocabulary, torch.device("cpu")) for name in (tiny, write_model(tmp_path, seed=1))
    )
    small.unfreeze("reverse-proxy")
    return student, small, small.snapshot()


def logits_for(model, samples, pauses=True):
    prompts = [[t for t in sample.prompt if pauses or t != model.vocabulary.pause] for sample in samples]
    return model(prompts, [sample.answer for sample in samples])


def test_a_gold_lesson_puts_cross_entropy_on_the_gold_answer_alone(models):
    student = models[0]
    sample = gold_sample(EXAMPLES[0], student.vocabulary, PAUSER)
    logits = logits_for(student, [sample])
    assert student.vocabulary.decode(sample.answer) == " Agnes"
    assert student.vocabulary.pause in sample.prompt
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(sample.answer), reduction="sum")
    torch.testing.assert_close(divergence(logits, [sample]), expected)


def test_the_plain_teacher_is_the_small_model(tiny, models):
    samples = Distiller(*models, PAUSER, tiny_recipe(tiny, teacher="plain"))(EXAMPLES)
    assert divergence(logits_for(models[1], samples), samples).item() == pytest.approx(0, abs=1e-3)


def test_the_proxy_teacher_is_the_student_on_the_clean_prompt_plus_what_the_small_model_learnt(tiny, models):
    student, small, _ = models
    distil = Distiller(*models, PAUSER, tiny_recipe(tiny, teacher="proxy"))
    before = logits_for(small, distil(EXAMPLES))
    small.pause.data += torch.randn_like(small.pause)
    samples = distil(EXAMPLES)
    clean = logits_for(student, samples, pauses=False)
    assert (
        divergence(clean + logits_for(small, samples) - before, samples) < 0.01 < divergence(clean, samples)
    )


def test_an_answer_that_ends_early_leaves_the_others_unchanged(models):
    student = models[0]
    prompts = [student.vocabulary.prompt("Answer.", example.text) for example in EXAMPLES]
    first, second = student.answer(prompts, 6)[0]
    stop = next(token for token in first[:-1] if token not in second)
    student.model.generation_config.eos_token_id = [stop]
    assert student.answer(prompts, 6)[0] == [first[: first.index(stop) + 1], second]


def test_a_template_that_refuses_system_messages_still_gets_the_instruction(tmp_path):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    vocabulary = Vocabulary(write_model(tmp_path, template=refusal + TEMPLATE))
    assert "user\nBe brief.\n\nWhy?" in vocabulary.decode(vocabulary.prompt("Be brief.", "Why?"))
