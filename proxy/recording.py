"""Reports a finished exchange to the metrics, the store, the traces and the log."""

import time

from ..engine.verdict import riskiest
from .client import Client
from .exchange import Exchange
from .store import Record


def record(exchange: Exchange, client: Client, response_id: object) -> None:
    services, pipeline, results = exchange.services, exchange.pipeline, exchange.results
    if not results:
        return
    services.metrics.count_exchange(pipeline, [result.delivery for result in results])
    verdict = riskiest([result.delivery.verdict for result in results])
    client.facts.update(
        response_id=response_id,
        model=pipeline.model,
        outcome=verdict.outcome,
        score=verdict.score,
        reason=verdict.reason,
    )
    if services.store and isinstance(response_id, str):
        worst = next(result for result in results if result.delivery.verdict is verdict)
        entry = Record(response_id, client.owner, pipeline.model, time.time(), verdict, worst.attempt.inputs)
        if services.settings.store_text:
            entry.prompt = pipeline.turn.prompt.question
            entry.answer = None if worst.delivery.kind == "block" else worst.attempt.answer.text
        services.store.add(entry)
    if services.traces:
        services.traces.add(client, pipeline, verdict, response_id)
