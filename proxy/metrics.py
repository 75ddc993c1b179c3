"""Prometheus metrics. Every label has a bounded set of values."""

import os
from collections.abc import Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.process_collector import ProcessCollector

from ..engine.delivery import Delivery
from ..engine.pipeline import NOT_INSTALLED, Pipeline
from ..engine.reprompt.report import RepromptReport
from ..engine.verdict import Verdict
from ..engine.verify.report import EvidenceReport

MULTIPROCESS_DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"
MAX_MODELS = 50
_MAX_MODEL_NAME = 200

_SCORES = tuple(step / 10 for step in range(1, 11))
_SECONDS = (*(step / 10**power for power in (4, 3, 2, 1, 0) for step in (1, 2.5, 5)), 10, 30, 120)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._models: set[str] = set()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"comeagain_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, label: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"comeagain_{name}", meaning, [label], registry=registry, buckets=buckets)

        self.requests = counter(
            "requests", "Requests, by route and status. 499: the client left.", "route", "status"
        )
        self.verdicts = counter("verdicts", "Answers: flagged, clear or unscored.", "model", "outcome")
        self.unscored = counter("unscored", "Answers without a score, by reason.", "model", "reason")
        self.spans = counter("spans", "Doubtful spans, by category.", "model", "category")
        self.actions = counter(
            "actions", "Answers that were flagged, warned about or blocked.", "model", "action"
        )
        self.reprompts = counter("reprompts", "Prompts that were rewritten, or why not.", "model", "outcome")
        self.reprompt_cache = counter("reprompt_cache", "Rewrites found in the cache, or not.", "result")
        self.evidence = counter(
            "evidence", "Evidence checks, by label or why there is none.", "model", "label"
        )
        self.extra_calls = counter("extra_calls", "Backend calls beyond the clients' own.", "model")
        self.extra_tokens = counter("extra_tokens", "Tokens spent on those calls.", "model")
        self.backend_errors = counter("backend_errors", "Failed calls to the backend, by kind.", "kind")
        self.store_errors = counter("store_errors", "Failed store operations.", "operation")
        self.feedback = counter(
            "feedback", "Feedback, against the verdict.", "model", "outcome", "hallucinated"
        )
        self.reloads = counter("reloads", "Reloads of detector and policy.", "result")
        self.scores = histogram(
            "hallucination_score", "The probability that an answer is wrong.", "model", _SCORES
        )
        self.stage_seconds = histogram("stage_seconds", "Time in each stage of a request.", "stage", _SECONDS)
        self.in_flight = Gauge(
            "comeagain_requests_in_flight",
            "Requests under way.",
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.backend_up = Gauge(
            "comeagain_backend_up",
            "1 if the backend answered when this was scraped.",
            registry=registry,
            multiprocess_mode="livemostrecent",
        )
        self.calibrated = Gauge(
            "comeagain_detector_calibrated",
            "1 if the detector was fitted on this model, so that its scores are probabilities.",
            ["model"],
            registry=registry,
            multiprocess_mode="livemostrecent",
        )
        # Looking a series up costs several times what counting in it does.
        self.series = cache(lambda metric, *labels: metric.labels(*labels))

    def model_label(self, model: str) -> str:
        if model not in self._models:
            if len(self._models) >= MAX_MODELS or len(model) > _MAX_MODEL_NAME or not model.isprintable():
                return "other"
            self._models.add(model)
            # A series that first appears at 1 would be missed by rate().
            for outcome in ("flagged", "clear", "unscored"):
                self.verdicts.labels(model or "unknown", outcome)
        return model or "unknown"

    def count_exchange(self, pipeline: Pipeline, deliveries: Sequence[Delivery]) -> None:
        model = self.model_label(pipeline.model)
        for delivery in deliveries:
            self._count_verdict(model, delivery.verdict)
            if delivery.kind != "pass" or delivery.verdict.flagged:
                self._add(self.actions, model, "flag" if delivery.kind == "pass" else delivery.kind)
        if pipeline.report:
            self._count_reprompt(model, pipeline.report)
        self.series(self.calibrated, model).set(pipeline.policy.detector.fitted_on(pipeline.model))
        for stage, seconds in pipeline.stopwatch.seconds.items():
            self.series(self.stage_seconds, stage).observe(seconds)

    def count_refusal(self, status: int) -> None:
        """A 4xx is the request's fault, not the backend's."""
        if status >= 500:
            self._add(self.backend_errors, "status_5xx")

    def count_feedback(self, model: str, verdict: Verdict, hallucinated: bool) -> None:
        self._add(self.feedback, self.model_label(model), verdict.outcome, str(hallucinated).lower())

    def exposition(self) -> bytes:
        if MULTIPROCESS_DIRECTORY not in os.environ:
            return generate_latest(self._registry)
        every_worker = CollectorRegistry()
        multiprocess.MultiProcessCollector(every_worker)
        return generate_latest(every_worker)

    def close(self) -> None:
        if MULTIPROCESS_DIRECTORY in os.environ:
            multiprocess.mark_process_dead(os.getpid())

    def _count_verdict(self, model: str, verdict: Verdict) -> None:
        self._add(self.verdicts, model, verdict.outcome)
        if verdict.score is None:
            self._add(self.unscored, model, verdict.reason or "error")
        else:
            self.series(self.scores, model).observe(verdict.score)
        for span in verdict.spans:
            self._add(self.spans, model, span.category)
        if verdict.evidence:
            self._count_evidence(model, verdict.evidence)

    def _count_evidence(self, model: str, report: EvidenceReport) -> None:
        self._add(self.evidence, model, report.label or report.reason or "error")

    def _count_reprompt(self, model: str, report: RepromptReport) -> None:
        reason = "not_installed" if report.reason == NOT_INSTALLED else report.reason
        self._add(self.reprompts, model, "applied" if report.applied else reason or "unchanged")
        if report.cached or report.extra_calls:
            self._add(self.reprompt_cache, "hit" if report.cached else "miss")
        self.series(self.extra_calls, model).inc(report.extra_calls)
        self.series(self.extra_tokens, model).inc(report.extra_tokens)

    def _add(self, counter: MetricWrapperBase, *labels: str) -> None:
        self.series(counter, *labels).inc()
