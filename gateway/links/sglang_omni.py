"""The link to SGLang-Omni's realtime server, with MiniCPM-o or Nemotron VoiceChat."""

import itertools
from typing import Annotated, Any

import httpx
import msgspec

from duplex.contract import Capabilities, Feature, Open, Output, Request, Unit
from duplex.timeline import RATE, to_ms
from duplex_codecs.pcm import to_wav
from gateway.links.base import LinkError
from gateway.links.websocket.pending_units import PendingUnits
from gateway.links.websocket.upstream import UpstreamEndpoint, UpstreamLink
from gateway.prompts.minicpm import MINICPM_INSTRUCTIONS
from gateway.prompts.personaplex import FRAME_MODEL
from gateway.prompts.record import system_prompt
from gateway.protocols.server_events import ServerEvent, decode_event

CONTEXT_TOKENS = 8192


class _Format(msgspec.Struct):
    rate: Annotated[int, msgspec.Meta(ge=1000, le=384_000)]


class _Images(msgspec.Struct):
    max_bytes: int
    max_frames_per_unit: int


class _Granted(msgspec.Struct):
    model: str
    native_unit_ms: Annotated[int, msgspec.Meta(ge=20, le=1000)]
    input_audio_format: _Format
    output_audio_format: _Format
    input_image_format: _Images | None = None
    sampling_parameters: list[str] = []
    supports_reference_audio: bool = False


class SglangLink(UpstreamLink):
    """The server has no interrupt. A reply keeps the epoch in which it began, so its rest is dropped."""

    endpoint: "SglangEndpoint"

    def __init__(self, endpoint: UpstreamEndpoint) -> None:
        super().__init__(endpoint)
        self._events, self._appends = itertools.count(), itertools.count()
        self._pending = PendingUnits()
        self._position = self._epoch = 0

    async def open(self, call: Open) -> None:
        persona, features = call.persona, self.capabilities.features
        sampling = (persona.sampling or {}) | (
            {} if persona.temperature is None else {"temperature": persona.temperature}
        )
        own: dict[str, Any] = {"sampling": sampling} if sampling else {}
        if "reference_audio" in features and (
            voice := persona.reference_audio or self.endpoint.options.reference_audio
        ):
            own["reference_audio"] = {"media_type": "audio/wav", "data": to_wav(voice, RATE)}
        told = (
            {"instructions": system_prompt(call, MINICPM_INSTRUCTIONS)} if "instructions" in features else {}
        )
        self._send("session.update", session={**told, "output_modalities": ["audio", "text"], "sglang": own})

    async def request(self, request: Request, now: float) -> None:
        if not isinstance(request, Unit):
            return
        limits = self.endpoint.granted.input_image_format
        for image in request.images:  # They must come before their unit's audio.
            if limits and len(image) <= limits.max_bytes:
                self._send("sglang.input_image.append", image=image, sglang={"t_ms": to_ms(self._position)})
            else:
                self.answer(Output(request.epoch, warning="An image was too large for the model server."))
        self._send("input_audio_buffer.append", audio=request.pcm, sglang={"seq": next(self._appends)})
        self._position += len(request.pcm) // 2
        self._pending.add(request, self._position / RATE, now)

    def on_message(self, message: str | bytes, now: float) -> None:
        event = decode_event(message)
        index, rate = self._pending.oldest_index, self.endpoint.granted.output_audio_format.rate
        match event.type:
            case "response.created" if self._pending.units:
                self._epoch = self._pending.units[0].epoch
            case "response.output_audio.delta":
                self.answer(Output(self._epoch, event.pcm, rate, unit=index))
            case "response.output_audio_transcript.delta":
                self.answer(Output(self._epoch, text=event.delta, unit=index))
            case "response.done":
                self.answer(Output(self._epoch, end_of_turn=True))
            case "sglang.unit.done":
                count = int((event.unit_id or "").removeprefix("unit_")) + 1
                self.answer(*self._pending.done_up_to(count * self.capabilities.step_ms / 1000, now))
            case "session.updated":
                self.opened.set()
            case "error":
                self._error(event)
            case "session.closed":
                raise LinkError(self.endpoint.name, f"it ended the session ({(event.reason or '')[:100]})")

    def _send(self, kind: str, **fields: Any) -> None:
        self.send_upstream({"type": kind, "event_id": str(next(self._events)), **fields})

    def _error(self, event: ServerEvent) -> None:
        if event.problem.code == "context_exhausted":  # Our estimate was too low. A new session goes on.
            raise LinkError(self.endpoint.name, "its context is full")
        self.failed(
            "upstream_refused", f"the model server said {event.problem.code}: {event.problem.message}"
        )


class SglangEndpoint(UpstreamEndpoint):
    link_type = SglangLink
    granted: _Granted

    @property
    def socket_url(self) -> str:
        return self.url_with("/v1/realtime")

    async def identify(self, health: httpx.Response) -> Capabilities:
        try:
            answer = await self.get(self.http_url("/v1/realtime/capabilities"))
            self.granted = granted = msgspec.json.decode(answer.content, type=_Granted)
        except ValueError as error:
            raise LinkError(
                self.name, "it lists no realtime capabilities, as SGLang-Omni does with a duplex model"
            ) from error
        if granted.input_audio_format.rate != RATE:
            raise LinkError(
                self.name, f"its model hears {granted.input_audio_format.rate} Hz, and not {RATE}"
            )
        # Of its models, those with short units send audio all the time, and refuse instructions.
        has_frames, images = granted.native_unit_ms < 1000, granted.input_image_format
        offered: dict[Feature, object] = {
            "instructions": not has_frames,
            "reference_audio": granted.supports_reference_audio,
            "temperature": "temperature" in granted.sampling_parameters,
            "sampling": granted.sampling_parameters,
        }
        return msgspec.structs.replace(
            FRAME_MODEL if has_frames else Capabilities(),
            name=granted.model,
            step_ms=granted.native_unit_ms,
            pictures=images is not None,
            composites=images is not None and images.max_frames_per_unit > 1,
            context_tokens=self.context_size(None, CONTEXT_TOKENS),
            features=frozenset(feature for feature, is_offered in offered.items() if is_offered),
            sampling_keys=frozenset(granted.sampling_parameters),
        )
