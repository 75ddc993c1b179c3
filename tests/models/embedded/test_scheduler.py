"""However sequences are batched, they get the probabilities of the model's own plain forward pass."""

import copy
import random
from collections import Counter

import pytest
import torch
import transformers

from comeagain.engine.errors import ComeAgainError
from comeagain.models.embedded.network import fit
from comeagain.models.embedded.sampling import Sampling, choose
from comeagain.models.embedded.scheduler import Scheduler
from comeagain.models.embedded.sequence import Sequence

SIZES = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2, "intermediate_size": 48, "initializer_range": 0.3}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**GROUPED),
    "gpt2": lambda: transformers.GPT2Config(**SIZES, initializer_range=0.3),
    "qwen3": lambda: transformers.Qwen3Config(**GROUPED, head_dim=16),
    "sliding": lambda: transformers.MistralConfig(**GROUPED, sliding_window=20),
}


class Digits:
    special = frozenset()

    def decode(self, tokens):
        return "".join(f" {token}" for token in tokens)


class Bench:
    def __init__(self, kind="llama", **options):
        torch.manual_seed(0)
        self.reference = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval()
        self.scheduler = Scheduler(fit(copy.deepcopy(self.reference)), **options)
        self.steps = {}

    def submit(self, prompt, max_tokens=5, n=1, prompt_alternatives=None):
        sampling = Sampling(max_tokens=max_tokens, temperature=1.0, seed=0, alternatives=2)
        logs = [[] for _ in range(n)]
        group = [Sequence(choice, prompt, sampling, Digits(), logs[choice].append) for choice in range(n)]
        self.steps |= dict(zip(group, logs, strict=True))
        self.scheduler.submit(group, prompt_alternatives)
        return group[0]

    def finish(self):
        while self.scheduler.busy:
            self.scheduler.step()

    @torch.no_grad()
    def expected(self, tokens):
        logprobs = self.reference(torch.tensor([tokens])).logits[0].log_softmax(-1)
        return [logprobs[at, token].item() for at, token in enumerate(tokens[1:])]

    def check(self):
        self.finish()
        for sequence, steps in self.steps.items():
            assert steps[-1].finish_reason == "length"
            expected = self.expected(sequence.tokens)[len(sequence.prompt) - 1 :]
            assert [step.scored.logprob for step in steps] == pytest.approx(expected, abs=1e-3)


def words(count, seed=0):
    return random.Random(seed).choices(range(3, 100), k=count)


@pytest.mark.parametrize("kind", CONFIGS)
def test_sequences_that_join_grow_and_leave_match_the_plain_model(kind):
    bench = Bench(kind)
    for seed, (length, tokens, n) in enumerate(
        [(1, 9, 1), (60, 20, 3), (700, 4, 1), (30, 3, 2), (64, 70, 1)]
    ):
        bench.submit(words(length, seed), tokens, n)
        bench.scheduler.step()
    bench.check()


@pytest.mark.parametrize("kind", ["llama", "sliding"])
def test_a_shared_prefix_is_computed_once(kind):
    bench = Bench(kind)
    for seed in range(12):
        bench.submit([*words(200), seed, *words(59, seed)], max_tokens=11)
    bench.check()
    assert bench.scheduler.tokens_computed == 200 + 12 * (60 + 10)


def test_choices_share_one_reading_of_the_prompt():
    bench = Bench()
    bench.submit(words(300), max_tokens=3, n=8)
    bench.check()
    assert bench.scheduler.tokens_computed == 300 + 8 * 2
    assert len({tuple(sequence.tokens) for sequence in bench.steps}) > 1


def test_prompt_scores_are_whole_even_when_the_prefix_comes_from_the_cache():
    bench = Bench()
    bench.submit(words(600))
    bench.finish()
    prompts = [[*words(600), 1, 5], [*words(600), 2, 6], [*words(600), 2, 6]]
    forced = [bench.submit(prompt, max_tokens=1, prompt_alternatives=1) for prompt in prompts]
    bench.finish()
    for prompt, sequence in zip(prompts, forced, strict=True):
        scores = [scored.logprob for scored in sequence.prompt_scores]
        assert scores == pytest.approx(bench.expected(prompt), abs=1e-3)
    assert bench.scheduler.tokens_computed < 1250


def test_sequences_that_outgrow_the_memory_wait_and_then_resume():
    bench = Bench(memory_bytes=100 * 256)
    for seed in range(4):
        bench.submit(words(10, seed), max_tokens=60)
    bench.check()
    assert bench.scheduler.tokens_computed > 4 * (10 + 59)


def test_a_cancelled_sequence_stops():
    bench = Bench()
    sequence = bench.submit(words(5), max_tokens=500)
    bench.scheduler.step()
    sequence.ended = True
    bench.finish()
    assert sequence.generated <= 2


def test_a_model_with_other_memory_than_attention_is_refused():
    config = transformers.Lfm2Config(**GROUPED, layer_types=["conv", "full_attention"])
    torch.manual_seed(0)
    with pytest.raises(ComeAgainError, match=r"cannot run Lfm2.*--upstream"):
        fit(transformers.AutoModelForCausalLM.from_config(config).eval())


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"temperature": 0.0}, [1, 0, 0]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
        ({"top_k": 2}, [5 / 8, 3 / 8, 0]),
        ({"top_p": 0.6}, [5 / 8, 3 / 8, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0]),
        ({"min_p": 0.5}, [5 / 8, 3 / 8, 0]),
        ({"logit_bias": {0: -100}}, [0, 0.6, 0.4]),
        ({"presence_penalty": 0.693}, [10 / 17, 3 / 17, 4 / 17]),
        ({"frequency_penalty": 0.693}, [20 / 31, 3 / 31, 8 / 31]),
        ({"repetition_penalty": 2.0}, [25 / 54, 9 / 54, 20 / 54]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(options, shares):
    logits, rng = torch.tensor([0.5, 0.3, 0.2]).log(), random.Random(0)
    sampling = Sampling(**{"max_tokens": 1, "temperature": 1.0} | options)
    drawn = Counter(choose(logits, sampling, [0, 1, 1], 1, rng) for _ in range(1500))
    assert [drawn[token] / 1500 for token in range(3)] == pytest.approx(shares, abs=0.035)
