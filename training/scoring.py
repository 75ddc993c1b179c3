"""Gives verdicts on a table of prompts and answers, through the served pipeline."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct, structs

from ..engine.prompt import Prompt
from ..engine.record import Record
from ..engine.verdict import Verdict
from ..runtime.guard import Guard
from ..runtime.rows import Row
from ..runtime.settings import Settings
from ..runtime.tables import read_records
from . import stored
from .datasets import PASSAGE, answer_columns, read_messages, read_recording, records_in
from .journal import AT_ONCE, patient
from .recordings import Recording

COLUMNS = ("id", "prompt", "answer", "flagged", "score", "reason", "doubtful", "evidence", "error")


class AnswerRow(Struct):
    """A prompt and its answer. Both are None for an exported record that was stored without text."""

    where: str
    id: str | None
    prompt: Prompt | None
    answer: str | None
    source: Recording | Record | None = None
    """The recording or stored record that holds the answer's logprobs or findings, if any."""

    @classmethod
    def of(cls, row: Row) -> Self:
        name, context = row.optional_text("id"), row.context(*PASSAGE)
        if recorded := read_recording(row):
            return cls(
                row.where, name, structs.replace(recorded.prompt, context=context), recorded.text, recorded
            )
        messages = read_messages(row)
        # An empty answer is valid model output, and gets a verdict that says it is empty.
        columns = answer_columns(row)
        answer = row.optional_text(*columns) if row.column(*columns) else row.text(*columns)
        return cls(row.where, name, Prompt(messages, context), answer or "")


class ScoredRow(Struct):
    exchange: AnswerRow
    verdict: Verdict

    @property
    def error(self) -> str | None:
        verdict = self.verdict
        if verdict.reason != "error":
            return None
        failed = ", ".join(f"{each.stage} ({each.reason})" for each in verdict.unchecked)
        is_noted = verdict.note and any(each.stage == "score" for each in verdict.unchecked)
        return verdict.note if is_noted else f"Not checked: {failed}."

    def line(self) -> dict[str, Any]:
        """Return the result as an object for JSON Lines output."""
        return self._texts() | {"hallucination": msgspec.to_builtins(self.verdict)}

    def cells(self) -> dict[str, Any]:
        """Return the result as a row for CSV output."""
        verdict = self.verdict
        return self._texts() | {
            "flagged": verdict.flagged,
            "score": verdict.score,
            "reason": verdict.reason,
            "doubtful": "; ".join(span.text or "" for span in verdict.spans),
            "evidence": verdict.evidence and verdict.evidence.label,
            "error": self.error,
        }

    def _texts(self) -> dict[str, Any]:
        own = self.exchange
        texts = {"id": own.id, "prompt": own.prompt and own.prompt.question, "answer": own.answer}
        return {name: text for name, text in texts.items() if text is not None}


def read_exchanges(source: str | Path, limit: int | None = None) -> list[AnswerRow]:
    rows = read_records(source, limit)
    if (records := records_in(rows)) is None:
        return list(map(AnswerRow.of, rows))
    pairs = zip(rows, records, strict=True)
    return [AnswerRow(row.where, each.id, stored.prompt_of(each), each.answer, each) for row, each in pairs]


async def score(settings: Settings, exchanges: Sequence[AnswerRow]) -> AsyncIterator[ScoredRow]:
    """Yield a verdict on each exchange, in order. A backend is used only if some answer needs it."""
    async with Guard(patient(settings)) as guard:
        asks = settings.evaluator is None and any(each.source is None for each in exchanges)
        model = await guard.model_name() if asks else settings.model or ""
        for start in range(0, len(exchanges), AT_ONCE):
            batch = exchanges[start : start + AT_ONCE]
            verdicts = await asyncio.gather(*(_verdict(guard, model, each) for each in batch))
            for each, verdict in zip(batch, verdicts, strict=True):
                yield ScoredRow(each, verdict)


async def _verdict(guard: Guard, model: str, exchange: AnswerRow) -> Verdict:
    source, prompt, local = exchange.source, exchange.prompt, guard.settings.evaluator is not None
    if isinstance(source, Record):
        again = stored.Rejudging(stored.policy_of(guard.policies, source), source)
        if not (again.has_text and (local or "score" in again.lacking)):
            await again.run(guard)
            return again.verdict
    assert prompt is not None
    model = (source and source.model) or model
    policy = guard.policies.of(model)
    # As on the check route, nothing is withheld, so a given context is trusted and always checked.
    evidence = "always" if prompt.context and policy.evidence else policy.evidence
    policy = replace(policy, action="flag", sample=1.0, evidence=evidence)
    if isinstance(source, Recording) and not local:
        return (await guard.pipeline(prompt, model, policy).checks.check(source.draft)).verdict
    checks = guard.pipeline(prompt, model, replace(policy, self_check="off")).checks
    return (await checks.check_text(exchange.answer or "", source is not None)).verdict
