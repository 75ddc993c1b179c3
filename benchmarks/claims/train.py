"""Trains the network that tells claims from other sentences, and factual requests from free ones.

python -m benchmarks.claims.train DATA --cache words.pt
"""

import argparse
import gzip
import random
import re
from collections import Counter
from pathlib import Path

import msgspec
import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

from comeagain.engine.claims.network import (
    WEIGHTS,
    Head,
    Weights,
    pair_features,
    plain,
    tokens,
    word_features,
)

from .examples import ClaimExample, from_templates, mixtures, our_own, public

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
WIDTH = 24
COMPONENTS = 192
LEVELS = 5
"""Steps of a stored weight in one standard deviation. More only make the file larger."""
_SCRIPTS = re.compile(r"▁[a-zà-ɏḀ-ỿͰ-ԯא-תء-ۿऀ-ॣ가-힣]+|▁?[ぁ-ヿ一-鿿ก-๎]+", re.IGNORECASE)


def encode(texts: list[str], cache: Path) -> torch.Tensor:
    known = dict(zip(*torch.load(cache), strict=True)) if cache.exists() else {}
    if missing := sorted({*texts} - known.keys(), key=len):
        tokenizer = AutoTokenizer.from_pretrained(ENCODER)
        model = AutoModel.from_pretrained(ENCODER)
        for start in range(0, len(missing), 256):
            batch = tokenizer(
                missing[start : start + 256], padding=True, truncation=True, return_tensors="pt"
            )
            mask = batch["attention_mask"][..., None]
            with torch.no_grad():
                states = model(**batch).last_hidden_state.float()
            known.update(zip(missing[start:], ((states * mask).sum(1) / mask.sum(1)).half(), strict=False))
        torch.save((list(known), torch.stack(list(known.values()))), cache)
    return torch.stack([known[text] for text in texts]).float()


def vocabulary(own: list[ClaimExample], others: list[ClaimExample]) -> dict[str, str]:
    """Each feature with a meaning of its own, and its spelling: the encoder's words and the examples'."""
    found: dict[str, str] = {}
    for piece, _ in sorted(
        AutoTokenizer.from_pretrained(ENCODER).get_vocab().items(), key=lambda item: item[1]
    ):
        if _SCRIPTS.fullmatch(piece) and 1 <= len(words := [*map(plain, tokens(piece.strip("▁")))]) <= 2:
            found.setdefault(" ".join(words), piece.strip("▁").lower())
    counts = Counter(plain(token) for each in (*own, *own, *own, *others) for token in tokens(each.text))
    return {word: word for word, count in counts.items() if count >= 3 and word[0].isalpha()} | found


def features(text: str, known: dict[str, str] | dict[str, int]) -> list[str]:
    found = tokens(text)
    return [
        *(each for token in found for each in word_features(token, known)),
        *pair_features([*map(plain, found)]),
    ]


