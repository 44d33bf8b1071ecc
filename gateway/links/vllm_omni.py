"""The link to a vLLM-Omni duplex server."""

from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

import msgspec
import pybase64

from duplex.contract import Capabilities, Open, Unit
from duplex.timeline import RATE
from duplex_codecs.pcm import to_wav
from gateway.links.base import LinkError
from gateway.links.upstream import Message, UpstreamBackend, UpstreamLink
from gateway.models.completions import data_url
from gateway.models.persona import MINICPM_CONTEXT_TOKENS, MINICPM_INSTRUCTIONS, plain_word, system_prompt


class _Error(msgspec.Struct):
    code: str | None = None
    message: str = ""


class _Event(msgspec.Struct):
    type: str
    delta: str = ""
    sample_rate_hz: Annotated[int, msgspec.Meta(ge=1000, le=384_000)] = 24_000
    response_id: str | None = None
    server_event_seq: int | None = None
    session: dict[str, Any] = {}
    error: _Error | str | None = None
    code: str | None = None
    reason: str | None = None


_decode = msgspec.json.Decoder(_Event).decode


class VllmOmniLink(UpstreamLink):
    capabilities = Capabilities(
        name="vllm-omni",
        context_tokens=MINICPM_CONTEXT_TOKENS,
        features=frozenset(
            {"instructions", "voice", "reference_audio", "speed", "temperature", "max_output_tokens"}
        ),
    )
    _spoken_s = 0.0

    def opening(self, call: Open) -> Message:
        persona = call.persona
        reference = persona.reference_audio or self.backend.options.reference_audio
        optional = {
            "model": self.backend.model or None,
            "instructions": system_prompt(call, MINICPM_INSTRUCTIONS),
            "ref_audio": reference and data_url("audio/wav", to_wav(reference, RATE)),
            "voice": persona.voice and plain_word(persona.voice, "the voice"),
            "speed": persona.speed,
            "temperature": persona.temperature,
            "max_output_tokens": persona.max_output_tokens,
        }
        session = {
            "modalities": ["audio", "text"],
            "input_audio_format": "pcm16",
            "output_audio_format": "pcm16",
            "sample_rate_hz": RATE,
            "turn_detection": None,
            "extra_body": {"auto_response": True},
        }
        return {
            "type": "session.update",
            "session": session | {k: v for k, v in optional.items() if v is not None},
        }

    def append(self, unit: Unit) -> Message:
        # One group per unit: the server queues any more, and its video would lag without bound.
        message = {
            "type": "input_audio_buffer.append",
            "audio": unit.pcm,
            "format": "pcm16",
            "sample_rate_hz": RATE,
        }
        return (
            message
            | ({"video_frames": unit.images} if unit.images else {})
            | ({"force_listen": True} if unit.force_listen else {})
        )

    def take(self, text: str | bytes) -> None:
        event = _decode(text)
        match event.type:
            case "response.output_audio.delta":
                pcm = pybase64.b64decode(event.delta, validate=True)
                if len(pcm) % 2:
                    raise ValueError("its audio ends in the middle of a sample")
                self._spoken_s += len(pcm) / 2 / event.sample_rate_hz
                self.spoke(pcm, event.sample_rate_hz)
            case "response.output_audio_transcript.delta" | "response.output_text.delta":
                self.spoke(text=event.delta)
            case "response.listen":
                self._end_response(event)
                self.listened()
            case "response.done":
                self._end_response(event)
                self.finished_speaking()
            case "session.created":
                self.created()
            case "error":
                self._error(
                    event.error if isinstance(event.error, _Error) else _Error(event.code, event.error or "")
                )
            case "session.closed" | "session.expired":
                raise LinkError(self.backend.name, f"it ended the session ({(event.reason or '')[:100]})")
        if event.server_event_seq and event.type in ("response.listen", "response.output_audio.delta"):
            self.reply_to_server({"type": "session.event_ack", "server_event_seq": event.server_event_seq})

    def _end_response(self, event: _Event) -> None:
        # The server stores only audio that was acknowledged.
        if event.response_id and self._spoken_s:
            played_ms = int(1000 * self._spoken_s)
            self.reply_to_server(
                {"type": "playback.ack", "response_id": event.response_id, "played_ms": played_ms}
            )
        self._spoken_s = 0.0

    def _error(self, error: _Error) -> None:
        code = error.code or "unknown"
        if code.startswith("playback_"):
            return
        hint = "; send reference audio, or start the gateway with --reference-audio" * (
            code == "ref_audio_required"
        )
        ours = "worker_busy" if code in ("resource_exhausted", "input_backpressure") else "upstream_refused"
        self.failed(ours, f"the model server said {code}: {error.message[:300]}{hint}")


class VllmOmniBackend(UpstreamBackend):
    link_type = VllmOmniLink

    @property
    def socket_url(self) -> str:
        # Without autostart=0 the server opens a default session, which MiniCPM-o refuses.
        query = dict(parse_qsl(self.parts.query)) | {"duplex": "1", "autostart": "0"}
        path = self.parts.path if self.parts.path.strip("/") else "/v1/realtime"
        return self.parts._replace(path=path, query=urlencode(query)).geturl()
