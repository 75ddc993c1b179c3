"""The evidence stage: gathers what may be trusted, settles each claim, asks the judge, and reports."""

import asyncio
import logging
import math
import re
from dataclasses import dataclass, field, replace

from ..answer import Answer
from ..claims import Claim, ClaimReader, standalone_question
from ..claims.kinds import request_kind
from ..errors import BackendError
from ..findings import Verification
from ..odds import logit
from ..prompt import Passage, Prompt
from ..reprompt.report import RepromptReport
from ..stages import Ask, Attempt, Turn
from ..verdict import Unchecked, is_in_call
from .checker import WORDS, Assessment, Checker
from .evidence import Corpus
from .examination import Examination
from .judge import Judgement, judge
from .quantities import quantities
from .repair import repair
from .results import Result, verification
from .search import Found, Search
from .trust import given, holds_evidence

SURE = 4.0
"""The log-odds of what is settled by rule."""
DOUBTFUL = logit(0.25)
"""The judge reads a claim from half the threshold up."""
OWN_SAY = 0.3
"""The weight of the checker's log-odds beside the judge's."""
ON_THE_POINT = 0.7
"""Lines that hold this share of the question speak of it, so their silence counts."""
UNFOUND = 3.0
"""Added to the log-odds of a lone claim, if the lines that bear it out have none of its new words."""
AT_ONCE = 12
"""Claims. A thread cannot be stopped, so this bounds the work that goes on past a deadline."""
WORDS_ONLY = "Checked by words and numbers alone: no entailment model is installed."

_IDENTIFIER = re.compile(r"(?=(?:\D*\d){4})(?!\d{1,2}0+\Z)[\w#-]{5,}")

log = logging.getLogger("comeagain")


@dataclass(slots=True)
class Dossier:
    """All that one request's answers are checked against, and what has been settled so far."""

    question: str
    found: list[Passage]
    failures: list[str]
    operators: Corpus
    """Everything but the user's own material."""
    is_complete: bool
    """Some of that was supplied for this answer."""
    deeds: Corpus
    """The tools' results, which alone can show that something was done."""
    material: Corpus
    results: dict[Claim, Result | None] = field(default_factory=dict)


