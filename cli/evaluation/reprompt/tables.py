"""Saved rows, and the paired tables that they merge into."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec import Struct

from ....engine.errors import ComeAgainError
from ....engine.reprompt.linguistics import BANDS
from ....engine.reprompt.report import Candidate
from ....engine.statistics import estimate_mean
from ....engine.text import WORD
from .trial import ROWS

FORMAT = 1
BASELINE = "untuned"
CATEGORIES = ("person", "location", "number", "time", "other")


class Outcome(Struct):
    right: bool
    extra_tokens: int
    category: str
    bands: dict[str, str]


class Quality(Struct):
    """Of one question's paraphrases."""

    covering: int
    correct: int
    diversity: float | None


class Row(Struct):
    """Its entries are keyed by the id of their question."""

    label: str
    name: str
    format: int = FORMAT
    outcomes: dict[str, Outcome] = {}
    seconds: dict[str, float] = {}
    quality: dict[str, Quality] = {}

    @classmethod
    def load(cls, folder: Path, label: str, name: str) -> "Row":
        path = folder / f"{label}.{name}.json"
        return _read(path) if path.exists() else cls(label, name)

    def save(self, folder: Path) -> None:
        draft = folder / f"{self.label}.{self.name}.part"
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(draft.with_suffix(".json"))


def quality(candidates: Sequence[Candidate]) -> Quality:
    """The paper's three measures. Diversity is 1 - BLEU between the wordings that were kept."""
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    covering = [c for c in candidates[1:] if c.rejected not in ("too_close", "not_a_rewording")]
    kept = [WORD.findall((c.text or "").lower()) for c in candidates if not c.rejected]
    smoothing = SmoothingFunction().method1
    bleu = [sentence_bleu([one], other, smoothing_function=smoothing) for one, other in permutations(kept, 2)]
    return Quality(len(covering), len(kept[1:]), 1 - fmean(bleu) if bleu else None)  # pyright: ignore[reportArgumentType]


def tables(folder: Path) -> str:
    """Markdown for every row saved in `folder`."""
    rows = [_read(path) for name in ROWS for path in folder.glob(f"*.{name}.json")]
    rows = sorted((row for row in rows if row.outcomes), key=lambda row: (row.label != BASELINE, row.label))
    if not rows:
        raise ComeAgainError(f"{folder} holds no results. Measure some with --questions FILE.")
    base = next((row for row in rows if row.name == "as-asked"), rows[0])
    parts = [_accuracy(rows, base), _by_category(rows, base), _by_band(base), *_qualities(rows)]
    return "\n\n".join(parts)


def _read(path: Path) -> Row:
    try:
        row = msgspec.json.decode(path.read_bytes(), type=Row)
    except (OSError, ValueError) as error:
        raise ComeAgainError(f"Cannot read the results in {path}: {error}.") from None
    if row.format != FORMAT:
        raise ComeAgainError(f"{path} has format {row.format}, and this version reads format {FORMAT}.")
    return row


def _accuracy(rows: Sequence[Row], base: Row) -> str:
    head = [
        "Model",
        "Row",
        "Questions",
        "Right, %",
        f"Change from {base.label} {base.name}",
        "Extra tokens",
        "Seconds",
    ]
    return _markdown(
        head,
        (
            [
                row.label,
                row.name,
                len(row.outcomes),
                _share([outcome.right for outcome in row.outcomes.values()]),
                "" if row is base else _change(row, base),
                f"{fmean(outcome.extra_tokens for outcome in row.outcomes.values()):.0f}",
                f"{fmean(row.seconds.values()):.1f}" if row.seconds else "",
            ]
            for row in rows
        ),
    )


def _by_category(rows: Sequence[Row], base: Row) -> str:
    def rights(row: Row, category: str) -> list[bool]:
        return [outcome.right for outcome in row.outcomes.values() if outcome.category == category]

    def cell(row: Row, category: str) -> str:
        return _share(rights(row, category)) if row is base else _change(row, base, category)

    head = ["Model", "Row", *(f"{category} ({len(rights(base, category))})" for category in CATEGORIES)]
    return _markdown(head, ([row.label, row.name, *(cell(row, each) for each in CATEGORIES)] for row in rows))


def _by_band(base: Row) -> str:
    def cell(measure: str, band: str) -> str:
        wrong = [not outcome.right for outcome in base.outcomes.values() if outcome.bands[measure] == band]
        return f"{_share(wrong)} of {len(wrong)}" if wrong else ""

    bands = ("low", "mid", "high")
    return _markdown(["Wrong, %", *bands], ([name, *(cell(name, band) for band in bands)] for name in BANDS))


def _qualities(rows: Sequence[Row]) -> Iterator[str]:
    for label, questions in {row.label: row.quality.values() for row in rows if row.quality}.items():
        covering, correct = sum(q.covering for q in questions), sum(q.correct for q in questions)
        diversity = [q.diversity for q in questions if q.diversity is not None]
        yield (
            f"Paraphrases ({label}): coverage {covering / len(questions):.2f} a question, "
            f"correctness {correct / max(1, covering):.0%}, diversity {fmean(diversity or [0]):.2f}. "
            f"{len(diversity) / len(questions):.0%} of questions keep one or more."
        )


def _share(values: Sequence[bool]) -> str:
    if not values:
        return ""
    share = estimate_mean(values)
    return f"{100 * share.value:.1f} ({100 * share.low:.1f} to {100 * share.high:.1f})"


def _change(row: Row, base: Row, category: str | None = None) -> str:
    shared = [id for id, o in base.outcomes.items() if id in row.outcomes and category in (None, o.category)]
    if not shared:
        return ""
    values, baseline = ([each.outcomes[id].right for id in shared] for each in (row, base))
    change = estimate_mean(values, baseline=baseline)
    return f"{100 * change.value:+.1f} ({100 * change.low:+.1f} to {100 * change.high:+.1f})"


def _markdown(head: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in (head, ["---"] * len(head), *lines))
