"""The server's Prometheus metrics. Their names and labels are public."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.learners.ndl.sharding.backend import TRAFFIC_METRICS
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.rpc.admission import Admission
from lexome_server.rpc.authentication import Authenticator
from lexome_server.rpc.metrics_http_server import serve_metrics
from lexome_server.runtime.lifecycle import ModelUnloadedError
from lexome_server.runtime.model_status import ModelStatus

_DURATION_BUCKETS_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

_STATUS_LABELS = {
    ModelStatus.UNLOADED: "unloaded",
    ModelStatus.LOADING: "loading",
    ModelStatus.LOADED: "loaded",
    ModelStatus.DAMAGED: "damaged",
    ModelStatus.FAILED: "failed",
    ModelStatus.EXHAUSTED: "exhausted",
}


class MetricsExporter(Collector):
    """Records the duration of calls, and reads all other metrics from the server's state at each scrape."""

    def __init__(self, registry: ModelRegistry, admission: Admission) -> None:
        self._model_registry = registry
        self._admission = admission
        self._collector_registry = prometheus.CollectorRegistry()
        self._call_durations = prometheus.Histogram(
            "lexome_call_seconds",
            "The duration of calls.",
            ["method", "code"],
            buckets=_DURATION_BUCKETS_SECONDS,
            registry=self._collector_registry,
        )
        # A series that first appears with the value 1 is invisible to Prometheus's rate() and increase().
        for method_name in pb.DESCRIPTOR.services_by_name["Lexome"].methods_by_name:
            self._call_durations.labels(method_name, "OK")
        prometheus.ProcessCollector(registry=self._collector_registry)
        self._collector_registry.register(self)

    def record_call(self, method_name: str, status_name: str, duration_seconds: float) -> None:
        self._call_durations.labels(method_name, status_name).observe(duration_seconds)

    def serve_http(self, address: str, authenticator: Authenticator) -> AbstractContextManager[int]:
        """Return a context manager that serves the metrics at HOST:PORT `address`, and yields the bound port."""
        return serve_metrics(prometheus.make_wsgi_app(self._collector_registry), address, authenticator)

    def collect(self) -> Iterator[Metric]:
        """Yield the current metrics. This acquires no model's lock, so a busy model cannot delay a scrape."""
        yield from self._collect_model_metrics()
        yield from self._collect_status_metrics()
        yield from self._collect_shard_metrics()
        yield from self._collect_server_metrics()

    def _collect_model_metrics(self) -> list[Metric]:
        events_learned = CounterMetricFamily(
            "lexome_events_learned", "Events learned since the server started.", labels=["model"]
        )
        events_seen = _create_model_gauge("lexome_events_seen", "Events that a loaded model has ever learned.")
        memory_bytes = _create_model_gauge("lexome_model_memory_bytes", "A loaded model's memory reservation.")
        checkpoint_age = _create_model_gauge("lexome_checkpoint_age_seconds", "Time since a loaded model was saved.")
        jaccard = _create_model_gauge(
            "lexome_test_then_train_jaccard", "Moving average of accuracy on sampled events, before they are learned."
        )
        for model_name, loader in list(self._model_registry.loaders.items()):
            events_learned.add_metric([model_name], loader.metrics.learned_count)
            if loader.metrics.jaccard is not None:
                jaccard.add_metric([model_name], loader.metrics.jaccard)
            model = loader.model
            if model is not None:
                with suppress(ModelUnloadedError):
                    events_seen.add_metric([model_name], model.state.events_seen)
                memory_bytes.add_metric([model_name], loader.reservation.size_bytes)
                checkpoint_age.add_metric([model_name], time.time() - model.checkpoint_manager.last_save_time)
        return [events_learned, events_seen, memory_bytes, checkpoint_age, jaccard]

    def _collect_status_metrics(self) -> list[Metric]:
        model_counts = GaugeMetricFamily("lexome_models", "Models by status.", labels=["status"])
        errors = GaugeMetricFamily(
            "lexome_model_error", "1 while a model is damaged, failed or exhausted.", labels=["model", "status"]
        )
        failures = CounterMetricFamily(
            "lexome_model_failures",
            "Failed loads and saves, and learn calls rejected for lack of memory or disk space.",
            labels=["model", "operation"],
        )
        counts_by_status = dict.fromkeys(ModelStatus, 0)
        for model_name, loader in list(self._model_registry.loaders.items()):
            report = loader.status_tracker.get_report()
            counts_by_status[report.status] += 1
            if report.error:
                errors.add_metric([model_name, _STATUS_LABELS[report.status]], 1)
            for operation, failure_count in loader.status_tracker.failure_counts.items():
                failures.add_metric([model_name, operation], failure_count)
        for status, model_count in counts_by_status.items():
            model_counts.add_metric([_STATUS_LABELS[status]], model_count)
        return [model_counts, errors, failures]

    def _collect_shard_metrics(self) -> Iterator[Metric]:
        traffic_by_phase = self._model_registry.backend.traffic.copy()
        if not traffic_by_phase:
            return
        for metric in TRAFFIC_METRICS:
            family = CounterMetricFamily(metric.name, metric.description, labels=["phase"])
            for phase, traffic in traffic_by_phase.items():
                family.add_metric([phase], metric.get_value(traffic))
            yield family

    def _collect_server_metrics(self) -> list[Metric]:
        open_call_counts = GaugeMetricFamily("lexome_calls_in_progress", "Open calls by category.", labels=["kind"])
        for category, open_calls in self._admission.calls.items():
            open_call_counts.add_metric([str(category)], len(open_calls))
        budget_bytes = self._model_registry.budget.total_bytes
        free_disk_bytes = self._model_registry.disk.get_free_bytes()
        return [
            open_call_counts,
            GaugeMetricFamily("lexome_memory_budget_bytes", "The memory budget for all models.", budget_bytes),
            GaugeMetricFamily("lexome_disk_free_bytes", "Free disk space in the data directory.", free_disk_bytes),
        ]


def _create_model_gauge(name: str, description: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, description, labels=["model"])
