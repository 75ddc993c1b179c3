"""The reports of `calibrate` and `replay`, as text or as one HTML file with inline SVG and no script."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import NamedTuple

import jinja2
import numpy as np
from sklearn import metrics

from ..engine.policy import Policy
from ..engine.verdict import Verdict
from . import statistics
from .calibration import FOLDS, Fit
from .fitting import USUAL_FALSE_ALARMS
from .labels import LabelSet, with_left_out
from .stored import acting_score

Point = tuple[float, float]
Table = list[list[str]]
"""A header, then the rows."""

_MOST_POINTS = 400
_ROWS_TO_RESAMPLE = 300_000
_SOURCES = {
    "gold answers": "An answer is wrong if no gold answer appears in it.",
    "given labels": "The labels are the table's own.",
    "model-labelled": (
        "The answers are model-labelled: one counts as wrong if the model's other samples disagree with it. "
        "Every figure and promise here is about those labels, which miss errors that the model repeats."
    ),
    "feedback": (
        "The labels are feedback. Figures and promises hold for your traffic only if it was given on a fair "
        "sample, such as the one that the review page suggests."
    ),
}


class Curve(NamedTuple):
    style: str
    points: Sequence[Point]
    dots: Sequence[tuple[float, float, float]] = ()
    """Markers, as (x, y, radius)."""
    band: Sequence[Point] = ()
    """The outline of the confidence band."""


class Plot(NamedTuple):
    title: str
    x_label: str
    y_label: str
    caption: str
    curves: list[Curve]


@dataclass
class TextReport:
    title: str
    subject: str
    figures: Table
    notes: list[str]
    legend: dict[str, str]
    """What each style of curve stands for."""
    plots: list[Plot]
    tables: dict[str, Table] = field(default_factory=dict)

    def html(self) -> str:
        source = (files("comeagain.training") / "report.html").read_text(encoding="utf-8")
        return jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
            report=self
        )

    def text(self, most_rows: int = 12) -> str:
        parts = [_aligned(self.figures), "\n".join(self.notes)]
        for title, rows in self.tables.items():
            more = "\nThe report has more." if len(rows) > most_rows + 1 else ""
            parts.append(f"{title}\n{_aligned(rows[: most_rows + 1])}{more}")
        return "\n\n".join(parts)


def _aligned(table: Table, widest: int = 40) -> str:
    def plain(cell: str) -> str:
        """Shorten a cell, and replace line breaks and terminal escapes, which users' text may hold."""
        text = "".join(each if each.isprintable() else " " for each in cell[: widest + 1])
        return text if len(text) <= widest else f"{text[: widest - 3]}..."

    rows = [list(map(plain, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class _Column:
    """One detector's scores and flags on the held-out answers."""

    def __init__(self, style: str, title: str, verdicts: Sequence[Verdict], policy: Policy) -> None:
        self.style, self.title = style, title
        self.scores = np.clip([acting_score(verdict, policy) for verdict in verdicts], 0, 1)
        self.flagged = np.array([policy.acts_on(verdict.flagged, verdict.unchecked) for verdict in verdicts])
        self.thresholds = sorted({verdict.threshold for verdict in verdicts if verdict.score is not None})


def of_calibration(labels: LabelSet, fit: Fit) -> TextReport:
    """Build the report that compares the old and the new detector."""
    wrong, groups = np.array([each.is_wrong for each in fit.unseen]), [each.question for each in fit.unseen]
    lengths = [each.length for each in fit.unseen if each.length is not None]
    old = _Column("old", f"Old: {labels.detector.name}", [each.verdict for each in fit.unseen], labels.policy)
    new = _Column("new", f"New: {fit.detector.name}", fit.verdicts, labels.policy)
    resamples = max(100, min(500, _ROWS_TO_RESAMPLE // len(groups)))

    def estimate(
        metric: statistics.Metric, scores: np.ndarray, baseline: np.ndarray | None = None
    ) -> statistics.Estimate:
        return statistics.estimate(
            metric, wrong, scores, baseline=baseline, groups=groups, resamples=resamples
        )

    def figures(column: _Column) -> dict[str, object]:
        ends = dict.fromkeys(f"{each:.3f}" for each in (*column.thresholds[:1], *column.thresholds[-1:]))
        return {
            "AUROC": estimate(statistics.auroc, column.scores),
            "PR-AUC": estimate(statistics.pr_auc, column.scores),
            "Calibration error": estimate(statistics.calibration_error, column.scores),
            "Right answers flagged": statistics.proportion(column.flagged[~wrong]),
            "Wrong answers missed": statistics.proportion(~column.flagged[wrong]),
            "Threshold": " to ".join(ends),
        }

    before, after, change = figures(old), figures(new), estimate(statistics.auroc, new.scores, old.scores)
    comparison = f"AUROC changes by {change}."
    if lengths:
        comparison += f" Answer length alone scores {statistics.auroc(wrong, lengths):.3f}."
    if change.high < 0:
        comparison += " The old detector ranks these answers better, perhaps because it was fitted on them."
    return TextReport(
        f"Calibration of {fit.detector.name}",
        " · ".join((*labels.models, labels.labelling)),
        [["", old.title, new.title], *([name, str(before[name]), str(after[name])] for name in before)],
        [*_notes(labels, fit), comparison],
        {"old": old.title, "new": new.title} | ({"length": "Answer length"} if lengths else {}),
        _plots(wrong, (old, new), lengths),
    )


def _notes(labels: LabelSet, fit: Fit) -> list[str]:
    answers, promise = labels.answers, fit.promise
    fair, share = sum(each.fair for each in answers), sum(each.is_wrong for each in answers) / len(answers)
    notes = [with_left_out(f"{len(answers):,} answers, of which {share:.0%} are wrong.", labels.left_out)]
    if labels.is_random:
        notes.append(f"The threshold and the figures rest on the {fair:,} labels of the random sample alone.")
    else:
        notes.append(_SOURCES[labels.labelling])
    if labels.unlike:
        notes.append(
            f"Warning: these answers cannot speak for the given settings. In theirs, {labels.unlike}."
        )
    if promise is None:
        notes.append(
            f"The threshold flags about {USUAL_FALSE_ALARMS:.0%} of right answers; --max-false-alarms or "
            f"--max-missed sets it with a promise. Figures are {FOLDS}-fold cross-validated. "
            "Intervals are 95%."
        )
    else:
        notes.append(
            f"On new answers like these, {promise}. The threshold and the figures come from "
            f"{len(fit.unseen):,} held-out answers. Intervals are 95%."
        )
        count = sum(each.fair and each.is_wrong == promise.concerns_wrong for each in answers)
        if count < (enough := promise.enough()):
            notes.append(
                f"With only {count} {promise.kind} answers, the threshold has to be far more cautious "
                f"than the promise asks. About {enough:,} would ease it: "
                f"{enough * fair // count:,} labels at this mix."
            )
    what = (
        "the final score"
        if fit.detector.calibration
        else "the logprob score alone, in requests without evidence"
    )
    notes.append(f"This is {what}. It holds only with: {labels.policy.setup}.")
    if labels.policy.threshold is not None:
        notes.append("Remove `threshold` from the settings, or it takes the place of the new one.")
    if not labels.models:
        notes.append("The answers name no model, so verdicts will not say calibrated. Name it with --model.")
    return notes


def _plots(wrong: np.ndarray, columns: Sequence[_Column], lengths: Sequence[int]) -> list[Plot]:
    def roc(style: str, scores: statistics.Scores, *dots: tuple[float, float, float]) -> Curve:
        alarms, caught, _ = metrics.roc_curve(wrong, scores)
        return Curve(style, _thinned(alarms, caught), dots)

    def reliability(column: _Column) -> Curve:
        sizes, scored, shares = statistics.reliability(wrong, column.scores)
        dots = list(zip(scored, shares, 2 + 9 * np.sqrt(sizes / len(wrong)), strict=True))
        return Curve(column.style, _thinned(scored, shares), dots)

    def risk(column: _Column) -> Curve:
        order, kept = np.argsort(column.scores), wrong[~column.flagged]
        counts = np.arange(1, len(wrong) + 1)
        # No threshold separates tied scores, so plot only the last answer of each tie.
        ends = np.diff(column.scores[order], append=np.inf) > 0
        points = _thinned((counts / len(wrong))[ends], (np.cumsum(wrong[order]) / counts)[ends])
        return Curve(column.style, points, [(len(kept) / len(wrong), kept.mean(), 5)] if len(kept) else [])

    diagonal, overall = Curve("guide", [(0, 0), (1, 1)]), float(wrong.mean())
    rocs = [roc(c.style, c.scores, (c.flagged[~wrong].mean(), c.flagged[wrong].mean(), 5)) for c in columns]
    return [
        Plot(
            *("ROC", "Right answers flagged", "Wrong answers flagged"),
            "Higher is better. A dot marks each threshold, and the diagonal is chance.",
            [diagonal, *([roc("length", lengths)] if lengths else []), *rocs],
        ),
        Plot(
            *("Reliability", "Score", "Share wrong"),
            "On the diagonal, a score is a probability. Larger dots hold more answers.",
            [diagonal, *map(reliability, columns)],
        ),
        Plot(
            *("Risk and coverage", "Answers kept", "Share of them wrong"),
            "Lower is better. It shows what remains if the highest scores are withheld.",
            [Curve("guide", [(0, overall), (1, overall)]), *map(risk, columns)],
        ),
    ]


def _thinned(xs: np.ndarray, ys: np.ndarray) -> list[Point]:
    points = list(zip(xs.tolist(), ys.tolist(), strict=True))
    return [*points[:: len(points) // _MOST_POINTS + 1], points[-1]]
