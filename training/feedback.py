"""Builds calibration labels from the feedback on stored records."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from ..engine.calibration import Setup
from ..engine.detect import EARLIER_DEFAULTS, load_detector
from ..engine.errors import ComeAgainError
from ..engine.findings import Detection, Findings
from ..engine.policy import Policy
from ..engine.record import Record
from ..engine.text import bare_name
from ..runtime.evaluator import DETECTOR_PREFIX, full_name
from ..runtime.policies import Policies
from ..runtime.settings import Settings
from . import stored
from .labels import MIN_PER_CLASS, MIN_ROWS, LabelledFindings, LabelSet, logprobs_alone, policy_for


def from_records(settings: Settings, records: Sequence[Record], team: str | None = None) -> LabelSet:
    """Build labels from the records that have feedback.

    The labels are for the configured policy if enough records were served under it. Otherwise they are for
    whichever policy the most records were served under.

    Once the review page's random sample has enough labels, only those set the threshold.
    """
    labelled = [record for record in records if record.hallucinated is not None]
    if not labelled:
        raise ComeAgainError(
            "There is no feedback yet. Label answers on the page, or POST to /v1/hallucination/{id}/feedback."
        )
    model = settings.model or _only_model(labelled)
    of_model = [each for each in labelled if bare_name(model) in map(bare_name, (each.model, each.requested))]
    own = [record for record in of_model if team in (None, record.team)]
    latest = max(own or labelled, key=lambda record: record.time)
    teams = {record.team for record in own}
    given = policy_for(settings, latest.model, teams.pop() if len(teams) == 1 else team, latest.requested)
    groups: dict[Setup | None, list[Record]] = defaultdict(list)
    for record in own:
        groups[record.setup if record.findings else None].append(record)

    candidates = [given]
    if settings.evaluator is None:
        # Answers that an earlier release's default scored can only refit that detector.
        earlier = map(load_detector, EARLIER_DEFAULTS if settings.detector == "default" else ())
        for policy in (given, *(replace(given, detector=each) for each in earlier)):
            candidates += [stored.as_served(policy, group[0]) for setup, group in groups.items() if setup]
            if None in groups:
                candidates.append(logprobs_alone(policy))
    choices = [_under(policy, groups) for policy in candidates]
    is_stated = given.setup != Policies(Settings()).of("").setup
    fits = is_stated and len(choices[0].answers) >= MIN_ROWS
    labels = choices[0] if fits else max(choices, key=lambda choice: len(choice.answers))
    labels.evaluator, labels.until = settings.evaluator and full_name(settings.evaluator), latest.time
    labels.models = (labels.evaluator,) if labels.evaluator else tuple(sorted({each.model for each in own}))
    if is_stated and given.setup not in labels.setups:
        labels.unlike = labels.policy.setup.differences(given.setup)
    labels.left_out += Counter(
        {"from another model": len(labelled) - len(of_model), "from another team": len(of_model) - len(own)}
    )
    sample = Counter(answer.is_wrong for answer in labels.answers if answer.fair)
    labels.is_random = sample.total() >= MIN_ROWS and min(sample[True], sample[False]) >= MIN_PER_CLASS
    if not labels.is_random:
        labels.answers = [structs.replace(answer, fair=True) for answer in labels.answers]
    return labels


def _only_model(records: Sequence[Record]) -> str:
    counts = Counter(record.model for record in records)
    if len(counts) > 1:
        listed = ", ".join(f"{model!r} ({count})" for model, count in counts.most_common(10))
        raise ComeAgainError(f"The feedback is on several models: {listed}. Choose one with --model.")
    return records[0].model


def _under(policy: Policy, groups: dict[Setup | None, list[Record]]) -> LabelSet:
    """Build the labels that are valid under `policy`, from records grouped by the setup that served them.

    A group is used whole or not at all. Those of its records that happen to have every finding that the
    policy needs would not be a fair sample.
    """
    labels, wanted = LabelSet("feedback", policy), policy.setup
    for setup, records in groups.items():
        if (
            setup
            and setup.sample < wanted.sample == 1
            and "always" in (setup.evidence, setup.self_check, setup.judge)
        ):
            records = [record for record in records if not _was_passed_over(record)]
            labels.left_out += Counter(
                {"not sampled for the later stages": len(groups[setup]) - len(records)}
            )
            setup = structs.replace(setup, sample=1.0)
        converted = [stored.Rejudging(policy, record) for record in records]
        if setup is None and (wanted.has_later_stages or wanted.reprompt != "off"):
            labels.left_out["stored without each stage's finding"] += len(records)
        elif setup and not _stands_for(setup, wanted, converted):
            labels.left_out[f"made where {setup.differences(wanted)}"] += len(records)
        else:
            for each in converted:
                if setup is None:
                    each.findings, each.lacking = Findings(each.findings.detection), set()
                _add(labels, each)
    return labels


def _was_passed_over(record: Record) -> bool:
    """Whether a stage was skipped because the request fell outside `sample`."""
    return any(each and each.reason == "not_sampled" for each in structs.astuple(stored.findings_of(record)))


def _stands_for(old: Setup, new: Setup, converted: list[stored.Rejudging]) -> bool:
    """Whether `new` would have delivered the same answers as `old`, and all their findings are known."""
    if any(each.lacking - {"score"} for each in converted):
        return False
    if not new.is_steered:
        return (old.reprompt, old.sample) == (new.reprompt, new.sample)
    same = all(each.findings.objection == stored.findings_of(each.record).objection for each in converted)
    return same and structs.replace(old, distrusts_client=new.distrusts_client) == new


def _steer(detection: Detection) -> tuple[float | None, float | None]:
    """Return the values that decide which later stages run."""
    return detection.score, detection.threshold


def _add(labels: LabelSet, again: stored.Rejudging) -> None:
    record, findings = again.record, again.findings
    detection, detector = stored.findings_of(record).detection, labels.detector
    by_fallback = labels.policy.setup.has_later_stages and detection.name.startswith(DETECTOR_PREFIX)
    if detection.score is not None and not (stored.is_readable(detection, detector) or by_fallback):
        labels.left_out[f"scored by another kind of detector ({stored.advice(detection)})"] += 1
    elif labels.policy.setup.is_steered and _steer(findings.detection) != _steer(detection):
        labels.left_out[f"steered by another detector (try --detector {detection.name})"] += 1
    else:
        reprompt = record.verdict.reprompt
        if record.findings is None and reprompt and reprompt.applied:
            labels.flaw = "some answers were reprompted, and these records do not say under which settings"
        question = record.prompt or f"{record.id} {record.time}"
        labels.add(
            LabelledFindings(
                findings, again.verdict, float(bool(record.hallucinated)), question, fair=record.sampled
            )
        )
