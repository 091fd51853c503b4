"""One OpenTelemetry trace across the services. Without an endpoint, none of this costs anything."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module

from opentelemetry import propagate, trace

from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.machine import installed_version
from chiasm.runtime.settings import Settings
from chiasm.runtime.telemetry.logs import request_id

FLUSH_TIMEOUT_MS = 2000
EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}  # each protocol's package

_tracer = trace.get_tracer("chiasm", installed_version("chiasm"))


def configure_traces(role: str, settings: Settings) -> None:
    """The standard OTEL_* variables decide whatever the flag does not."""
    endpoint = settings.otlp_traces_endpoint
    if not endpoint and (not _otlp("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none"):
        return
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if (protocol := _otlp("PROTOCOL") or "grpc") not in EXPORTERS:
        raise StartupError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(EXPORTERS)}")
    module = import_module(
        f"opentelemetry.exporter.otlp.proto.{EXPORTERS[protocol]}.trace_exporter"
    )
    timeout_s = None if _otlp("TIMEOUT") else FLUSH_TIMEOUT_MS / 1000
    ours = Resource.create({"service.name": f"chiasm-{role}"})
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
    exporter = module.OTLPSpanExporter(endpoint, timeout=timeout_s)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)


def _otlp(name: str) -> str | None:
    variables = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, map(os.environ.get, variables)), None)


def flush_traces() -> None:
    if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        flush(FLUSH_TIMEOUT_MS)


@contextmanager
def serving(name: str, headers: Mapping[str, str]) -> Iterator[trace.Span]:
    """A span for one request or call, as a child of the caller's span if the headers name one."""
    with _tracer.start_as_current_span(
        name,
        propagate.extract(headers),
        trace.SpanKind.SERVER,
        {"chiasm.request_id": request_id.get()},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        yield span


def note_outcome(span: trace.Span, outcome: str) -> None:
    """Records "ok" or an error's code. Messages are left out: they may name a client's host."""
    span.set_attribute("chiasm.outcome", outcome)
    if outcome not in ("ok", "cancelled"):
        span.set_status(trace.StatusCode.ERROR, outcome)


def outgoing_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    propagate.get_global_textmap().inject(headers)
    headers.pop("baggage", None)  # baggage is the client's, unbounded, and unused by our services
    return headers
