"""A verdict in plain words, for the page and for `comeagain ask`. It says no more than the verdict shows."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, structs

from .delivery import Flag
from .reprompt.layouts import PASSAGE_BESIDE
from .reprompt.report import WITH_THE_PASSAGES, WITH_THE_REASON, Candidate, RepromptReport, WordWeight
from .verdict import JudgeReport, Verdict
from .verify.report import EvidenceReport

Tone = Literal["good", "warn", "bad", "neutral"]

_REASONS = {
    "empty": "the answer is empty",
    "tool_call": "the answer calls a tool",
    "refusal": "the model declined to answer",
    "not_factual": "no facts were asked for",
    "nothing_to_check": "the answer has nothing in it to check",
    "no_logprobs": "the model's server does not report it",
    "bad_logprobs": "the model's server reports it wrongly",
    "no_evidence": "no source was found",
    "not_doubtful": "the model was sure of its answer",
    "not_sampled": "only a share of the answers gets this step",
    "unseen_input": "the request holds something that it cannot read",
    "failed_exam": "the model did not pass the exam for judges",
    "source_failed": "a source could not be reached",
    "over_budget": "the request had used its budget of tokens",
    "unfinished": "the answer had not been checked to its end",
    "deadline": "time ran out",
    "overloaded": "the server was too busy",
    "backend_error": "the model's server failed",
    "error": "something failed, and the server's log says what",
    "not_installed": "this step is not installed",
    "not_flagged": "the answer was not flagged",
    "not_a_user_message": "the last message is not a user's",
    "several_choices": "several answers were asked for",
    "already_streamed": "the answer was already being shown",
    "stored_response": "the model's server had already stored the answer",
    "no_question": "it holds no question that may be reworded",
    "too_long": "it is too long",
    "no_paraphrase": "no other wording meant the same",
    "original_best": "its own wording was the best",
    "no_better_answer": "no other answer was better",
    "too_close": "it is too like the original",
    "not_a_rewording": "it is empty or runs on",
    "changed_detail": "it changes a detail",
    "not_entailed": "it changes the meaning",
}
_UNFINISHED = {
    "score": "How sure the model was could not be read",
    "self_check": "The comparison with the model's other answers did not finish",
    "evidence": "The check against sources did not finish",
    "judge": "The judge's reading did not finish",
}
_ORIGINS = {
    "context": "the context",
    "system": "the system message",
    "tool": "the tool results",
    "user": "the user's messages",
    "index": "the operator's documents",
    "web": "a web search",
}
_REPAIRS = {
    WITH_THE_REASON: "The model was told which words were in doubt, shown the passages, and asked again.",
    WITH_THE_PASSAGES: "The model was asked afresh, with the passages that matter beside the question.",
}
_FINDINGS = {"refute": "contradicted", "not_enough_info": "not borne out", "support": "supported"}


class Wording(Struct):
    """One wording of the question, and what became of it."""

    text: str | None
    kind: str
    remark: str
    chosen: bool
    rejected: bool
    scores: dict[str, float]
    """Whatever was measured of it, under the names that the verdict uses."""
    words: list[WordWeight]
    """The attribution weight of each word. Empty unless attribution ran."""


class Explanation(Struct):
    """A verdict as a headline and a few sentences for people to read."""

    headline: str
    """A few words, such as "Flagged"."""
    tone: Tone
    summary: str
    """What happened to the answer, and why."""
    withheld: bool = False
    evidence: str | None = None
    """What the check against sources found."""
    reprompting: str | None = None
    """What was done about the question's wording."""
    asked_again: bool = False
    wordings: list[Wording] = []


def because(reason: str) -> str:
    """The words that complete "because ..." for a reason code. An unknown code is shown as it is spelled."""
    return _REASONS.get(reason) or _spelled(reason)


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 answer" or "2 answers"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def explain(shown: Verdict | Flag | None, withheld: bool) -> Explanation:
    """Put a verdict into plain words.

    `shown` is what `expose` left of it, which may be too little to tell whether the answer was `withheld`.
    """
    if shown is None:
        return Explanation("Answer", "neutral", "This key is not shown what the checks find.")
    verdict = shown if isinstance(shown, Verdict) else Verdict(detector="", **structs.asdict(shown))
    headline, tone = _outcome(verdict, withheld)
    explanation = Explanation(headline, tone, " ".join(_summary(verdict, withheld)), withheld)
    if verdict.evidence:
        explanation.evidence = describe_evidence(verdict.evidence)
    if report := verdict.reprompt:
        explanation.asked_again = _was_asked_again(verdict)
        explanation.reprompting = " ".join(_reprompting(verdict, report, withheld))
        explanation.wordings = [_wording(candidate, report) for candidate in report.candidates]
    return explanation


def describe_evidence(evidence: EvidenceReport) -> str:
    """A sentence on what the check against evidence found."""
    if evidence.reason and not evidence.sentences:
        return f"It was not checked against sources: {because(evidence.reason)}."
    *others, last = [_ORIGINS.get(origin, origin) for origin in evidence.origins] or ["the sources"]
    sources = f"{', '.join(others)} and {last}" if others else last
    tally = Counter(check.label for check in evidence.sentences)
    found = [
        f"{counted(tally[label], 'statement')} {name}" for label, name in _FINDINGS.items() if tally[label]
    ]
    return f"It was checked against {sources}: {', '.join(found) or 'they do not bear on it'}."


def describe_judge(judge: JudgeReport) -> str:
    """A sentence on what the judge found."""
    if judge.doubt is None:
        return f"No model judged it: {because(judge.reason or 'error')}."
    return f"A model read the conversation and the answer, and its doubt was {judge.doubt:.2f}."


