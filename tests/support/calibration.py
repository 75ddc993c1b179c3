"""Answers whose chance of being wrong is known, and tiny evaluators that need no download."""

import json
import math
import random
from contextlib import contextmanager
from pathlib import Path

import pytest
from typer.testing import CliRunner

from comeagain.cli.main import build_app
from comeagain.runtime.settings import Settings
from support.servers import models_in_a_thread

NAMES = ["Austen", "Brontë", "Conrad", "Dickens", "Eliot", "Forster", "Gaskell", "Hardy"]
WINDOW = 64


def recorded_answers(count, seed=0, model="test-model"):
    """The less likely the name, the more often it is wrong."""
    generator = random.Random(seed)
    rows = []
    for number in range(count):
        name, sure = generator.choice(NAMES), generator.uniform(0.02, 0.98)
        rows.append(
            {
                "messages": [{"role": "user", "content": f"Who wrote novel number {seed}-{number}?"}],
                "model": model,
                "text": f"It was {name}.",
                "tokens": ["It", " was", f" {name}", "."],
                "logprobs": [-0.1, -0.05, math.log(sure), -0.01],
                "wrong": generator.random() > 1 / (1 + math.exp(5 - 10 * sure)),
            }
        )
    return rows


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_config(name="policy.toml", **settings):
    Path(name).write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    return name


def run(command, *arguments):
    """What the command printed. Its errors are raised."""
    result = CliRunner().invoke(
        build_app((command,)), [command, *map(str, arguments)], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


@contextmanager
def served_evaluator(folder):
    """The name of a `tiny_evaluator`, which commands reach through a model service in this process."""
    name = tiny_evaluator(folder)
    with models_in_a_thread(Settings(evaluator=name)) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMEAGAIN_MODEL_SERVICE", url)
        yield name


def tiny_evaluator(folder, kind="causal", chat_template=None):
    """A model with random weights that reads one byte a token."""
    import tokenizers
    import torch
    import transformers

    symbols = ["<s>", "<pad>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    torch.manual_seed(0)
    shared = {"vocab_size": len(symbols), "bos_token_id": 0, "eos_token_id": 2}
    if kind == "causal":
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": WINDOW, "initializer_range": 0.3}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shared, **sizes))
    else:
        core.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
        parts = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{side}_{part}": size for side in ("encoder", "decoder") for part, size in parts.items()}
        sizes |= {"d_model": 16, "max_position_embeddings": WINDOW, "init_std": 0.3}
        model = transformers.BartForConditionalGeneration(transformers.BartConfig(**shared, **sizes))
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        chat_template=chat_template,
    ).save_pretrained(folder)
    return str(folder)
