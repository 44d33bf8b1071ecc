"""The link to a MiniCPM-o demo backend."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import quote

import httpx
import msgspec

from duplex.contract import Capabilities, Open, Unit
from duplex_codecs import pcm
from gateway.links.base import FINISH_TIMEOUT_S, LinkError
from gateway.links.upstream import Message, UpstreamBackend, UpstreamLink
from gateway.models.persona import MINICPM_CONTEXT_TOKENS, SAMPLING_KEYS, sampling_config, system_prompt


class _Metrics(msgspec.Struct):
    kv_cache_length: int | None = None


class _Event(msgspec.Struct):
    type: str
    kind: str = ""
    text: str = ""
    audio: bytes = b""
    metrics: _Metrics | None = None
    session_id: str | None = None
    reason: str | None = None
    error: dict[str, object] | str | None = None


_decode = msgspec.json.Decoder(_Event).decode


class MiniCpmLink(UpstreamLink):
    capabilities = Capabilities(
        name="minicpm-o",
        context_tokens=MINICPM_CONTEXT_TOKENS,
        features=frozenset({"instructions", "reference_audio", "temperature", "sampling"}),
        sampling_keys=SAMPLING_KEYS,
    )
    session_id: str | None = None

    def opening(self, call: Open) -> Message:
        reference = call.persona.reference_audio or self.backend.options.reference_audio
        samples = reference and pcm.encode(reference, "float32")
        payload = {
            "mode": "full_duplex",
            "system_prompt": system_prompt(call),
            "config": sampling_config(call.persona),
            "voice": samples and {"ref_audio_base64": samples, "tts_ref_audio_base64": samples},
        }
        return {"type": "session.init", "payload": {name: value for name, value in payload.items() if value}}

    def append(self, unit: Unit) -> Message:
        given = {
            "audio": pcm.encode(unit.pcm, "float32"),
            "video_frames": unit.images,
            "force_listen": unit.force_listen,
        }
        return {"type": "input.append", "input": {name: value for name, value in given.items() if value}}

    def take(self, text: str | bytes) -> None:
        event = _decode(text)
        self.context_tokens = (event.metrics and event.metrics.kv_cache_length) or self.context_tokens
        match event.type, event.kind:
            case "response.output.delta", "listen":
                self.listened()
            case "response.output.delta", "audio":
                self.spoke(pcm.decode(event.audio, "float32"))
            case "response.output.delta", "text":
                self.spoke(text=event.text)
            case "session.created", _:
                self.session_id = event.session_id
                self.created()
            case "error", _:  # Only the demo's public endpoint has these.
                busy = isinstance(event.error, dict) and event.error.get("code") in (
                    "queue_full",
                    "worker_busy",
                )
                self.failed(
                    "worker_busy" if busy else "upstream_refused", f"the model server said: {event.error}"
                )
            case "session.closed", _ if self.session_id is None:
                self.failed("upstream_refused", f"the model server refused the session: {event.reason}")
            case "session.closed", _:
                raise LinkError(self.backend.name, f"it ended the session ({(event.reason or '')[:100]})")


class MiniCpmBackend(UpstreamBackend):
    link_type = MiniCpmLink

    @property
    def socket_url(self) -> str:
        return self.parts._replace(
            path=self.parts.path if self.parts.path.strip("/") else "/backend"
        ).geturl()

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[UpstreamLink]:
        link = None
        try:
            async with super().connect() as link:
                yield link
        finally:
            # The backend answers this only once its one slot is really free.
            if isinstance(link, MiniCpmLink) and link.session_id and self.socket_url.endswith("/backend"):
                url = self.http_url(f"/sessions/{quote(link.session_id, safe='')}/close")
                with suppress(httpx.HTTPError):
                    await self.options.http.post(url, headers=self.headers, timeout=FINISH_TIMEOUT_S)
