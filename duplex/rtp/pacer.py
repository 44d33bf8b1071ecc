"""Hands out speech a packet at a time, behind a jitter buffer (the cushion) that grows as needed."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

FIRST_CUSHION_S = 0.04
LARGEST_CUSHION_S = 0.8
# After running dry, playback waits this much longer than it has to.
MARGIN_S = 0.1
# Each reply that plays without a gap shrinks the cushion to this share.
RELAX = 0.9
# With this much in hand there is nothing to wait for.
PLENTY_S = 2.0


class Packet(NamedTuple):
    reply_id: str
    pcm: bytes
    played_s: float  # of the reply, before this packet
    last: bool


@dataclass
class _Queued:
    reply_id: str
    resume_at: float
    pcm: bytearray = field(default_factory=bytearray)
    played_bytes: int = 0
    complete: bool = False
    dry_since: float | None = None
    had_gap: bool = False


class Pacer:
    def __init__(self, rate: int, packet_samples: int) -> None:
        self.cushion_s = FIRST_CUSHION_S
        self.underruns = 0
        self._bytes_per_s = 2 * rate
        self._packet_bytes = 2 * packet_samples
        self._replies: deque[_Queued] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._replies)

    @property
    def queued_s(self) -> float:
        return sum(len(reply.pcm) for reply in self._replies) / self._bytes_per_s

    def add(self, reply_id: str, pcm: bytes, now: float) -> float:
        """Returns how long this audio will wait to be played."""
        if not self._replies or self._replies[-1].reply_id != reply_id:
            self._replies.append(_Queued(reply_id, now + self.cushion_s))
        reply = self._replies[-1]
        if reply.dry_since is not None:
            self.underruns += 1
            self.cushion_s = min(LARGEST_CUSHION_S, self.cushion_s + now - reply.dry_since + MARGIN_S)
            reply.resume_at, reply.dry_since, reply.had_gap = now + MARGIN_S, None, True
        wait_s = self.queued_s + max(0.0, self._replies[0].resume_at - now)
        reply.pcm += pcm
        return wait_s

    def end(self, reply_id: str, tail: bytes = b"") -> None:
        if self._replies and self._replies[-1].reply_id == reply_id:
            self._replies[-1].pcm += tail
            self._replies[-1].complete = True

    def drop(self, reply_id: str) -> bool:
        """Returns whether any of that reply was left."""
        count, self._replies = len(self._replies), deque(r for r in self._replies if r.reply_id != reply_id)
        return len(self._replies) < count

    def clear(self) -> None:
        self._replies.clear()

    def take(self, now: float) -> Packet | None:
        """Call once per packet time. The last packet of a reply is padded with silence."""
        if not self._replies:
            return None
        reply = self._replies[0]
        if not reply.complete:
            if now < reply.resume_at and len(reply.pcm) < PLENTY_S * self._bytes_per_s:
                return None
            reply.resume_at = now
            if len(reply.pcm) < self._packet_bytes:
                if reply.dry_since is None and reply.played_bytes:
                    reply.dry_since = now
                return None
        pcm = bytes(reply.pcm[: self._packet_bytes]).ljust(self._packet_bytes, b"\0")
        del reply.pcm[: self._packet_bytes]
        packet = Packet(
            reply.reply_id, pcm, reply.played_bytes / self._bytes_per_s, reply.complete and not reply.pcm
        )
        reply.played_bytes += self._packet_bytes
        if packet.last:
            self._replies.popleft()
            if not reply.had_gap:
                self.cushion_s = max(FIRST_CUSHION_S, self.cushion_s * RELAX)
        return packet
