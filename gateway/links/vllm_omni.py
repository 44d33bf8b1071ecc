"""The link to a vLLM-Omni duplex server."""

from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

import httpx
import msgspec
import pybase64

from duplex.contract import CHARACTERS_PER_TOKEN, Capabilities, Feature, Open, Unit
from duplex.timeline import RATE
from duplex_codecs.pcm import to_wav
from gateway.links.base import LinkError
from gateway.links.tracker import SentUnit
from gateway.links.upstream import Message, UpstreamBackend, UpstreamLink
from gateway.protocols import completions
from gateway.protocols.inline import data_url
from gateway.protocols.minicpm import (
    MINICPM_CONTEXT_TOKENS,
    MINICPM_INSTRUCTIONS,
    MINICPM_WINDOW_TOKENS,
    plain_word,
    sliding_window,
    system_prompt,
)

# The server drops old units before it takes a new one, so the context must also hold that unit's speech.
WINDOW_MARGIN_TOKENS = 256
REFERENCE_TOKENS_PER_S = 10
SAMPLE_BYTES = 2


class _Error(msgspec.Struct):
    code: str | None = None
    message: str = ""


class _Capabilities(msgspec.Struct):
    supports_core_resumable_request: bool = False


class _Session(msgspec.Struct):
    capabilities: _Capabilities | None = None


class _Event(msgspec.Struct):
    type: str
    delta: str = ""
    sample_rate_hz: Annotated[int, msgspec.Meta(ge=1000, le=384_000)] = 24_000
    response_id: str | None = None
    server_event_seq: int | None = None
    session: _Session | None = None
    error: _Error | str | None = None
    code: str | None = None
    reason: str | None = None


_decode = msgspec.json.Decoder(_Event).decode


