"""Prometheus metrics. Every label has a bounded set of values."""

import os
from collections.abc import Iterator, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.metrics_core import Metric
from prometheus_client.process_collector import ProcessCollector
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from ..engine.pipeline import Pipeline
from ..engine.record import Label, Record
from ..engine.reprompt.report import RepromptReport
from ..engine.verdict import Verdict
from ..runtime.errors import Refused
from .client import Client

MULTIPROCESS_DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"
MAX_MODELS = 50
_MAX_MODEL_NAME = 200

_SCORES = tuple(step / 10 for step in range(1, 11))
_SECONDS = (*(step / 10**power for power in (4, 3, 2, 1, 0) for step in (1, 2.5, 5)), 10, 30, 120)
_WHOSE = ("model", "team")


class Metrics:
    """The counters, histograms and gauges of one worker."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._models: set[str] = set()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"comeagain_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(f"comeagain_{name}", meaning, labels, registry=registry, buckets=buckets)

        def latest(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(
                f"comeagain_{name}", meaning, labels, registry=registry, multiprocess_mode="livemostrecent"
            )

        self.requests = counter(
            "requests", "Requests, by route and status. 499: the client left.", "route", "status", "team"
        )
        self.verdicts = counter("verdicts", "Answers: flagged, clear or unscored.", *_WHOSE, "outcome")
        self.unscored = counter(
            "unscored", "Answers that are neither flagged nor clear, by reason.", *_WHOSE, "reason"
        )
        self.unchecked = counter(
            "unchecked", "Stages that should have run and did not.", *_WHOSE, "stage", "reason"
        )
        self.spans = counter("spans", "Doubtful spans, by category.", *_WHOSE, "category")
        self.actions = counter(
            "actions", "Answers that were flagged, warned about or blocked.", *_WHOSE, "action"
        )
        self.would = counter(
            "shadow_actions", "In shadow, the actions that answers would have set off.", *_WHOSE, "action"
        )
        self.reprompts = counter("reprompts", "Prompts that were rewritten, or why not.", *_WHOSE, "outcome")
        self.rescued = counter(
            "rescued", "Flagged answers that asking again replaced with a clear one.", *_WHOSE
        )
        self.reprompt_cache = counter("reprompt_cache", "Rewrites found in the cache, or not.", "result")
        self.evidence = counter(
            "evidence", "Evidence checks, by label or why there is none.", *_WHOSE, "label"
        )
        self.extra_calls = counter("extra_calls", "Backend calls beyond the clients' own.", *_WHOSE)
        self.extra_tokens = counter("extra_tokens", "Tokens spent on those calls.", *_WHOSE)
        self.extra_seconds = counter("extra_seconds", "Time spent rewording and asking again.", *_WHOSE)
        self.backend_errors = counter("backend_errors", "Failed calls to the backend, by kind.", "kind")
        self.store_errors = counter("store_errors", "Failed store operations.", "operation")
        self.feedback = counter(
            "feedback", "Feedback, against the verdict.", *_WHOSE, "outcome", "hallucinated"
        )
        self.reloads = counter("reloads", "Reloads of keys, policy and detector.", "result")
        self.scores = histogram(
            "hallucination_score", "Scores, higher for a more doubtful answer.", _SCORES, *_WHOSE
        )
        self.stage_seconds = histogram("stage_seconds", "Time in each stage of a request.", _SECONDS, "stage")
        self.backend_up = latest("backend_up", "1 if every backend answered when this was scraped.")
        self.models_up = latest("models_up", "1 if the local models or their service were up at this scrape.")
        self.last_reload_ok = latest("last_reload_ok", "0 from a refused reload until one is accepted.")
        self.last_reload_ok.set(1)
        self.calibrated = latest(
            "detector_calibrated", "1 if the latest verdict with a score was calibrated.", *_WHOSE
        )
        self._in_flight_gauge = Gauge(
            "comeagain_requests_in_flight",
            "Requests under way.",
            registry=registry,
            multiprocess_mode="livesum",
        )
        self._in_flight = 0
        # Cache each labelled series, since looking it up costs several times as much as incrementing it.
        self._series = cache(lambda metric, *labels: metric.labels(*labels))
        self._begin = cache(self._begin_at_zero)

    @property
    def in_flight(self) -> int:
        return self._in_flight

    @in_flight.setter
    def in_flight(self, count: int) -> None:
        self._in_flight = count
        self._in_flight_gauge.set(count)

    def model_label(self, model: str) -> str:
        """Returns a model's label. Odd names, and those past the first `MAX_MODELS`, become `other`."""
        if model not in self._models:
            if len(self._models) >= MAX_MODELS or len(model) > _MAX_MODEL_NAME or not model.isprintable():
                return "other"
            self._models.add(model)
        return model or "unknown"

    def count_request(self, client: Client, status: int) -> None:
        self._add(
            self.requests, client.route, str(status), client.caller.team if hasattr(client, "caller") else ""
        )

    def count_exchange(self, pipeline: Pipeline, team: str, side_refusals: Sequence[Refused]) -> None:
        """Counts the verdicts, actions, extra calls and stage times of one request."""
        for refusal in side_refusals:
            self.count_refusal(refusal.status)
        # A client can name any model, so a name gets a label only once the backend has answered to it.
        if not pipeline.concluded:
            return
        model, spent = self.model_label(pipeline.model), pipeline.turn.model.spent
        self._begin(model, team)
        for attempt, delivery in pipeline.concluded:
            verdict = attempt.verdict
            self._count_verdict(model, team, verdict)
            if verdict.would:
                self._add(self.would, model, team, verdict.would)
            elif delivery.kind != "pass" or verdict.flagged:
                self._add(self.actions, model, team, "flag" if delivery.kind == "pass" else delivery.kind)
            if delivery.swapped and verdict.flagged is False:
                self._add(self.rescued, model, team)
        if pipeline.report:
            self._count_reprompt(model, team, pipeline.report)
            waited = sum(pipeline.stopwatch.seconds.get(stage, 0) for stage in ("reprompt", "ask_again"))
            self._series(self.extra_seconds, model, team).inc(waited)
        if spent.calls or pipeline.report:
            self._series(self.extra_calls, model, team).inc(spent.calls)
            self._series(self.extra_tokens, model, team).inc(spent.tokens)
        for stage, seconds in pipeline.stopwatch.seconds.items():
            self._series(self.stage_seconds, stage).observe(seconds)

    def count_unchecked(self, model: str, team: str, verdict: Verdict) -> None:
        for missed in verdict.unchecked:
            self._add(self.unchecked, model, team, missed.stage, missed.reason)

    def count_refusal(self, status: int) -> None:
        """Counts a 5xx or 429 as a backend error. Any other 4xx is the request's fault."""
        if status >= 500 or status == 429:
            self._add(self.backend_errors, "status_429" if status == 429 else "status_5xx")

    def count_feedback(self, record: Record, label: Label) -> None:
        wrong = str(label.hallucinated).lower()
        self._add(self.feedback, self.model_label(record.model), record.team, record.verdict.outcome, wrong)

    def exposition(self, anonymous: bool) -> bytes:
        """Returns the text of `/metrics`, combined over all workers, and if `anonymous` over all names."""
        registry = self._registry
        if MULTIPROCESS_DIRECTORY in os.environ:
            registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(registry)
        return generate_latest(_Anonymous(registry) if anonymous else registry)

    def close(self) -> None:
        if MULTIPROCESS_DIRECTORY in os.environ:
            multiprocess.mark_process_dead(os.getpid())

    def _begin_at_zero(self, model: str, team: str) -> None:
        """Starts a model's and team's series at 0, since `rate()` misses one that first appears at 1."""
        for outcome in ("flagged", "clear", "unscored"):
            self.verdicts.labels(model, team, outcome)
        for blocks in (self.actions, self.would):
            blocks.labels(model, team, "block")
        self.rescued.labels(model, team)

    def _count_verdict(self, model: str, team: str, verdict: Verdict) -> None:
        self._add(self.verdicts, model, team, verdict.outcome)
        self.count_unchecked(model, team, verdict)
        if verdict.flagged is None or verdict.score is None:
            self._add(self.unscored, model, team, verdict.reason or "error")
        else:
            self._series(self.scores, model, team).observe(verdict.score)
            self._series(self.calibrated, model, team).set(verdict.calibrated)
        for span in verdict.spans:
            self._add(self.spans, model, team, span.category)
        if report := verdict.evidence:
            self._add(self.evidence, model, team, report.label or report.reason or "error")

    def _count_reprompt(self, model: str, team: str, report: RepromptReport) -> None:
        self._add(self.reprompts, model, team, "applied" if report.applied else report.reason or "unchanged")
        if report.cached or report.extra_calls:
            self._add(self.reprompt_cache, "hit" if report.cached else "miss")

    def _add(self, counter: MetricWrapperBase, *labels: str) -> None:
        self._series(counter, *labels).inc()


class _Anonymous(Collector):
    """A registry's metrics, with every team and model merged into one that is named `all`."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            merged: dict[tuple[str, ...], Sample] = {}
            for sample in family.samples:
                labels = {name: "all" if name in _WHOSE else value for name, value in sample.labels.items()}
                key, value = (sample.name, *labels.values()), sample.value
                if key in merged:
                    # A gauge is 1 if it is for all of them, and a series began when the first one did.
                    is_count = family.type != "gauge" and not sample.name.endswith("_created")
                    value = value + merged[key].value if is_count else min(value, merged[key].value)
                merged[key] = sample._replace(labels=labels, value=value)
            family.samples = list(merged.values())
            yield family
