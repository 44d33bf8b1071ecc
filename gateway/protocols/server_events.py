"""The events of model servers whose protocols derive from OpenAI's Realtime, as far as links read them."""

from typing import Annotated, Any

import msgspec
import pybase64
from msgspec import Meta, Struct, field

from duplex.contract import TOKEN_KINDS

USUAL_RATE = 24_000
# The beta generation's names for events, mapped to today's.
_RENAMED = {
    "response.audio.delta": "response.output_audio.delta",
    "response.audio_transcript.delta": "response.output_audio_transcript.delta",
    "response.text.delta": "response.output_audio_transcript.delta",
    "response.output_text.delta": "response.output_audio_transcript.delta",
}


class ServerError(Struct):
    type: str | None = None
    code: str | int | None = None
    message: str = ""
    event_id: str | None = None


class ServerCapabilities(Struct):
    """vLLM-Omni's."""

    implementation_level: str = ""
    chunk_period_ms: float | None = None
    supports_client_commit: bool = True
    supports_core_resumable_request: bool = False
    required_input_modalities: list[str] | None = None
    optional_input_modalities: list[str] = []


class ServerSession(Struct):
    type: str | None = None
    model: str | None = None
    audio: dict[str, Any] | None = None
    input_audio_format: Any = None
    output_audio_format: Any = None
    input_audio_transcription: dict[str, Any] | None = None
    turn_detection: dict[str, Any] | None = None
    capabilities: ServerCapabilities = field(default_factory=ServerCapabilities)

    @property
    def is_beta(self) -> bool:
        return self.audio is None and (self.type is None or self.input_audio_format is not None)

    def setting(self, side: str, name: str) -> Any:
        of_side = (self.audio or {}).get(side)
        return of_side.get(name) if isinstance(of_side, dict) else None

    def pcm_rate(self, side: str) -> int | None:
        """None unless it says that this side is PCM16."""
        stated = self.setting(side, "format") or getattr(self, f"{side}_audio_format")
        if isinstance(stated, dict) and stated.get("type") == "audio/pcm":
            rate = stated.get("rate") or USUAL_RATE
            return rate if isinstance(rate, int) and 8000 <= rate <= 192_000 else None
        return USUAL_RATE if stated == "pcm16" else None

    @property
    def transcription(self) -> dict[str, Any] | None:
        stated = self.setting("input", "transcription")
        return stated if isinstance(stated, dict) else self.input_audio_transcription

    @property
    def detects_turns(self) -> bool:
        return bool(self.turn_detection or self.setting("input", "turn_detection"))

    @property
    def only_repeats(self) -> bool:
        """A server that greets with no input format only repeats what it is told, even a null."""
        return not self.is_beta and not self.setting("input", "format")


class ServerItem(Struct):
    id: str = ""
    type: str = ""
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class _Kinds(Struct):
    audio_tokens: int | None = None
    image_tokens: int | None = None
    cached_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_token_details: _Kinds | None = None
    output_token_details: _Kinds | None = None

    @property
    def counts(self) -> dict[str, int]:
        read, written = self.input_token_details or _Kinds(), self.output_token_details or _Kinds()
        kinds = read.audio_tokens, read.image_tokens, read.cached_tokens, written.audio_tokens
        named = {"input_tokens": self.input_tokens, "output_tokens": self.output_tokens}
        return {
            name: count
            for name, count in (named | dict(zip(TOKEN_KINDS, kinds, strict=True))).items()
            if count
        }


class ServerResponse(Struct):
    id: str | None = None
    status: str | None = None
    status_details: Any = None
    usage: _Usage | None = None


class ServerEvent(Struct):
    type: str
    delta: str = ""
    transcript: str | None = None
    sample_rate_hz: Annotated[int, Meta(ge=1000, le=384_000)] = 24_000
    item_id: str | None = None
    audio_end_ms: float | None = None
    response_id: str | None = None
    unit_id: str | None = None
    server_event_seq: int | None = None
    session: ServerSession = field(default_factory=ServerSession)
    response: ServerResponse = field(default_factory=ServerResponse)
    item: ServerItem = field(default_factory=ServerItem)
    error: ServerError | str | None = None
    code: str | None = None
    reason: str | None = None

    @property
    def pcm(self) -> bytes:
        if len(pcm := pybase64.b64decode(self.delta, validate=True)) % 2:
            raise ValueError("its audio ends in the middle of a sample")
        return pcm

    @property
    def problem(self) -> ServerError:
        error = (
            self.error
            if isinstance(self.error, ServerError)
            else ServerError(None, self.code, self.error or "")
        )
        return msgspec.structs.replace(
            error, code=error.code or error.type or "unknown", message=error.message[:300]
        )


_decoder = msgspec.json.Decoder(ServerEvent)


def decode_event(text: str | bytes) -> ServerEvent:
    event = _decoder.decode(text)
    event.type = _RENAMED.get(event.type, event.type)
    return event
