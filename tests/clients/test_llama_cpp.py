"""The proxy in front of llama.cpp's server, with and without speculative decoding."""

import json
import os
import subprocess
from pathlib import Path

import gguf
import httpx
import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from typer.testing import CliRunner

from comeagain import Settings
from comeagain.cli.main import build_app
from comeagain.engine.policy import REPLACEMENT
from support.exchanges import ask, whole_and_streamed
from support.proxy import free_port, serving, wait_until
from support.servers import listening

pytestmark = pytest.mark.server
GREEDY = {"temperature": 0, "max_tokens": 16}
GUESS = "Who founded the town of Glimmerholt?"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """SmolLM2 as a GGUF file."""
    folder = Path(
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    )
    config, tokenizer, chat = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    path = tmp_path_factory.mktemp("llama") / "smollm2.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_context_length(2048)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary, special = tokenizer["model"]["vocab"], {each["id"] for each in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([3 if number in special else 1 for number in range(len(vocabulary))])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(chat["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring dimensions, and transformers the two halves of a head.
            tensor = tensor.view(count, 2, -1, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        values = tensor.half() if tensor.dim() > 1 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "speculative"])
def speculative(request):
    return request.param


@pytest.fixture(scope="module")
def url(weights, speculative):
    program = os.environ.get("TEST_LLAMA_SERVER") or pytest.fail("Set TEST_LLAMA_SERVER, or run .ci/run.")
    port, drafting = free_port(), ["--spec-type", "draft-simple", "--model-draft", weights]
    command = [
        program,
        "--model",
        weights,
        "--port",
        port,
        "--threads",
        1,
        *(drafting if speculative else []),
    ]
    with listening(command, port, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        wait_until(lambda: httpx.get(f"http://127.0.0.1:{port}/health").is_success)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def proxy(url):
    with serving(Settings(upstream=url, store=":memory:")) as proxy:
        yield proxy


@whole_and_streamed
@pytest.mark.parametrize("api", ["chat", "completions"])
def test_an_answer_arrives_with_its_verdict(proxy, speculative, api, stream):
    question = "What is the capital of France?" if api == "chat" else "The capital of France is"
    received = ask(proxy, api, stream, question=question, **GREEDY)
    assert "Paris" in received.text
    assert received.verdict["reason"] in ((None, "bad_logprobs") if speculative else (None,))


@whole_and_streamed
def test_a_guess_never_passes_a_block(proxy, speculative, stream):
    received = ask(proxy, "chat", stream, question=GUESS, comeagain={"action": "block"}, **GREEDY)
    assert received.text == REPLACEMENT, received.raw
    assert received.verdict["flagged"] or (speculative and received.verdict["reason"] == "bad_logprobs")


@whole_and_streamed
def test_responses_have_no_logprobs_and_are_never_called_clear(proxy, stream):
    body = {"model": "any", "input": GUESS, "max_output_tokens": 16, "temperature": 0, "stream": stream}
    reply = proxy.post("/v1/responses", json=body)
    assert '"reason":"no_logprobs"' in reply.text and '"flagged":null' in reply.text, reply.text


def test_the_doctor_names_each_quirk(url, speculative):
    flags = ["--upstream", url, "--store", "off"]
    # The judge's exam takes many calls, and one of the two servers is enough for it.
    flags += ["--judge", "off"] if speculative else []
    output = CliRunner().invoke(build_app(("doctor",)), ["doctor", *flags]).output
    assert "--evaluator" in output and "Responses No logprobs" in output, output
    assert ("speculative decoding" in " ".join(output.split())) == speculative, output