class SentenceNetwork(nn.Module):
    """A feature's vector is a projection of its meaning, plus a part of its own if the examples hold it."""

    def __init__(self, meanings: torch.Tensor, seen: int, labels: int) -> None:
        super().__init__()
        self.meanings, self.seen = meanings, seen
        self.projection = nn.Linear(COMPONENTS, WIDTH, bias=False)
        self.own = nn.Parameter(torch.zeros(seen, WIDTH))
        self.output = nn.Linear(WIDTH, labels)

    def forward(
        self, ids: torch.Tensor, offsets: torch.Tensor, sizes: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        kept = (torch.rand(len(ids)) > 0.1) / 0.9
        # Some examples have only the meanings to go by, as a sentence in an unseen language has.
        familiar = (
            (torch.rand(len(sizes)) > 0.2).repeat_interleave(sizes) * (torch.rand(len(ids)) > 0.25) / 0.75
        )
        bag = nn.functional.embedding_bag
        meaning = bag(ids, self.meanings, offsets, mode="sum", per_sample_weights=kept) / lengths
        own = bag(
            ids.clamp(max=self.seen - 1),
            self.own,
            offsets,
            mode="sum",
            per_sample_weights=kept * familiar * (ids < self.seen),
        )
        return self.output(
            (self.projection(meaning + 0.3 * torch.randn_like(meaning)) + own / lengths).relu()
        )

    def vectors(self) -> torch.Tensor:
        table = self.projection(self.meanings)
        table[: self.seen] += self.own
        return table


def train(own: list[ClaimExample], others: list[ClaimExample], cache: Path, epochs: int = 12) -> Weights:
    rng = random.Random(0)
    torch.manual_seed(0)
    spellings = vocabulary(own, others)
    counts = Counter(
        each for example in (*{*own}, *{*own}, *others) for each in {*features(example.text, spellings)}
    )
    counts.update(each for example in own for each in features(example.text, spellings) if " " not in each)
    seen = sorted(
        feature for feature, count in counts.items() if count >= 4 or (count > 1 and " " not in feature)
    )
    index = {feature: place for place, feature in enumerate(dict.fromkeys([*seen, *sorted(spellings)]))}
    encoded = encode(list(spellings.values()), cache)
    encoded -= encoded.mean(0)
    variances, axes = torch.linalg.eigh(encoded.T @ encoded / len(encoded))
    reduced = encoded @ axes[:, -COMPONENTS:] / variances[-COMPONENTS:] ** 0.25
    meanings = torch.zeros(len(index), COMPONENTS)
    meanings[[index[feature] for feature in spellings]] = reduced / reduced.std()

    examples = [*own, *own, *others, *mixtures(own, others, rng)]
    labels = sorted({(each.task, label) for each in examples for label in each.labels.split()})
    possible = torch.tensor([[task == each.task for task, _ in labels] for each in examples])
    right = possible & torch.tensor(
        [[label in each.labels.split() for _, label in labels] for each in examples]
    )
    bags = [
        torch.tensor([index[f] for f in features(each.text, index) if f in index], dtype=torch.long)
        for each in examples
    ]
    sizes = torch.tensor([len(bag) for bag in bags])
    lengths = torch.tensor([[(len(tokens(each.text)) + 1) ** 0.5] for each in examples])

    model = SentenceNetwork(meanings, len(seen), len(labels))
    dense = [*model.projection.parameters(), *model.output.parameters()]
    optimiser = torch.optim.AdamW([{"params": dense}, {"params": [model.own]}], weight_decay=0.05, fused=True)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(examples)).split(512)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, [0.01, 0.03], len(batches), pct_start=0.1)
    for batch in batches:
        size = sizes[batch]
        logits = model(
            torch.cat([bags[each] for each in batch.tolist()]), size.cumsum(0) - size, size, lengths[batch]
        )
        loss = logits.masked_fill(~possible[batch], -1e4).logsumexp(1) - logits.masked_fill(
            ~right[batch], -1e4
        ).logsumexp(1)
        optimiser.zero_grad()
        loss.mean().backward()
        optimiser.step()
        schedule.step()
    return stored(model, list(index), labels)


@torch.no_grad()
def stored(model: SentenceNetwork, features: list[str], labels: list[tuple[str, str]]) -> Weights:
    order = sorted(range(len(features)), key=features.__getitem__)
    table = model.vectors()[order]
    step = float(table.std()) / LEVELS
    vectors = (table / step).round().clamp(-127, 127).to(torch.int8).numpy().tobytes()
    heads = {}
    for task in dict(labels):
        rows = [place for place, label in enumerate(labels) if label[0] == task]
        unit = float(model.output.weight[rows].abs().max()) / 127
        weights = (model.output.weight[rows] / unit).round().int().T.tolist()
        heads[task] = Head(
            [labels[row][1] for row in rows], weights, model.output.bias[rows].tolist(), unit * step
        )
    return Weights("\n".join(features[place] for place in order), vectors, heads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="Keeps the encoder's vectors between runs.")
    parser.add_argument("--out", type=Path, default=WEIGHTS)
    arguments = parser.parse_args()
    rng = random.Random(0)
    others = [*public(arguments.data, rng), *from_templates(rng, 1500)]
    weights = train(our_own(rng), others, arguments.cache)
    arguments.out.write_bytes(gzip.compress(msgspec.msgpack.encode(weights), 6, mtime=0))
    print(f"{weights.features.count(chr(10)) + 1} features, {arguments.out.stat().st_size} bytes")


if __name__ == "__main__":
    main()
