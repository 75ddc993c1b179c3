"""OpenTelemetry traces, with the GenAI attributes for inference and evaluation."""

import time

from ..engine.errors import require_extra
from ..engine.pipeline import Pipeline
from ..engine.verdict import Verdict
from .client import Client


class Traces:
    """A span is written once its request is over, so that no other code knows about tracing."""

    def __init__(self, collector: str) -> None:
        require_extra("Tracing", "traces", "opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http")
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        endpoint = collector.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._provider = TracerProvider(resource=Resource.create({"service.name": "comeagain"}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("comeagain")

    def add(self, client: Client, pipeline: Pipeline, verdict: Verdict, response_id: object) -> None:
        from opentelemetry import propagate, trace

        operation = "text_completion" if client.scope["path"] == "/v1/completions" else "chat"
        span = self._tracer.start_span(
            f"{operation} {pipeline.model}",
            context=propagate.extract({k.decode("latin-1"): v.decode("latin-1") for k, v in client.headers}),
            kind=trace.SpanKind.SERVER,
            start_time=time.time_ns() - int((time.perf_counter() - client.began) * 1e9),
            attributes={
                "gen_ai.operation.name": operation,
                "gen_ai.request.model": pipeline.turn.model.name,
                "gen_ai.response.model": pipeline.model,
                "gen_ai.response.id": str(response_id),
                "comeagain.request_id": client.request_id,
                **{
                    f"comeagain.{stage}.seconds": seconds
                    for stage, seconds in pipeline.stopwatch.seconds.items()
                },
            },
        )
        evaluation = {
            "gen_ai.evaluation.name": "hallucination",
            "gen_ai.evaluation.score.label": verdict.outcome,
            "gen_ai.evaluation.score.value": verdict.score,
            "gen_ai.evaluation.explanation": verdict.reason,
            "gen_ai.response.id": str(response_id),
        }
        span.add_event("gen_ai.evaluation.result", {k: v for k, v in evaluation.items() if v is not None})
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
