"""Measures how much each word of a question affects a model's answer, by three attribution methods.

Integrated gradients (IG) moves all token embeddings along a straight line from a baseline. Discretized IG
(DIG) moves them through the embeddings of real words. Sequential IG (SIG) moves one token at a time.

`Attributor` packs the forward passes and keeps to a time budget. `CaptumAttributor` follows the paper.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
import transformers
from torch import Tensor

from ..engine.reprompt.report import Method, WordWeight
from ..engine.reprompt.worker import Attribution
from ..engine.text import WORD
from .loading import load_for_inference, load_tokenizer
from .packing import EmbeddedQuestion, FirstTokenModel, Variant

BINS = 16
FLOOR = 0.01
"""Added to each bin's share of the points. No bin is skipped, so the sum converges to the true integral."""

Corners = Callable[[Sequence[int]], Tensor]
"""Maps token ids to each one's path from the baseline, as vertices shaped (token, corner, dimension)."""


@dataclass(frozen=True)
class Path:
    """An integration path through embedding space, and how the sample points are spread along it."""

    corners: Corners
    density: tuple[float, ...] = (1.0,)
    """The share of the points that falls in each equal part of the path."""

    @classmethod
    def straight(cls, reader: FirstTokenModel) -> Self:
        return cls(
            lambda ids: torch.stack([reader.embed([reader.baseline_id] * len(ids)), reader.embed(ids)], 1)
        )

    def focused(self, reader: FirstTokenModel, samples: Sequence[EmbeddedQuestion]) -> Self:
        """Return the same path, with its points concentrated where the score of `samples` rises.

        The score is flat until the model can recognise the words, and then jumps. On the flat part the
        gradient is noise that sums to zero, and a few evenly spaced points would sample little else.
        """
        edges = np.linspace(0, 1, BINS + 1).tolist()
        variants = [Variant(p, point) for p in samples for point in along(self.corners(p.ids), edges)]
        rise = reader.scores(variants).view(len(samples), -1).mean(0).diff().clamp(min=0).square()
        shares = torch.nn.functional.normalize(rise, p=1, dim=0) + FLOOR
        return replace(self, density=tuple((shares / shares.sum()).tolist()))

    def grid(self, points: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes of the midpoint rule, as fractions of the path, and the width of each node."""
        bins = len(self.density)
        quantiles = (np.arange(points) + 0.5) / points
        nodes = np.interp(quantiles, np.cumsum([0, *self.density]), np.linspace(0, 1, bins + 1))
        return nodes, np.minimum(1, 1 / (points * bins * np.take(self.density, (nodes * bins).astype(int))))


def along(corners: Tensor, fractions: Sequence[float]) -> Tensor:
    """Return the points at `fractions` of each token's path length, shaped (fraction, token, dimension)."""
    legs = corners.diff(dim=1)
    lengths = legs.norm(dim=-1).clamp(min=1e-12)
    travelled = corners.new_tensor(fractions)[:, None, None] * lengths.sum(-1, keepdim=True)
    done = ((travelled - (lengths.cumsum(-1) - lengths)) / lengths).clamp(0, 1)
    return corners[:, 0] + torch.einsum("ftl,tld->ftd", done, legs)


ANCHORS = 10
NEIGHBOURS = 50
BLOCK = 1024


class Anchors:
    """Finds DIG's paths by the greedy anchor search of Sanyal and Ren, caching nearest neighbours."""

    def __init__(self, reader: FirstTokenModel) -> None:
        self._embed: Callable[[Sequence[int]], Tensor] = reader.embed
        self._baseline_id = reader.baseline_id
        # Embeddings share a large mean, which would swamp their differences in half precision.
        self._table = reader.table - reader.table.mean(0)
        self._half_norms = self._table.float().square().sum(-1) / 2
        self._neighbours = torch.full((len(self._table), NEIGHBOURS), -1, dtype=torch.int32)
        # On a CPU, precompute only the low ids, which are common tokens. The rest would take half a minute.
        self.neighbours(torch.arange(len(self._table))[: BLOCK if self._table.is_cpu else None])

    def neighbours(self, ids: Tensor) -> Tensor:
        """Return the ids of each token's nearest neighbours in embedding space."""
        for block in ids[self._neighbours[ids, 0] < 0].unique().split(BLOCK):
            nearness = (self._table[block] @ self._table.T).float() - self._half_norms
            nearness[:, self._baseline_id] = -torch.inf
            self._neighbours[block] = nearness.topk(NEIGHBOURS).indices.int().cpu()
        return self._neighbours[ids].long()

    def corners(self, ids: Sequence[int]) -> Tensor:
        """Return each token's path from the baseline through its anchors, monotonic in every dimension."""
        baseline = self._embed([self._baseline_id])
        visited = torch.tensor(ids)[:, None]
        corners = [self._embed(ids)]
        rows = torch.arange(len(ids))
        for _ in range(ANCHORS):
            options = self.neighbours(visited[:, -1])
            words = self._embed(options.flatten().tolist()).unflatten(0, options.shape)
            bent = _monotonic(words, corners[-1][:, None], baseline)
            bend = (bent - words).norm(dim=-1).cpu()
            best = bend.masked_fill((options[..., None] == visited[:, None]).any(-1), torch.inf).argmin(-1)
            visited = torch.cat([visited, options[rows, best, None]], dim=1)
            corners.append(bent[rows, best])
        return torch.stack([baseline.expand_as(corners[0]), *reversed(corners)], dim=1)


def _monotonic(words: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """Keep each coordinate of `words` that lies between `start` and `end`. Replace others by a small step."""
    between = (words - start) * (end - words) >= 0
    return torch.where(between, words, start.lerp(end, 1 / ANCHORS))


def integrated_gradients(
    reader: FirstTokenModel, wordings: Sequence[EmbeddedQuestion], path: Path, points: int
) -> list[Tensor]:
    """Return each token's attribution, moving all tokens at once: IG on a straight path, DIG on anchors."""
    nodes, widths = path.grid(points)
    starts = (nodes - widths / 2).clip(0, 1 - widths)
    tokens = sorted({token for wording in wordings for token in wording.ids})
    corners = path.corners(tokens)
    places = along(corners, nodes.tolist())
    steps = along(corners, (starts + widths).tolist()) - along(corners, starts.tolist())
    columns = [[tokens.index(token) for token in wording.ids] for wording in wordings]
    gradients = reader.gradients(
        Variant(wording, place)
        for wording, own in zip(wordings, columns, strict=True)
        for place in places[:, own]
    )
    return [
        (torch.stack([next(gradients) for _ in nodes]) * steps[:, own]).sum(dim=(0, 2)) for own in columns
    ]


def sequential_gradients(reader: FirstTokenModel, wordings: Sequence[EmbeddedQuestion]) -> list[Tensor]:
    """Return each token's SIG attribution, for which one token at a time moves along a straight line.

    Only that token moves, so its integral is the difference between the scores at the two ends. One forward
    pass gives it exactly, with no path points and no gradient.
    """
    scores = reader.scores(blanked(reader, wordings)).split([len(wording.ids) for wording in wordings])
    return [wording.score - without for wording, without in zip(wordings, scores, strict=True)]


def blanked(reader: FirstTokenModel, wordings: Sequence[EmbeddedQuestion]) -> list[Variant]:
    """Return one variant for each token of each wording, with that token replaced by the baseline."""
    baseline = reader.embed([reader.baseline_id])
    return [
        Variant(wording, torch.cat([baseline, wording.embeddings[index + 1 :]]), index)
        for wording in wordings
        for index in range(len(wording.ids))
    ]


SAMPLES = ("Who painted the Mona Lisa?", "Name the longest river in Africa.", "How many legs has a crab?")
GRADIENT_COST = 2.3
"""The cost of a forward and backward pass, as a multiple of a forward pass."""


class PathPoints(NamedTuple):
    """The number of path points for IG and for DIG, and whether SIG runs."""

    ig: int
    dig: int
    sig: bool


PLANS = (
    *(PathPoints(points, points, True) for points in (32, 16, 8, 6, 4, 3, 2, 1)),
    PathPoints(1, 0, True),
    PathPoints(0, 0, True),
    PathPoints(2, 2, False),
    *(PathPoints(0, points, False) for points in (2, 1)),
)
"""Best first: closest to 50 steps of each method. SIG is exact, and with few points IG is the noisiest."""


class Attributor:
    """Computes word attributions with as many methods and path points as a time budget allows."""

    def __init__(self, reader: FirstTokenModel) -> None:
        self.reader = reader
        samples = reader.read(SAMPLES)
        self.straight = Path.straight(reader).focused(reader, samples)
        self.anchored = Path(Anchors(reader).corners).focused(reader, samples)

    def __call__(self, texts: Sequence[str], seconds: float) -> Attribution:
        """Attribute `texts` in about `seconds`. The first forward pass is timed to estimate the speed."""
        started = time.perf_counter()
        wordings = self.reader.read(texts)
        first_pass = time.perf_counter() - started
        return self.weigh(texts, wordings, self.plan(wordings, seconds / first_pass - 1))

    def plan(self, wordings: Sequence[EmbeddedQuestion], passes: float) -> PathPoints:
        """Return the best plan that costs at most `passes` forward passes over the wordings."""
        one_pass = sum(self.reader.length(Variant(wording, wording.embeddings)) for wording in wordings)
        sig = sum(map(self.reader.length, blanked(self.reader, wordings))) / one_pass
        fitting = (plan for plan in PLANS if (plan.ig + plan.dig) * GRADIENT_COST + plan.sig * sig <= passes)
        return next(fitting, PathPoints(0, 0, False))

    def weigh(
        self, texts: Sequence[str], wordings: Sequence[EmbeddedQuestion], plan: PathPoints
    ) -> Attribution:
        """Run the methods in `plan`, and combine their results into word weights."""
        shares: dict[Method, list[Tensor]] = {}
        if plan.ig:
            shares["ig"] = integrated_gradients(self.reader, wordings, self.straight, plan.ig)
        if plan.dig:
            shares["dig"] = integrated_gradients(self.reader, wordings, self.anchored, plan.dig)
        if plan.sig:
            shares["sig"] = sequential_gradients(self.reader, wordings)
        return _attribution(texts, wordings, shares)


class CaptumAttributor:
    """Runs all three methods in even steps, with no time limit. It does not pack, so any model works."""

    def __init__(self, reader: FirstTokenModel, steps: int) -> None:
        self._reader, self._steps, self._anchors = reader, steps, Anchors(reader)

    def __call__(self, texts: Sequence[str], seconds: float) -> Attribution:
        wordings = self._reader.read(texts, packed=False)
        ig, dig, sig = map(list, zip(*map(self._shares, wordings), strict=True))
        return _attribution(texts, wordings, {"ig": ig, "dig": dig, "sig": sig})

    def _shares(self, wording: EmbeddedQuestion) -> tuple[Tensor, Tensor, Tensor]:
        from captum.attr import IntegratedGradients

        captum = IntegratedGradients(self._reader.plain_logprobs)

        def integrate(starts: Tensor, ends: Tensor, steps: int) -> Tensor:
            """Return each token's attribution, summed over the straight lines from `starts` to `ends`."""
            options = {"target": wording.target, "n_steps": steps, "method": "riemann_middle"}
            lines = zip(starts.split(1), ends.split(1), strict=True)
            shares = [captum.attribute(end, start, internal_batch_size=8, **options) for start, end in lines]
            return torch.cat(shares).detach().sum((0, 2)).float()

        words, steps = wording.embeddings[None], self._steps
        blank = self._reader.embed([self._reader.baseline_id] * len(wording.ids))[None]
        one_blank = torch.where(
            torch.eye(len(wording.ids), device=words.device).bool()[..., None], blank, words
        )
        # Captum needs at least two steps, so each segment of DIG's path gets two.
        corners = along(self._anchors.corners(wording.ids), np.linspace(0, 1, steps // 2 + 1).tolist())
        return (
            integrate(blank, words, steps),
            integrate(corners[:-1], corners[1:], 2),
            integrate(one_blank, words.expand_as(one_blank), steps),
        )


def load_attributor(
    name: str, device: str = "cpu", steps: int | None = None
) -> Attributor | CaptumAttributor:
    """Load an attributor: Captum's if `steps` is given, and otherwise the time-limited one."""
    model = load_for_inference(transformers.AutoModelForCausalLM, name, device=device)
    reader = FirstTokenModel(model, load_tokenizer(name))
    if steps:
        return CaptumAttributor(reader, steps)
    reader.check()
    attributor = Attributor(reader)
    # Warm up, so that no request pays for the slow first backward pass.
    attributor.weigh(SAMPLES[:1], reader.read(SAMPLES[:1]), PathPoints(0, 1, False))
    return attributor


def _attribution(
    texts: Sequence[str], wordings: Sequence[EmbeddedQuestion], shares: dict[Method, list[Tensor]]
) -> Attribution:
    words = [word_weights(text, wordings[i], [s[i] for s in shares.values()]) for i, text in enumerate(texts)]
    return Attribution(words, list(shares))


def word_weights(text: str, wording: EmbeddedQuestion, shares: Sequence[Tensor]) -> list[WordWeight]:
    """Return each word's share of the attribution, averaged over methods. With none, shares are equal."""
    words = [match.span() for match in WORD.finditer(text)]
    covers = torch.tensor(
        [[first < end and last > start for first, last in wording.offsets] for start, end in words]
    )
    sizes = [(covers.float() @ share.cpu()).abs() for share in shares] or [torch.ones(len(words))]
    weights = torch.nn.functional.normalize(torch.stack(sizes), p=1).mean(0)
    return [WordWeight(*word, round(weight, 4)) for word, weight in zip(words, weights.tolist(), strict=True)]
