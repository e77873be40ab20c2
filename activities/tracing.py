"""One OpenTelemetry trace for each turn, under the GenAI semantic conventions. It needs the `otel` extra.

A span is made whole when its work ends, with IDs derived from its place. So any worker can end what another
began, and history carries no trace context.
"""

import threading

from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator

from ..core.wire import Values
from .observations import UNKNOWN, Observation, Observer, Place

_FINE = ("ok", "approved", "answered", "withdrawn", "cancelled")

# Where pydantic-ai's name for a provider is not the conventions'.
_PROVIDERS = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


class Tracing(Observer):
    """Traces every turn in this process. Close it to send the last spans.

    It follows the standard `OTEL_*` variables, and leaves the global tracer provider alone.

    Args:
        exporter: By default, OTLP over HTTP.
    """

    def __init__(self, exporter: SpanExporter | None = None) -> None:
        self._ids = _DerivedIds()
        named = SERVICE_NAME in OTELResourceDetector().detect().attributes
        resource = Resource.create({} if named else {SERVICE_NAME: "retinue"})
        self._provider = TracerProvider(resource=resource, id_generator=self._ids)
        self._provider.add_span_processor(BatchSpanProcessor(exporter or OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("retinue")
        super().__init__()

    def observe(self, seen: Observation) -> None:
        if seen.event == "request_opened":
            return
        name, kind, attributes = _describe(seen)
        attributes |= {
            "gen_ai.agent.name": seen.agent,
            "gen_ai.conversation.id": seen.place.scope.session,
            "retinue.workflow_id": seen.place.workflow_id,
            "retinue.turn": seen.place.scope.turn,
            "retinue.status": seen.status,
        }
        self._ids.place = seen.place
        parent = self._under(seen.within) if seen.within else context.Context()
        span = self._tracer.start_span(name, parent, kind, attributes, start_time=round(seen.start * 1e9))
        if seen.status not in _FINE:
            span.set_attribute("error.type", seen.status)
            span.set_status(trace.StatusCode.ERROR)
        span.end(round((seen.start + seen.seconds) * 1e9))

    def enter(self, place: Place) -> None:
        """Spans that a tool makes with a tracer of its own then fall under its call."""
        # Never detached, since the context ends with the activity's task.
        context.attach(self._under(place, context.get_current()))

    def close(self) -> None:
        super().close()
        self._provider.shutdown()

    def _under(self, place: Place, base: context.Context | None = None) -> context.Context:
        # The root span comes last, so each worker asks the sampler what it will say about this trace.
        trace_id = int(place.trace_id, 16)
        sampled = self._provider.sampler.should_sample(context.Context(), trace_id, "").decision.is_sampled()
        parent = trace.SpanContext(trace_id, int(place.span_id, 16), False, trace.TraceFlags(sampled))
        return trace.set_span_in_context(trace.NonRecordingSpan(parent), base or context.Context())


class _DerivedIds(threading.local, IdGenerator):
    place: Place

    def generate_trace_id(self) -> int:
        return int(self.place.trace_id, 16)

    def generate_span_id(self) -> int:
        return int(self.place.span_id, 16)


def _describe(seen: Observation) -> tuple[str, trace.SpanKind, Values]:
    kind, attributes = trace.SpanKind.INTERNAL, Values()
    if seen.event == "request":
        return f"{seen.kind} {seen.name}", kind, {"retinue.kind": seen.kind}
    if seen.event == "turn":
        operation, target = "invoke_agent", seen.agent
    elif seen.event == "model":
        provider, _, model = seen.name.partition(":")
        if not model:  # The local planner, or a plan that no model answered.
            return f"plan {seen.agent}", kind, {} if provider == UNKNOWN else {"retinue.planner": provider}
        operation, target, kind = "chat", model, trace.SpanKind.CLIENT
        attributes = {
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": model,
            "gen_ai.usage.input_tokens": seen.usage.input_tokens,
            "gen_ai.usage.output_tokens": seen.usage.output_tokens,
            "retinue.cost": seen.usage.cost,
        }
    else:
        operation, target = "execute_tool", seen.name
        attributes = {
            "gen_ai.tool.name": seen.name,
            "gen_ai.tool.call.id": seen.place.part,
            "gen_ai.tool.type": "datastore" if seen.kind == "knowledge" else "function",
            "retinue.kind": seen.kind,
        }
    return f"{operation} {target}", kind, attributes | {"gen_ai.operation.name": operation}