@dataclass
class EvidenceVerifier:
    checker: Checker
    search: Search
    deadline: float
    judge_deadline: float

    def has_evidence(self, turn: Turn) -> bool:
        return holds_evidence(turn.prompt, turn.grounding.trusted)

    async def verify(self, turn: Turn, answer: Answer, end: int | None = None) -> Verification:
        async with asyncio.timeout(self.deadline) as timer:
            claims = await _claims(turn, answer, end)
            if claims is None:
                return Verification(reason="unfinished")
            if not claims:
                return Verification.skipped("nothing_to_check")
            dossier = await self._dossier(turn)
            new = [claim for claim in claims if claim not in dossier.results]
            for start in range(0, len(new), AT_ONCE):
                dossier.results |= await self._settle(turn, dossier, new[start : start + AT_ONCE], timer)
        results = [result for claim in claims if (result := dossier.results[claim])]
        alone = end is None and len(results) == 1
        results = [self._in_place(result, place, alone) for place, result in enumerate(results)]
        unchecked = [Unchecked("evidence", "source_failed")] * bool(dossier.failures)
        if turn.grounding.judge != "off":
            results, failed = await self._judged(turn, results)
            unchecked += failed
        plain = self.checker.english is None
        finding = verification(
            results, answer, "" if end else dossier.question, WORDS if plain else "evidence"
        )
        if dossier.failures and not any(result.examination for result in results):
            finding = Verification.skipped("source_failed")
        report = finding.report
        notes = [*dossier.failures, *[WORDS_ONLY] * (plain and bool(report.sentences)), report.note]
        report.note = " ".join(filter(None, notes)) or None
        read = [*dossier.operators.passages, *dossier.material.passages]
        read += [passage for result in results for passage in result.passages]
        report.origins = list(dict.fromkeys(passage.origin for passage in read if passage.origin))
        finding.unchecked, finding.passages = unchecked, dossier.found
        return finding

    async def repair(self, turn: Turn, flagged: Attempt, ask: Ask) -> tuple[Attempt, RepromptReport]:
        if not turn.prompt.messages or turn.prompt.messages[-1].role != "user":
            return flagged, RepromptReport(reason="not_a_user_message")
        dossier = await self._dossier(turn)
        return await repair(turn, dossier.operators, dossier.found, flagged, ask)

    async def aclose(self) -> None:
        await self.search.aclose()

    async def _dossier(self, turn: Turn) -> Dossier:
        key = Dossier, turn.grounding.trusted
        if key not in turn.memo:
            # Half the time is kept for checking what the other sources gave.
            searching = self.search.covers(turn)
            found = await self.search(turn, self.deadline / 2) if searching else Found([], [])
            own = await asyncio.to_thread(given, turn.prompt, turn.grounding.trusted, searching)
            operators = [*own.complete, *own.partial, *found.passages]
            turn.memo[key] = Dossier(
                standalone_question(turn.prompt),
                found.passages,
                [*found.failures],
                Corpus(operators),
                bool(own.complete),
                Corpus([passage for passage in operators if passage.origin == "tool"]),
                Corpus(own.material),
            )
        return turn.memo[key]

    async def _settle(
        self, turn: Turn, dossier: Dossier, claims: list[Claim], timer: asyncio.Timeout
    ) -> dict[Claim, Result | None]:
        """More is read only for what stays in doubt."""
        results = await asyncio.to_thread(lambda: {claim: _by_rule(turn, claim) for claim in claims})

        async def consult(corpora: dict[Claim, Corpus], complete: bool) -> None:
            if not any(corpus.passages for corpus in corpora.values()):
                return
            examinations = await asyncio.to_thread(_examinations, corpora, dossier.question)
            assessments = await self.checker.assess(examinations, turn.memo, timer)
            for examination, assessment in zip(examinations, assessments, strict=True):
                if examination.is_aside:
                    results[examination.claim] = None
                elif earlier := results[examination.claim]:
                    results[examination.claim] = _updated(earlier, examination, assessment, complete)

        def open_claims(kind: str = "claim") -> list[Claim]:
            unsettled = (each for each in results.values() if each and each.label == "not_enough_info")
            return [each.claim for each in unsettled if each.claim.kind == kind]

        await consult(dict.fromkeys(open_claims("action"), dossier.deeds), True)
        await consult(dict.fromkeys(open_claims(), dossier.operators), dossier.is_complete)
        if turn.grounding.index and "index" in turn.grounding.trusted and not dossier.failures:
            asked = open_claims()
            more = await asyncio.gather(*(self.search(turn, self.deadline / 4, each.text) for each in asked))
            dossier.failures += dict.fromkeys(failure for found in more for failure in found.failures)
            fresh = (each for each in zip(asked, more, strict=True) if {*each[1].passages} - {*dossier.found})
            await consult({claim: Corpus(found.passages) for claim, found in fresh}, False)
        await consult(dict.fromkeys(open_claims(), dossier.material), True)
        return results

    def _in_place(self, result: Result, place: int, alone: bool) -> Result:
        """By place and not by the answer's length, so a stream's sentence scores as it will at the end."""
        if result.examination is None:
            return result
        # A yes or a no rests on the question's own wording. Where reasons follow, they are what is checked.
        is_reply = result.claim.said not in result.claim.text and not alone
        benefit = self.checker.scorer_for(result.examination).patience * math.log1p(place)
        counts = result.counts and (result.refuted or not is_reply)
        if alone and _answers_from_search(result.examination):
            benefit -= UNFOUND * result.examination.unfound
        return replace(result, log_odds=result.log_odds - benefit, counts=counts, is_aside=is_reply)

    async def _judged(self, turn: Turn, results: list[Result]) -> tuple[list[Result], list[Unchecked]]:
        """A judge that fails leaves the checker's result, and the answer unchecked."""

        async def heard(result: Result) -> Result | Unchecked:
            if result.examination is None or (
                turn.grounding.judge == "doubtful" and result.log_odds < DOUBTFUL
            ):
                return result
            claim = f"It is not so that: {result.claim.text}" if result.claim.denied else result.claim.text
            key = Judgement, claim, tuple(result.passages)
            try:
                if key not in turn.memo:
                    asking = judge(turn.model.judge, claim, result.passages)
                    turn.memo[key] = await asyncio.wait_for(asking, self.judge_deadline)
            except TimeoutError:
                return Unchecked("judge", "deadline")
            except BackendError:
                log.warning("The judge gave no usable answer.")
                return Unchecked("judge", "error")
            support, explanation = turn.memo[key]
            log_odds = logit(1 - support) + OWN_SAY * min(max(result.log_odds, -SURE), SURE)
            return replace(result, log_odds=log_odds, explanation=explanation or None)

        outcomes = await asyncio.gather(*map(heard, results))
        kept = [new if isinstance(new, Result) else old for old, new in zip(results, outcomes, strict=True)]
        return kept, list(dict.fromkeys(each for each in outcomes if isinstance(each, Unchecked)))


