"""The link to a MiniCPM-o demo backend, or to a server that speaks its protocol, such as llama.cpp-omni."""

import asyncio
import logging
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import httpx
import msgspec

from duplex.contract import Capabilities, Open, Unit
from duplex.errors import CallError
from duplex_codecs import pcm
from gateway.links.base import FINISH_TIMEOUT_S, LinkError
from gateway.links.websocket.unit_link import TrackedLink
from gateway.links.websocket.unit_tracker import SentUnit
from gateway.links.websocket.upstream import Message, UpstreamEndpoint
from gateway.prompts.minicpm import (
    MINICPM_CONTEXT_TOKENS,
    MINICPM_FEATURES,
    MINICPM_INSTRUCTIONS,
    SAMPLING_DEFAULTS,
    SAMPLING_KEYS,
    sampling_config,
)
from gateway.prompts.record import system_prompt

log = logging.getLogger(__name__)

# The backend frees its slot some time after a session's socket has gone.
SLOT_WAIT_S = 5.0
SLOT_POLL_S = 0.1


class _Health(msgspec.Struct):
    status: Any = None
    endpoint: Any = None
    active_session_id: Any = None


class _Metrics(msgspec.Struct):
    kv_cache_length: int | None = None
    wall_clock_ms: float | None = None


class _Diagnostic(msgspec.Struct):
    message: str = ""


class _Event(msgspec.Struct):
    type: str
    kind: str = ""
    text: str = ""
    audio: bytes | None = None
    input_id: str | None = None
    metrics: _Metrics | None = None
    session_id: str | None = None
    reason: str | None = None
    diagnostic: _Diagnostic | str | None = None
    error: dict[str, object] | str | None = None


_decode = msgspec.json.Decoder(_Event).decode


def _health(response: httpx.Response) -> _Health:
    with suppress(ValueError):
        return msgspec.json.decode(response.content, type=_Health)
    return _Health()


class MiniCpmLink(TrackedLink):
    """The demo names the unit of each event. Other servers' events are counted."""

    _session_id: str | None = None
    # llama.cpp-omni ends each spoken unit with `response.done`. Its audio comes later, from another thread.
    _audio_trails = False
    _speaker: SentUnit | None = None

    @property
    def _is_backend(self) -> bool:
        """The other kind is a public endpoint, which has a queue and takes `session.close`."""
        return self.endpoint.socket_url.partition("?")[0].endswith("/backend")

    async def open(self, call: Open) -> None:
        reference = call.persona.reference_audio or self.endpoint.options.reference_audio
        samples = reference and pcm.encode(reference, "float32")
        payload = {
            "mode": "full_duplex",
            "system_prompt": system_prompt(call, MINICPM_INSTRUCTIONS),
            # The backend keeps its config between sessions, so a key left out could be the last caller's.
            "config": SAMPLING_DEFAULTS | sampling_config(call.persona),
            "voice": samples and {"ref_audio_base64": samples, "tts_ref_audio_base64": samples},
        }
        if self._is_backend:
            await self._until_free()
        self.send_upstream(
            {"type": "session.init", "payload": {name: value for name, value in payload.items() if value}}
        )

    def appends(self, unit: Unit) -> list[Message]:
        given = {
            "input_id": str(unit.index),
            "audio": pcm.encode(unit.pcm, "float32"),
            "video_frames": unit.images,
            "force_listen": unit.force_listen,
        }
        return [{"type": "input.append", "input": {name: value for name, value in given.items() if value}}]

    def take_event(self, text: str | bytes, now: float) -> None:
        event = _decode(text)
        if event.metrics and event.metrics.kv_cache_length:
            self.context_tokens = event.metrics.kv_cache_length
        match event.type:
            case "response.output.delta":
                self._output(event, now)
            case "response.done":
                self._audio_trails = True
                self._answered(self.tracker.oldest, event, now)
            case "session.created":
                self._session_id = event.session_id
                self.opened.set()
            case "session.closed":
                self._closed(event)
            case "error":  # Only the demo's public endpoint has these.
                code = event.error.get("code") if isinstance(event.error, dict) else None
                ours = "worker_busy" if code in ("queue_full", "worker_busy") else "upstream_refused"
                self.failed(ours, f"the model server said: {event.error}")

    async def finish(self) -> None:
        if not self._is_backend:
            await super().finish()
        elif self._session_id:
            # On the socket, a close is a fatal error. This request returns once the slot is really free.
            url = self.endpoint.http_url(f"/sessions/{quote(self._session_id, safe='')}/close")
            with suppress(httpx.HTTPError):
                await self.endpoint.http.post(url, headers=self.endpoint.headers, timeout=FINISH_TIMEOUT_S)

    async def _until_free(self) -> None:
        """A busy backend that refuses a session also stops the model under the session that it has."""
        try:
            async with asyncio.timeout(SLOT_WAIT_S):
                while _health(await self.endpoint.health()).active_session_id:
                    await asyncio.sleep(SLOT_POLL_S)
        except TimeoutError:
            raise CallError(
                "worker_busy", "the model server has another session, and takes only one"
            ) from None

    def _output(self, event: _Event, now: float) -> None:
        if event.input_id is not None:
            unit = self.tracker.named(int(event.input_id))
        elif event.kind == "listen":
            unit = self.tracker.oldest
        else:
            trails = event.kind == "audio" and self._audio_trails
            unit = self._speaker = self._speaker if trails else self.tracker.speaker(now)
        if event.kind == "listen":
            self.finished_speaking()
        else:
            self.spoke(unit, pcm.decode(event.audio or b"", "float32"), text=event.text)
        ends_unit = event.kind == "listen" or (event.kind == "audio" and not self._audio_trails)
        if ends_unit or event.input_id is not None:
            # Text is all that the demo sends for some units. For others, audio follows at once.
            self._answered(unit, event, now, settled=ends_unit)

    def _answered(self, unit: SentUnit | None, event: _Event, now: float, settled: bool = True) -> None:
        if unit is self.tracker.oldest:
            ms = event.metrics and event.metrics.wall_clock_ms
            self.tracker.answered(now, event.kind == "listen", ms / 1000 if ms else None)
        if settled:
            self.settle()

    def _closed(self, event: _Event) -> None:
        detail = event.diagnostic.message if isinstance(event.diagnostic, _Diagnostic) else event.diagnostic
        cause = f"{event.reason}: {detail}" if detail else str(event.reason)
        # The detail is an exception's text, which may hold anything, so only the log gets it.
        log.warning("worker %s ended a session: %r", self.endpoint.name, cause[:300])
        reason = str(event.reason)[:100]
        if self._session_id:
            self._session_id = None
            raise LinkError(self.endpoint.name, f"it ended the session ({reason})")
        if "active session" in cause:
            self.failed("worker_busy", "the model server has another session, and takes only one")
        else:
            self.failed("upstream_refused", f"the model server refused the session ({reason}); see the log")


class MiniCpmEndpoint(UpstreamEndpoint):
    link_type = MiniCpmLink

    @property
    def socket_url(self) -> str:
        return self.url_with("/backend")

    async def identify(self, health: httpx.Response) -> Capabilities:
        if _health(health).status == "loading":
            raise LinkError(self.name, "its model is still loading")
        return Capabilities(
            name="minicpm-o",
            context_tokens=self.context_size(None, MINICPM_CONTEXT_TOKENS),
            features=MINICPM_FEATURES,
            sampling_keys=SAMPLING_KEYS,
        )