class VllmOmniLink(UpstreamLink):
    _spoken_s = 0.0
    _speaker: SentUnit | None = None

    async def opening(self, call: Open) -> Message:
        persona, capabilities = call.persona, self.capabilities
        reference = persona.reference_audio or self.backend.options.reference_audio
        instructions = system_prompt(call, MINICPM_INSTRUCTIONS)
        # The server does not say how full its context is.
        reference_s = len(reference or b"") // (SAMPLE_BYTES * RATE)
        self._count_tokens(len(instructions) // CHARACTERS_PER_TOKEN + reference_s * REFERENCE_TOKENS_PER_S)
        optional = {
            "model": self.backend.served_model,
            "instructions": instructions,
            "ref_audio": reference and data_url("audio/wav", to_wav(reference, RATE)),
            "voice": persona.voice and plain_word(persona.voice, "the voice"),
            "speed": persona.speed,
            "temperature": persona.temperature,
            "max_output_tokens": persona.max_output_tokens,
        }
        window = sliding_window(capabilities.context_tokens if capabilities.sliding_window else None)
        session = {
            "modalities": ["audio", "text"],
            "input_audio_format": "pcm16",
            "output_audio_format": "pcm16",
            "sample_rate_hz": RATE,
            "turn_detection": None,
            "extra_body": {"auto_response": True, **window},
        }
        return {
            "type": "session.update",
            "session": session | {k: v for k, v in optional.items() if v is not None},
        }

    def appends(self, unit: Unit) -> list[Message]:
        self._count_tokens(self.capabilities.tokens_for(len(unit.images)))
        # One group of frames per unit: the server queues any more, and its video would lag without bound.
        frames = {"video_frames": unit.images} if unit.images else {}
        if not unit.force_listen:
            return [_append(unit.pcm, **frames)]
        # The flag marks every sample of its append, and a unit's last sample is left over for the next unit.
        first, rest = unit.pcm[:SAMPLE_BYTES], unit.pcm[SAMPLE_BYTES:]
        return [_append(first, force_listen=True), _append(rest, **frames)]

    def take(self, text: str | bytes, now: float) -> None:
        event = _decode(text)
        match event.type:
            case "response.output_audio.delta":
                self._audio(event, now)
            case "response.output_audio_transcript.delta" | "response.output_text.delta":
                self._count_tokens(-(-len(event.delta) // CHARACTERS_PER_TOKEN))
                self.spoke(self._speaker if self._spoken_s else self.tracker.speaker(now), text=event.delta)
                self.settle()
            case "response.listen":
                self._end_response(event)
                self.tracker.answered(now, listened=True)
                self.settle()
            case "response.done":
                self._end_response(event)
                self.settle()
            case "session.created":
                self._created(event.session or _Session())
            case "error":
                self._error(
                    event.error if isinstance(event.error, _Error) else _Error(event.code, event.error or "")
                )
            case "session.closed" | "session.expired":
                raise LinkError(self.backend.name, f"it ended the session ({(event.reason or '')[:100]})")
        if event.server_event_seq and event.type in ("response.listen", "response.output_audio.delta"):
            self.reply_to_server({"type": "session.event_ack", "server_event_seq": event.server_event_seq})

    def _created(self, session: _Session) -> None:
        if session.capabilities and session.capabilities.supports_core_resumable_request:
            # While such a server speaks, it makes up a silent unit whenever ours is a moment late, unless its
            # buffer holds something. This sample shifts all audio by one, so that one is always left over.
            self.reply_to_server(_append(bytes(SAMPLE_BYTES)))
        self.opened.set()

    def _audio(self, event: _Event, now: float) -> None:
        pcm = pybase64.b64decode(event.delta, validate=True)
        if len(pcm) % SAMPLE_BYTES:
            raise ValueError("its audio ends in the middle of a sample")
        self.settle()
        self._spoken_s += len(pcm) / SAMPLE_BYTES / event.sample_rate_hz
        self.tracker.listens_hidden = True
        self._speaker = self.tracker.speaker(now)
        self.spoke(self._speaker, pcm, event.sample_rate_hz)
        # Each piece is one unit's speech, however short it is.
        if self._speaker is self.tracker.oldest and self._speaker:
            self.tracker.answered(now, listened=False)

    def _end_response(self, event: _Event) -> None:
        # The server stores only audio that was acknowledged.
        if event.response_id and self._spoken_s:
            played_ms = int(1000 * self._spoken_s)
            self.reply_to_server(
                {"type": "playback.ack", "response_id": event.response_id, "played_ms": played_ms}
            )
        self._spoken_s = 0.0
        self.finished_speaking()
        if self.tracker.listens_hidden:
            self.tracker.reply_ended()

    def _count_tokens(self, tokens: int) -> None:
        self.context_tokens = (self.context_tokens or 0) + tokens

    def _error(self, error: _Error) -> None:
        code = error.code or "unknown"
        if code.startswith("playback_"):
            return
        hint = "; send reference audio, or start the gateway with --reference-audio" * (
            code == "ref_audio_required"
        )
        ours = "worker_busy" if code in ("resource_exhausted", "input_backpressure") else "upstream_refused"
        self.failed(ours, f"the model server said {code}: {error.message[:300]}{hint}")


def _append(pcm: bytes, **more: Any) -> Message:
    # Without `is_speech` the server forces a listen on quiet audio, so the model could never speak unasked.
    audio = {"audio": pcm, "format": "pcm16", "sample_rate_hz": RATE, "is_speech": True}
    return {"type": "input_audio_buffer.append", **audio, **more}


class VllmOmniBackend(UpstreamBackend):
    link_type = VllmOmniLink

    @property
    def socket_url(self) -> str:
        # Without autostart=0 the server opens a default session, which MiniCPM-o refuses.
        query = dict(parse_qsl(self.parts.query)) | {"duplex": "1", "autostart": "0"}
        path = self.parts.path if self.parts.path.strip("/") else "/v1/realtime"
        return self.parts._replace(path=path, query=urlencode(query)).geturl()

    async def identify(self, health: httpx.Response) -> Capabilities:
        served = None
        with suppress(ValueError):  # A proxy may not pass the list on.
            served = self.choose_model(completions.models(await self.get(self.http_url("/v1/models"))))
        context = self.context_size(served.max_model_len if served else None, MINICPM_CONTEXT_TOKENS)
        is_minicpm = served is not None and "minicpm" in f"{served.id} {served.root}".lower()
        wanted = self.overrides.window
        window = min(
            MINICPM_WINDOW_TOKENS * is_minicpm if wanted is None else wanted, context - WINDOW_MARGIN_TOKENS
        )
        features: set[Feature] = {"instructions", "reference_audio", "speed", "temperature"}
        if not is_minicpm:  # It ignores the voice, and would apply the token limit to each unit.
            features |= {"voice", "max_output_tokens"}
        return Capabilities(
            name=served.id if served else "vllm-omni",
            context_tokens=window or context,
            sliding_window=bool(window),
            features=frozenset(features),
        )
