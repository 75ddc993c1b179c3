"""Converts the parts of a stored record of format 1 that later formats hold in another form."""

from functools import cache
from typing import Any, get_args

from msgspec import structs

from .detect import load_detector
from .findings import Detection, Findings, Verification
from .reprompt.report import Reason
from .verdict import Features, Verdict

_shipped_detector = cache(load_detector)


def with_reason_code(record: Any) -> Any:
    """A record's plain values, with a known code as the reason of its reprompting report.

    Where format 1 had no reprompting installed, the reason was a sentence that said how to install it.
    """
    match record:
        case {"verdict": {"reprompt": {"reason": str(reason)} as report} as verdict}:
            if reason not in get_args(Reason):
                code = "not_installed" if " " in reason else "error"
                return record | {"verdict": verdict | {"reprompt": report | {"reason": code}}}
    return record


def findings_behind(verdict: Verdict, inputs: list[list[float]]) -> Findings:
    """The findings that would give this verdict. Format 1 kept only the verdict and the detector's inputs.

    If its score includes evidence, the detector's own score is computed again from `inputs`.
    """
    kind = "four-features" if inputs and len(inputs[0]) == len(Features.__struct_fields__) else "claims"
    detection = Detection(name=verdict.detector.partition("+")[0], inputs=inputs, input_set=kind)
    own = {"score": verdict.score, "threshold": verdict.threshold, "reason": verdict.reason}
    report = verdict.evidence
    if not report or report.support is None:
        skipped = Verification.skipped(report.reason or "error") if report else None
        return Findings(structs.replace(detection, **own), verification=skipped)
    verification = Verification(**own, name="evidence", report=report).bare()
    if not inputs:
        return Findings(structs.replace(detection, reason="no_logprobs"), verification=verification)
    scorer = _shipped_detector("claims" if kind == "claims" else "four-feature")
    detection.score, detection.threshold = scorer.score(inputs), scorer.threshold
    return Findings(detection, verification=verification)
