"""The OpenAI Live dialect: a client's messages as session events."""

import secrets
from typing import Any, ClassVar

import msgspec

from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Turn
from duplex.errors import CallError
from duplex_codecs.stream import AudioEncoder
from gateway.dialects.base import Decoded, Message
from gateway.dialects.live import session as sessions
from gateway.dialects.live import wire
from gateway.dialects.live.server_events import EventWriter
from gateway.dialects.openai import client_events
from gateway.dialects.openai.session import preset
from gateway.protocols.inline import AudioChunk
from gateway.protocols.openai import FrameAppend, SessionClose

# It stays in the history, so it must not read as a standing rule.
COMMENTARY = "Say this to the user once, in your own words: {}"


class Live(EventWriter):
    decoder: ClassVar = msgspec.json.Decoder(wire.Event)
    offers_in_json: ClassVar = True
    client_speaks_first: bool = True
    _awaits_start: bool = True

    def opening(self, session: dict[str, Any] | None) -> Decoded:
        return preset(self, session)

    def inspect_first(self, text: str | bytes) -> None:
        """A bad start is refused before it takes a place in the queue."""
        for event, _ in self.decode(text):
            if isinstance(event, fx.Problem):
                raise CallError(event.code, event.message, event.param)
        self._awaits_start = True

    def unwrap_offer(self, body: bytes) -> tuple[str, bytes]:
        try:
            offer = msgspec.json.decode(body, type=wire.Offer)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise CallError("invalid_value", f"send JSON with a session and a transport: {error}") from error
        unknown = {"wake_policy": offer.transport.wake_policy} if offer.transport.wake_policy else {}
        self.inspect_first(first := msgspec.json.encode(wire.Start(offer.session | unknown)))
        return offer.transport.sdp, first

    def wrap_answer(self, sdp: str) -> Message:
        return {"session": {"id": self.call_id}, "transport": {"type": "webrtc", "sdp": sdp}}

    def plain_audio(self, event: Any) -> bytes | None:
        return event.audio if isinstance(event, wire.Append) else None

    def events(self, event: Any) -> Decoded:
        if self._awaits_start != isinstance(event, wire.Start):
            raise CallError("invalid_event", "session.start must be the first event, and is sent only once")
        match event:
            case wire.Append():
                yield AudioChunk(event.audio, self.input_format)
            case wire.Start():
                given, opening = sessions.start(event.session)
                self.input_format = sessions.audio_format(given)
                self.encoder = AudioEncoder(self.input_format)
                self.model, self._awaits_start = self.model or given.model, False
                self.is_extended = given.gateway is not None
                yield from opening
            case wire.Update():
                yield from sessions.update(event.session, self.delegates)
            case FrameAppend():
                yield from client_events.translate(self, event)
            case wire.Mute() | wire.Unmute():
                yield ev.Mute(isinstance(event, wire.Mute))
            case wire.Commentary():
                yield ev.AddItem(
                    _note("commentary", COMMENTARY.format(event.content)), then="speak", say=event.content
                )
            case wire.Thinking():
                yield ev.AddItem(_note("thinking", event.content))
            case wire.Instructions():
                yield ev.AddItem(_note("instructions", event.content), then="greet")
            case wire.ItemCreate():
                yield from client_events.create_item(event.item, self)
            case wire.ResponseCreate():
                yield ev.Respond(metadata={"delegation_id": self.delegation_id}, waits=True)
            case SessionClose():
                # A load test waits for the answers to all that it sent.
                if not (event.after_playback or self.is_extended):
                    yield ev.Interrupt("barge_in")
                yield ev.Close(after_playback=event.after_playback)


class Sideband(Live):
    side_channel_hears: ClassVar = True
    is_sideband: bool = True
    _awaits_start: bool = False


def _note(kind: str, text: str) -> Turn:
    """The id tells which kind of append is to be acknowledged."""
    return Turn(f"{kind}_{secrets.token_hex(8)}", "system", text, once=kind == "commentary")
