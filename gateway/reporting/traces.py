"""Calls as OpenTelemetry spans, if the standard variables name a collector.

Replies and tool calls follow its conventions for generative AI.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from duplex import effects as fx
from duplex.contract import ToolCall, Turn
from duplex.tools import MAX_OPEN
from gateway.reporting.account import Account

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Span, Tracer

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
        attributes = {"duplex.call": account.id, "gen_ai.conversation.id": account.id}
        self._span = tracer.start_span("call", Context(), attributes=attributes)
        self._context = set_span_in_context(self._span)
        self._open: dict[str, Span] = {}  # By the id of a reply or a tool call.
        self._captures_words = os.getenv(CAPTURES_WORDS, "").lower() == "true"

    def observe(self, update: fx.ClientUpdate, text_of: Callable[[str], str]) -> None:
        match update:
            case fx.TurnTimed():
                self._turn(update, text_of(update.item_id or ""))
            case fx.ReplyStarted(reply):
                model = "companion" if reply.is_second_voice else self._account.model or ""
                facts = {"request.model": model, "response.id": reply.id, "provider.name": "duplex-gateway"}
                self._start(
                    reply.id,
                    "generate_content",
                    model,
                    facts | {"output.type": "speech" if reply.speaks else "text"},
                )
            case fx.ReplyEnded(reply, status, reason):
                finish = {"completed": "stop", "failed": "error"}.get(status, reason or status)
                usage = {
                    "usage.input_tokens": update.input_tokens,
                    "usage.output_tokens": update.output_tokens,
                }
                self._end(
                    reply.id,
                    usage | {"response.finish_reasons": [finish]},
                    reason or "_OTHER" if status == "failed" else None,
                )
            case fx.ToolCallEnded(call=call, complete=True):
                self._start(
                    call.id, "execute_tool", call.name, {"tool.name": call.name, "tool.call.id": call.id}
                )
            case fx.ItemAdded(Turn(role="tool", tool_call=ToolCall(id=call_id))):
                self._end(call_id)
            case fx.McpCall(call=call, state="completed" | "failed"):
                self._end(call.id, error="tool_error" if update.state == "failed" else None)
            case fx.ToolsCancelled(call_ids):
                for call_id in call_ids:
                    self._end(call_id, error="cancelled")
            case fx.Ended(reason, failed):
                for span_id in list(self._open):
                    self._end(span_id)
                account = self._account
                known = {
                    "tenant": account.tenant,
                    "model": account.model,
                    "reason": reason,
                    **account.seconds(),
                }
                self._span.set_attributes(
                    {f"duplex.{name}": value for name, value in known.items() if value is not None}
                )
                _finish(self._span, reason if failed else None)

    def _start(self, span_id: str, operation: str, subject: str, facts: dict[str, str]) -> None:
        from opentelemetry.trace import SpanKind

        if len(self._open) > 2 * MAX_OPEN:
            self._end(next(iter(self._open)))
        facts = facts | {"operation.name": operation, "conversation.id": self._account.id}
        kind = SpanKind.INTERNAL if operation == "execute_tool" else SpanKind.CLIENT
        self._open[span_id] = self._tracer.start_span(
            f"{operation} {subject}", self._context, kind, _gen_ai(facts)
        )

    def _end(self, span_id: str, facts: Mapping[str, Any] = {}, error: str | None = None) -> None:
        if span := self._open.pop(span_id, None):
            span.set_attributes(_gen_ai(facts))
            _finish(span, error)

    def _turn(self, turn: fx.TurnTimed, heard: str) -> None:
        fields, now = turn.fields, time.time_ns()
        attributes = {f"duplex.{stage}_ms": ms for stage, ms in fields["stages_ms"].items()}
        attributes |= {"gen_ai.response.id": turn.reply_id, "duplex.outcome": turn.outcome}
        if self._captures_words and heard:
            attributes["gen_ai.input.messages"] = json.dumps(
                [{"role": "user", "parts": [{"type": "text", "content": heard}]}]
            )
        started_at = now - round(1e6 * fields["total_ms"])
        self._tracer.start_span("turn", self._context, attributes=attributes, start_time=started_at).end(now)


def _gen_ai(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {f"gen_ai.{name}": value for name, value in facts.items()}


def _finish(span: "Span", error: str | None) -> None:
    from opentelemetry.trace import StatusCode

    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end()
