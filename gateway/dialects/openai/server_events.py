"""A session's updates as OpenAI's server events. Dialects that extend OpenAI's edit what comes of it."""

from collections.abc import Iterable, Iterator

from duplex import effects as fx
from duplex.config import SessionConfig
from duplex.hosted_tools import CLIENT
from duplex.timeline import RATE, to_ms
from duplex_codecs.pcm import AudioFormat
from duplex_codecs.stream import AudioEncoder
from gateway.dialects.base import (
    Dialect,
    Direct,
    Message,
    Playout,
    Resumption,
    unit_report,
    warning,
)
from gateway.dialects.openai import mcp
from gateway.dialects.openai import session as sessions
from gateway.dialects.openai.response import ResponseWriter, describe_item
from gateway.protocols.openai import error_fields


class OutputFormat(fx.DialectNote, frozen=True):
    """The speech changes format just where `session.updated` says so."""

    format: AudioFormat
    as_wav: bool = False


class EventWriter(Dialect):
    """The half of a dialect that writes."""

    # Set when the first session that the client sees must already hold what it has asked for.
    created_on_update: bool = False
    _opened: fx.Opened | None = None
    _config: SessionConfig = SessionConfig()
    _response: ResponseWriter | None = None
    _count: int = 0

    def add_sequence_number(self, message: Message, seq: int) -> bool:
        """`session.created` holds the resume token, so it is never kept."""
        if message["type"] == "session.created":
            return False
        message["server_event_seq"] = seq
        return True

    def with_ids(self, messages: Iterable[Message]) -> Iterator[Message]:
        for message in messages:
            self._count += 1
            message["event_id"] = f"event_{self._count}"
            yield message

    def messages(self, update: fx.ClientUpdate) -> Iterator[Message]:
        if (
            isinstance(update, fx.ToolCallStarted)
            and update.item.tool_call
            and update.item.tool_call.host == CLIENT
        ):
            return  # A side channel must not take Live's delegation for a tool that it could run.
        if isinstance(update, fx.ReplyStarted):
            self._response = ResponseWriter(update.reply)
        if self._response:
            yield from self._response.messages(update, self.encoder)
        match update:
            case fx.Speech():
                pass
            case fx.UnitReport() if self._config.unit_reports != "none":
                yield unit_report(update)
            case fx.ReplyEnded():
                self._response = None
            case OutputFormat() if update.format != self.encoder.target:
                encoder = AudioEncoder(update.format)
                if self._response:
                    yield from self._response.switch(self.encoder, encoder)
                self.encoder = encoder
            case fx.Opened():
                self._opened, self._config = update, update.config
                if not self.created_on_update:
                    yield self.session_event("session.created")
            case fx.Updated():
                self._config = update.config
                yield self.session_event("session.created" if self.created_on_update else "session.updated")
                self.created_on_update = False
            case Resumption():
                yield self._resumption(update)
            case Playout(state, reply_id):
                yield {"type": f"output_audio_buffer.{state}", "response_id": reply_id}
            case fx.Queued():
                token = {"ticket_token": self.resume_token} if self.resume_token else {}
                yield self.queue_message(update) | token
            case fx.Ended():
                yield {"type": "session.closed", "session_id": self.call_id, "reason": update.reason}
            case fx.Problem():
                yield {"type": "error", "error": error_fields(update)}
            case fx.Unsupported(is_error=False):
                yield warning("unsupported_feature", update.message) | {"param": update.feature}
            case fx.Unsupported():
                problem = fx.Problem("unsupported_feature", update.message, update.feature)
                yield {"type": "error", "error": error_fields(problem)}
            case fx.Notice():
                yield warning(update.code, update.message)
            case fx.McpListing() | fx.McpCall() | fx.Approved():
                yield from mcp.messages(update)
            case Direct():
                yield update.message
            case _:
                yield from _conversation_messages(update)

    def session_event(self, kind: str, generation: int = 0) -> Message:
        event: Message = {"type": kind}
        if self._opened:
            formats = self.input_format, self.encoder.target
            event["session"] = sessions.describe(self._config, *formats) | {
                "id": self.call_id,
                "model": self.model or self._config.model or self._opened.capabilities.name,
                "capabilities": sessions.describe_capabilities(self._opened),
                "recorded": self._opened.is_recorded,
            }
            heard = event["session"]["audio"]["input"]
            if "captions" in event["session"]["capabilities"]["has"]:  # A null would say that there are none.
                heard["transcription"] = heard["transcription"] or {"language": None}
        if self.resume_token and kind != "session.updated":
            event |= {"resume_token": self.resume_token, "attachment_generation": generation}
        return event

    def _resumption(self, update: Resumption) -> Message:
        call = {"session_id": self.call_id}
        if update.outcome == "resumed":
            return self.session_event("session.resumed", update.generation) | call
        if update.outcome == "replaced":
            return {"type": "session.replaced", **call, "attachment_generation": update.generation}
        return {"type": "session.resync_required", **call, "reason": "journal_gap"}


