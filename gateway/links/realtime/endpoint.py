"""The session of an OpenAI Realtime server, in the generation of names that it greets with."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import dropwhile
from typing import Any

import httpx
import msgspec
from websockets.asyncio.client import ClientConnection

from duplex.contract import TOOL_MODES, Capabilities, Feature, Open, Persona, Prompt, Turn
from duplex.timeline import RATE
from duplex_codecs.resample import resample
from gateway.links.base import FINISH_TIMEOUT_S, LinkError, LinkOptions
from gateway.links.realtime.link import RESPOND, TurnLink
from gateway.links.realtime.probe import Abilities, probe
from gateway.links.websocket import upstream
from gateway.links.websocket.connection import link_errors, open_socket
from gateway.links.websocket.upstream import Message, UpstreamEndpoint, UpstreamLink
from gateway.prompts.record import system_prompt
from gateway.protocols.server_events import USUAL_RATE, ServerEvent, ServerSession, decode_event

TRANSCRIPTION_MODEL = "gpt-transcribe"
# A server that detects turns may look only at the end of each append.
APPEND_S, DETECTED_APPEND_S = 5, 0.25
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
    _greeting = ServerSession()
    _persona = Persona()
    _input_rate = USUAL_RATE

    async def begin(self) -> None:
        socket, greeting = await self.resources.enter_async_context(self.endpoint.greeted(FINISH_TIMEOUT_S))
        self.attach(socket)
        self._greeting = session = greeting.session
        self._input_rate, self.output_rate = (
            session.pcm_rate(side) or USUAL_RATE for side in ("input", "output")
        )
        self.finds_own_turns = session.only_repeats
        self.items.assistant_text = "text" if session.is_beta else "output_text"
        self.items.takes_history = self.endpoint.abilities.history
        self.take_event(greeting, time.monotonic())

    async def open(self, call: Open) -> None:
        """The second update is answered even if the first is refused, and shows whether it was."""
        self._call = call
        self._update(turn_detection=None)
        self._update()

    async def finish(self) -> None:
        """Closing the socket ends the session."""

    def speak(self, pcm: bytes) -> None:
        rate = self._input_rate
        audio, size = (
            resample(pcm, RATE, rate),
            2 * int(rate * (DETECTED_APPEND_S if self.finds_own_turns else APPEND_S)),
        )
        if self.finds_own_turns:
            audio += bytes(2 * (rate * (OWN_DETECTION_MS + 1000) // 1000))
        self.sent_ms += 1000 * len(audio) / (2 * rate)
        for at in range(0, len(audio), size):
            self.send_upstream({"type": "input_audio_buffer.append", "audio": audio[at : at + size]})
        if not self.finds_own_turns:
            self.send_best_effort({"type": "input_audio_buffer.commit"})

    def respond(self, prompt: Prompt) -> None:
        is_beta = self._greeting.is_beta
        asked: Message = {} if prompt.speaks else {"modalities" if is_beta else "output_modalities": ["text"]}
        if prompt.in_conversation:
            self._set_persona(prompt.persona)
            self.send_best_effort(*self.items.changes(prompt.history, prompt.played_ms))
        else:
            own = {
                name: value for name, value in _settings(prompt.persona).items() if name not in _AUDIO_SIDES
            }
            asked |= {_BETA_NAMES.get(name, name) if is_beta else name: value for name, value in own.items()}
            asked |= {"conversation": "none", "input": self.items.as_input(prompt.history)}
        self.send_upstream({"type": "response.create", "event_id": RESPOND, "response": asked})

    def take_event(self, event: ServerEvent, now: float) -> None:
        if self.opened.is_set():
            return
        if event.type == "session.updated":
            self._set_up(event.session)
            self.opened.set()
        elif event.type == "error" and event.problem.code in _BUSY:
            self.failed("worker_busy", f"the model server said {event.problem.code}: {event.problem.message}")

    def _set_up(self, session: ServerSession) -> None:
        call, greeting = self._call, self._greeting
        if self.finds_own_turns or session.detects_turns:
            self.finds_own_turns = True
            self._update(turn_detection=_PASSIVE_DETECTION)
        if unstated := [side for side in ("input", "output") if not greeting.pcm_rate(side)]:
            plain = "pcm16" if greeting.is_beta else {"type": "audio/pcm", "rate": USUAL_RATE}
            self._update(**{f"{side}_audio_format": plain for side in unstated})
        if self.endpoint.abilities.transcription:
            self._update(transcription=self.endpoint.transcription(greeting, call.persona.language))
        self._set_persona(call.persona)
        if self.items.takes_history:
            self.send_best_effort(*self.items.additions(call.history))
        elif earlier := tuple(dropwhile(_is_typed, reversed(call.history)))[
            ::-1
        ]:  # The rest is yet to be answered.
            self._update(instructions=system_prompt(Open(call.persona, earlier), ""))
            self.items.ids |= {turn.id: turn.id for turn in earlier if turn.text}

    def _set_persona(self, persona: Persona) -> None:
        """Each setting goes alone, so that one which the server refuses costs only itself."""
        old, self._persona = self._persona, persona
        for name, value in _settings(persona).items():
            if value is not None and getattr(persona, name) != getattr(old, name):
                self._update(**{name: value})

    def _update(self, **settings: Any) -> None:
        self.send_best_effort(_session_update(self._greeting.is_beta, **settings))


def _is_typed(turn: Turn) -> bool:
    return turn.role == "user" and not turn.spoken


def _settings(persona: Persona) -> Message:
    choice = persona.tool_choice or "auto"
    return {
        "instructions": persona.instructions or "",
        "voice": persona.voice,
        "speed": persona.speed or 1.0,
        "max_output_tokens": persona.max_output_tokens or "inf",
        "tools": [{"type": "function", **msgspec.to_builtins(tool)} for tool in persona.tools or ()],
        "tool_choice": choice if choice in TOOL_MODES else {"type": "function", "name": choice},
    }


def _session_update(is_beta: bool, **settings: Any) -> Message:
    session: Message = {} if is_beta else {"type": "realtime"}
    for name, value in settings.items():
        if is_beta:
            session[_BETA_NAMES.get(name, name)] = value
        elif side := _AUDIO_SIDES.get(name):
            session.setdefault("audio", {}).setdefault(side, {})[name.removeprefix(f"{side}_audio_")] = value
        else:
            session[name] = value
    return {"type": "session.update", "session": session}


class RealtimeEndpoint(UpstreamEndpoint):
    link_type = RealtimeLink
    abilities = Abilities()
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
            # A key may hold calls and yet not list models, so the socket decides whether it is good.
            self._health = (
                await self.get(self.http_url("/v1/models"), refusals=()),
                time.monotonic() + HEALTHY_S,
            )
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
        async with self.greeted() as (socket, greeting):
            session = greeting.session
            if greeting.type != "error":  # A server that is full keeps what was found before.
                transcribe = _session_update(session.is_beta, transcription=self.transcription(session, None))
                with link_errors(self):
                    self.abilities = await probe(
                        socket, session, _session_update(session.is_beta), transcribe
                    )
        lacks = {"image_input"} if not self.abilities.images else set()
        lacks |= {"transcription"} if not self.abilities.transcription else set()
        return Capabilities(
            name=self.model or session.model or "realtime",
            duplex=False,
            short_units=True,
            pictures=self.abilities.images,
            composites=self.abilities.images,
            features=frozenset(feature for feature in _FEATURES if feature not in lacks),
        )

    def transcription(self, greeting: ServerSession, language: str | None) -> Message:
        """A server that names its own model keeps it. Only the default one takes a list of languages."""
        if model := self.overrides.transcription or (greeting.transcription or {}).get("model"):
            return {"model": model} | ({"language": language} if language else {})
        return {"model": TRANSCRIPTION_MODEL} | ({"languages": [language]} if language else {})

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[UpstreamLink]:
        try:
            async with super().connect() as link:
                yield link
        except LinkError:
            self._health = None
            raise
