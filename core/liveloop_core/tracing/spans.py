"""Sending spans. Each is made once its work has ended, so none is ever left open.

Every inference has a trace of its own, whose id and root are a hash of the inference's id. Any process can
therefore add to it hours later, and nothing is stored for that.
"""

import hashlib
import secrets
import threading
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from importlib.metadata import version

from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import (
    NonRecordingSpan,
    Span,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    get_current_span,
    set_span_in_context,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

Attributes = Mapping[str, str | bool | int | float | Sequence[str] | None]

MAX_LINKS = 128  # of a span, as in the SDK's own default
_CLOSE_SECONDS = 5.0

_dictated: ContextVar[SpanContext | None] = ContextVar("dictated", default=None)


class _Ids(IdGenerator):
    """The SDK takes ids from nowhere else. Its own would draw on `random`, which a user's code may seed."""

    def generate_trace_id(self) -> int:
        dictated = _dictated.get()
        return dictated.trace_id if dictated else secrets.randbits(128) or 1

    def generate_span_id(self) -> int:
        dictated = _dictated.get()
        return dictated.span_id if dictated else secrets.randbits(64) or 1


class Spans:
    def __init__(self, protocol: str) -> None:
        # Not the global provider, or FastAPI would add spans of its own, with paths and errors' messages.
        self._provider = TracerProvider(resource=_resource(), id_generator=_Ids(), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(protocol)))
        self._tracer = self._provider.get_tracer("liveloop")

    def caller(self, headers: Mapping[str, str]) -> SpanContext | None:
        """The span that a valid `traceparent` names."""
        found = get_current_span(TraceContextTextMapPropagator().extract(headers)).get_span_context()
        return found if found.is_valid else None

    def root_of(self, inference_id: str) -> SpanContext:
        """The sampler goes by the trace's id, so all processes agree on whether it is kept."""
        digest = hashlib.sha256(inference_id.encode()).digest()
        trace_id = int.from_bytes(digest[:16])
        is_sampled = self._provider.sampler.should_sample(Context(), trace_id, "").decision.is_sampled()
        flags = TraceFlags(TraceFlags.SAMPLED if is_sampled else TraceFlags.DEFAULT)
        return SpanContext(trace_id, int.from_bytes(digest[16:24]), is_remote=True, trace_flags=flags)

    def start(
        self,
        name: str,
        attributes: Attributes,
        began_ns: int,
        *,
        parent: SpanContext | None = None,
        ids: SpanContext | None = None,
        is_request: bool = False,
    ) -> Span:
        """`ids` are for a root. Attributes that are None are left out."""
        context = set_span_in_context(NonRecordingSpan(parent), Context()) if parent else Context()
        kind = SpanKind.SERVER if is_request else SpanKind.INTERNAL
        known = {key: value for key, value in attributes.items() if value is not None}
        token = _dictated.set(ids)
        try:
            span = self._tracer.start_span(name, context, kind, known, start_time=began_ns)
        finally:
            _dictated.reset(token)
        if "error.type" in known:
            span.set_status(StatusCode.ERROR)
        return span

    def end(self, span: Span, related: Sequence[Span] = ()) -> None:
        """Ends them all. Links go both ways, as most viewers follow a link only from the span that has it."""
        ended_ns = time.time_ns()
        own = span.get_span_context()
        kept = [other for other in related if other.is_recording()]
        for other in kept[:MAX_LINKS]:
            span.add_link(other.get_span_context())
        # Before the others, which may be so many that they fill the exporter's queue.
        span.end(ended_ns)
        for other in kept:
            if own.trace_flags.sampled:
                other.add_link(own)
            other.end(ended_ns)

    def close(self) -> None:
        """Sends what is left, unless the collector is slow."""
        closing = threading.Thread(target=self._provider.shutdown, name="traces", daemon=True)
        closing.start()
        closing.join(_CLOSE_SECONDS)


def _resource() -> Resource:
    """What the variables say comes first."""
    given = Resource.create()
    own = {SERVICE_VERSION: version("liveloop")}
    if str(given.attributes[SERVICE_NAME]).startswith("unknown_service"):
        given = given.merge(Resource({SERVICE_NAME: "liveloop"}))
    return Resource(own).merge(given)


def _exporter(protocol: str) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, not {protocol!r:.80}")
