"""Puts a live peer's audio and images on one timeline, from their RTP clocks."""

import math
from typing import Protocol

# A missing packet is waited for this long. Packets that come in order are not held at all.
REORDER_S = 0.06
MAX_HELD_PACKETS = 64
LONGEST_CONCEALED_S = 0.12
# With no packet for this long the microphone is muted or cut off, and the timeline goes on in silence.
QUIET_S = 0.3
# The sender's clock may be slower than ours by this share.
DRIFT = 0.001
# A stream whose timestamps disagree with our clock by more than this has started anew.
JUMP_S = 2.0


class RtpClock:
    """Reads a stream's timestamps as times on our clock, going by the packets that were delayed least."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._ticks: int | None = None
        self._offset_s = math.inf
        self._seen_at = 0.0

    def unwrap(self, timestamp: int) -> int:
        last = timestamp if self._ticks is None else self._ticks
        self._ticks = last + (timestamp - last + 2**31) % 2**32 - 2**31
        return self._ticks

    def captured_at(self, ticks: int, now: float) -> float:
        offset_s = now - ticks / self._rate
        best_s = self._offset_s + DRIFT * (now - self._seen_at)
        self._offset_s = offset_s if offset_s > best_s + JUMP_S else min(offset_s, best_s)
        self._seen_at = now
        return ticks / self._rate + self._offset_s


class Decoder(Protocol):
    def decode(self, payload: bytes) -> bytes: ...
    def conceal(self, samples: int, following: bytes) -> bytes: ...


class AudioTimeline:
    """Packets in, unbroken PCM16 out: a short loss is concealed, and a long or muted stretch is silence."""

    def __init__(self, rate: int, decoder: Decoder, now: float, clock_rate: int | None = None) -> None:
        self._rate = rate
        self._decoder = decoder
        self._ticks_per_sample = (clock_rate or rate) // rate
        self._clock = RtpClock(rate)
        self._held: dict[int, tuple[bytes, float]] = {}
        self._position = 0
        self._next_ticks: int | None = None
        self._filled = 0  # silence since the last packet
        self._heard_at = now
        self._origin_at = now  # when position 0 was captured

    def seconds_at(self, captured_at: float) -> float:
        """Where something captured at that time, such as an image, lies on this timeline."""
        return captured_at - self._origin_at

    def add(self, timestamp: int, payload: bytes, now: float) -> bytes:
        ticks = self._clock.unwrap(timestamp) // self._ticks_per_sample
        if self._next_ticks is None:
            self._next_ticks = ticks - self._filled
        gap = ticks - self._next_ticks
        if abs(gap) > (now - self._heard_at + JUMP_S) * self._rate:
            self._held.clear()
            self._next_ticks = ticks
        elif gap < 0:
            return b""  # A repeat, or too late.
        self._held[ticks] = payload, now
        return self._release(now)

    def idle(self, now: float) -> bytes:
        """Call this several times a second."""
        pcm = self._release(now)
        owed = round((now - self._heard_at - QUIET_S) * self._rate) - self._filled
        if owed <= 0 or self._held:
            return pcm
        self._filled += owed
        self._position += owed
        return pcm + bytes(2 * owed)

    def _release(self, now: float) -> bytes:
        pcm = b""
        while self._held and self._next_ticks is not None:
            ticks = min(self._held)
            payload, arrived_at = self._held[ticks]
            gap = ticks - self._next_ticks
            if gap > 0 and now - arrived_at < REORDER_S and len(self._held) < MAX_HELD_PACKETS:
                break
            del self._held[ticks]
            # If silence was filled in for a packet that was only late, both are kept, so no speech is lost.
            silence = max(0, gap - self._filled)
            self._origin_at = (
                self._clock.captured_at(ticks, arrived_at) - (self._position + silence) / self._rate
            )
            is_loss = 0 < gap == silence <= LONGEST_CONCEALED_S * self._rate
            pcm += self._decoder.conceal(silence, payload) if is_loss else bytes(2 * silence)
            audio = self._decoder.decode(payload)
            pcm += audio
            self._position += silence + len(audio) // 2
            self._next_ticks, self._filled, self._heard_at = ticks + len(audio) // 2, 0, arrived_at
        return pcm
