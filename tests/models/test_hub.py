"""Default models come at a pinned revision, and a cached one needs no network."""

import os
import socket
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download

from comeagain.engine.reprompt.gates import shipped_heads
from comeagain.models.hub import REVISIONS, hub_name
from comeagain.models.tuned import TuningRecipe
from comeagain.runtime import evaluator, retrieval
from comeagain.runtime.settings import DEFAULT_MODEL, Settings

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOAD = f"""
import transformers
from comeagain.models.embedding import Embedder
from comeagain.models.loading import load_pretrained, load_tokenizer
assert len(load_tokenizer({SMALL!r})) == 49152
load_pretrained(transformers.AutoModelForCausalLM, {SMALL!r})
Embedder({retrieval.DEFAULT_EMBEDDINGS!r})
"""


def test_every_default_model_is_pinned():
    named = {value for name, value in Settings() if name.endswith("_model") and value not in (None, "off")}
    others = {
        DEFAULT_MODEL,
        TuningRecipe(model=SMALL).small_model,
        retrieval.DEFAULT_EMBEDDINGS,
        *evaluator.SHIPPED,
    }
    assert named | others <= REVISIONS.keys()


@pytest.mark.server
@pytest.mark.parametrize("name", shipped_heads())
def test_a_copy_of_a_default_model_in_a_folder_keeps_its_head(name, tmp_path):
    weights = hf_hub_download(name, "model.safetensors", revision=REVISIONS[name])
    (tmp_path / "model.safetensors").symlink_to(weights)
    assert hub_name(str(tmp_path)) == hub_name(name) == name


def test_other_weights_get_no_head_of_ours(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"tuned further")
    assert hub_name(str(tmp_path)) not in shipped_heads()


@pytest.mark.server
def test_cached_models_load_without_a_call_to_the_hub():
    subprocess.run([sys.executable, "-P", "-c", LOAD], check=True)
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}"}
        subprocess.run([sys.executable, "-P", "-c", LOAD], check=True, env=os.environ | endpoint, timeout=100)
        silent_hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent_hub.accept()
