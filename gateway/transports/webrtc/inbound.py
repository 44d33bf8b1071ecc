"""A peer's microphone and camera, as events of its call."""

import asyncio
import time

from aiortc.rtp import RtpPacket

from duplex import events as ev
from duplex.rtp.timeline import AudioTimeline
from duplex.timeline import RATE
from duplex_codecs.opus import CLOCK_RATE, OpusDecoder, duration_s
from duplex_codecs.pictures import VideoPicture
from gateway.calls.call import Call

IDLE_CHECK_S = 0.25
MAX_WAITING = 50
# A peer cannot be slowed down as a WebSocket can, so its call ends at this multiple of real time.
MAX_SPEED = 2


class Inbound:
    """Until the call has a worker, media is read and thrown away."""

    def __init__(self, call: Call) -> None:
        self.heard_at = 0.0
        self._call = call
        self._origin = call.session.position if call.admitted else 0  # It may have moved here.
        self._timeline: AudioTimeline | None = None
        self._waiting: list[tuple[int, bytes, float]] = []
        self._waiting_s = self._heard_s = 0.0
        self._began_at = time.monotonic()
        call.intake.take_packets = self._decode

    def on_audio_packet(self, packet: RtpPacket) -> None:
        """Packets wait until the session has a use for them: decoding many at once is much the cheaper."""
        now = self.heard_at = time.monotonic()
        self._call.stats.transferred("from_client", len(packet.payload))
        if self._live_timeline(now):
            self._waiting.append((packet.timestamp, packet.payload, now))
            self._waiting_s += duration_s(packet.payload)
            if (
                self._waiting_s * RATE >= self._call.intake.missing_samples
                or len(self._waiting) >= MAX_WAITING
            ):
                self._call.hear(self._decode())

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(IDLE_CHECK_S)
            # The slicer lets go of a frame only once the audio has passed it.
            if timeline := self._live_timeline(now := time.monotonic()):
                self._call.hear(self._decode() + self._counted(timeline.idle(now)))

    def see(self, picture: VideoPicture, captured_at: float) -> None:
        if self._timeline:
            at = self._origin + round(self._timeline.seconds_at(captured_at) * RATE)
            self._call.submit_nowait(ev.Frame(picture, at, byte_count=picture.byte_count))

    def _live_timeline(self, now: float) -> AudioTimeline | None:
        if self._timeline is None and self._call.admitted:
            self._timeline = AudioTimeline(RATE, OpusDecoder(RATE), now, CLOCK_RATE)
        return self._timeline

    def _decode(self) -> bytes:
        waiting, self._waiting, self._waiting_s = self._waiting, [], 0.0
        timeline = self._timeline
        return self._counted(b"".join(timeline.add(*packet) for packet in waiting)) if timeline else b""

    def _counted(self, pcm: bytes) -> bytes:
        self._heard_s += len(pcm) / 2 / RATE
        if self._heard_s > MAX_SPEED * (time.monotonic() - self._began_at + 15):
            self._call.fail("rate_limit_exceeded", "WebRTC audio must come in real time")
        return pcm
