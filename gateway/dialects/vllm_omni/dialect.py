"""The vLLM-Omni duplex dialect: OpenAI's events, with listening, speaking and playback made explicit."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import UNSET

from duplex import effects as fx
from duplex import events as ev
from duplex.config import TurnDetection
from duplex.errors import Refusal
from duplex.timeline import RATE, to_ms
from duplex_codecs.pcm import SAMPLE_BYTES, AudioFormat, to_wav
from duplex_codecs.stream import AudioEncoder
from gateway.dialects.base import Decoded, Direct, Message, ends_a_second, warning
from gateway.dialects.media import attached_frames
from gateway.dialects.openai import session as sessions
from gateway.dialects.openai.dialect import OpenAI
from gateway.protocols import openai as openai_wire
from gateway.protocols import vllm_omni as wire

_ERROR_CODES = {
    "input_audio_buffer_commit_empty": "input_audio_buffer_empty",
    "conversation_already_has_active_response": "response_already_active",
    "response_cancel_not_active": "response_not_active",
    "invalid_value": "bad_event",
    "invalid_event": "bad_event",
    "invalid_audio": "bad_audio",
    "queue_full": "resource_exhausted",
    "worker_busy": "resource_exhausted",
}
_FORMAT_NAMES = {encoding: name for name, encoding in wire.ENCODINGS.items()}


class VllmOmni(OpenAI):
    decoder = msgspec.json.Decoder(wire.Event)
    input_format = AudioFormat("pcm16", RATE)

    def __init__(self, call_id: str, query: Mapping[str, str]) -> None:
        super().__init__(call_id, query)
        self.resumable = self.created_on_update = True
        self.client_speaks_first = not self.model or query.get("autostart") == "0" or "resume" in query
        self._configured = False
        self._auto_response = False
        self._asked_for: openai_wire.TurnDetection | None = None
        self._wav = False
        self._epoch = 0

    def opening(self, session: dict[str, Any] | None) -> Decoded:
        if not self.client_speaks_first:
            yield from self.update({})

    def events(self, event: Any) -> Decoded:
        if not self._configured and not isinstance(event, openai_wire.SessionUpdate):
            yield from self.update({})
        match event:
            case wire.Append():
                yield from self._append(event)
            case wire.Commit():
                yield from self.microphone.flush()
                asked = event.create_response if event.response_create is None else event.response_create
                if event.final:
                    yield ev.Commit(answered=self._auto_response if asked is None else asked)
            case wire.BargeIn() | wire.InputCancel() | wire.TurnSignal(event="barge_in" | "input.cancel"):
                yield from self.microphone.flush()
                yield ev.Interrupt("barge_in")
                yield ev.ClearInput()
            case wire.TurnSignal():
                yield fx.Unsupported(
                    "turn.signal", f"this gateway does not support the signal {event.event[:64]!r}"
                )
            case wire.TextAppend():
                raise Refusal("unsupported_feature", "send text with conversation.item.create")
            case openai_wire.OutputClear():
                yield from super().events(event)
                yield Direct({"type": "output_audio_buffer.cleared"})
            case _:
                yield from super().events(event)

    def update(self, session: dict[str, Any]) -> Decoded:
        fields = sessions.parsed(session, wire.SessionFields, "session")
        audio = fields.audio or wire.Sides()
        source, target = audio.input or wire.Side(), audio.output or wire.Side()
        change = sessions.to_configure(_as_openai(fields))
        input_name = source.format or fields.input_audio_format
        yield from self._switch_input(input_name, source.sample_rate_hz or fields.sample_rate_hz)
        if (output_name := target.format or fields.output_audio_format) or target.sample_rate_hz:
            self.loudspeaker = AudioEncoder(
                _format(output_name, target.sample_rate_hz, self.loudspeaker.target)
            )
            self._wav = getattr(output_name, "type", output_name) == "wav"
        for name in ("initial_user_text", "tools"):
            if getattr(fields, name):
                yield fx.Unsupported(name, f"this gateway does not support {name}")
        self._configured = True
        yield msgspec.structs.replace(change, turn_detection=self._turn_detection(fields, source))

    def _turn_detection(self, fields: wire.SessionFields, source: wire.Side) -> TurnDetection:
        for given in (fields.turn_detection, source.turn_detection):
            self._asked_for = self._asked_for if given is UNSET else given
        if fields.extra_body and fields.extra_body.auto_response is not None:
            self._auto_response = fields.extra_body.auto_response
        if self._asked_for:
            return sessions.voice_detection(self._asked_for)
        return "auto" if self._auto_response else None

    def _switch_input(self, name: str | wire.Format | None, rate: int | None) -> Decoded:
        if getattr(name, "type", name) == "wav":
            raise Refusal("unsupported_audio_format", "audio must come as bare samples, not as wav", "format")
        yield from self.microphone.switch(_format(name, rate, self.microphone.format))

    def _append(self, event: wire.Append) -> Decoded:
        if not event.audio and event.video_frames:
            raise Refusal("invalid_input_modality", "frames without audio go in input_video_frame.append")
        yield from self._switch_input(event.format, event.sample_rate_hz)
        if event.force_listen or event.force_barge_in:
            yield ev.Interrupt("barge_in")
        if event.video_frames:
            yield from self.microphone.flush()
            yield from attached_frames(event.video_frames)
        yield from self.microphone.feed(event.audio)

    def describe_session(self) -> Message:
        session, source = super().describe_session(), self.microphone.format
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
            "epoch": self._epoch,
            "input_audio_format": _FORMAT_NAMES.get(source.encoding, "pcm16"),
            "output_audio_format": self._output_name(),
            "sample_rate_hz": source.rate,
            "turn_detection": session["audio"]["input"]["turn_detection"],
            "extra_body": {"auto_response": self._auto_response},
        }

    def messages(self, update: fx.ClientUpdate) -> Iterator[Message]:
        first_update = isinstance(update, fx.Updated) and self.created_on_update
        match update:
            case fx.Unsupported():
                yield warning("unsupported_feature", update.message)
                return
            case fx.Ended(reason="idle_timeout"):
                yield {"type": "session.expired", "session_id": self.call_id, "reason": "idle_ttl_expired"}
                return
            case fx.Silenced():
                self._epoch += 1
            case fx.PlaybackNoted(truncated=False):
                played = {"item_id": update.reply.item_id, "played_ms": update.ms, "committed_ms": update.ms}
                yield {"type": "playback.acknowledged", "event": played | {"history_committed": True}}
            case fx.UnitReport(listened=True) if ends_a_second(update):
                response = {"status": "listening", "metadata": {"reason": "model_listen"}}
                yield {
                    "type": "response.listen",
                    "session_id": self.call_id,
                    "epoch": self._epoch,
                    "response": response,
                }
        for message in super().messages(update):
            yield from self._extended(message, update)
        if first_update:
            yield {"type": "session.updated", "session": self.describe_session()}

    def _extended(self, message: Message, update: fx.ClientUpdate) -> Iterator[Message]:
        kind = message["type"]
        if kind == "response.output_audio.delta":
            encoding, rate = self.loudspeaker.target
            samples = message["sample_offset"] + len(message["delta"]) // SAMPLE_BYTES[encoding]
            marks = {
                "epoch": self._epoch,
                "audio_duration_ms": to_ms(samples, rate),
                "end_of_turn": getattr(update, "last", True),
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
        elif kind == "error":
            message["error"]["code"] = _ERROR_CODES.get(message["error"]["code"], message["error"]["code"])
        yield message
        if kind == "conversation.item.added":
            yield message | {"type": "conversation.item.created"}
        elif kind == "response.content_part.added":
            ids = {name: message[name] for name in ("response_id", "item_id")}
            yield {"type": "response.speak", **ids, "metadata": {"epoch": self._epoch}}

    def _output_name(self) -> str:
        return "wav" if self._wav else _FORMAT_NAMES.get(self.loudspeaker.target.encoding, "pcm16")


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
    )
