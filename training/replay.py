"""Replays stored traffic under another policy, and compares the outcomes with the old ones and the labels."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np

from ..engine.calibration import scope
from ..engine.detect import TokenDetector
from ..engine.errors import ComeAgainError
from ..engine.policy import Policy
from ..engine.record import Record
from ..engine.verdict import Action, Verdict
from ..runtime.guard import Guard
from ..runtime.policies import Policies
from ..runtime.settings import Settings
from . import stored
from .journal import AT_ONCE, patient
from .labels import MIN_ROWS, with_left_out
from .recordings import in_parallel
from .reports import Curve, Plot, Table, TextReport
from .statistics import Estimate, proportion

Fate = Literal["passed", "flagged", "warned", "blocked"]
CHANGE_COLUMNS = (
    "id",
    "time",
    "team",
    "model",
    "label",
    "before",
    "after",
    "old_score",
    "new_score",
    "prompt",
    "answer",
)
MOST_LISTED = 1000

_FATES: dict[Action, Fate] = {"flag": "flagged", "warn": "warned", "block": "blocked"}
_THRESHOLDS = np.linspace(0, 1, 101).round(2)
_LACKS = {
    "score": "scored by another kind of detector",
    "evidence": "without the text that the evidence check needs",
    "self_check": "without the text that the self-check needs",
    "judge": "without the text that the judge needs",
}


@dataclass
class Replayed:
    """A stored record, with its verdict under the new policy."""

    record: Record
    policy: Policy
    verdict: Verdict

    @property
    def before(self) -> Fate:
        """What happened to the answer when it was served, or in shadow mode what would have happened."""
        old = self.record.verdict
        return _FATES[old.action] if old.flagged or old.would or old.released is not None else "passed"

    @property
    def after(self) -> Fate:
        """What the new policy would do with the answer."""
        acts = self.policy.acts_on(self.verdict.flagged, self.verdict.unchecked)
        return _FATES[self.policy.action] if acts else "passed"

    def row(self) -> dict[str, Any]:
        record = self.record
        time = datetime.fromtimestamp(record.time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        label = {True: "wrong", False: "right", None: None}[record.hallucinated]
        scores, texts = (record.verdict.score, self.verdict.score), (record.prompt, record.answer)
        cells = record.id, time, record.team, record.model, label, self.before, self.after, *scores, *texts
        return dict(zip(CHANGE_COLUMNS, cells, strict=True))


@dataclass
class Replay:
    """The results of a replay, and the reports made from them."""

    answers: list[Replayed] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    rerun: int = 0
    """How many answers went through a stage that the policy adds."""

    @cached_property
    def labelled(self) -> list[Replayed]:
        """The answers on which errors are counted.

        Only the random sample is used if it is large enough, since records chosen by hand are biased.
        """
        labelled = [each for each in self.answers if each.record.hallucinated is not None]
        sample = [each for each in labelled if each.record.sampled]
        return sample if len(sample) >= MIN_ROWS else labelled

    @cached_property
    def changes(self) -> list[Replayed]:
        """The answers whose outcome changes, in the order: made worse, improved, unlabelled."""

        def order(each: Replayed) -> tuple[bool, bool]:
            wrong, fates = each.record.hallucinated, ("passed", *_FATES.values())
            return wrong is None, wrong == (fates.index(each.after) > fates.index(each.before))

        return sorted((each for each in self.answers if each.before != each.after), key=order)

    @cached_property
    def figures(self) -> dict[str, tuple[list[bool], list[bool]]]:
        """For each reported rate, whether each relevant answer counts towards it, before and after."""
        right, wrong = self._of_class(False), self._of_class(True)
        rows: dict[str, tuple[list[Replayed], Callable[[Fate], bool]]] = {}
        if any("blocked" in (each.before, _FATES[each.policy.action]) for each in self.answers):
            rows["Right answers blocked"] = right, lambda fate: fate == "blocked"
            rows["Wrong answers delivered"] = wrong, lambda fate: fate != "blocked"
            rows["All answers blocked"] = self.answers, lambda fate: fate == "blocked"
        if not rows or any({each.before, each.after} - {"passed", "blocked"} for each in self.answers):
            rows["Right answers flagged"] = right, lambda fate: fate != "passed"
            rows["Wrong answers missed"] = wrong, lambda fate: fate == "passed"
            rows["All answers flagged"] = self.answers, lambda fate: fate != "passed"
        figures = {
            name: ([counts(each.before) for each in own], [counts(each.after) for each in own])
            for name, (own, counts) in rows.items()
            if own
        }
        unchecked = [
            [bool(each.record.verdict.unchecked), bool(each.verdict.unchecked)] for each in self.answers
        ]
        if any(map(any, unchecked)):
            figures["All answers unchecked"] = [old for old, _ in unchecked], [new for _, new in unchecked]
        return figures

    @cached_property
    def sweep(self) -> dict[str, list[Estimate]]:
        """The rates at each of `_THRESHOLDS`, assuming the same stages and the same answers."""
        rows = (
            ("Right answers flagged", self._of_class(False), np.greater_equal),
            ("Wrong answers missed", self._of_class(True), np.less),
            ("All answers flagged", self.answers, np.greater_equal),
        )
        sweep = {}
        for name, own, counts in rows:
            if scores := [stored.acting_score(each.verdict, each.policy) for each in own]:
                sweep[name] = [proportion(row) for row in counts(scores, _THRESHOLDS[:, None])]
        return sweep

    def summary(self) -> dict[str, Any]:
        """Return the results as JSON-compatible values."""

        def counted(outcomes: list[bool]) -> dict[str, float]:
            return {"count": sum(outcomes), "of": len(outcomes), **proportion(outcomes)._asdict()}

        return {
            "answers": len(self.answers),
            "labelled": len(self.labelled),
            "changed": len(self.changes),
            "left_out": dict(self.left_out),
            "figures": {
                name: {"before": counted(old), "after": counted(new)}
                for name, (old, new) in self.figures.items()
            },
            "thresholds": [
                {
                    "threshold": float(at),
                    **{name: curve[place]._asdict() for name, curve in self.sweep.items()},
                }
                for place, at in enumerate(_THRESHOLDS)
            ],
            "notes": self._notes(),
        }

    def report(self, subject: str) -> TextReport:
        def counted(outcomes: list[bool]) -> str:
            return f"{sum(outcomes):,} of {len(outcomes):,}: {_percent(proportion(outcomes))}"

        figures = [["", "As stored", "New policy"]]
        figures += ([name, *map(counted, pair)] for name, pair in self.figures.items())
        tables: dict[str, Table] = {"At other thresholds": [["Threshold", *self.sweep]]}
        for place in range(10, 100, 10):
            shares = (_percent(curve[place]) for curve in self.sweep.values())
            tables["At other thresholds"].append([f"{_THRESHOLDS[place]:g}", *shares])
        if self.changes:
            shown = ("id", "label", "before", "after", "old_score", "new_score", "prompt", "answer")
            rows = [each.row() for each in self.changes[:MOST_LISTED]]
            shown = [name for name in shown if any(row[name] is not None for row in rows)]
            cells = (["" if row[name] is None else str(row[name])[:300] for name in shown] for row in rows)
            first = f", the first {MOST_LISTED:,}" if len(self.changes) > MOST_LISTED else ""
            head = [name.replace("_", " ").capitalize() for name in shown]
            tables[f"{len(self.changes):,} records change{first}"] = [head, *cells]
        styles = {
            "Right answers flagged": "new",
            "Wrong answers missed": "old",
            "All answers flagged": "length",
        }
        legend = {styles[name]: name for name in self.sweep}
        return TextReport("Replay", subject, figures, self._notes(), legend, [self._plot(legend)], tables)

    def _plot(self, legend: dict[str, str]) -> Plot:
        def curve(style: str, estimates: list[Estimate]) -> Curve:
            values, lows, highs = (
                list(zip(_THRESHOLDS, each, strict=True)) for each in zip(*estimates, strict=True)
            )
            return Curve(style, values, band=lows + highs[::-1])

        in_force = {each.verdict.threshold for each in self.answers if each.verdict.score is not None}
        marks = [Curve("guide", [(at, 0), (at, 1)]) for at in sorted(in_force)[:12]]
        caption = (
            "Bands are 95% intervals, and upright lines mark the new policy's thresholds. "
            "The stages that ran and the answers that were delivered stay as they are."
        )
        curves = [curve(style, self.sweep[name]) for style, name in legend.items()]
        return Plot("Errors over thresholds", "Threshold", "Share", caption, [*marks, *curves])

    def _of_class(self, wrong: bool) -> list[Replayed]:
        return [each for each in self.labelled if each.record.hallucinated == wrong]

    def _notes(self) -> list[str]:
        answers, labelled = self.answers, self.labelled
        changed = f"Of {len(answers):,} answers, {len(self.changes):,} change. Intervals are 95%."
        notes = [with_left_out(changed, self.left_out)]
        if not labelled:
            notes.append("No record has a label, so errors cannot be counted. Label some on the review page.")
        elif all(each.record.sampled for each in labelled):
            notes.append(f"Errors are counted on the {len(labelled):,} labels of the random sample alone.")
        elif len(labelled) < len(answers):
            notes.append(
                f"Errors are counted on {len(labelled):,} labels, and mislead unless those are a fair sample."
            )
        counts = {
            "went through a stage that the new policy adds": self.rerun,
            "were served in shadow. As stored, they count as what would have been done": sum(
                each.record.verdict.would is not None for each in answers
            ),
            "would be asked again or reworded. New answers have no label, so the stored ones count": sum(
                map(_would_be_reprompted, answers)
            ),
            "came from reprompting that this policy would not do. The first answers were not stored": sum(
                map(_would_not_be_reprompted, answers)
            ),
            "have labels that the detector may have been fitted on, which flatters it": sum(
                each.record.time <= _detector(each.policy).made.get("until", 0) + 0.001 for each in labelled
            ),
        }
        notes += (f"{count:,} answers {what}." for what, count in counts.items() if count)
        in_use = {(id(each.policy), each.record.model): each.policy for each in answers}
        for (_, model), policy in in_use.items():
            detector = _detector(policy)
            if promise := detector.made.get("promise"):
                notes.append(scope(promise, detector.calibration, policy.setup, policy.threshold))
            if policy.blocks_blindly(model):
                notes.append(
                    f"To serve this policy, set a threshold: the detector was not fitted on {model!r}."
                )
        return list(dict.fromkeys(notes))


async def replay(settings: Settings, records: Sequence[Record]) -> Replay:
    """Judge stored records under `settings`. Models are used only if a record needs a stage it never ran."""
    policies, result = Policies(settings), Replay()
    judged = [stored.Rejudging(stored.policy_of(policies, record), record) for record in records]
    if waiting := [each for each in judged if each.can_run]:
        async with Guard(patient(settings)) as guard:
            await in_parallel(lambda each: each.run(guard), waiting, AT_ONCE, "Checking")
    result.rerun = len(waiting)
    for each in judged:
        if "score" in each.lacking:
            result.left_out[f"{_LACKS['score']} ({stored.advice(each.findings.detection)})"] += 1
        elif each.lacking:
            result.left_out[f"{_LACKS[min(each.lacking)]} (serve with store_text)"] += 1
        else:
            result.answers.append(Replayed(each.record, each.policy, each.verdict))
    if not result.answers:
        raise ComeAgainError(with_left_out("No record can be replayed under this policy.", result.left_out))
    return result


def _detector(policy: Policy) -> TokenDetector:
    return cast(TokenDetector, policy.detector)


def _would_be_reprompted(each: Replayed) -> bool:
    mode, report = each.policy.setup.reprompt, each.record.verdict.reprompt
    if mode == "always":
        return not (each.record.setup and each.record.setup.reprompt == mode)
    return (
        mode == "on-flag"
        and bool(each.verdict.flagged)
        and (report is None or report.reason == "not_flagged")
    )


def _would_not_be_reprompted(each: Replayed) -> bool:
    report, setup, mode = each.record.verdict.reprompt, each.record.setup, each.policy.setup.reprompt
    return bool(report and report.applied) and (
        mode == "off" or (setup is not None and setup.reprompt != mode)
    )


def _percent(share: Estimate) -> str:
    return f"{share.value:.1%} ({100 * share.low:.1f} to {100 * share.high:.1f})"
