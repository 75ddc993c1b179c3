"""Fits the weights of the evidence check, and prints cross-validated AUROC. docs/evidence.md has the command.

It reads only the fitting parts: RAGTruth's `source_id % 3 == 0` and SQuAD's first ten titles.
"""

import random
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import quantiles
from typing import Annotated, NamedTuple, get_args

import msgspec
import numpy as np
import typer
from evidence_drills import drills
from msgspec import structs
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from comeagain.cli.evaluation.evidence_cache import CachedEntailment
from comeagain.cli.evaluation.evidence_data import Case, cases_of, indexed, is_held_out, recorded_case
from comeagain.cli.recordings import read_recordings
from comeagain.cli.records import Record, read_records
from comeagain.cli.settings import Settings
from comeagain.engine.detect import load_detector
from comeagain.engine.entailment import Entailment
from comeagain.engine.prompt import Prompt
from comeagain.engine.statistics import auroc, f1
from comeagain.engine.verify.check import match_claims
from comeagain.engine.verify.evidence import Evidence
from comeagain.engine.verify.features import Features, describe, genre_of
from comeagain.engine.verify.gather import gather
from comeagain.engine.verify.inference import FEATURES as ENTAILMENT
from comeagain.engine.verify.inference import entailment_features
from comeagain.engine.verify.matching import Match
from comeagain.engine.verify.report import Passage
from comeagain.engine.verify.request import query_of, question_of
from comeagain.engine.verify.terms import terms
from comeagain.engine.verify.weights import Genre, Join, Origin, Scale, Weights, logit

GENRES: tuple[Genre, ...] = get_args(Genre)
FOLDS = 5
DRILLS = 700
FALSE_ALARMS = 15
"""Per cent."""
SHRINK, SHARE = 0.5, 2.0
"""Penalties on a weight's size, and on its distance from the mean of the genres."""
EITHER_SIGN = {"terms", "claims", "place", "lead_in", "asked", "bare", "numbers", "reply_terms"}
"""Any other feature may only raise the risk, except `entailment`, which may only lower it."""


class Example(NamedTuple):
    case: Case
    origin: Origin
    matches: list[Match]
    rows: list[Features]

    @property
    def genre(self) -> Genre:
        return genre_of(self.matches)

    @property
    def fold(self) -> int:
        return zlib.crc32(self.case.cluster.encode()) % FOLDS

    @property
    def weight(self) -> float:
        """Most SQuAD answers here are wrong, and most answers from a passage elsewhere are not."""
        if self.origin == "search":
            return 0.1
        return 0.4 if self.case.wrong and self.case.prompt.question and self.genre == "reply" else 1.0

    @property
    def labels(self) -> list[bool]:
        if (marked := self.case.marked) is None:
            return [self.case.wrong] * len(self.matches)
        return [any(a < m.claim.end and m.claim.start < b for a, b, _ in marked) for m in self.matches]


def example(case: Case, found: Sequence[Passage] = ()) -> Example:
    passages, origin = gather(case.prompt, case.answer, found)
    matches = match_claims(case.answer, question_of(case.prompt), Evidence(passages)) if passages else []
    return Example(case, origin, matches, [])


def lone_sentences(examples: Sequence[Example]) -> Iterable[Example]:
    """RAGTruth's sentences as answers of their own: the opening ones, and a sample of the rest."""
    rng = random.Random(0)
    for whole in examples:
        if whole.matches and whole.genre == "prose" and whole.matches[0].claim.question:
            case = whole.case._replace(group="openings", wrong=whole.labels[0], marked=None)
            yield Example(case, "request", whole.matches[:1], [])
        for match, wrong in zip(whole.matches, whole.labels, strict=True):
            if not match.claim.question and (wrong or rng.random() < 0.15):
                case = Case("sentences", whole.case.cluster, Prompt(()), match.claim.text, wrong)
                yield Example(case, "request", [match], [])


