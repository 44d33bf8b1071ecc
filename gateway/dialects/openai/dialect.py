"""The OpenAI Realtime GA dialect."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import msgspec

from duplex import effects as fx
from duplex import events as ev
from duplex.config import SessionConfig
from duplex.contract import Turn
from duplex.errors import Refusal
from duplex.timeline import RATE, to_ms, to_samples
from duplex_codecs.pcm import AudioFormat
from duplex_codecs.stream import AudioEncoder
from gateway.dialects.base import Acknowledged, Decoded, Dialect, Direct, Message, error_fields, warning
from gateway.dialects.media import inline_frame, inline_picture
from gateway.dialects.openai import session as sessions
from gateway.dialects.openai.response import ReplyWriter, describe_item
from gateway.protocols import openai as wire

# A longer message is probably a picture, and would be decoded twice.
LONGEST_ABSORBED = 16_000


class OpenAI(Dialect):
    decoder = msgspec.json.Decoder(wire.Shared | wire.Append | wire.Commit)
    input_format = output_format = AudioFormat("pcm16", 24_000)

    def __init__(self, call_id: str, query: Mapping[str, str]) -> None:
        super().__init__(call_id, query)
        self.client_speaks_first = "resume_call" in query
        self.resumable = "resumable" in query
        # The session that the client is first told of must already hold what it asked for.
        self.created_on_update = False
        self.opened: fx.Opened | None = None
        self.config = SessionConfig()
        self._writer: ReplyWriter | None = None
        self._event_count = 0

    def opening(self, session: dict[str, Any] | None) -> Decoded:
        if session:
            self.created_on_update = True
            yield from self.update(session)

    def resumed(self) -> Message:
        return super().resumed() | {"session": self.describe_session()}

    def absorb(self, text: bytes) -> bool:
        try:
            event = len(text) < LONGEST_ABSORBED and self.decoder.decode(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return False
        return isinstance(event, wire.Append) and self.microphone.absorb(event.audio)

    def events(self, event: Any) -> Decoded:
        if isinstance(event, wire.Append):
            yield from self.microphone.feed(event.audio)
            return
        if isinstance(event, wire.EventAck):
            yield Acknowledged(event.server_event_seq)
            return
        yield from self.microphone.flush()
        match event:
            case wire.FrameAppend():
                at = None if event.timestamp_ms is None else to_samples(event.timestamp_ms)
                yield inline_frame(event.image, event.composite, at)
            case wire.SessionUpdate():
                yield from self.update(event.session)
            case wire.Commit():
                yield ev.Commit()
            case wire.Clear():
                yield ev.ClearInput()
            case wire.ItemCreate():
                yield from self._create_item(event)
            case wire.ItemTruncate():
                yield ev.Played(event.item_id, event.audio_end_ms, truncate=True)
            case wire.ItemDelete():
                yield ev.DeleteItem(event.item_id)
            case wire.ItemRetrieve():
                yield ev.RetrieveItem(event.item_id)
            case wire.ResponseCreate():
                yield from self.respond(event.response or {})
            case wire.ResponseCancel():
                yield ev.Interrupt("client_cancelled", event.response_id)
            case wire.OutputClear():
                yield ev.Interrupt("output_audio_buffer_clear")
            case wire.PlaybackAck():
                yield ev.Played(
                    event.item_id or (event.response_id and f"item_{event.response_id}"), event.played_ms
                )
            case wire.Heartbeat():
                yield ev.Heartbeat()
                yield Direct({"type": "session.heartbeat_ack", "session_id": self.call_id})
            case wire.SessionClose():
                yield ev.Close()

    def update(self, session: dict[str, Any]) -> Decoded:
        fields = sessions.parsed(session, wire.SessionFields, "session")
        change = sessions.to_configure(fields)
        audio = fields.audio or wire.AudioConfig()
        if audio.input and audio.input.format:
            yield from self.microphone.switch(sessions.audio_format(audio.input.format))
        if audio.output and audio.output.format:
            # A reply under way keeps the encoder that it began with.
            self.loudspeaker = AudioEncoder(sessions.audio_format(audio.output.format))
        self.model = self.model or fields.model
        yield from sessions.unsupported(session, fields)
        yield change

    def respond(self, response: dict[str, Any]) -> Decoded:
        fields = sessions.parsed(response, wire.ResponseFields, "response")
        if response.get("conversation") == "none" or response.get("input"):
            message = "this gateway does not support responses outside the conversation"
            raise Refusal("unsupported_feature", message, "response.conversation")
        yield from sessions.unsupported(response, fields)
        speaks = "audio" in fields.output_modalities if fields.output_modalities else None
        yield ev.Respond(sessions.persona_changes(fields), speaks, fields.metadata)

    def _create_item(self, event: wire.ItemCreate) -> Decoded:
        item = event.item
        if item.type != "message":
            raise Refusal(
                "unsupported_feature", f"this gateway does not support {item.type} items", "item.type"
            )
        texts, images, audio = [], [], b""
        for part in item.content:
            if part.type in ("input_text", "output_text", "text") and part.text is not None:
                texts.append(part.text)
            elif part.type == "input_image" and part.image_url and item.role == "user":
                images.append(inline_picture(part.image_url, "item.content.image_url").data)
            elif part.type == "input_audio" and part.audio and item.role == "user":
                audio += part.audio
            else:
                message = f"cannot use this {part.type} part in a {item.role} message"
                raise Refusal("invalid_value", message, "item.content")
        text = "\n".join(texts)
        if len(text) > wire.MAX_TEXT_LENGTH or not (texts or images or audio):
            message = f"an item needs content, with at most {wire.MAX_TEXT_LENGTH} characters of text"
            raise Refusal("invalid_value", message, "item.content")
        if texts or images:
            turn = Turn("" if audio else item.id or "", item.role, text, tuple(images))
            yield ev.AddItem(turn, event.previous_item_id)
        if audio:
            for piece in chain(self.microphone.feed(audio), self.microphone.flush()):
                yield ev.Audio(piece.pcm, of_item=True)
            yield ev.Commit(item.id)

    def encode(self, update: fx.ClientUpdate) -> Iterable[Message]:
        for message in self.messages(update):
            self._event_count += 1
            message["event_id"] = f"event_{self._event_count}"
            yield message

    def messages(self, update: fx.ClientUpdate) -> Iterator[Message]:
        match update:
            case fx.Speech() if self._writer:
                yield from self._writer.speech(update)
            case fx.UnitReport() if self.config.unit_reports != "none":
                yield _unit_report(update)
            case fx.ReplyStarted():
                self._writer = ReplyWriter(update, self.loudspeaker)
                yield from self._writer.start()
            case fx.Attached() if self._writer:
                yield from self._writer.attached(update)
            case fx.ReplyEnded() if self._writer:
                yield from self._writer.end(update)
            case fx.Opened():
                self.opened, self.config = update, update.config
                if not self.created_on_update:
                    yield {"type": "session.created", "session": self.describe_session()}
            case fx.Updated():
                self.config = update.config
                kind = "session.created" if self.created_on_update else "session.updated"
                self.created_on_update = False
                yield {"type": kind, "session": self.describe_session()}
            case fx.Queued():
                yield self.line_message(update)
            case fx.Ended():
                yield {"type": "session.closed", "session_id": self.call_id, "reason": update.reason}
            case fx.Problem():
                yield {"type": "error", "error": error_fields(update)}
            case fx.Unsupported():
                problem = fx.Problem("unsupported_feature", update.message, update.feature)
                yield {"type": "error", "error": error_fields(problem)}
            case fx.Notice():
                yield warning(update.code, update.message)
            case Direct():
                yield update.message
            case _:
                yield from _conversation_messages(update)

    def describe_session(self) -> Message:
        assert self.opened
        capabilities = self.opened.capabilities
        return sessions.describe(self.config, self.microphone.format, self.loudspeaker.target) | {
            "id": self.call_id,
            "model": self.model or capabilities.name,
            "capabilities": {
                "worker": capabilities.name,
                "duplex": capabilities.duplex,
                "composites": capabilities.composites,
                "context_tokens": capabilities.context_tokens,
                "features": sorted(capabilities.features),
                "max_duration_s": self.opened.max_duration_s,
            },
        }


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
        case fx.ItemDeleted(item_id):
            yield {"type": "conversation.item.deleted", "item_id": item_id}
        case fx.ItemRetrieved(turn):
            yield {"type": "conversation.item.retrieved", "item": describe_item(turn)}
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


def _unit_report(report: fx.UnitReport) -> Message:
    def ms(seconds: float | None) -> float | None:
        return None if seconds is None else round(1000 * seconds, 2)

    pictures = {name: image for name in ("base", "composite") if (image := getattr(report, name))}
    return {
        "type": "gateway.unit",
        "index": report.index,
        "start_ms": to_ms(report.start),
        "end_ms": to_ms(report.end),
        "frames": report.frames,
        "shed_frames": report.shed_frames,
        "queue_ms": ms(report.queue_s),
        "tile_ms": ms(report.tile_s),
        "worker_ms": ms(report.worker_s),
        "round_trip_ms": ms(report.round_trip_s),
        "playback_ms": ms(report.playback_s),
        "underruns": report.underruns,
        "late": report.late,
        "tokens": report.tokens,
        "context_tokens": report.context_tokens,
        "context_left_s": report.context_left_s and round(report.context_left_s),
        **pictures,
    }
