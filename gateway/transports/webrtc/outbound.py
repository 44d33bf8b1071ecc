"""The model's speech, played out to a peer in real time."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.rtp.pacer import Pacer, Packet
from duplex_codecs.opus import OpusEncoder
from duplex_codecs.pcm import AudioFormat, from_floats, to_floats
from duplex_codecs.stream import AudioEncoder
from gateway.calls.call import Call
from gateway.dialects.base import Playout
from gateway.rtc.tracks import PacketTrack

RATE = 24_000
# Twice the usual length halves the work per packet, and delays an interrupt by 10 ms on average.
PACKET_MS = 40
PACKET_S = PACKET_MS / 1000
PACKET_SAMPLES = RATE * PACKET_MS // 1000
# Silence follows speech for this long, to push its tail through the peer's jitter buffer.
TRAILING_S = 0.25
# After that, one packet now and then, as Opus's own discontinuous mode sends.
KEEPALIVE_S = 0.4
REPORT_EVERY_S = 1.0
MAX_QUEUED_S = 300
SOFT_GAIN = np.float32(0.25)


class Outbound:
    def __init__(self, call: Call, announce: Callable[[Playout], None]) -> None:
        self.track = PacketTrack("audio")
        self._last_wait_s: float | None = None
        self._call = call
        self._announce = announce
        self._pacer = Pacer(RATE, PACKET_SAMPLES)
        self._resampler = AudioEncoder(AudioFormat("pcm16", RATE))
        self._opus = OpusEncoder(RATE)
        self._arrived = asyncio.Event()
        self._reported_at = 0.0
        self._is_soft = self._is_paused = False
        self._last: Packet | None = None
        self._cleared_id: str | None = None

    def take(self, update: fx.ClientUpdate) -> None:
        match update:
            case fx.Speech() if update.pcm:
                pcm = self._resampler.feed(update.pcm, update.rate)
                self._last_wait_s = self._pacer.add(update.reply.id, pcm, time.monotonic())
                self._arrived.set()
                if self._pacer.queued_s > MAX_QUEUED_S:
                    self._pacer.clear()
                    self._call.fail(
                        "reply_too_long", f"the model is more than {MAX_QUEUED_S} s ahead of playback"
                    )
            case fx.ReplyEnded():
                self._pacer.end(update.reply.id, self._resampler.finish())
            case fx.Ducked():
                self._is_soft, self._is_paused = update.soft, update.paused
            case fx.Silenced():
                self._pacer.clear()
                self._cleared(update.reply_id)
            case fx.PlaybackNoted(truncated=True):
                if self._pacer.drop(update.reply.id):
                    self._cleared(update.reply.id)

    def add_to(self, report: fx.UnitReport) -> fx.UnitReport:
        wait_s, self._last_wait_s = self._last_wait_s, None
        return replace(report, playback_s=wait_s, underruns=self._pacer.underruns)

    async def played_out(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._pacer.queued_s + 1):
                while self._pacer.busy:
                    await asyncio.sleep(0.05)
        await asyncio.sleep(TRAILING_S)

    async def play(self) -> None:
        # All calls send on the same beat, because waking the process costs more than sending a packet.
        origin = time.monotonic() // PACKET_S * PACKET_S
        packet_index, spoke_at = 0, origin
        while True:
            now = time.monotonic()
            if packet := None if self._is_paused else self._pacer.take(now):
                spoke_at, self._last = now, packet
                self._note(packet, now)
            elif self._is_paused and self._last and not self._last.last:
                self._report(self._last, now)  # The session would otherwise take the reply to be playing on.
            payload = self._opus.encode(self._at_volume(packet.pcm) if packet else bytes(2 * PACKET_SAMPLES))
            self.track.push(payload, packet_index * PACKET_S)
            self._call.stats.transferred("to_client", len(payload))
            packet_index += 1
            if not self._pacer.busy and now - spoke_at > TRAILING_S:
                self._arrived.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(KEEPALIVE_S):
                        await self._arrived.wait()
                packet_index = max(packet_index, int((time.monotonic() - origin) / PACKET_S))
            # Against a fixed origin, so that one late wake-up does not delay all the rest.
            await asyncio.sleep(origin + packet_index * PACKET_S - time.monotonic())

    def _at_volume(self, pcm: bytes) -> bytes:
        return from_floats(to_floats(pcm) * SOFT_GAIN) if self._is_soft else pcm

    def _cleared(self, reply_id: str | None) -> None:
        if reply_id and reply_id != self._cleared_id:
            self._cleared_id = reply_id
            self._announce(Playout("cleared", reply_id))

    def _report(self, packet: Packet, now: float) -> None:
        self._reported_at = now
        self._call.submit_nowait(ev.Played(fx.ReplyRef(packet.reply_id).item_id, 1000 * packet.played_s))

    def _note(self, packet: Packet, now: float) -> None:
        if not packet.played_s:
            self._announce(Playout("started", packet.reply_id))
        if not packet.played_s or now - self._reported_at > REPORT_EVERY_S:
            self._report(packet, now)
        if packet.last:
            self._announce(Playout("stopped", packet.reply_id))