def filler_sources(examples: Sequence[Example], squad: Sequence[Record]) -> dict[str, set[str]]:
    """For each word, the documents to which a sound sentence or an answerable question added it."""
    added = [
        (term, each.case.cluster)
        for each in examples
        for match, wrong in zip(each.matches, each.labels, strict=True)
        for term in match.unseen * (not wrong)
    ]
    for row in (row for row in squad if row.texts("answers")):
        evidence = Evidence([Passage(row.text("context"), "")])
        added += [(t, row.text("context")[:80]) for t in terms(row.text("question")) if not evidence.has(t)]
    sources = defaultdict(set)
    for term, cluster in added:
        if term.kind == "word":
            sources[term.key].add(cluster)
    return sources


def filler(sources: dict[str, set[str]], keys: Iterable[str], without: str = "") -> dict[str, int]:
    counts = ((key, len(sources.get(key, set()) - {without})) for key in keys)
    return {key: count for key, count in counts if count >= 2}


def add_features(each: Example, sources: dict[str, set[str]], entailment: Entailment) -> None:
    """An example's own document must not vouch for its words."""
    keys = [term.key for match in each.matches for term in (*match.unseen, *match.asked)]
    rows = describe(each.matches, filler(sources, keys, without=each.case.cluster))
    inferred = entailment_features(entailment, each.matches)
    each.rows.extend(row | more for row, more in zip(rows, inferred, strict=True))


def fit_claims(examples: Sequence[Example], names: Sequence[str]) -> dict[Genre, Scale]:
    """One logistic regression for each genre, pulled towards the others."""
    units = np.array([4.0 if name in ENTAILMENT else 1.0 for name in names] + [0.2])
    tables = []
    for genre in GENRES:
        own = [each for each in examples if each.genre == genre]
        inputs = [[*(row[name] for name in names), 1] for each in own for row in each.rows]
        labels, counts = np.array([(y, each.weight) for each in own for y in each.labels]).T
        tables.append((np.array(inputs) / units, labels, counts))

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(len(GENRES), -1)
        apart = weights - weights.mean(0)
        total, slope = (
            SHRINK * (weights**2).sum() + SHARE * (apart**2).sum(),
            2 * (SHRINK * weights + SHARE * apart),
        )
        for place, (inputs, labels, counts) in enumerate(tables):
            odds = inputs @ weights[place]
            total += counts @ (np.logaddexp(0, odds) - labels * odds)
            slope[place] += inputs.T @ (counts * (expit(odds) - labels))
        return total, slope.ravel()

    signs = [
        (None, None) if n in EITHER_SIGN else (None, 0) if n.endswith("entailment") else (0, None)
        for n in names
    ]
    bounds = [*signs, (None, None)] * len(GENRES)
    fitted = minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds, tol=1e-7).x.reshape(
        len(GENRES), -1
    )
    return {
        genre: Scale({name: weight for name, weight in zip(names, weights, strict=True) if weight}, bias)
        for genre, (*weights, bias) in zip(GENRES, (fitted / units).round(3).tolist(), strict=True)
    }


def finish_scale(scale: Scale, held_out: Sequence[tuple[Example, list[float]]]) -> Scale:
    """Chooses the rest of a scale on claim risks that were not fitted on."""
    wrong = np.array([each.case.wrong for each, _ in held_out])

    def answer_risks(scale: Scale) -> np.ndarray:
        return np.array([scale.answer_risk(risks) for _, risks in held_out])

    scales = (structs.replace(scale, independence=tenths / 10) for tenths in range(11))
    scale = min(scales, key=lambda scale: ((answer_risks(scale) - wrong) ** 2).sum())
    labels, risks = [y for each, _ in held_out for y in each.labels], [r for _, rs in held_out for r in rs]
    doubt = max((step / 20 for step in range(4, 11)), key=lambda doubt: f1(labels, risks, doubt))
    return structs.replace(scale, doubt=doubt, threshold=threshold(answer_risks(scale)[~wrong]))


