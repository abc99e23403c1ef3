"""What `/metrics` shows. No label holds anything that a caller wrote."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from metalocus.serve.batching import Batcher
from metalocus.serve.reply import ABSTAINED, DECISIONS, Outcome

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
SCORES = (-8, -4, -3, -2, -1, -0.5, 0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8)


class Metrics:
    def __init__(self, batcher: Batcher, *, has_fallback: bool) -> None:
        self._registry = own = CollectorRegistry()
        self._has_fallback = has_fallback
        self._decisions = Counter("metalocus_decisions", "Replies.", ["decision", "certified"], registry=own)
        self._latency = Histogram(
            "metalocus_latency_seconds", "Until a reply's end.", ["decision"], buckets=SECONDS, registry=own
        )
        self._scores = Histogram("metalocus_score", "Higher is likelier wrong.", buckets=SCORES, registry=own)
        self._fallback_failures = Counter("metalocus_fallback_failures", "Failed escalations.", registry=own)
        self.errors = Counter("metalocus_errors", "Refused and failed requests.", ["status"], registry=own)
        self.disconnects = Counter("metalocus_disconnects", "Callers that left before the end.", registry=own)
        self.in_flight = Gauge("metalocus_in_flight", "Requests waiting, running or escalated.", registry=own)
        for decision in DECISIONS:
            for certified in ("true", "false"):
                self._decisions.labels(decision, certified)
        own.register(_ModelThread(batcher))
        ProcessCollector(registry=own)

    def record(self, outcome: Outcome, seconds: float) -> None:
        self._decisions.labels(outcome.decision, str(outcome.certified).lower()).inc()
        self._latency.labels(outcome.decision).observe(seconds)
        self._scores.observe(outcome.score)
        self._fallback_failures.inc(self._has_fallback and outcome.decision == ABSTAINED)

    def text(self) -> bytes:
        return generate_latest(self._registry)


class _ModelThread(Collector):
    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher

    def collect(self) -> Iterator[Metric]:
        batcher, drift = self._batcher, self._batcher.live.drift
        yield GaugeMetricFamily("metalocus_queue", "Requests that wait for a row.", batcher.n_waiting)
        yield GaugeMetricFamily("metalocus_rows", "Requests in the batch.", len(batcher.running))
        yield CounterMetricFamily("metalocus_decoded_tokens", "Tokens run after a prompt.", batcher.n_decoded)
        yield GaugeMetricFamily("metalocus_threshold", "A score above it is withheld.", batcher.abstainer.threshold)
        if drift is None:
            return
        signals = drift.frame
        words = "1 while recent questions differ from calibration's."
        yield GaugeMetricFamily("metalocus_drift_alarm", words, float(signals["drifts"].any()))
        distances = GaugeMetricFamily("metalocus_drift_distance", "Kolmogorov-Smirnov distance.", labels=["signal"])
        for row in signals.dropna().itertuples():
            distances.add_metric([row.signal], row.distance)
        yield distances
