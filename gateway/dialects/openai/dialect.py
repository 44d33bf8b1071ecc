"""The OpenAI Realtime dialect, with its GA names."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

import msgspec

from duplex import effects as fx
from duplex_codecs.pcm import AudioFormat
from duplex_codecs.stream import AudioEncoder
from gateway.dialects.base import (
    USUAL_FORMAT,
    Decoded,
    Message,
    ResumeRequest,
)
from gateway.dialects.openai import client_events, server_events
from gateway.dialects.openai import session as sessions
from gateway.protocols import openai as wire
from gateway.protocols.inline import AudioChunk

# Server events that OpenAI does not have. A client that validates events takes each for an error.
EXTENSIONS = frozenset(
    {"response.output_payload"}
    | {f"gateway.{name}" for name in ("warning", "unit", "ducking", "worker_back", "turn")}
    | {f"session.{name}" for name in ("queued", "queue_update", "closed", "heartbeat_ack")}
)


class OpenAI(server_events.EventWriter):
    decoder: ClassVar = msgspec.json.Decoder(wire.Shared | wire.Append | wire.Commit)
    _rate: int = USUAL_FORMAT.rate  # Of a format that names none.

    @classmethod
    def for_request(cls, call_id: str, query: dict[str, str]) -> Self:
        dialect = super().for_request(call_id, query)
        dialect.client_speaks_first, dialect.resumable = "resume_call" in query, "resumable" in query
        return dialect

    def opening(self, session: dict[str, Any] | None) -> Decoded:
        if asked := self.query.get("pcm_rate"):
            rate = int(asked) if asked.isdecimal() and len(asked) < 9 else 0
            self._rate = sessions.parsed({"rate": rate}, wire.Format, "pcm_rate").rate or self._rate
            self.input_format = AudioFormat("pcm16", self._rate)
            self.encoder = AudioEncoder(self.input_format)
        if session:
            self.created_on_update = True
            self.model = self.model or sessions.parsed(session, wire.SessionFields, "session").model
            yield from self.update(session)

    def inspect_first(self, text: str | bytes) -> ResumeRequest | None:
        return client_events.inspect_first(self, text)

    def plain_audio(self, event: Any) -> bytes | None:
        return event.audio if isinstance(event, wire.Append) else None

    def events(self, event: Any) -> Decoded:
        if isinstance(event, wire.Append):
            yield AudioChunk(event.audio, self.input_format)
        elif isinstance(event, wire.SessionUpdate):
            yield from self.update(event.session)
        else:
            yield from client_events.translate(self, event)

    def update(self, session: dict[str, Any]) -> Decoded:
        fields = sessions.parsed(session, wire.SessionFields, "session")
        change = sessions.to_configure(fields)
        audio = fields.audio or wire.AudioConfig()
        if audio.input and audio.input.format:
            self.input_format = sessions.audio_format(audio.input.format, self._rate)
        if audio.output and audio.output.format:
            yield server_events.OutputFormat(sessions.audio_format(audio.output.format, self._rate))
        formats = [side.format for side in (audio.input, audio.output) if side and side.format]
        if not self.query.get("pcm_rate") and any(
            each.type == "audio/pcm" and each.rate is None for each in formats
        ):
            message = "a null rate is taken for 24000; if the audio has another, put pcm_rate=N in the URL"
            yield fx.Unsupported("rate", message)
        yield from sessions.unsupported(session, fields)
        yield change

    def encode(self, update: fx.ClientUpdate) -> Iterable[Message]:
        left_out = EXTENSIONS if self.query.get("extensions") in ("0", "false") else ()
        return self.with_ids(each for each in self.messages(update) if each["type"] not in left_out)
