"""Tiny random models with a real tokenizer, and the sample data to tune them on."""

from pathlib import Path

import torch
import transformers

from comeagain.engine.reprompt.pauses import Pauser
from comeagain.models.language import Language
from comeagain.models.tuned import TuningRecipe
from comeagain.training.tuning import run

SAMPLES = Path(__file__).parent.parent / "samples"
SQUAD, COMMONSENSE = str(SAMPLES / "squad.jsonl"), str(SAMPLES / "commonsense.jsonl")
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n{{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)


def write_model(folder, family="llama", size=400, seed=0, template=TEMPLATE, **config):
    text = [Path(SQUAD).read_text(), Path(COMMONSENSE).read_text()]
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(text, size, show_progress=False)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "initializer_range": 0.1,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id),
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **shape | config)
    )
    model.to(torch.bfloat16).save_pretrained(folder)
    return str(folder)


def tiny_recipe(model, **changes):
    sizes = {"squad_examples": 4, "examples": 8, "held_out": 2, "answer_tokens": 4, "learning_rate": 1e-2}
    return TuningRecipe(
        model=model, **{"small_model": model, "squad": SQUAD, "commonsense": COMMONSENSE} | sizes | changes
    )


def tune(recipe, out, progress=lambda *_: None):
    return run.tune(recipe, Pauser(Language({})), out, progress)