def _conversation_messages(update: fx.ClientUpdate) -> Iterator[Message]:
    match update:
        case fx.SpeechStarted(item_id, at):
            yield {
                "type": "input_audio_buffer.speech_started",
                "item_id": item_id,
                "audio_start_ms": to_ms(at),
            }
        case fx.SpeechStopped(item_id, at):
            yield {"type": "input_audio_buffer.speech_stopped", "item_id": item_id, "audio_end_ms": to_ms(at)}
        case fx.IdleTimeout(item_id, start, end):
            span = {"audio_start_ms": to_ms(start), "audio_end_ms": to_ms(end)}
            yield {"type": "input_audio_buffer.timeout_triggered", "item_id": item_id, **span}
        case fx.TranscriptGrew(item_id, text):
            ids = {"item_id": item_id, "content_index": 0}
            yield {"type": "conversation.item.input_audio_transcription.delta", **ids, "delta": text}
        case fx.WorkerBack():
            yield {"type": "gateway.worker_back"}
        case fx.Ducked(soft, paused):
            yield {"type": "gateway.ducking", "soft": soft, "paused": paused}
        case fx.InputCleared():
            yield {"type": "input_audio_buffer.cleared"}
        case fx.ItemAdded(turn, previous_id):
            if turn.spoken:
                yield {
                    "type": "input_audio_buffer.committed",
                    "item_id": turn.id,
                    "previous_item_id": previous_id,
                }
            for kind in ("conversation.item.added", "conversation.item.done"):
                yield {"type": kind, "previous_item_id": previous_id, "item": describe_item(turn)}
        case fx.Earlier(turn, previous_id, is_open):
            for kind in ("conversation.item.added", "conversation.item.done"):
                yield {"type": kind, "previous_item_id": previous_id, "item": describe_item(turn)}
            if is_open and (call := turn.tool_call) and not call.host:
                ids = {"response_id": "", "item_id": turn.id, "output_index": 0, "call_id": call.id}
                whole = {"name": call.name, "arguments": call.arguments}
                yield {"type": "response.function_call_arguments.done", **ids, **whole}
        case fx.TurnTimed():
            yield {"type": "gateway.turn", **update.fields}
        case fx.ItemDeleted(item_id):
            yield {"type": "conversation.item.deleted", "item_id": item_id}
        case fx.ItemRetrieved(turn):
            yield {"type": "conversation.item.retrieved", "item": describe_item(turn)}
        case fx.Transcribed(item_id) if update.failure:
            error = {"type": "transcription_error", "code": "transcription_failed", "message": update.failure}
            ids = {"item_id": item_id, "content_index": 0}
            yield {"type": "conversation.item.input_audio_transcription.failed", **ids, "error": error}
        case fx.Transcribed(item_id, text, samples):
            yield {
                "type": "conversation.item.input_audio_transcription.completed",
                "item_id": item_id,
                "content_index": 0,
                "transcript": text,
                "usage": {"type": "duration", "seconds": samples / RATE},
            }
        case fx.PlaybackNoted(reply, ms, truncated=True):
            yield {
                "type": "conversation.item.truncated",
                "item_id": reply.item_id,
                "content_index": 0,
                "audio_end_ms": ms,
            }
