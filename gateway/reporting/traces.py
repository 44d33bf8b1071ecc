"""Calls and their turns as OpenTelemetry spans, if the standard variables name a collector."""

import logging
import os
import time
from typing import TYPE_CHECKING

from duplex.effects import TurnTimed
from gateway.reporting.account import Account

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Tracer

log = logging.getLogger(__name__)

CAPTURES_WORDS = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def open_provider() -> "TracerProvider | None":
    """A provider of our own, so that an app which mounts the gateway keeps its global one."""
    if not (os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return None
    if os.getenv("OTEL_TRACES_EXPORTER") == "none":
        return None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        log.warning("an OTLP endpoint is set, but traces need: pip install 'duplex-gateway[otel]'")
        return None
    is_named = os.getenv("OTEL_SERVICE_NAME") or "service.name" in os.getenv("OTEL_RESOURCE_ATTRIBUTES", "")
    provider = TracerProvider(
        resource=Resource.create({} if is_named else {"service.name": "duplex-gateway"})
    )
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


class CallTrace:
    def __init__(self, tracer: "Tracer", account: Account) -> None:
        from opentelemetry.context import Context
        from opentelemetry.trace import set_span_in_context

        self._tracer = tracer
        self._account = account
        self._span = tracer.start_span("call", Context(), attributes={"duplex.call": account.id})
        self._context = set_span_in_context(self._span)

    def turn(self, turn: TurnTimed, heard: str) -> None:
        fields, now = turn.fields, time.time_ns()
        attributes = {f"duplex.{stage}_ms": ms for stage, ms in fields["stages_ms"].items()}
        attributes |= {"duplex.response": turn.reply_id, "duplex.outcome": turn.outcome}
        if os.getenv(CAPTURES_WORDS, "").lower() == "true":
            attributes |= {"duplex.transcript": heard}
        started_at = now - round(1e6 * fields["total_ms"])
        self._tracer.start_span("turn", self._context, attributes=attributes, start_time=started_at).end(now)

    def end(self, reason: str) -> None:
        account = self._account
        known = {"tenant": account.tenant, "model": account.model, "reason": reason, **account.seconds()}
        self._span.set_attributes(
            {f"duplex.{name}": value for name, value in known.items() if value is not None}
        )
        self._span.end()
