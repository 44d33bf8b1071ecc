"""The session of an OpenAI Realtime server, in the generation of names that it greets with."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx
import msgspec
from websockets.asyncio.client import ClientConnection

from duplex.contract import TOOL_MODES, Capabilities, Feature, Open, Persona, Prompt
from duplex.timeline import RATE
from duplex_codecs.resample import resample
from gateway.links.base import FINISH_TIMEOUT_S, LinkError, LinkOptions
from gateway.links.realtime.link import RESPOND, TurnLink
from gateway.links.websocket import upstream
from gateway.links.websocket.connection import link_errors, open_socket
from gateway.links.websocket.upstream import Message, UpstreamEndpoint, UpstreamLink
from gateway.protocols.server_events import ServerEvent, decode_event

SERVER_RATE = 24_000
APPEND_BYTES = 2 * 5 * SERVER_RATE
# A server that will not turn its own detection off is told to wait this long, and is given more silence.
OWN_DETECTION_MS = 2000
_PASSIVE_DETECTION = {
    "type": "server_vad",
    "create_response": False,
    "interrupt_response": False,
    "silence_duration_ms": OWN_DETECTION_MS,
}
# A hosted server is asked for its health only this often, unless a call has lost it.
HEALTHY_S = 10
RETRY_S = 0.2
_BUSY = ("session_limit_reached", "rate_limit_exceeded", "queue_full", "too_many_calls", "worker_busy")
_AUDIO_SIDES = dict.fromkeys(("turn_detection", "transcription", "input_audio_format"), "input")
_AUDIO_SIDES |= dict.fromkeys(("voice", "speed", "output_audio_format"), "output")
_BETA_NAMES = {
    "transcription": "input_audio_transcription",
    "max_output_tokens": "max_response_output_tokens",
}
_FEATURES: set[Feature] = {"instructions", "voice", "speed", "max_output_tokens", "transcription"}
_FEATURES |= {"text_input", "image_input", "tools"}


class RealtimeLink(TurnLink):
    endpoint: "RealtimeEndpoint"
    _call = Open()
    _is_beta = False
    _persona = Persona()

    async def begin(self) -> None:
        socket, greeting = await self.resources.enter_async_context(self.endpoint.greeted(FINISH_TIMEOUT_S))
        self.attach(socket)
        self._is_beta = greeting.session.is_beta
        self.finds_own_turns = greeting.session.only_repeats
        self.items.assistant_text = "text" if self._is_beta else "output_text"
        self.take_event(greeting, time.monotonic())

    async def open(self, call: Open) -> None:
        self._call, language = call, call.persona.language
        model = self.endpoint.overrides.transcription or (
            "whisper-1" if self._is_beta else "gpt-4o-mini-transcribe"
        )
        transcription = {"model": model} | ({"language": language} if language else {})
        # Some servers have another rate unless they are told the usual one.
        plain = "pcm16" if self._is_beta else {"type": "audio/pcm", "rate": SERVER_RATE}
        formats = {"input_audio_format": plain, "output_audio_format": plain}
        self._update(turn_detection=None, transcription=transcription, **formats)

    async def finish(self) -> None:
        """Closing the socket ends the session."""

    def speak(self, pcm: bytes) -> None:
        audio = resample(pcm, RATE, SERVER_RATE)
        if self.finds_own_turns:
            audio += bytes(2 * SERVER_RATE * (OWN_DETECTION_MS + 1000) // 1000)
        self.sent_ms += 1000 * len(audio) / (2 * SERVER_RATE)
        for at in range(0, len(audio), APPEND_BYTES):
            self.send_upstream({"type": "input_audio_buffer.append", "audio": audio[at : at + APPEND_BYTES]})
        if not self.finds_own_turns:
            self.send_best_effort({"type": "input_audio_buffer.commit"})

    def respond(self, prompt: Prompt) -> None:
        self._set_persona(prompt.persona)
        self.send_best_effort(*self.items.changes(prompt.history, prompt.played_ms))
        text_only = (
            {} if prompt.speaks else {"modalities" if self._is_beta else "output_modalities": ["text"]}
        )
        self.send_upstream({"type": "response.create", "event_id": RESPOND, "response": text_only})

    def take_event(self, event: ServerEvent, now: float) -> None:
        if event.type == "session.updated" and not self.opened.is_set():
            if self.finds_own_turns or event.session.detects_turns:
                self.finds_own_turns = True
                self._update(turn_detection=_PASSIVE_DETECTION)
            self._set_persona(self._call.persona)
            self.send_best_effort(*self.items.additions(self._call.history))
            self.opened.set()
        elif event.type == "error" and not self.opened.is_set():
            code = "worker_busy" if event.problem.code in _BUSY else "upstream_refused"
            self.failed(code, f"the model server said {event.problem.code}: {event.problem.message}")

    def _set_persona(self, persona: Persona) -> None:
        """Each setting goes alone, so that one which the server refuses costs only itself."""
        old, self._persona = self._persona, persona
        choice = persona.tool_choice or "auto"
        wanted = {
            "instructions": persona.instructions or "",
            "voice": persona.voice,
            "speed": persona.speed or 1.0,
            "max_output_tokens": persona.max_output_tokens or "inf",
            "tools": [{"type": "function", **msgspec.to_builtins(tool)} for tool in persona.tools or ()],
            "tool_choice": choice if choice in TOOL_MODES else {"type": "function", "name": choice},
        }
        for name, value in wanted.items():
            if value is not None and getattr(persona, name) != getattr(old, name):
                self._update(**{name: value})

    def _update(self, **settings: Any) -> None:
        session: Message = {} if self._is_beta else {"type": "realtime"}
        for name, value in settings.items():
            if self._is_beta:
                session[_BETA_NAMES.get(name, name)] = value
            elif side := _AUDIO_SIDES.get(name):
                of_side = session.setdefault("audio", {}).setdefault(side, {})
                of_side[name.removeprefix(f"{side}_audio_")] = value
            else:
                session[name] = value
        self.send_best_effort({"type": "session.update", "session": session})


class RealtimeEndpoint(UpstreamEndpoint):
    link_type = RealtimeLink
    _health: tuple[httpx.Response, float] | None = None

    def __init__(self, url: str, options: LinkOptions) -> None:
        super().__init__(url, options)
        if key := self.headers.get("Authorization"):
            self.headers["api-key"] = key.removeprefix("Bearer ")  # Azure's way.

    @property
    def socket_url(self) -> str:
        return self.url_with("/v1/realtime", **{"model": self.model} if self.model else {})

    async def health(self) -> httpx.Response:
        if not self._health or time.monotonic() > self._health[1]:
            self._health = None
            self._health = await self.get(self.http_url("/v1/models")), time.monotonic() + HEALTHY_S
        return self._health[0]

    @asynccontextmanager
    async def greeted(self, patience_s: float = 0) -> AsyncIterator[tuple[ClientConnection, ServerEvent]]:
        """The protocol has no farewell, so a busy server may only be clearing up after the last call."""
        give_up_at = time.monotonic() + patience_s
        while True:
            async with open_socket(self, self.socket_url, **upstream.PINGS) as socket:
                greeting = await self._greeting(socket)
                if greeting.type != "error" or time.monotonic() > give_up_at:
                    yield socket, greeting
                    return
            await asyncio.sleep(RETRY_S)

    async def _greeting(self, socket: ClientConnection) -> ServerEvent:
        try:
            with link_errors(self):
                async with asyncio.timeout(upstream.OPEN_TIMEOUT_S):
                    event = decode_event(await socket.recv())
            if event.type == "session.queued":  # It is another gateway, and full.
                event = ServerEvent("error", code="worker_busy", error="it has no free slot")
            if event.type not in ("session.created", "error"):
                raise ValueError
        except ValueError as error:
            cause = "it does not greet as a Realtime server does; check the URL's scheme"
            raise LinkError(self.name, cause) from error
        if event.type == "error" and event.problem.code not in _BUSY:
            raise LinkError(self.name, f"it said {event.problem.code}: {event.problem.message}")
        return event

    async def identify(self, health: httpx.Response) -> Capabilities:
        async with self.greeted() as (_, greeting):
            name = self.model or greeting.session.model or "realtime"
        return Capabilities(name=name, duplex=False, short_units=True, features=frozenset(_FEATURES))

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[UpstreamLink]:
        try:
            async with super().connect() as link:
                yield link
        except LinkError:
            self._health = None
            raise
