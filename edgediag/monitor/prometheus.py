"""The HTTP endpoint that serves the latest states and summaries as Prometheus metrics."""

from collections.abc import Callable, Iterator
from datetime import datetime

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from edgediag.monitor.config import PrometheusConfig
from edgediag.monitor.events import LatestEvents, StateChange, Summary
from edgediag.monitor.states import STATES
from edgediag.spec.errors import InputError

METRICS = {
    "state": "1 for the machine's state, and 0 for the others",
    "fault": "1 for the class of the fault that the machine has",
    "state_since_seconds": "When the state last changed, as Unix time",
    "state_changes_total": "State changes since the monitor started",
    "windows_total": "Windows in all summaries since the monitor started",
    "class_ratio": "The share of the last interval's windows that were diagnosed as the class",
    "unfamiliar_ratio": "The share of the last interval's windows that were unfamiliar",
    "dead_ratio": "The share of the last interval's windows in which the sensor was dead",
    "clipped_ratio": "The share of the last interval's windows in which the sensor clipped",
    "novelty": "The median novelty in the last interval; over 1 is unfamiliar",
    "rms": "The channel's RMS in the last interval",
    "peak": "The channel's peak in the last interval",
    "kurtosis": "The channel's kurtosis in the last interval",
    "velocity_rms_mm_per_second": "The channel's velocity RMS from 10 to 1,000 Hz in the last interval",
    "mqtt_connected": "1 while the broker is connected",
}
_Sample = tuple[str, dict[str, str], float | None]  # metric name, labels, value


class PrometheusExporter(Collector):
    def __init__(self, config: PrometheusConfig, latest: LatestEvents, is_connected: Callable[[], bool | None]) -> None:
        self._latest, self._is_connected = latest, is_connected
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            self._server, _ = start_http_server(config.port, config.address, registry)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot listen on {config.address}:{config.port}: {error}. Change prometheus.address or "
                "prometheus.port."
            ) from error

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        metrics = {
            name: Metric(f"edgediag_{name.removesuffix('_total')}", text, "counter" if "_total" in name else "gauge")
            for name, text in METRICS.items()
        }
        for name, labels, value in self._iter_samples():
            if value is not None:
                metrics[name].add_sample(f"edgediag_{name}", labels, float(value))
        return iter(metrics.values())

    def _iter_samples(self) -> Iterator[_Sample]:
        latest = self._latest
        yield "mqtt_connected", {}, self._is_connected()
        for machine, change in latest.states.items():
            machine_labels = {"machine": machine}
            yield "state_changes_total", machine_labels, latest.change_counts[machine]
            yield "windows_total", machine_labels, latest.window_counts[machine]
            if change:
                yield from _iter_state_samples(change, machine_labels)
            if (summary := latest.summaries[machine]) and summary.windows:
                yield from _iter_summary_samples(summary, machine_labels)


def _iter_state_samples(change: StateChange, machine_labels: dict[str, str]) -> Iterator[_Sample]:
    yield from (("state", machine_labels | {"state": state}, state == change.state) for state in STATES)
    yield "state_since_seconds", machine_labels, datetime.fromisoformat(change.time.replace("Z", "+00:00")).timestamp()
    if change.fault:
        yield "fault", machine_labels | {"fault": change.fault}, 1


def _iter_summary_samples(summary: Summary, machine_labels: dict[str, str]) -> Iterator[_Sample]:
    yield from (("class_ratio", machine_labels | {"class": name}, share) for name, share in summary.shares.items())
    yield from (("dead_ratio", machine_labels | {"sensor": name}, share) for name, share in summary.dead.items())
    yield from (("clipped_ratio", machine_labels | {"sensor": name}, share) for name, share in summary.clipped.items())
    yield "unfamiliar_ratio", machine_labels, summary.unfamiliar
    yield "novelty", machine_labels, summary.novelty
    for statistics in summary.channels:
        labels = machine_labels | {"sensor": statistics.sensor, "channel": str(statistics.channel)}
        yield "rms", labels | {"unit": statistics.unit or ""}, statistics.rms
        yield "peak", labels | {"unit": statistics.unit or ""}, statistics.peak
        yield "kurtosis", labels, statistics.kurtosis
        yield "velocity_rms_mm_per_second", labels, statistics.velocity_rms
