"""The MiniCPM-o demo's dialect, in both generations. The client's first event says which it speaks."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct

from duplex import effects as fx
from duplex import events as ev
from duplex.errors import CallError
from duplex.timeline import RATE
from duplex_codecs.pcm import AudioFormat
from duplex_codecs.stream import AudioEncoder
from gateway.dialects.base import (
    Decoded,
    Dialect,
    Direct,
    Message,
    ends_a_second,
    warning,
)
from gateway.dialects.media import attached_frames
from gateway.dialects.openai.session import preset
from gateway.protocols.inline import AudioChunk, AudioFile
from gateway.protocols.openai import Name, SessionClose, Text, Whole, Wire, error_fields

Frames = Annotated[list[str], Meta(max_length=30)]
_CLOSE_REASONS = {"client_closed": "stopped", "idle_timeout": "timeout", "max_duration": "timeout"}


class Voice(Struct):
    ref_audio_base64: bytes | None = None
    tts_ref_audio_base64: bytes | None = None


class Opening(Struct):
    instructions: Text | None = None
    system_prompt: Text | None = None
    config: Annotated[dict[Name, bool | float | Whole | Name | None], Meta(max_length=32)] | None = None
    voice: Voice | None = None
    ref_audio: bytes | None = None
    tts_ref_audio: bytes | None = None
    mode: Name = "full_duplex"


class Hints(Struct):
    force_listen: bool | None = None
    max_slice_nums: Any = None


class Input(Hints):
    audio: bytes = b""
    video_frames: Frames | None = None
    hints: Hints | None = None


class Init(Wire, tag="session.init"):
    payload: Opening = msgspec.field(default_factory=Opening)


class Append(Wire, tag="input.append"):
    input: Input


class EarlierInit(Wire, tag="session.update"):
    session: Opening = msgspec.field(default_factory=Opening)


class EarlierAppend(Wire, tag="input_audio_buffer.append"):
    audio: bytes
    video_frames: Frames | None = None
    force_listen: bool | None = None
    max_slice_nums: Any = None


class MiniCpm(Dialect):
    decoder: ClassVar = msgspec.json.Decoder(Init | Append | EarlierInit | EarlierAppend | SessionClose)
    input_format: AudioFormat = AudioFormat("float32", RATE)
    encoder: AudioEncoder = msgspec.field(
        default_factory=lambda: AudioEncoder(AudioFormat("float32", 24_000))
    )
    _earlier: bool | None = None  # Whether it speaks the earlier generation; None until it opens.
    _warned: set[str] = msgspec.field(default_factory=set)
    _context_tokens: int = 0
    _speaking: bool = False
    _is_recorded: bool = False

    def opening(self, session: dict[str, Any] | None) -> Decoded:
        return preset(self, session)

    def events(self, event: Any) -> Decoded:
        match event:
            case Init() | EarlierInit():
                change = _configure(event.payload if isinstance(event, Init) else event.session)
                self._earlier = isinstance(event, EarlierInit)
                yield change
            case SessionClose():
                yield ev.Close()
            case _ if self._earlier is None:
                raise CallError("not_ready", "send session.init first")
            case Append():
                yield from self._append(event.input)
            case EarlierAppend():
                yield from self._append(
                    Input(event.force_listen, event.max_slice_nums, event.audio, event.video_frames)
                )

    def _append(self, given: Input) -> Decoded:
        hints = given.hints or Hints()
        if given.force_listen or hints.force_listen:
            yield ev.Interrupt("barge_in")
        if (given.max_slice_nums or hints.max_slice_nums or 1) not in (1, [1], [1, 1]):
            yield from self._warn_once(
                "max_slice_nums", "max_slice_nums is not passed on; see --image-budget"
            )
        if given.video_frames and self.query.get("mode") == "audio":
            yield from self._warn_once("video_frames", "a call with mode=audio takes no frames")
        elif given.video_frames:
            # Two frames are a base and a composite. More are camera frames, spread evenly over the audio.
            if len(given.video_frames) > 2:
                share = 4 * -(-len(given.audio) // 4 // len(given.video_frames))
                for place, frame in enumerate(given.video_frames):
                    yield from attached_frames([frame])
                    yield AudioChunk(given.audio[place * share : (place + 1) * share], self.input_format)
                yield AudioChunk(given.audio[len(given.video_frames) * share :], self.input_format)
                return
            yield from attached_frames(given.video_frames)
        yield AudioChunk(given.audio, self.input_format)

    def _warn_once(self, feature: str, message: str) -> Decoded:
        if feature not in self._warned:
            self._warned.add(feature)
            yield fx.Unsupported(feature, message)

    def encode(self, update: fx.ClientUpdate) -> Iterator[Message]:
        match update:
            case fx.Speech():
                audio = self.encoder.feed(update.pcm, update.rate) + (
                    self.encoder.finish() if update.last else b""
                )
                self._speaking = not (update.last and self._earlier)
                yield from self._speech(update.reply.id, update.text, audio, update.last)
            case fx.ReplyEnded():
                tail, speaking, self._speaking = self.encoder.finish(), self._speaking, False
                if speaking and update.status != "cancelled":
                    yield from self._speech(update.reply.id, "", tail, last=True)
                    if not self._earlier:
                        yield self._listen()
            case fx.UnitReport():
                self._context_tokens = update.context_tokens
                if update.listened and ends_a_second(update):
                    yield self._listen()
            case fx.Queued():
                yield self.queue_message(update)
            case fx.Opened():
                self._is_recorded = update.is_recorded
                yield {"type": "session.queue_done"}
            case fx.Updated():
                yield {
                    "type": "session.created",
                    "session_id": self.call_id,
                    "mode": "full_duplex",
                    "prompt_length": 0,
                    "recorded": self._is_recorded,
                }
            case fx.Ended():
                reason = "error" if update.failed else _CLOSE_REASONS.get(update.reason, update.reason)
                yield {
                    "type": "session.closed",
                    "session_id": self.call_id,
                    "reason": reason,
                    "diagnostic": update.reason,
                }
            case fx.Problem():
                yield {"type": "error", "error": error_fields(update)}
            case fx.Unsupported():
                yield warning("unsupported_feature", update.message)
            case fx.Notice():
                yield warning(update.code, update.message)
            case Direct():
                yield update.message

    def _speech(self, reply_id: str, text: str, audio: bytes, last: bool) -> Iterator[Message]:
        if self._earlier:
            delta = {
                "text": text,
                "audio": audio,
                "end_of_turn": last,
                "kv_cache_length": self._context_tokens,
            }
            yield {"type": "response.output_audio.delta", **delta}
            return
        for kind, content in (("text", text), ("audio", audio)):
            if content:
                yield self._delta(kind) | {"response_id": reply_id, kind: content}

    def _listen(self) -> Message:
        if self._earlier:
            return {"type": "response.listen", "kv_cache_length": self._context_tokens}
        return self._delta("listen")

    def _delta(self, kind: str) -> Message:
        metrics = {"kv_cache_length": self._context_tokens}
        return {"type": "response.output.delta", "kind": kind, "session_id": self.call_id, "metrics": metrics}


def _configure(opening: Opening) -> ev.Configure:
    if opening.mode != "full_duplex":
        raise CallError(
            "unsupported_feature", f"this gateway does not support the mode {opening.mode!r}", "mode"
        )
    voice = opening.voice or Voice(opening.ref_audio, opening.tts_ref_audio)
    reference = voice.ref_audio_base64 or voice.tts_ref_audio_base64
    sampling = {name: value for name, value in (opening.config or {}).items() if value is not None}
    temperature = sampling.pop("temperature", None)
    if isinstance(temperature, str) or not 0 <= (temperature or 0) <= 2:
        raise CallError("invalid_value", "temperature must be a number from 0 to 2", "config.temperature")
    persona = {
        "instructions": opening.system_prompt or opening.instructions,
        # The demo's documents promise a WAV and its code sends bare float32, so clients send either.
        "reference_audio": AudioFile(reference, not reference.startswith(b"RIFF")) if reference else None,
        "temperature": None if temperature is None else float(temperature),
        "sampling": {
            name: int(value) if isinstance(value, bool) else value for name, value in sampling.items()
        },
    }
    return ev.Configure({name: value for name, value in persona.items() if value not in (None, {})})
