"""Runs each local model on a GPU, and times it there and on the CPU.

    python benchmarks/gpu.py shapes FOLDER    # where the hub can be reached
    python benchmarks/gpu.py time FOLDER

The models have their real shapes and tokenizers, and random weights, so the second step needs no network.
"""

import math
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import transformers
from starlette.testclient import TestClient

from comeagain.engine import entailment
from comeagain.engine.evaluator import Forcing
from comeagain.engine.prompt import Prompt
from comeagain.engine.reprompt.pauses import Pauser
from comeagain.engine.verify.checker import shipped_weights
from comeagain.models.attribution import load_attributor
from comeagain.models.embedded.app import create_app
from comeagain.models.embedding import Embedder
from comeagain.models.entailment import load_checker
from comeagain.models.evaluators import load_evaluator
from comeagain.models.language import Language
from comeagain.models.tuned import Method, Recipe
from comeagain.training.tuning.run import tune

MODELS = {
    "checker": (entailment.DEFAULT_MODEL, transformers.AutoModelForSequenceClassification),
    "embedder": ("ibm-granite/granite-embedding-107m-multilingual", transformers.AutoModel),
    "small": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
    "chat": ("HuggingFaceTB/SmolLM2-360M-Instruct", transformers.AutoModelForCausalLM),
    "gpt2": ("openai-community/gpt2", transformers.AutoModelForCausalLM),
}
SAMPLES = Path(__file__).parent.parent / "tests" / "samples"
PASSAGE = "The mill stood by the river for many years, and was sold in the spring. " * 14
WORDINGS = [
    "Who built the old mill?",
    "Who was the builder of the old mill?",
    "The old mill was built by whom?",
]

Work = Callable[[], object]


def check(folder: Path, device: str) -> Work:
    model, head = (
        load_checker(f"{folder}/checker", device),
        shipped_weights().scorers[MODELS["checker"][0]].head,
    )

    def work() -> None:
        readings = model.read([(PASSAGE, f"The mill was sold in {1900 + n}.") for n in range(32)], head)
        assert all(math.isfinite(each.doubt) for each in readings)

    return work


def embed(folder: Path, device: str) -> Work:
    model = Embedder(f"{folder}/embedder", device)
    return lambda: model.documents([PASSAGE] * 64)


def evaluate(folder: Path, device: str) -> Work:
    model = load_evaluator(f"{folder}/gpt2", device)
    return lambda: model([Forcing(Prompt.of(WORDINGS[0]), PASSAGE)] * 8)


def attribute(folder: Path, device: str) -> Work:
    model = load_attributor(f"{folder}/small", device, steps=50)
    return lambda: model(WORDINGS[:1], 0)


def attribute_packed(folder: Path, device: str) -> Work:
    model = load_attributor(f"{folder}/small", device)
    return lambda: model(WORDINGS, math.inf)


def generate(folder: Path, device: str) -> Work:
    client = TestClient(create_app(f"{folder}/chat", device)).__enter__()
    body = {"model": f"{folder}/chat", "prompt": PASSAGE, "n": 16, "max_tokens": 32, "ignore_eos": True}
    return lambda: client.post("/v1/completions", json=body | {"logprobs": 2}).raise_for_status()


def tuning(method: Method) -> Callable[[Path, str], Work]:
    def load(folder: Path, device: str) -> Work:
        data = {"squad": str(SAMPLES / "squad.jsonl"), "commonsense": str(SAMPLES / "commonsense.jsonl")}
        recipe = Recipe(
            model=f"{folder}/chat", small_model=f"{folder}/small", method=method, held_out=2, **data
        )

        def work() -> None:
            with tempfile.TemporaryDirectory() as out:
                assert tune(recipe, Pauser(Language({})), Path(out), lambda *_: None, device)

        return work

    return load


WORK = {
    "The checker, 32 claims against 200 words": check,
    "Embedding 64 passages": embed,
    "GPT-2 as evaluator, 8 answers of 200 words": evaluate,
    "The embedded backend, 16 answers of 32 tokens": generate,
    "Attribution of 3 wordings, packed, 32 points": attribute_packed,
    "Attribution of 1 wording, Captum, 50 steps": attribute,
}


def seconds(work: Work, runs: int) -> str:
    """The first of several runs warms up."""
    taken = []
    for _ in range(runs):
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        taken.append(time.perf_counter() - began)
    return f"{median(taken[runs > 1 :]):.2f}"


def main(step: str, shapes: Path) -> None:
    if step == "shapes":
        for name, (repository, _) in MODELS.items():
            for part in (transformers.AutoConfig, transformers.AutoTokenizer):
                part.from_pretrained(repository).save_pretrained(shapes / name)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(shapes, Path(scratch, "models"))
        for name, (_, kind) in MODELS.items():
            kind.from_config(transformers.AutoConfig.from_pretrained(folder / name)).save_pretrained(
                folder / name
            )
        print(f"| Seconds | {torch.cuda.get_device_name()} | CPU, {torch.get_num_threads()} threads |")
        for title, load in WORK.items():
            print(
                f"| {title} | {seconds(load(folder, 'cuda'), 4)} | {seconds(load(folder, 'cpu'), 2)} |",
                flush=True,
            )
        for method in ("reverse-proxy", "lora", "qlora", "qa-lora"):
            print(
                f"| Tuning a few steps, {method} | {seconds(tuning(method)(folder, 'cuda'), 1)} | |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
