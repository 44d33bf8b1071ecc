"""What a call has received and its session does not have yet.

Audio is gathered until the session has a use for it, because one large conversion is much cheaper than many
small ones. The call drains it before any other event, from whichever socket that comes.
"""

from collections.abc import Callable, Iterator

import msgspec
from msgspec.structs import replace

from duplex.config import Origin
from duplex.effects import ClientUpdate, Notice, Problem
from duplex.errors import CallError
from duplex.events import Audio, ClientEvent, Configure, Frame, Heartbeat
from duplex.timeline import RATE
from duplex_codecs import MediaError
from duplex_codecs.pcm import SAMPLE_BYTES, AudioFormat
from duplex_codecs.stream import AudioDecoder
from gateway.protocols.inline import AudioChunk

SMALLEST_ABSORBED_BYTES = 160
# What is held for a caller in the queue.
MAX_AUDIO_S = 20
MAX_FRAME_BYTES = 8 << 20
MAX_REQUESTS = 256
MAX_REQUEST_BYTES = 8 << 20
MAX_MEDIA_EVENTS = 4000


class Intake:
    def __init__(self) -> None:
        self.missing_samples = 0  # The session has no use for less than this.
        # A transport that gathers packets of its own gives them up as PCM16 through this.
        self.take_packets: Callable[[], bytes] = bytes
        self._decoder = AudioDecoder(AudioFormat("pcm16", RATE), RATE)

    def absorb(self, audio: AudioChunk) -> bool:
        """Gather `audio` if the session needs no audio yet. Tiny pieces are left to the rate limiter."""
        is_plain = len(audio.data) >= SMALLEST_ABSORBED_BYTES and audio.format == self._decoder.source
        return is_plain and self._decoder.hold(audio.data, self.missing_samples)

    def feed(self, audio: AudioChunk) -> Iterator[bytes]:
        """A second at a time, so that a long append neither blocks other calls nor escapes being slowed."""
        if audio.format != self._decoder.source:
            earlier, self._decoder = self._decoder, AudioDecoder(audio.format, RATE)
            yield earlier.flush()
        second = audio.format.rate * SAMPLE_BYTES[audio.format.encoding]
        for at in range(0, len(audio.data), second):
            try:
                yield self._decoder.feed(audio.data[at : at + second], self.missing_samples)
            except MediaError as error:
                raise CallError("invalid_audio", str(error), "audio") from error

    def drain(self) -> bytes:
        return self.take_packets() + self._decoder.flush()


class PendingInput(msgspec.Struct):
    """What comes before the call has a worker.

    A short question sent at once is kept whole. The audio of a long wait is stale, and is dropped.
    """

    held: list[tuple[ClientEvent, str | None, Origin]] = []
    _samples: int = 0
    _frame_bytes: int = 0
    _requests: int = 0
    _request_bytes: int = 0
    _skipping: bool = False

    def hold(self, event: ClientEvent, event_id: str | None, origin: Origin) -> list[ClientUpdate]:
        if isinstance(event, Heartbeat):
            return []
        if isinstance(event, Audio):
            self._samples += len(event.pcm) // 2
        elif isinstance(event, Frame):
            self._frame_bytes += event.byte_count
            if self._frame_bytes > MAX_FRAME_BYTES:
                return []
        else:
            size = len(msgspec.msgpack.encode(_without_voice(event)))
            if self._requests == MAX_REQUESTS or self._request_bytes + size > MAX_REQUEST_BYTES:
                return [Problem("not_ready", "the call is still waiting in the queue", event_id=event_id)]
            self._requests, self._request_bytes = self._requests + 1, self._request_bytes + size
            if _without_voice(event) is not event:  # Only the last reference voice will count.
                self.held = [(_without_voice(earlier), its_id, by) for earlier, its_id, by in self.held]
        if not (self._skipping and isinstance(event, Audio | Frame)):
            self.held.append((event, event_id, origin))
        if self._skipping or (self._samples <= MAX_AUDIO_S * RATE and len(self.held) <= MAX_MEDIA_EVENTS):
            return []
        self._skipping = True
        self.held = [entry for entry in self.held if not isinstance(entry[0], Audio | Frame)]
        return [
            Notice(
                "media_skipped",
                "Audio and images sent while waiting in the queue do not reach the model.",
            )
        ]

    def release(self) -> list[tuple[ClientEvent, str | None, Origin]]:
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