def _outcome(verdict: Verdict, withheld: bool) -> tuple[str, Tone]:
    if withheld:
        return "Blocked", "bad"
    if verdict.would == "block":
        return "Would be blocked", "bad"
    if verdict.flagged:
        return "Flagged", "bad"
    if verdict.unchecked:
        return "Not fully checked", "warn"
    if _was_replaced(verdict):
        return "Replaced", "warn"
    if verdict.flagged is False:
        return "Passed", "good"
    return "Nothing to check" if verdict.reason else "Not checked", "neutral"


def _summary(verdict: Verdict, withheld: bool) -> Iterator[str]:
    cause = "it looks wrong" if verdict.flagged else "it could not be checked"
    if _was_replaced(verdict):
        yield "The first answer was flagged, and a new one took its place."
    if withheld:
        part = "The rest of this answer" if verdict.released else "This answer"
        yield f"{part} was withheld, because {cause}. A stock reply was sent in its place."
    elif verdict.would == "block":
        yield f"With blocking on, this answer would have been withheld, because {cause}. It was delivered."
    elif verdict.would == "warn":
        yield f"This answer would have got a warning, because {cause}. It was delivered."
    elif verdict.flagged:
        yield "This answer may be wrong. It was delivered."
    elif verdict.flagged is False:
        yield "The checks found no strong reason to doubt this answer."
    elif verdict.reason and not verdict.unchecked:
        yield f"It was not checked, because {because(verdict.reason)}."
    if verdict.released:
        yield "The start stayed, because it was already sent: a stream goes out a sentence at a time."
    for missed in verdict.unchecked:
        yield f"{_UNFINISHED.get(missed.stage, 'A check did not finish')}: {because(missed.reason)}."
    if any(span.kind == "citation" for span in verdict.spans):
        yield "It has a wrong citation."
    if verdict.self_check and verdict.self_check.agreement is not None:
        others = counted(verdict.self_check.answers, "other answer")
        yield f"It agrees {verdict.self_check.agreement:.0%} with {others} from the model."
    yield from dict.fromkeys(filter(None, (verdict.note, verdict.evidence and verdict.evidence.note)))


def _was_asked_again(verdict: Verdict) -> bool:
    """Whether other answers were tried after a flag. Rewording before the first answer does not count."""
    report = verdict.reprompt
    if report is None:
        return False
    if (
        report.model
        or report.reason == "no_better_answer"
        or (verdict.evidence and verdict.evidence.repaired)
    ):
        return True
    if report.candidates:
        return any(each.risk is not None or each.kind in _REPAIRS for each in report.candidates)
    return report.applied and not report.pauses


def _was_replaced(verdict: Verdict) -> bool:
    return verdict.reprompt is not None and verdict.reprompt.applied and _was_asked_again(verdict)


def _reprompting(verdict: Verdict, report: RepromptReport, withheld: bool) -> Iterator[str]:
    winner = next((each for each in report.candidates if each.chosen and not each.original), None)
    if not _was_asked_again(verdict):
        if report.applied:
            yield "The question was reworded before it was sent." if winner else "Only pauses were added."
        else:
            cause = because(report.reason or "original_best")
            yield f"The question stayed as it was written, because {cause}."
        return
    if not report.applied:
        yield "The answer was flagged, so the question was asked again. No other answer was better."
        return
    if report.model:
        yield f"The question went to another model, {report.model}."
    elif verdict.evidence and verdict.evidence.repaired:
        yield _REPAIRS.get(winner.kind if winner else "", _REPAIRS[WITH_THE_PASSAGES])
    elif winner:
        yield "The question was asked again in other words, and the least doubtful answer was kept."
    else:
        yield "The model was asked again, and the least doubtful answer was kept."
    if withheld:
        yield "That answer did not pass either, so it was withheld."
    elif verdict.flagged:
        yield "That answer is flagged too."
    if winner and winner.kind not in _REPAIRS and winner.risk not in (None, verdict.score):
        yield "Its doubt allows for the luck in picking the best of several."


def _wording(candidate: Candidate, report: RepromptReport) -> Wording:
    """Describe one candidate wording.

    Its `risk` is not among the scores: the chosen answer's only score is the verdict's.
    """
    scores = {name: value for name, value in structs.asdict(candidate).items() if isinstance(value, float)}
    scores.pop("risk", None)
    return Wording(
        candidate.text,
        "as written" if candidate.original else _spelled(candidate.kind),
        _remark(candidate, report),
        candidate.chosen,
        candidate.rejected is not None,
        scores,
        # If no attribution method finished in time, the weights are all equal and mean nothing.
        candidate.words if report.methods else [],
    )


def _remark(candidate: Candidate, report: RepromptReport) -> str:
    if candidate.rejected:
        return f"Not used: {because(candidate.rejected)}."
    if candidate.kind in _REPAIRS:
        return "Its answer was better than the first." if candidate.chosen else "Its answer was no better."
    if candidate.risk is not None:
        if not candidate.chosen:
            return f"Its answer had a doubt of {candidate.risk:.2f}."
        return "No other answer was better." if candidate.original else "Its answer was the least doubtful."
    if not candidate.chosen or len(report.candidates) == 1:
        return ""
    if candidate.kind == PASSAGE_BESIDE:
        return "A model tends to miss the middle of a long prompt, so what matters most is repeated."
    if candidate.comprehension is not None:
        return "It has the best comprehension score."
    return "" if candidate.confidence is None else "The model was surest of how to begin its answer."


def _spelled(code: str) -> str:
    return code.replace("_", " ")
