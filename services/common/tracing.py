"""OpenTelemetry spans, linked between services by W3C `traceparent` strings."""

from dataclasses import dataclass
from typing import Any

from baton.common.metrics import never_fails


@dataclass(frozen=True, slots=True)
class Span:
    traceparent: str
    _span: Any = None

    @never_fails
    def end(self, outcome: str) -> None:
        if self._span:
            self._span.set_attribute("baton.outcome", outcome)
            self._span.end()


class Tracer:
    """Without an endpoint it costs nothing, and passes the caller's context on."""

    def __init__(self, service: str, endpoint: str | None) -> None:
        self._provider: Any = None
        if not endpoint:
            return
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        exporter = OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"), timeout=2)
        self._provider = TracerProvider(resource=Resource.create({"service.name": f"baton-{service}"}))
        self._provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=1000))
        self._tracer = self._provider.get_tracer("baton")
        self._propagator = TraceContextTextMapPropagator()

    def start(self, name: str, traceparent: str, request_id: str) -> Span:
        if not self._provider:
            return Span(traceparent)
        from opentelemetry.trace import set_span_in_context

        parent = self._propagator.extract({"traceparent": traceparent})
        span = self._tracer.start_span(name, parent, attributes={"baton.request_id": request_id})
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier, set_span_in_context(span))
        return Span(carrier["traceparent"], span)

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()
