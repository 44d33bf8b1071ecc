"""Holds what a client sends before its call has a worker."""

import msgspec
from msgspec.structs import replace

from duplex.effects import ClientUpdate, Notice, Problem
from duplex.events import Audio, ClientEvent, Configure, Frame, Heartbeat
from duplex.timeline import RATE

MAX_AUDIO_S = 20
MAX_PICTURE_BYTES = 8 << 20
MAX_REQUESTS = 100
MAX_REQUEST_BYTES = 8 << 20
MAX_MEDIA_EVENTS = 4000


class PendingInput:
    """A short question sent at once is kept whole. The audio of a long wait is stale, and is dropped."""

    def __init__(self) -> None:
        self.held: list[tuple[ClientEvent, str | None]] = []
        self._samples = self._picture_bytes = self._requests = self._request_bytes = 0
        self._skipping = False

    def hold(self, event: ClientEvent, event_id: str | None) -> list[ClientUpdate]:
        if isinstance(event, Heartbeat):
            return []
        if isinstance(event, Audio):
            self._samples += len(event.pcm) // 2
        elif isinstance(event, Frame):
            self._picture_bytes += event.byte_count
            if self._picture_bytes > MAX_PICTURE_BYTES:
                return []
        else:
            size = len(msgspec.msgpack.encode(_without_voice(event)))
            if self._requests == MAX_REQUESTS or self._request_bytes + size > MAX_REQUEST_BYTES:
                return [Problem("not_ready", "the call is still waiting in line", event_id=event_id)]
            self._requests, self._request_bytes = self._requests + 1, self._request_bytes + size
            if _without_voice(event) is not event:  # Only the last reference voice will count.
                self.held = [(_without_voice(earlier), its_id) for earlier, its_id in self.held]
        if not (self._skipping and isinstance(event, Audio | Frame)):
            self.held.append((event, event_id))
        if self._skipping or (self._samples <= MAX_AUDIO_S * RATE and len(self.held) <= MAX_MEDIA_EVENTS):
            return []
        self._skipping = True
        self.held = [entry for entry in self.held if not isinstance(entry[0], Audio | Frame)]
        return [
            Notice("media_skipped", "Sound and pictures sent while waiting in line do not reach the model.")
        ]

    def release(self) -> list[tuple[ClientEvent, str | None]]:
        held, self.held = self.held, []
        return held

    def retimed(self, frame: Frame) -> Frame:
        """The client's timeline counts the audio that was skipped; the session's does not."""
        return (
            replace(frame, at=frame.at - self._samples) if self._skipping and frame.at is not None else frame
        )


def _without_voice(event: ClientEvent) -> ClientEvent:
    if not (isinstance(event, Configure) and "reference_audio" in event.persona):
        return event
    return replace(
        event, persona={name: value for name, value in event.persona.items() if name != "reference_audio"}
    )