def fit_join(scored: Sequence[tuple[float, float, bool]]) -> Join:
    inputs = [[logit(risk), logit(score)] for risk, score, _ in scored]
    model = LogisticRegression().fit(inputs, [wrong for *_, wrong in scored])
    join = Join(*np.round([*model.coef_[0], *model.intercept_], 3).tolist())
    right = [join.score(risk, score) for risk, score, wrong in scored if not wrong]
    return structs.replace(join, threshold=threshold(right))


def threshold(right_scores: Iterable[float]) -> float:
    return round(float(quantiles(right_scores, n=100)[99 - FALSE_ALARMS]), 3)


def fit(examples: list[Example], names: list[str]) -> tuple[dict[Genre, Scale], dict[Origin, Join]]:
    folds = [fit_claims([each for each in examples if each.fold != fold], names) for fold in range(FOLDS)]
    held_out = [
        (each, [folds[each.fold][each.genre].claim_risk(row) for row in each.rows]) for each in examples
    ]
    scales = {
        genre: finish_scale(scale, [pair for pair in held_out if pair[0].genre == genre])
        for genre, scale in fit_claims(examples, names).items()
    }
    detector, by_group, by_origin = load_detector("default"), defaultdict(list), defaultdict(list)
    for each, risks in held_out:
        case, risk = each.case, scales[each.genre].answer_risk(risks)
        by_group[case.group].append((case.wrong, risk))
        if (
            case.answer_tokens
            and (score := detector.detect(case.prompt, case.answer_tokens).score) is not None
        ):
            by_origin[each.origin].append((risk, score, case.wrong))
    joins = {origin: fit_join(scored) for origin, scored in by_origin.items()}
    for origin, scored in by_origin.items():
        by_group[f"{origin}, logprobs"] = [(wrong, score) for _, score, wrong in scored]
        by_group[f"{origin}, joined"] = [(wrong, joins[origin].score(r, s)) for r, s, wrong in scored]
    print("; ".join(f"{group} {auroc(*zip(*rows, strict=True)):.3f}" for group, rows in by_group.items()))
    return scales, joins


def collect(ragtruth: Path, squad: Path, answers: list[Path]) -> tuple[list[Example], dict[str, set[str]]]:
    rows = [row for row in read_records(squad) if not is_held_out(row)]
    labelled = [
        example(c) for row in read_records(ragtruth) if not is_held_out(row) for c in cases_of(row, "")
    ]
    examples = [*labelled, *lone_sentences(labelled), *map(example, drills(rows, DRILLS))]
    with indexed(rows) as index:
        for path in answers:
            for case in (recorded_case(recording, path.stem) for recording in read_recordings(path)):
                own = example(case)
                examples.append(own if own.matches else example(case, index.look_up(query_of(case.prompt))))
    return [each for each in examples if each.matches], filler_sources(labelled, rows)


def main(
    ragtruth: Path,
    squad: Path,
    answers: Annotated[list[Path], typer.Argument(help="Recorded answers, with and without passages.")],
    cache: Annotated[Path | None, typer.Option(help="Keeps entailment results between runs.")] = None,
    out: Path = Path("engine/verify/weights.json"),
) -> None:
    model = Settings().entailment_model
    examples, sources = collect(ragtruth, squad, answers)
    entailment = CachedEntailment(model, cache)
    for each in examples:
        add_features(each, sources, entailment)
    names = list(examples[0].rows[0])
    fits = {
        "words": fit(examples, [n for n in names if n not in ENTAILMENT]),
        "entailment": fit(examples, names),
    }
    weights = Weights(
        entailment_model=model,
        detector="default",
        scales={method: scales for method, (scales, _) in fits.items()},
        joins={method: joins for method, (_, joins) in fits.items()},
        filler=filler(sources, sorted(sources)),
    )
    out.write_bytes(msgspec.json.format(msgspec.json.encode(weights), indent=0) + b"\n")


if __name__ == "__main__":
    typer.run(main)
