"""A request's timings as OpenTelemetry spans, sent over OTLP/HTTP.

request                                   with the fields of its log line
    load version                          the name becomes a version, with its tokenizer
    queue, first token, decode            for each attempt at its slowest sequence
           load adapter                   inside the wait for the first token

They are made when the request has ended, from its record, so nothing is traced while it runs.
"""

import time
from collections.abc import Mapping
from typing import Any

from loramux.errors import SettingsError
from loramux.gateway.record import CANCELLED, OK, RequestRecord, SequenceAttempt

_TRACES_PATH = "/v1/traces"
_CONVENTIONAL_NAMES = {
    "model": "gen_ai.request.model",
    "adapter": "gen_ai.response.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


class Spans:
    """The SDK reads its `OTEL_*` variables: headers, the sampler, the service's name."""

    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            message = "otlp_endpoint needs OpenTelemetry: install loramux with its `otlp` extra"
            raise SettingsError(message, "otlp_endpoint") from None
        url = endpoint.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
        named = Resource.create({"service.name": "loramux"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=named, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("loramux")

    def add(
        self,
        record: RequestRecord,
        attempts: list[SequenceAttempt],
        line: Mapping[str, Any],
        now: float,
    ) -> None:
        from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        offset_s = time.time() - time.monotonic()

        def in_ns(at: float) -> int:
            return int((at + offset_s) * 1e9)

        def add_child(name: str, start: float, end: float, replica: str | None = None) -> None:
            where = {"loramux.replica": replica} if replica else None
            child = self._tracer.start_span(name, inside, attributes=where, start_time=in_ns(start))
            child.end(in_ns(end))

        headers = {"traceparent": record.traceparent} if record.traceparent else {}
        attributes = {
            _CONVENTIONAL_NAMES.get(name, f"loramux.{name}"): value
            for name, value in line.items()
            if value is not None and name != "time"
        }
        root = self._tracer.start_span(
            "request",
            TraceContextTextMapPropagator().extract(headers),
            SpanKind.SERVER,
            attributes,
            start_time=in_ns(record.arrived_at),
        )
        inside = set_span_in_context(root)
        add_child("load version", record.arrived_at, record.ready_at or now)
        for attempt in attempts:
            granted_at, first_at = attempt.granted_at, attempt.first_output_at
            replica, ended_at = attempt.replica, attempt.ended_at or now
            add_child("queue", attempt.queued_at, granted_at or ended_at)
            if granted_at:
                add_child("first token", granted_at, first_at or ended_at, replica)
            if granted_at and attempt.load_s:
                add_child("load adapter", granted_at, granted_at + attempt.load_s, replica)
            if first_at:
                add_child("decode", first_at, ended_at, replica)
        if line["outcome"] not in (OK, CANCELLED):
            root.set_status(StatusCode.ERROR, line["outcome"])
        root.end(in_ns(now))

    def close(self) -> None:
        """Send what is waiting. This blocks."""
        self._provider.shutdown()
