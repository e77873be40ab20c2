"""Feeds the Temporal SDK's own metrics to prometheus-client, so that a worker needs only one endpoint."""

import threading
from collections.abc import Iterable
from typing import Any

from prometheus_client import Counter, Gauge, Histogram, Metric
from temporalio import runtime

SECONDS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_OTHER = tuple(4**power for power in range(12))

BUFFER = 200_000
DRAIN_EVERY = 0.5

Family = Counter | Gauge | Histogram


class SdkMetrics:
    """Give `buffer` to a Runtime, then call `drain` every `DRAIN_EVERY` seconds: a full buffer drops updates."""

    def __init__(self) -> None:
        self.buffer = runtime.MetricBuffer(BUFFER, runtime.MetricBufferDurationFormat.SECONDS)
        self._lock = threading.Lock()
        # The SDK gives one metric different labels in different places, and a family takes only one set.
        self._families: dict[tuple[str, ...], Family] = {}

    def drain(self) -> None:
        with self._lock:
            for update in self.buffer.retrieve_updates():
                metric, labels = update.metric, update.attributes
                names = sorted(labels)
                if (family := self._families.get(key := (metric.name, *names))) is None:
                    family = self._families[key] = _family(metric, names)
                series = family.labels(*[labels[name] for name in names]) if names else family
                if isinstance(series, Histogram):
                    series.observe(update.value)
                elif isinstance(series, Gauge):
                    series.set(update.value)
                else:
                    series.inc(update.value)

    def families(self) -> list[Family]:
        self.drain()
        with self._lock:
            return list(self._families.values())


def merged(families: Iterable[Family]) -> Iterable[Metric]:
    """One metric for each name, without the `_created` samples that would add a series to each."""
    by_name: dict[str, Metric] = {}
    for metric in (each for family in families for each in family.collect()):
        samples, metric.samples = metric.samples, []
        by_name.setdefault(metric.name, metric).samples += [s for s in samples if s.name != f"{metric.name}_created"]
    return by_name.values()


def _family(metric: runtime.BufferedMetric, labels: list[str]) -> Family:
    common: dict[str, Any] = {
        "documentation": metric.description or metric.name,
        "labelnames": labels,
        "registry": None,
    }
    if metric.kind == runtime.BUFFERED_METRIC_KIND_COUNTER:
        return Counter(metric.name, **common)
    if metric.kind == runtime.BUFFERED_METRIC_KIND_GAUGE:
        return Gauge(metric.name, **common)
    timed = metric.unit in ("duration", "s")
    return Histogram(metric.name, unit="seconds" if timed else "", buckets=SECONDS if timed else _OTHER, **common)
