"""The logs, metrics and traces of `worker` and `dev`."""

import contextlib
import logging
import os
from typing import Annotated, Any, Literal

import typer

MetricsAddress = Annotated[
    str | None,
    typer.Option(
        "--metrics",
        metavar="[HOST:]PORT",
        envvar="RETINUE_METRICS",
        help="Serve Prometheus metrics, on loopback unless a host is given.",
    ),
]
LogFormat = Annotated[
    Literal["text", "json"], typer.Option(envvar="RETINUE_LOG_FORMAT", help="json writes one object on each line.")
]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"],
    typer.Option(envvar="RETINUE_LOG_LEVEL", help="info has a line for each turn, call and request."),
]

log = logging.getLogger("retinue")


def monitor(exits: contextlib.AsyncExitStack, metrics: str | None, log_format: str, log_level: str) -> dict[str, Any]:
    """Starts what was asked for, until `exits` closes. Returns options for Temporal's `Client.connect`."""
    from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig

    from ..activities.logs import JsonFormatter, TextFormatter

    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    log.setLevel(log_level.upper())
    _trace(exits)

    # Left alone, the SDK's core writes text of its own among the JSON.
    forwarding = LogForwardingConfig(logging.getLogger("temporalio.core")) if log_format == "json" else None
    core_logs = LoggingConfig(LoggingConfig.default.filter, forwarding)
    if metrics:
        from ..activities.metrics import Metrics

        served = exits.enter_context(Metrics(metrics, logging=core_logs))
        log.info("Metrics are at %s", served.url)
        return {"runtime": served.runtime}
    return {"runtime": Runtime(telemetry=TelemetryConfig(logging=core_logs))} if forwarding else {}


def _trace(exits: contextlib.AsyncExitStack) -> None:
    """A platform may set these variables for every process, so a worker that cannot follow them still runs."""

    def setting(name: str) -> str | None:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

    if not setting("ENDPOINT") or "otlp" not in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"):
        return
    if (protocol := setting("PROTOCOL")) not in (None, "", "http/protobuf"):
        log.warning("No traces are sent over %s. Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf.", protocol)
        return
    try:
        from ..activities.tracing import Tracing
    except ModuleNotFoundError:
        log.warning("An OTLP endpoint is set, but no traces are sent. Install Retinue with its otel extra.")
    else:
        exits.enter_context(Tracing())
