"""A worker's Prometheus metrics. Every label's value comes from the definitions or from a fixed list."""

import logging
import re
import threading
from collections.abc import Iterable, Sequence
from typing import Any
from wsgiref.simple_server import WSGIServer

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, Metric, start_http_server
from temporalio.runtime import Runtime, TelemetryConfig

from ..core.catalog import Catalog
from ..core.errors import RetinueError
from .observations import Observation, Observer, projects
from .sdk_metrics import DRAIN_EVERY, SECONDS, Family, SdkMetrics, merged

WAITS = (1, 10, 30, 60, 300, 900, 3600, 4 * 3600, 8 * 3600, 86400, 7 * 86400)

log = logging.getLogger("retinue")


class Metrics(Observer):
    """Retinue's metrics and the Temporal SDK's, for this whole process.

        metrics = Metrics(9464)
        client = await Client.connect(address, runtime=metrics.runtime, plugins=[RetinuePlugin()])

    Args:
        listen: `PORT`, on loopback, or `HOST:PORT`. None if you already serve the registry.
        registry: Where the metrics go. The endpoint serves everything in it.
        telemetry: The other fields of the Runtime's `TelemetryConfig`.
    """

    def __init__(
        self, listen: int | str | None = None, *, registry: CollectorRegistry = REGISTRY, **telemetry: Any
    ) -> None:
        self._registry, self._sdk, self._families = registry, SdkMetrics(), list[Family]()
        self._turns = self._counter("turns", "Turns that ended", "agent status")
        self._calls = self._counter("calls", "Calls of every kind that ended", "agent kind name status")
        self._delegations = self._counter("delegations", "Calls to connected agents", "parent child status")
        self._denials = self._counter("denials", "Calls that the gate denied", "agent")
        self._unknown = self._counter("unknown_outcomes", "Calls that may or may not have taken effect", "agent")
        self._escalations = self._counter("escalations", "Approvals asked for beyond authority", "agent permission")
        self._opened = self._counter("requests_opened", "Requests to people", "agent kind")
        self._closed = self._counter("requests_closed", "Requests that ended", "agent kind status")
        self._asked = self._counter("model_calls", "Plans and prompts, each with its retries", "agent model status")
        self._tokens = self._counter("tokens", "Tokens used", "agent model type")
        self._cost = self._counter("cost_dollars", "US dollars spent on models whose price is known", "agent model")
        self._turn_time = self._histogram("turn", "Turns that waited for nobody", "agent")
        self._call_time = self._histogram("call", "Calls that waited for nobody", "agent kind name")
        self._model_time = self._histogram("model", "Plans and prompts", "model")
        self._wait_time = self._histogram("request", "Time for which requests were open", "kind", WAITS)
        self._invalid = Gauge(
            "retinue_definitions_invalid", "1 while the agents file cannot be loaded", ["task_queue"], registry=None
        )

        self.runtime = Runtime(telemetry=TelemetryConfig(metrics=self._sdk.buffer, **telemetry))
        """Connect your client with it, or the SDK's metrics are left out."""
        self._server = None if listen is None else _serve(str(listen), registry)
        self._closing = threading.Event()
        registry.register(self)
        threading.Thread(target=self._keep_draining, name="retinue-metrics", daemon=True).start()
        super().__init__()

    @property
    def url(self) -> str | None:
        if self._server is None:
            return None
        host = str(self._server.server_address[0])
        return f"http://{f'[{host}]' if ':' in host else host}:{self._server.server_port}/metrics"

    def observe(self, seen: Observation) -> None:
        agent, name, kind, status = seen.agent, seen.name, seen.kind, seen.status
        match seen.event:
            case "turn":
                # A connected agent's turn is its parent's delegation.
                if seen.within is None:
                    self._turns.labels(agent, status).inc()
                    if not seen.waited:
                        self._turn_time.labels(agent).observe(seen.seconds)
            case "call" | "delegation":
                self._calls.labels(agent, kind, name, status).inc()
                if not seen.waited:
                    self._call_time.labels(agent, kind, name).observe(seen.seconds)
                if seen.event == "delegation":
                    self._delegations.labels(agent, name, status).inc()
                if status in ("denied", "unknown") and not seen.passed_on:
                    (self._denials if status == "denied" else self._unknown).labels(agent).inc()
            case "model":
                self._asked.labels(agent, name, status).inc()
                self._model_time.labels(name).observe(seen.seconds)
                self._tokens.labels(agent, name, "input").inc(seen.usage.input_tokens)
                self._tokens.labels(agent, name, "output").inc(seen.usage.output_tokens)
                self._cost.labels(agent, name).inc(seen.usage.cost)
            case "request_opened":
                self._opened.labels(agent, kind).inc()
                if seen.escalates:
                    self._escalations.labels(agent, seen.escalates).inc()
            case "request":
                self._closed.labels(agent, kind, status).inc()
                self._wait_time.labels(kind).observe(seen.seconds)

    def collect(self) -> Iterable[Metric]:
        for queue, project in list(projects.items()):
            self._invalid.labels(queue).set(bool(project.last.fault))
            self._start_at_zero(project.last)
        return merged([*self._families, self._invalid, *self._sdk.families()])

    def close(self) -> None:
        if not self._closing.is_set():
            super().close()
            self._closing.set()
            self._registry.unregister(self)
            if self._server:
                self._server.shutdown()
                self._server.server_close()

    def _start_at_zero(self, catalog: Catalog) -> None:
        """Prometheus sees no increase in a series that is born at 1, so an alert would miss the first case."""
        for agent, choices in catalog.choices.items():
            self._denials.labels(agent)
            self._unknown.labels(agent)
            for status in ("ok", "error", "over_budget") if agent in catalog.entries else ():
                self._turns.labels(agent, status)
            for permission in {each.permission for each in choices.values()} & catalog.definitions.approvals.keys():
                self._escalations.labels(agent, permission)
                self._opened.labels(agent, "approval")
                self._closed.labels(agent, "approval", "expired")

    def _keep_draining(self) -> None:
        while not self._closing.wait(DRAIN_EVERY):
            try:
                self._sdk.drain()
            except ValueError as error:
                log.warning("Some of the SDK's metrics were lost, since Prometheus refuses one: %s", error)

    def _counter(self, name: str, about: str, labels: str) -> Counter:
        self._families.append(counter := Counter(f"retinue_{name}", about, labels.split(), registry=None))
        return counter

    def _histogram(self, name: str, about: str, labels: str, buckets: Sequence[float] = SECONDS) -> Histogram:
        histogram = Histogram(f"retinue_{name}_seconds", about, labels.split(), registry=None, buckets=buckets)
        self._families.append(histogram)
        return histogram


def _serve(listen: str, registry: CollectorRegistry) -> WSGIServer:
    host, _, port = listen.rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise RetinueError(f"Cannot serve metrics on {listen!r}. Give PORT or HOST:PORT, such as 9464 or 0.0.0.0:9464.")
    try:
        return start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)[0]
    except (OSError, UnicodeError) as error:
        raise RetinueError(f"Cannot serve metrics on {listen!r} ({error}). Choose another address.") from None
