"""OpenTelemetry traces, with the GenAI attributes and the extra ones that Phoenix and Langfuse read."""

import json
import os
from typing import TYPE_CHECKING, Any

import msgspec

from ..engine.errors import require_extra
from ..engine.stages import Attempt
from ..engine.text import encodable
from ..engine.verdict import Verdict
from ..runtime.dialects.anthropic import is_anthropic
from ..runtime.errors import Headers
from ..runtime.exchange import Exchange

if TYPE_CHECKING:
    from opentelemetry.trace import Span

CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
"""OpenTelemetry's standard switch for users' text. Traces hold no text unless it is on."""
MAX_SPANS = 50
MAX_CHARACTERS = 20_000


class Traces:
    """The exporter of one worker."""

    def __init__(self, collector: str) -> None:
        require_extra("Tracing", "traces", "opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http")
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        endpoint = collector.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        # Our name is only a default, for OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES to replace.
        resource = Resource.create({"service.name": "comeagain"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("comeagain")
        self._with_text = os.environ.get(CAPTURE_VARIABLE, "").lower() in (
            "true",
            "span_only",
            "span_and_event",
        )

    def begin(
        self, path: str, request_id: str, headers: Headers, generates: bool = True
    ) -> "tuple[Trace, Headers]":
        """Starts a request's span, and returns it with headers that make the backend's span its child.

        `generates` is false if a gateway fetched the answer, and so has its own span for the generation.
        """
        from opentelemetry import propagate, trace

        operation = "text_completion" if path == "/v1/completions" else "chat"
        operation = operation if generates else "guardrail"
        span = self._tracer.start_span(
            operation,
            context=propagate.extract({k.decode("latin-1"): v.decode("latin-1") for k, v in headers}),
            kind=trace.SpanKind.SERVER,
            attributes={
                "gen_ai.operation.name": operation,
                # The provider's name says which API is spoken, and not who serves it.
                "gen_ai.provider.name": "anthropic" if is_anthropic(path) else "openai",
                "openinference.span.kind": "LLM" if generates else "GUARDRAIL",
                "comeagain.request_id": request_id,
            },
        )
        context: dict[str, str] = {}
        propagate.inject(context, trace.set_span_in_context(span))
        own = {name.encode(): value.encode() for name, value in context.items()}
        others = [header for header in headers if header[0] not in own]
        return Trace(span, operation, self._with_text), [*others, *own.items()]

    def close(self) -> None:
        self._provider.shutdown()


class Trace:
    """One request's span. It ends when the request is over and its verdict is in, whichever is later."""

    def __init__(self, span: "Span", operation: str, with_text: bool) -> None:
        self._span = span
        self._operation = operation
        self._with_text = with_text
        self._holders = 1

    def hold(self) -> None:
        """Keeps the span open until one more `release`."""
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._span.end()

    def add_exchange(self, exchange: Exchange, response_id: str | None) -> None:
        pipeline, usage = exchange.pipeline, exchange.usage
        self._span.update_name(f"{self._operation} {pipeline.model[:200]}".strip())
        tokens_in = _count(usage, "prompt_tokens", "input_tokens")
        tokens_out = _count(usage, "completion_tokens", "output_tokens")
        attributes = {
            "gen_ai.request.model": exchange.backend.name[:200] or None,
            "gen_ai.response.model": pipeline.model[:200] if response_id else None,
            "gen_ai.response.id": response_id,
            "gen_ai.usage.input_tokens": tokens_in,
            "gen_ai.usage.output_tokens": tokens_out,
            "llm.model_name": pipeline.model[:200] or None,
            "llm.token_count.prompt": tokens_in,
            "llm.token_count.completion": tokens_out,
            "llm.token_count.total": _count(usage, "total_tokens"),
        }
        seconds = {f"comeagain.{stage}.seconds": each for stage, each in pipeline.stopwatch.seconds.items()}
        self._span.set_attributes(_known(attributes | seconds))

    def add_verdict(self, attempt: Attempt, question: str, response_id: str | None) -> None:
        verdict = attempt.verdict if self._with_text else attempt.verdict.without_text()
        evaluation = {
            "gen_ai.evaluation.name": "hallucination",
            "gen_ai.evaluation.score.label": verdict.outcome,
            "gen_ai.evaluation.score.value": verdict.score,
            "gen_ai.evaluation.explanation": verdict.reason,
            "gen_ai.response.id": response_id,
        }
        self._span.add_event("gen_ai.evaluation.result", _known(evaluation))
        self._span.set_attributes(_known(_verdict_attributes(verdict)))
        if self._with_text:
            answer = attempt.draft.text if attempt.draft else attempt.answer.text
            self._span.set_attributes({"input.value": _sendable(question), "output.value": _sendable(answer)})

    def add_failure(self, error: str | None, status: int) -> None:
        from opentelemetry.trace import StatusCode

        self._span.set_attributes({"error.type": error or str(status), "http.response.status_code": status})
        self._span.set_status(StatusCode.ERROR)


def _verdict_attributes(verdict: Verdict) -> dict[str, Any]:
    """The verdict as an OpenInference evaluation, and as Langfuse's metadata, by which it can filter."""
    spans = msgspec.to_builtins(verdict.spans[:MAX_SPANS])
    details = {"threshold": verdict.threshold, "blocked": verdict.released is not None, "spans": spans}
    return {
        "evaluations.0.evaluation.name": "hallucination",
        "evaluations.0.evaluation.annotator_kind": "CODE",
        "evaluations.0.evaluation.label": verdict.outcome,
        "evaluations.0.evaluation.score": verdict.score,
        "evaluations.0.evaluation.explanation": verdict.reason,
        "evaluations.0.evaluation.metadata": json.dumps(details),
        "langfuse.observation.level": "WARNING" if verdict.flagged else None,
        "langfuse.observation.metadata.hallucination": verdict.outcome,
        "langfuse.observation.metadata.hallucination_score": None
        if verdict.score is None
        else str(verdict.score),
        "langfuse.observation.metadata.hallucination_spans": json.dumps(spans),
    }


def _sendable(text: str) -> str:
    """Truncates text and replaces lone surrogates, which would make protobuf reject the whole batch."""
    return encodable(text[:MAX_CHARACTERS])


def _count(usage: dict[str, Any], *names: str) -> int | None:
    """Returns the first of these token counts that is present. Chat and Responses use different names."""
    return next((usage[name] for name in names if isinstance(usage.get(name), int)), None)


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
