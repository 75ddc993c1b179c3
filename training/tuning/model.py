"""A language model with a trainable [PAUSE] embedding, and checks that a model can be given one."""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers
from torch import Tensor, nn

from ...engine.errors import ComeAgainError
from ...engine.reprompt.pause_token import PAUSE
from ...models.loading import inference_dtype, load_pretrained, load_tokenizer
from ...models.tuned import Method, TuningRecipe
from .adapters import add_adapters, merge_adapters


class Vocabulary:
    """A model's tokenizer, with [PAUSE] added as a single token."""

    def __init__(self, model: str) -> None:
        self.tokenizer = load_tokenizer(model)
        # The token absorbs the space before it, so its neighbours are tokenized as in the prompt without
        # pauses.
        self.tokenizer.add_tokens(transformers.AddedToken(PAUSE, lstrip=True, special=True, normalized=False))
        self.pause: int = self.tokenizer.convert_tokens_to_ids(PAUSE)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def prompt(self, instruction: str, text: str) -> list[int]:
        try:
            return self._chat(system=instruction, user=text)
        except jinja2.TemplateError:
            # Some templates refuse a system message.
            return self._chat(user=f"{instruction}\n\n{text}")

    def _chat(self, **turns: str) -> list[int]:
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=False, return_dict=False
        )


Tokens = list[int]


class PauseModel(nn.Module):
    """A causal language model with a trainable [PAUSE] embedding.

    Its logits cover only the original vocabulary and the answers' positions, concatenated over the batch.
    """

    def __init__(self, name: str, vocabulary: Vocabulary, device: torch.device) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self._merge_adapters: Callable[[], None] = lambda: None
        self._recomputes = False
        self.device = device
        self.dtype = inference_dtype(device)
        # On a CPU, the fused attention's backward pass takes several times as long as the plain one's.
        attention = "eager" if device.type == "cpu" else None
        model = load_pretrained(
            transformers.AutoModelForCausalLM, name, dtype=self.dtype, attn_implementation=attention
        )
        _make_room(model, vocabulary)
        self.model: Any = model.to(device).eval().requires_grad_(False)
        embedding = self.model.get_input_embeddings()
        # A separate parameter, so that the optimiser keeps no state for the rest of the embedding matrix.
        self.pause = nn.Parameter(embedding.weight[vocabulary.pause].float().clone())
        embedding.register_forward_hook(self._embed_pauses)

    def unfreeze(self, method: Method) -> None:
        """Make the last layer trainable, or add adapters.

        These use float32, as bfloat16 would lose small updates.
        """
        if method == "reverse-proxy":
            self.model.get_decoder().layers[-1].float().requires_grad_(True)
        else:
            self._merge_adapters = partial(merge_adapters, add_adapters(self.model, method))
        # Without activation checkpointing, the backward pass would keep every 4-bit matrix unpacked.
        self._recomputes = self.device.type == "cuda" or method in ("qlora", "qa-lora")
        if self._recomputes:
            self.model.activation_checkpointing_enable({"use_reentrant": False})

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def snapshot(self) -> dict[str, Tensor]:
        return {name: weight.detach().clone() for name, weight in self.trainable().items()}

    def forward(self, prompts: Sequence[Tokens], answers: Sequence[Tokens]) -> Tensor:
        rows = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers, strict=True)]
        # Padding on the right needs no mask: nothing attends to what follows it.
        tokens = self._pad(rows, "right")
        with self._autocast():
            start, cache = self._read_up_to_pauses(prompts, tokens)
            hidden = self._decode(cache, tokens=tokens[:, start:])
            spans = [
                own[len(prompt) - 1 - start : len(row) - start]
                for own, prompt, row in zip(hidden, prompts, rows, strict=True)
            ]
            return self.model.get_output_embeddings()(torch.cat(spans))[:, : self.vocabulary.pause].float()

    @torch.no_grad()
    def answer(self, prompts: Sequence[Tokens], limit: int) -> tuple[list[Tokens], Tensor]:
        """Generate greedy answers, and return their tokens and their concatenated logits."""
        tokens, mask = self._pad(prompts, "left"), self._pad([[1] * len(p) for p in prompts], "left")
        pause, stops = self.vocabulary.pause, self.model.generation_config.eos_token_id
        stops = self.vocabulary.tokenizer.eos_token_id if stops is None else stops
        stops = stops if isinstance(stops, list) else [stops]
        with self._autocast():
            output = self.model.generate(
                tokens,
                attention_mask=mask,
                max_new_tokens=limit,
                do_sample=False,
                repetition_penalty=1.0,
                suppress_tokens=list(range(pause, self.model.config.vocab_size)),
                eos_token_id=stops,
                pad_token_id=stops[0],
                output_logits=True,
                return_dict_in_generate=True,
            )
        answers = [
            row[: next((count for count, token in enumerate(row, 1) if token in stops), limit)]
            for row in output.sequences[:, tokens.shape[1] :].tolist()
        ]
        logits = torch.stack(output.logits, dim=1)[..., :pause]
        return answers, torch.cat([own[: len(answer)] for own, answer in zip(logits, answers, strict=True)])

    @torch.no_grad()
    def merge(self) -> None:
        """Merge the adapters and the [PAUSE] embedding into the model's ordinary weights."""
        self._merge_adapters()
        for weight in self.model.parameters():
            weight.data = weight.data.to(self.dtype)
        self.model.get_input_embeddings().weight[self.vocabulary.pause] = self.pause

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.vocabulary.tokenizer.save_pretrained(folder)
        # safetensors ignores the umask and makes files owner-only, so a server's own user could not read
        # them.
        for weights in folder.glob("*.safetensors"):
            shutil.copymode(folder / "config.json", weights)

    def _read_up_to_pauses(self, prompts: Sequence[Tokens], tokens: Tensor) -> tuple[int, Any]:
        """Run the tokens before the batch's first pause or answer, and return their count and KV cache.

        They do not depend on the new embedding. Running them separately saves their backward pass through the
        frozen layers, and the gradients stay exact.
        """
        pause = self.vocabulary.pause
        start = min(prompt.index(pause) if pause in prompt else len(prompt) - 1 for prompt in prompts)
        if not start or self._recomputes:
            return 0, None
        cache = transformers.DynamicCache(config=self.model.config)
        self._decode(cache, embedded=self.model.get_input_embeddings().weight[tokens[:, :start]])
        return start, cache

    def _decode(self, cache: Any, tokens: Tensor | None = None, embedded: Tensor | None = None) -> Tensor:
        # The cache is passed positionally, since its keyword differs between versions of transformers.
        return self.model.get_decoder()(
            tokens, None, None, cache, inputs_embeds=embedded, use_cache=cache is not None
        ).last_hidden_state

    def _pad(self, rows: Sequence[Tokens], side: str) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side).to(self.device)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def _embed_pauses(self, _: nn.Module, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
        is_pause = (inputs[0] == self.vocabulary.pause)[..., None]
        return torch.where(is_pause, self.pause.to(embedded.dtype), embedded)


@torch.no_grad()
def _make_room(model: Any, vocabulary: Vocabulary) -> None:
    """Add [PAUSE] to the embedding matrix and to the output head.

    Its embedding starts as that of a space, which disturbs answers far less than the usual mean embedding.
    The head is untied and gives it the mean of all logits, so that the model reads it but does not generate
    it.
    """
    pause = vocabulary.pause
    if pause >= model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(pause + 1, mean_resizing=False)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.clone())
    model.config.tie_word_embeddings = False
    embedding.weight[pause] = embedding.weight[vocabulary.encode(" ")[-1]]
    head.weight[pause] = head.weight[:pause].mean(0, dtype=torch.float32)