def examinations_in(turn: Turn) -> list[Examination]:
    """What has been read for a request, by which an evaluation scores its baselines."""
    dossier: Dossier | None = turn.memo.get((Dossier, turn.grounding.trusted))
    return (
        [each.examination for each in dossier.results.values() if each and each.examination]
        if dossier
        else []
    )


async def _claims(turn: Turn, answer: Answer, end: int | None) -> list[Claim] | None:
    """Goes on from where this answer was last read. A request's choices are told apart by their text.

    None if `end` lies inside something that can only be read whole, such as JSON, which must not go out yet.
    """
    streams: list[tuple[str, ClaimReader, list[Claim]]] = turn.memo.setdefault(
        (Claim, turn.grounding.trusted), []
    )
    text = answer.text[:end]
    place = next((place for place, (read, *_) in enumerate(streams) if text.startswith(read)), None)
    _, reader, claims = ("", ClaimReader(turn.prompt), []) if place is None else streams.pop(place)
    claims = [*claims, *await asyncio.to_thread(reader.read, answer, end)]
    if end is not None:
        streams.append((text, reader, claims))
    return None if end and text[reader.position :].strip() else claims


def _by_rule(turn: Turn, claim: Claim) -> Result | None:
    """Where a claim stands before any evidence is read. None if it is not checked."""
    if is_in_call(claim.path):
        return _argument(turn.prompt, claim)
    acted = any(message.calls or message.role == "tool" for message in turn.prompt.messages)
    return Result(claim, SURE, counts=turn.grounding.grounded or (claim.kind == "action" and not acted))


def _argument(prompt: Prompt, claim: Claim) -> Result | None:
    """Most arguments are the model's to choose. An identifier must come from somewhere, if only the user."""
    if not _IDENTIFIER.fullmatch(claim.said) or any(each.kind != "number" for each in quantities(claim.said)):
        return None
    digits = max(re.findall(r"\d+", claim.said), key=len)
    spaced = re.compile("[ ,.-]?".join(digits[:40]))
    is_known = any(spaced.search(each.text) for each in (*prompt.messages, *prompt.context))
    return None if is_known else Result(claim, SURE, counts=True)


def _answers_from_search(examination: Examination) -> bool:
    """Among all that a search finds, some line nearly entails a guess that is mostly the question's words."""
    is_searched = examination.quoted[0].passage.origin in ("index", "web")
    question, is_read = examination.question, examination.best.reading is not None
    return (
        is_searched
        and is_read
        and not examination.is_foreign
        and bool(question)
        and request_kind(question) != "polar"
    )


def _examinations(corpora: dict[Claim, Corpus], question: str) -> list[Examination]:
    pairs = ((claim, corpus.about(f"{claim.text} {question}")) for claim, corpus in corpora.items())
    return [Examination(claim, evidence, question) for claim, evidence in pairs if evidence.lines]


def _updated(earlier: Result, examination: Examination, assessment: Assessment, complete: bool) -> Result:
    """Support anywhere settles a claim. Failing that, a contradiction says more than silence."""
    evidence, refuted = examination.evidence, examination.is_refuted
    speaking = [line for line in examination.looks[0].lines if line.passage.origin in ("index", "tool")]
    on_the_point = evidence.share(evidence.keys(examination.question), speaking) >= ON_THE_POINT
    kept = earlier
    if earlier.examination is None or refuted or assessment.log_odds < earlier.log_odds:
        kept = Result(earlier.claim, assessment.log_odds, refuted, assessment.words, examination)
    return replace(
        kept,
        counts=earlier.counts or complete or refuted or on_the_point,
        passages=[*dict.fromkeys([*earlier.passages, *evidence.passages])],
    )
