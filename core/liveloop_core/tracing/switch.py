"""Whether this process exports traces. OpenTelemetry is imported only if its variables ask for them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from liveloop_core.redaction import conceal, conceal_credentials

if TYPE_CHECKING:
    from liveloop_core.tracing.spans import Spans

logger = logging.getLogger(__name__)

_spans: "Spans | None" = None


def active_spans() -> "Spans | None":
    """None while tracing is off."""
    return _spans


@contextmanager
def exporting_traces() -> Iterator[None]:
    """For the life of a daemon. A cluster may set the variables for all it runs, so a fault only warns."""
    global _spans
    spans = _open_spans() if _is_asked_for() else None
    _spans = spans
    try:
        yield
    finally:
        _spans = None
        if spans:
            spans.close()


def _is_asked_for() -> bool:
    exporters = _exporters()
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true" or "none" in exporters:
        return False
    return bool(exporters or _otlp_setting("ENDPOINT"))


def _open_spans() -> "Spans | None":
    conceal_credentials(_otlp_setting("ENDPOINT"))
    conceal(*(header.partition("=")[2] for header in _otlp_setting("HEADERS").split(",")))
    try:
        if "otlp" not in (_exporters() or ["otlp"]):
            raise ValueError("OTEL_TRACES_EXPORTER must be otlp or none")
        from liveloop_core.tracing.spans import Spans

        return Spans(_otlp_setting("PROTOCOL") or "http/protobuf")
    except ImportError as error:
        logger.warning("no traces are sent, as %s is missing: install liveloop[otel]", error.name)
    except (ValueError, OSError) as error:
        logger.warning("no traces are sent: %s", error)
    return None


def _exporters() -> list[str]:
    return os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()


def _otlp_setting(name: str) -> str:
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return (own or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")).strip()
