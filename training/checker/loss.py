"""The checker's loss: a term for every token, and terms for the riskiest token, which decides the flag."""

import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...engine.prompt import TRUSTED
from ...engine.text import sentence_ends
from ...engine.verify.catalog import Catalog
from ...engine.verify.conversation import pieces_of
from ...engine.verify.corpus import Corpus
from ...engine.verify.reading import CLASSES
from ...engine.verify.stretches import StretchBounds, parts_of
from ...models.checker.network import Adapter, CheckerNetwork
from ...models.checker.tokens import Tokenizer
from .examples import RIGHT, UNKNOWN, WRONG, Example, Labelled, SpanLabel

STREAMED = 0.15
"""The share of examples whose answers are cut short at a sentence end, as when a stream is checked."""
MOST_PARTS = 6
NEIGHBOURS = 6
"""The tokens on each side of a wrong span that the worst-token loss ignores, as span edges are arguable."""
WRONG_WEIGHT = 3.0
"""The loss weight of a wrong token relative to a right one. Right tokens are far more common."""
WORST_WEIGHT = 0.3

_IS_WRONG = torch.tensor([name in WRONG for name in CLASSES])


def loss_of(
    example: Example, network: CheckerNetwork, tokenizer: Tokenizer, adapter: Adapter, rng: random.Random
) -> Tensor:
    """Return one example's loss. The input is built as in serving, with the same windows, parts and hints."""
    corpus, question = Corpus(pieces_of(example.prompt, TRUSTED)), Catalog(example.prompt, TRUSTED).question
    is_streamed = rng.random() < STREAMED
    chosen = [_parts(answer, is_streamed, rng) for answer in example.answers]
    texts = (
        answer.text[own[0].lead : own[-1].end] for answer, own in zip(example.answers, chosen, strict=True)
    )
    windows = corpus.bearing_on("\n".join(texts), question) or [()]
    evidence = network.encode([tokenizer.window(window) for window in windows], adapter)
    terms = []
    for answer, parts in zip(example.answers, chosen, strict=True):
        logits, ranges = [], []
        for lead, _, end in parts:
            tokens = tokenizer.answer(question, corpus.stretch(answer.text[lead:end], windows, answer.tool))
            logits.append(network.classify(tokens, [evidence], adapter).cpu())
            ranges.append(torch.tensor(tokens.ranges) + lead)
        # A `somewhere` label that extends past the text read says nothing: the mistake may be in the rest.
        labels = [each for each in answer.labels if not (each.somewhere and each.end > parts[-1].end)]
        unknown = [each._replace(classes=UNKNOWN) for each in answer.labels if each not in labels]
        terms += _terms(torch.cat(logits), torch.cat(ranges), [*labels, *unknown])
    return torch.stack(terms).sum() / len(example.answers) ** 0.5


def _parts(answer: Labelled, is_streamed: bool, rng: random.Random) -> list[StretchBounds]:
    """Choose what to train on: one random part, or the first few if the mistake's location is unknown."""
    parts = list(parts_of(answer.text))
    if any(label.somewhere for label in answer.labels):
        return parts[:MOST_PARTS]
    part = rng.choice(parts)
    if is_streamed and (ends := sentence_ends(answer.text[part.lead : part.end])):
        return [part._replace(end=part.lead + rng.choice(ends))]
    return [part]


def _terms(logits: Tensor, ranges: Tensor, labels: Sequence[SpanLabel]) -> Iterator[Tensor]:
    """Yield the loss terms: per token, each wrong span's riskiest token, and the worst false alarm."""
    starts, ends = ranges.T
    places = [(starts < ends) & (starts < label.end) & (label.start < ends) for label in labels]
    allowed = torch.ones_like(logits, dtype=torch.bool)
    for label, place in zip(labels, places, strict=True):
        allowed[place] = _mask(UNKNOWN if label.somewhere else label.classes)
    log_shares = logits.log_softmax(-1)
    is_known = ~allowed.all(-1)
    is_wrong, is_right = ~allowed[:, ~_IS_WRONG].any(-1), ~allowed[:, _IS_WRONG].any(-1)
    by_token = -log_shares.masked_fill(~allowed, -torch.inf).logsumexp(-1)
    yield (by_token * torch.where(is_wrong, WRONG_WEIGHT, 1.0)).sum() / max(int(is_known.sum()), 30)
    risk = logits[:, _IS_WRONG].logsumexp(-1) - logits[:, ~_IS_WRONG].logsumexp(-1)
    spans = [
        (label, place)
        for label, place in zip(labels, places, strict=True)
        if label.classes.isdisjoint(RIGHT) and place.any()
    ]
    for label, place in spans:
        worst = log_shares[place][:, _mask(label.classes)].logsumexp(-1).max()
        yield -WORST_WEIGHT * worst / len(spans) ** 0.5
    if (apart := is_right & ~_near([place for _, place in spans], len(risk))).any():
        yield WORST_WEIGHT * softplus(risk[apart].max()) * (0.5 if spans else 1.5)


def _mask(classes: frozenset[str]) -> Tensor:
    return torch.tensor([name in classes for name in CLASSES])


def _near(places: Sequence[Tensor], length: int) -> Tensor:
    near = torch.zeros(length, dtype=torch.bool)
    for place in places:
        indices = place.nonzero()
        near[max(0, int(indices[0]) - NEIGHBOURS) : int(indices[-1]) + NEIGHBOURS + 1] = True
    return near
