"""The vLLM-Omni duplex dialect: OpenAI's events, with listening, speaking and playback made explicit."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import msgspec
from msgspec import UNSET, UnsetType

from duplex import effects as fx
from duplex import events as ev
from duplex.config import TurnDetection
from duplex.errors import CallError
from duplex.timeline import RATE, to_ms
from duplex_codecs.pcm import SAMPLE_BYTES, AudioFormat, to_wav
from gateway.dialects.base import (
    USUAL_FORMAT,
    Decoded,
    Direct,
    Message,
    ResumeRequest,
    ends_a_second,
    warning,
)
from gateway.dialects.media import attached_frames
from gateway.dialects.openai import client_events, server_events
from gateway.dialects.openai import session as sessions
from gateway.protocols import openai as openai_wire
from gateway.protocols import vllm_omni as wire
from gateway.protocols.inline import AudioChunk

_ERROR_CODES = {
    "input_audio_buffer_commit_empty": "input_audio_buffer_empty",
    "conversation_already_has_active_response": "response_already_active",
    "response_cancel_not_active": "response_not_active",
    "invalid_value": "bad_event",
    "invalid_event": "bad_event",
    "invalid_audio": "bad_audio",
    "item_create_duplicate_item_id": "duplicate_item_id",
    **{f"item_{action}_invalid_item_id": "item_not_found" for action in ("retrieve", "delete", "truncate")},
    "queue_full": "resource_exhausted",
    "worker_busy": "resource_exhausted",
}
_FORMAT_NAMES = {encoding: name for name, encoding in wire.ENCODINGS.items()}


class VllmOmni(server_events.EventWriter):
    decoder: ClassVar = msgspec.json.Decoder(wire.Event)
    input_format: AudioFormat = AudioFormat("pcm16", RATE)
    resumable: bool = True
    created_on_update: bool = True
    _configured: bool = False
    _auto_response: bool = False
    _has_preset_detection: bool = False
    _asked_for: openai_wire.TurnDetection | None = None
    _asked_output: AudioFormat = USUAL_FORMAT
    _wav: bool = False
    _shown_epoch: int = 0  # The newest that the session has announced.

    @classmethod
    def for_request(cls, call_id: str, query: dict[str, str]) -> Self:
        dialect = super().for_request(call_id, query)
        dialect.client_speaks_first = not dialect.model or query.get("autostart") == "0" or "resume" in query
        return dialect

    def opening(self, session: dict[str, Any] | None) -> Decoded:
        for settings in sessions.preset(self, session):
            self._has_preset_detection = settings.turn_detection is not UNSET
            yield settings
        if not self.client_speaks_first:
            yield from self.update({})

    def inspect_first(self, text: str | bytes) -> ResumeRequest | None:
        return client_events.inspect_first(self, text)

    def plain_audio(self, event: Any) -> bytes | None:
        if not (self._configured and isinstance(event, wire.Append)) or _is_wav(event.format):
            return None
        same_format = _format(event.format, event.sample_rate_hz, self.input_format) == self.input_format
        has_more = event.video_frames or event.force_listen or event.force_barge_in
        return event.audio if same_format and not has_more else None

    def events(self, event: Any) -> Decoded:
        if not self._configured and not isinstance(event, openai_wire.SessionUpdate):
            yield from self.update({})
        match event:
            case wire.Append():
                yield from self._append(event)
            case openai_wire.SessionUpdate():
                yield from self.update(event.session)
            case wire.Commit():
                asked = event.create_response if event.response_create is None else event.response_create
                if event.final:
                    yield ev.Commit(answered=self._auto_response if asked is None else asked)
            case wire.BargeIn() | wire.InputCancel() | wire.TurnSignal(event="barge_in" | "input.cancel"):
                yield ev.Interrupt("barge_in")
                yield ev.ClearInput()
            case wire.TurnSignal():
                yield fx.Unsupported(
                    "turn.signal", f"this gateway does not support the signal {event.event[:64]!r}"
                )
            case wire.TextAppend():
                raise CallError("unsupported_feature", "send text with conversation.item.create")
            case openai_wire.OutputClear():
                yield from client_events.translate(self, event)
                yield Direct({"type": "output_audio_buffer.cleared"})
            case _:
                yield from client_events.translate(self, event)

    def update(self, session: dict[str, Any]) -> Decoded:
        fields = sessions.parsed(session, wire.SessionFields, "session")
        audio = fields.audio or wire.Sides()
        source, target = audio.input or wire.Side(), audio.output or wire.Side()
        change = sessions.to_configure(_as_openai(fields))
        input_name = source.format or fields.input_audio_format
        self._switch_input(input_name, source.sample_rate_hz or fields.sample_rate_hz)
        if (output_name := target.format or fields.output_audio_format) or target.sample_rate_hz:
            self._asked_output = _format(output_name, target.sample_rate_hz, self._asked_output)
            yield server_events.OutputFormat(self._asked_output, _is_wav(output_name))
        if fields.initial_user_text:
            yield fx.Unsupported("initial_user_text", "this gateway does not support initial_user_text")
        self._configured = True
        yield msgspec.structs.replace(change, turn_detection=self._turn_detection(fields, source))

    def _turn_detection(self, fields: wire.SessionFields, source: wire.Side) -> TurnDetection | UnsetType:
        for given in (fields.turn_detection, source.turn_detection):
            if given is not UNSET:
                self._asked_for, self._has_preset_detection = given, False
        if fields.extra_body and fields.extra_body.auto_response is not None:
            self._auto_response = fields.extra_body.auto_response
        if self._has_preset_detection:
            return UNSET
        if self._asked_for:
            return sessions.voice_detection(self._asked_for)
        return "auto" if self._auto_response else None

    def _switch_input(self, name: str | wire.Format | None, rate: int | None) -> None:
        if _is_wav(name):
            raise CallError(
                "unsupported_audio_format", "audio must come as bare samples, not as wav", "format"
            )
        self.input_format = _format(name, rate, self.input_format)

    def _append(self, event: wire.Append) -> Decoded:
        if not event.audio and event.video_frames:
            raise CallError("invalid_input_modality", "frames without audio go in input_video_frame.append")
        self._switch_input(event.format, event.sample_rate_hz)
        if event.force_listen or event.force_barge_in:
            yield ev.Interrupt("barge_in")
        if event.video_frames:
            yield from attached_frames(event.video_frames)
        yield AudioChunk(event.audio, self.input_format)

    def _extended_session(self, session: Message) -> Message:
        source = self.input_format
        duplex = session["capabilities"]["duplex"]
        session["capabilities"] |= {
            "implementation_level": "model_native_duplex" if duplex else "turn_based_duplex",
            "chunk_period_ms": 1000,
            "supports_session_resume": True,
            "supports_barge_in": True,
            "supports_audio_truncate": True,
            "supports_image_input": True,
        }
        return session | {
            "state": "open",
            "epoch": self._shown_epoch,
            "input_audio_format": _FORMAT_NAMES.get(source.encoding, "pcm16"),
            "output_audio_format": self._output_name(),
            "sample_rate_hz": source.rate,
            "turn_detection": session["audio"]["input"]["turn_detection"],
            "extra_body": {"auto_response": self._auto_response},
        }

    def encode(self, update: fx.ClientUpdate) -> Iterable[Message]:
        return self.with_ids(self._messages(update))

    def _messages(self, update: fx.ClientUpdate) -> Iterator[Message]:
        first_update = isinstance(update, fx.Updated) and self.created_on_update
        match update:
            case fx.Unsupported():
                yield warning("unsupported_feature", update.message)
                return
            case fx.Ended(reason="idle_timeout"):
                yield {"type": "session.expired", "session_id": self.call_id, "reason": "idle_ttl_expired"}
                return
            case fx.Silenced():
                self._shown_epoch = update.epoch
            case fx.PlaybackNoted(truncated=False):
                played = {"item_id": update.reply.item_id, "played_ms": update.ms, "committed_ms": update.ms}
                yield {"type": "playback.acknowledged", "event": played | {"history_committed": True}}
            case fx.UnitReport(listened=True) if ends_a_second(update):
                response = {"status": "listening", "metadata": {"reason": "model_listen"}}
                yield {
                    "type": "response.listen",
                    "session_id": self.call_id,
                    "epoch": self._shown_epoch,
                    "response": response,
                }
        for message in self.messages(update):
            yield from self._extended(message, update)
        if first_update:
            yield from self._extended(self.session_event("session.updated"), update)
        if isinstance(update, server_events.OutputFormat):
            self._wav = update.as_wav

    def _extended(self, message: Message, update: fx.ClientUpdate) -> Iterator[Message]:
        kind = message["type"]
        if kind == "response.output_audio.delta":
            encoding, rate = self.encoder.target
            samples = message["sample_offset"] + len(message["delta"]) // SAMPLE_BYTES[encoding]
            marks = {
                "epoch": self._shown_epoch,
                "audio_duration_ms": to_ms(samples, rate),
                "end_of_turn": getattr(update, "last", isinstance(update, fx.ReplyEnded)),
            }
            message |= {
                "format": self._output_name(),
                "sample_rate_hz": rate,
                "metadata": message.get("metadata", {}) | marks,
            }
            message["delta"] = to_wav(message["delta"], rate) if self._wav else message["delta"]
        elif kind in ("response.created", "response.done"):
            message["response_id"] = message["response"]["id"]
            if isinstance(update, fx.ReplyEnded) and update.status == "cancelled":
                message["response"]["status_details"]["reason"] = update.reason
        elif "session" in message:
            message["session"] = self._extended_session(message["session"])
        elif kind == "error":
            message["error"]["code"] = _ERROR_CODES.get(message["error"]["code"], message["error"]["code"])
        yield message
        if kind == "conversation.item.added":
            yield message | {"type": "conversation.item.created"}
        elif kind == "response.content_part.added":
            ids = {name: message[name] for name in ("response_id", "item_id")}
            yield {"type": "response.speak", **ids, "metadata": {"epoch": self._shown_epoch}}

    def _output_name(self) -> str:
        return "wav" if self._wav else _FORMAT_NAMES.get(self.encoder.target.encoding, "pcm16")


def _is_wav(given: str | wire.Format | None) -> bool:
    return getattr(given, "type", given) == "wav"


def _format(given: str | wire.Format | None, rate: int | None, current: AudioFormat) -> AudioFormat:
    if isinstance(given, wire.Format):
        return _format(given.type, given.rate or rate, current)
    encoding = wire.ENCODINGS.get(given, "pcm16") if given else current.encoding
    to_g711 = encoding in ("ulaw", "alaw") and encoding != current.encoding
    return AudioFormat(encoding, rate or (8000 if to_g711 else current.rate))


def _as_openai(fields: wire.SessionFields) -> openai_wire.SessionFields:
    options = fields.gateway or openai_wire.GatewayOptions()
    if fields.ref_audio is not UNSET:
        options.reference_audio = fields.ref_audio
    return openai_wire.SessionFields(
        instructions=fields.instructions,
        output_modalities=fields.output_modalities or fields.modalities,
        max_output_tokens=fields.max_output_tokens,
        temperature=fields.temperature,
        audio=openai_wire.AudioConfig(output=openai_wire.AudioOutput(voice=fields.voice, speed=fields.speed)),
        gateway=options,
        tools=fields.tools,
        model=fields.model,
    )
