"""OpenTelemetry spans, linked between services by W3C `traceparent` strings."""

import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from baton.common.errors import StartError
from baton.common.metrics import never_fails


@dataclass(frozen=True, slots=True)
class Span:
    traceparent: str
    _span: Any = None

    @never_fails
    def end(self, outcome: str) -> None:
        if self._span:
            self._span.set_attribute("baton.outcome", outcome)
            if outcome == "failed":
                from opentelemetry.trace import StatusCode

                self._span.set_status(StatusCode.ERROR)
            self._span.end()


class Tracer:
    """Without an endpoint it costs nothing, and passes the caller's context on."""

    def __init__(self, service: str, endpoint: str | None) -> None:
        self._provider: Any = None
        if not endpoint:
            return
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        resource = Resource.create({"baton.role": service})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):  # no OTEL_* variable names it
            resource = resource.merge(Resource({"service.name": f"baton-{service}"}))
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint), schedule_delay_millis=1000))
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
        return Span(carrier.get("traceparent", traceparent), span)  # a disabled SDK makes none

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()


def _exporter(endpoint: str) -> Any:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
        return over_http.OTLPSpanExporter(url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl(), timeout=2)
    if protocol not in (None, "", "grpc"):
        raise StartError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol!r}")
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"), timeout=2)
