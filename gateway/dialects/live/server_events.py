"""A session's updates as Live's server events."""

import time
from collections.abc import Iterator

from msgspec import field

from duplex import effects as fx
from duplex.abilities import abilities
from duplex.config import SessionConfig
from duplex.contract import Capabilities, Feature, ToolCall
from duplex.timeline import RATE, to_ms
from duplex_codecs.resample import LiveResampler
from gateway.dialects.base import USUAL_FORMAT, Dialect, Message, unit_report
from gateway.dialects.live import session as sessions
from gateway.protocols.openai import error_fields

USAGE_EVERY_S = 5
MAX_REMEMBERED_INFOS = 64
NO_LIMIT_S = 365 * 24 * 3600  # The protocol requires a time at which the session expires.
_APPENDS = ("instructions", "thinking", "commentary")
_REASONS = dict.fromkeys(("client_closed", "hung_up"), "close_requested")
_REASONS |= dict.fromkeys(("max_duration", "idle_timeout"), "expired")


class EventWriter(Dialect):
    """The half of the dialect that writes."""

    is_sideband: bool = False
    is_extended: bool = False
    delegation_id: str = ""  # The newest, which a continuation keeps.
    _microphone: LiveResampler = field(default_factory=lambda: LiveResampler(RATE, USUAL_FORMAT.rate))
    _model: Capabilities = Capabilities()
    _companion: frozenset[Feature] = frozenset()
    _is_recorded: bool = False
    _config: SessionConfig = SessionConfig()
    _expires_at: int = 0
    _is_started: bool = False
    _reply: fx.ReplyRef | None = None
    _is_delegated: bool = False  # The reply under way is also a wrapped response.
    _now_s: float = 0.0
    _usage_at_s: float = 0.0
    _last_turns: dict[str, str] = field(default_factory=dict)
    _told: set[str] = field(default_factory=set)
    _count: int = 0

    @property
    def delegates(self) -> bool | None:
        """Whether the delegation's type is `responses`. None while the call is in the queue."""
        return bool(self._config.delegate) if self._is_started else None

    def encode(self, update: fx.ClientUpdate) -> Iterator[Message]:
        answers = {"client_event_id": asked} if (asked := getattr(update, "event_id", None)) else {}
        for message in self._messages(update):
            if message["type"] != "session.output_audio.delta":
                self._count += 1
                message |= {"event_id": f"event_{self._count}", **answers}
            yield message

    def _messages(self, update: fx.ClientUpdate) -> Iterator[Message]:
        match update:
            case fx.Silence():
                rate = self.encoder.target.rate
                yield from self._audio(
                    update, self.encoder.feed(bytes(2 * round(update.duration_s * rate)), rate)
                )
            case fx.Speech() if not update.reply.is_background:
                yield from self._speech(update)
            case fx.Heard():
                yield {"type": "session.input_audio.append", "audio": self._microphone.feed(update.pcm)}
            case fx.Transcribed() if update.text:
                span = {"start_ms": to_ms(update.start), "end_ms": to_ms(update.start + update.samples)}
                text = self._spaced("input", update.item_id, update.text)
                yield {"type": "session.input_transcript.delta", "delta": text, **span}
            case fx.Muted():
                yield {"type": f"session.input_audio.{'muted' if update.muted else 'unmuted'}"}
            case fx.ItemAdded() | fx.ItemTaken() if (kind := update.turn.id.partition("_")[0]) in _APPENDS:
                now_ms = round(1000 * self._now_s)
                yield {"type": f"session.{kind}.appended", "start_ms": now_ms, "end_ms": now_ms}
            case fx.ReplyStarted() | fx.ToolsIssued() | fx.ReplyEnded():
                yield from self._delegation(update)
            case fx.Delegated():
                yield self._delegation_created(update.id, "client")
            case fx.Earlier(is_open=True) if (call := update.turn.tool_call) and not call.host:
                yield self._wrapped(_tool_call(call))
            case fx.Opened() | fx.Updated() | fx.Ended():
                yield from self._session(update)
            case fx.UnitReport():
                yield from self._usage(update)
            case _:
                yield from self._news(update)

    def _speech(self, speech: fx.Speech) -> Iterator[Message]:
        yield from self._audio(speech, self.encoder.feed(speech.pcm, speech.rate))
        if speech.text:
            text = self._spaced("output", speech.reply.id, speech.text)
            yield {"type": "session.output_transcript.delta", "delta": text, **_span(speech)}

    def _audio(self, piece: fx.Speech | fx.Silence, audio: bytes) -> Iterator[Message]:
        self._now_s = piece.at_s
        if audio:
            more = _span(piece) if self.is_sideband else {}
            reply = (
                {"response_id": piece.reply.id} if self.is_extended and isinstance(piece, fx.Speech) else {}
            )
            yield {"type": "session.output_audio.delta", "delta": audio, **more, **reply}

    def _spaced(self, side: str, turn_id: str, text: str) -> str:
        """Clients join all of a side's pieces, so a space has to come between its turns."""
        last, self._last_turns[side] = self._last_turns.get(side, turn_id), turn_id
        return text if last == turn_id else f" {text.lstrip()}"

    def _delegation(self, update: fx.ReplyStarted | fx.ToolsIssued | fx.ReplyEnded) -> Iterator[Message]:
        """A reply is shown as a delegation's response from its first tool call on, or if it continues one."""
        if isinstance(update, fx.ReplyStarted):
            self._reply, self._is_delegated = update.reply, "delegation_id" in (update.reply.metadata or {})
            if self._is_delegated:
                yield self._response("response.created", "in_progress")
        elif isinstance(update, fx.ReplyEnded):
            tail = self.encoder.finish()  # A resampler holds back about a millisecond.
            if update.status != "cancelled" and not self.is_sideband:
                yield from self._audio(fx.Speech(update.reply, b"", RATE, at_s=self._now_s), tail)
            if self.is_extended:
                yield {"type": "response.done", "response": {"id": update.reply.id, "status": update.status}}
            if self._is_delegated:  # Even if it was interrupted, because speech cancels no tool call.
                yield self._response("response.completed", "completed", usage=_tokens(update))
        elif self._reply:
            if not self._is_delegated:
                self._is_delegated, self.delegation_id = True, f"delegation_{self._reply.id}"
                yield self._delegation_created(self.delegation_id, "responses")
                yield self._response("response.created", "in_progress")
            yield from (self._wrapped(_tool_call(call)) for call in update.calls)

    def _delegation_created(self, delegation_id: str, target: str) -> Message:
        delegation = {"id": delegation_id, "type": "delegation", "target": target}
        return {
            "type": "session.delegation.created",
            "delegation": delegation,
            "offset_ms": round(1000 * self._now_s),
        }

    def _response(self, kind: str, status: str, **more: Message) -> Message:
        assert self._reply
        model = self._config.delegate.model if self._config.delegate else self._model.name
        response = {"id": self._reply.id, "object": "response", "model": model, "status": status, **more}
        return self._wrapped({"type": kind, "response": response})

    def _wrapped(self, event: Message) -> Message:
        return {"type": "response.event", "delegation_id": self.delegation_id or None, "event": event}

    def _session(self, update: fx.Opened | fx.Updated | fx.Ended) -> Iterator[Message]:
        if isinstance(update, fx.Ended):
            if self._is_started:  # After a refused start, it would make LiveKit call again at once.
                reason, usage = (
                    _REASONS.get(update.reason, "connection_lost"),
                    {"seconds": round(self._now_s, 1)},
                )
                yield {
                    "type": "session.closed",
                    "session": self._described(),
                    "reason": reason,
                    "usage": usage,
                }
            return
        self._config = update.config
        if isinstance(update, fx.Opened):
            self._model, self._companion = update.capabilities, update.companion
            self._is_recorded = update.is_recorded
            self._expires_at = int(time.time() + (update.max_duration_s or NO_LIMIT_S))
        if isinstance(update, fx.Updated) or self.is_sideband:
            kind, self._is_started = "session.updated" if self._is_started else "session.started", True
            yield {"type": kind, "session": self._described()}
            if remedy := abilities(self._model, self._companion)["captions"].remedy:
                yield from self._once(f"the user's speech gets no transcript: {remedy}")

    def _described(self) -> Message:
        known = {"id": self.call_id, "expires_at": self._expires_at, "status": "active"}
        known |= {"recorded": True} if self._is_recorded else {}
        model = {"model": self.model or self._config.model or self._model.name}
        return known | model | sessions.describe(self._config, self.encoder.target)

    def _usage(self, report: fx.UnitReport) -> Iterator[Message]:
        if self.is_extended and self._config.unit_reports != "none":
            yield unit_report(report)
        if self._now_s >= self._usage_at_s + USAGE_EVERY_S:
            self._usage_at_s, limit = self._now_s, self._model.context_tokens
            context = (
                {"context_window": {"usage_ratio": min(1, report.context_tokens / limit)}} if limit else {}
            )
            yield {"type": "session.usage.updated", "usage": {"seconds": round(self._now_s, 1)}, **context}

    def _news(self, update: fx.ClientUpdate) -> Iterator[Message]:
        match update:
            case fx.Queued() if self.is_extended:
                yield self.queue_message(update)
            case fx.Queued():
                yield _info(
                    "queued", f"The call is number {update.position} of {update.length} in the queue."
                )
            case fx.Notice():
                yield _info(update.code, update.message)
            case fx.WorkerBack():
                yield _info("worker_back", "The call has a model again.")
            case fx.Unsupported():
                yield from self._once(update.message)
            case fx.Problem():
                fields = error_fields(update)
                fields["client_event_id"] = fields.pop("event_id")
                yield {"type": "error", "error": fields}

    def _once(self, message: str) -> Iterator[Message]:
        if message not in self._told and len(self._told) < MAX_REMEMBERED_INFOS:
            self._told.add(message)
            yield _info("unsupported_feature", message)


def _info(code: str, message: str) -> Message:
    return {"type": "info", "code": code, "message": message}


def _tool_call(call: ToolCall) -> Message:
    named = {"id": f"fc_{call.id}", "call_id": call.id, "name": call.name, "arguments": call.arguments}
    return {
        "type": "response.output_item.done",
        "item": {"type": "function_call", "status": "completed", **named},
    }


def _span(piece: fx.Speech | fx.Silence) -> Message:
    return {"start_ms": round(1000 * piece.at_s), "end_ms": round(1000 * (piece.at_s + piece.duration_s))}


def _tokens(reply: fx.ReplyEnded) -> Message:
    return {
        "input_tokens": reply.input_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": reply.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": reply.input_tokens + reply.output_tokens,
    }