ARCHITECTURES = frozenset(
    f"{family}ForCausalLM"
    for family in (
        *("Exaone4", "Glm4", "Llama", "Mistral", "Olmo2"),
        *("Phi3", "Qwen2", "Qwen3", "SmolLM3", "StableLm"),
    )
)
"""Dense decoders that vLLM loads with an untied output head. It ignores one for Gemma 2 and Cohere."""

_SAMPLE = "  Who wrote “Naïve Café” in 1912?\n\tdef f(x): return x  # 東京"


def check_models(recipe: TuningRecipe) -> None:
    """Raise unless the recipe's models can be tuned and then served by vLLM."""
    _check_architecture(recipe.model)
    tokenizer = load_tokenizer(recipe.model)
    if not tokenizer.chat_template:
        raise ComeAgainError(f"{recipe.model} has no chat template. Tune its instruction-tuned version.")
    if PAUSE in tokenizer.get_vocab():
        raise ComeAgainError(f"{recipe.model} already has a {PAUSE} token. Tune the model that it came from.")
    if recipe.distils:
        _check_shared_tokenizer(recipe, tokenizer)
        _check_architecture(recipe.small_model)


def _check_architecture(name: str) -> None:
    config = load_pretrained(transformers.AutoConfig, name, trust_remote_code=False)
    architecture = (config.architectures or [config.model_type])[0]
    if architecture not in ARCHITECTURES:
        raise ComeAgainError(
            f"{name} is a {architecture}, which vLLM is not known to load with an added token and an untied "
            f"head. These can be tuned: {', '.join(sorted(ARCHITECTURES))}."
        )
    if getattr(config, "quantization_config", None):
        raise ComeAgainError(f"{name} is quantised. Tune the unquantised model, then quantise the result.")


def _check_shared_tokenizer(recipe: TuningRecipe, tokenizer: Any) -> None:
    small = load_tokenizer(recipe.small_model)
    if small.get_vocab() != tokenizer.get_vocab() or small.tokenize(_SAMPLE) != tokenizer.tokenize(_SAMPLE):
        raise ComeAgainError(
            f"{recipe.small_model} cannot teach {recipe.model}: their tokenizers differ. "
            "Give a --small-model of the same family, or use --method lora."
        )
