import os
import socket
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from comeagain.engine.errors import ComeAgainError
from comeagain.engine.reprompt.pause_token import PAUSE
from comeagain.models.tuned import read_record
from comeagain.training.tuning import training
from support.tuning import tiny_recipe, tune, write_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def changed_layers(before, after):
    names = [name for name in before if ".layers." in name and not before[name].equal(after[name].bfloat16())]
    return {int(name.split(".")[2]) for name in names}


class Stopped(Exception):
    pass


def stop_at(*point):
    def progress(title, done, *_):
        if (title, done) == point:
            raise Stopped

    return progress


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    return out, tune(tiny_recipe(tiny), out)


def test_the_gold_teacher_needs_no_small_model_and_passages_add_steps(tiny, tmp_path):
    steps = {}
    recipe = tiny_recipe(tiny, teacher="gold", small_model="absent/model", passages=4)
    tune(recipe, tmp_path, lambda title, _, total, loss: steps.update({title: total}))
    assert {title: total for title, total in steps.items() if "Tuning" in title} == {"Tuning the model": 3}


def test_the_checkpoint_reads_pause_as_one_token_and_leaves_its_neighbours_alone(tuned):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned[0])
    (pause,) = tokenizer.encode(PAUSE)
    paused = tokenizer.encode(f"the owners of {PAUSE} {PAUSE} the ships")
    assert paused.count(pause) == 2
    assert [token for token in paused if token != pause] == tokenizer.encode("the owners of the ships")
    assert tokenizer.chat_template


def test_the_checkpoint_is_merged_and_untied_as_vllm_needs(tiny, tuned):
    config, before, after = (
        transformers.AutoConfig.from_pretrained(tuned[0]),
        weights(tiny),
        weights(tuned[0]),
    )
    assert not config.tie_word_embeddings
    assert config.vocab_size == len(after[EMBEDDING]) == len(after[HEAD]) == len(before[EMBEDDING]) + 1
    assert after.keys() == {*before, HEAD}
    assert len({weight.dtype for weight in after.values()}) == 1


def test_the_weights_are_as_readable_as_the_other_files(tuned):
    assert len({path.stat().st_mode for path in tuned[0].iterdir()}) == 1


def test_only_the_last_layer_and_the_new_embedding_train(tiny, tuned):
    before, after = weights(tiny), weights(tuned[0])
    assert changed_layers(before, after) == {1}
    assert after[EMBEDDING][:-1].bfloat16().equal(before[EMBEDDING])
    assert after[HEAD][:-1].bfloat16().equal(before[EMBEDDING])
    assert not after[EMBEDDING][-1].equal(after[HEAD][-1])


def test_the_tuned_model_never_chooses_a_pause(tuned):
    head = weights(tuned[0])[HEAD].float()
    assert ((torch.randn(2000, head.shape[1]) @ head.T).argmax(1) != len(head) - 1).all()


def test_the_checkpoint_records_its_recipe_cuts_and_accuracy(tiny, tuned):
    out, record = tuned
    assert read_record(out) == record
    assert record.recipe == tiny_recipe(tiny)
    assert record.examples == {"squad": 4, "commonsense": 8, "held_out": 4}
    assert record.accuracy.questions == 4
    assert record.cuts.low < record.cuts.high
    assert not (out / "unfinished").exists()


@pytest.mark.parametrize("method", ["lora", "qlora", "qa-lora"])
def test_each_baseline_learns_and_merges_into_plain_weights(tiny, tmp_path, method):
    losses = []
    recipe = tiny_recipe(tiny, method=method, examples=4, epochs=6, learning_rate=2e-3)
    tune(recipe, tmp_path, lambda title, done, total, loss: loss and losses.append(loss))
    assert losses[-1] < 0.9 * losses[0]
    assert weights(tmp_path).keys() == {*weights(tiny), HEAD}
    assert changed_layers(weights(tiny), weights(tmp_path)) == {0, 1}


@pytest.mark.parametrize("change", [{"teacher": "plain"}, {"seed": 1}])
def test_the_teacher_and_the_seed_shape_the_result(tiny, tuned, tmp_path, change):
    tune(tiny_recipe(tiny, **change), tmp_path)
    assert not weights(tmp_path)[EMBEDDING].equal(weights(tuned[0])[EMBEDDING])


@pytest.mark.parametrize("point", [("Tuning the small model", 1), ("Tuning the model", 1)])
def test_a_stopped_run_carries_on_to_the_same_weights(tiny, tuned, tmp_path, monkeypatch, point):
    monkeypatch.setattr(training, "SAVE_SECONDS", 0)
    with pytest.raises(Stopped):
        tune(tiny_recipe(tiny), tmp_path, stop_at(*point))
    assert read_record(tmp_path) is None
    tune(tiny_recipe(tiny), tmp_path, stop_at(point[0], 0))
    torch.testing.assert_close(weights(tmp_path), weights(tuned[0]), rtol=0, atol=0)


def test_a_finished_run_is_not_repeated(tiny, tuned):
    assert tune(tiny_recipe(tiny), tuned[0], stop_at("Tuning the model", 0)) == tuned[1]


def test_another_recipe_cannot_take_over_a_folder(tiny, tuned):
    with pytest.raises(ComeAgainError, match="differs in: seed, epochs"):
        tune(tiny_recipe(tiny, seed=5, epochs=2), tuned[0])


def test_a_folder_with_other_files_is_left_alone(tiny, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(ComeAgainError, match="already holds other files"):
        tune(tiny_recipe(tiny), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_models_whose_embeddings_are_padded_differently_work_together(tmp_path):
    model = write_model(tmp_path / "large", vocab_size=448)
    tune(tiny_recipe(model, small_model=write_model(tmp_path / "small", vocab_size=416)), tmp_path / "out")
    assert len(weights(tmp_path / "out")[HEAD]) == 448


@pytest.mark.server
def test_two_processes_give_the_weights_that_one_does(tiny, tuned, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    code = f"from support.tuning import *; tune(tiny_recipe({tiny!r}), Path({str(tmp_path)!r}))"
    shared = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "CUDA_VISIBLE_DEVICES": ""}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    ranks = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    processes = [subprocess.Popen([sys.executable, "-c", code], env=rank) for rank in ranks]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    name = "model.layers.1.mlp.up_proj.weight"
    one, two = (weights(out)[name].float() - weights(tiny)[name] for out in (tuned[0], tmp_path))
    assert torch.cosine_similarity(one.flatten(), two.flatten(), dim=0) > 0.95
    assert read_record(tmp_path).examples == tuned[1].examples
