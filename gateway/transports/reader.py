"""A client's messages on their way to its call, whatever the transport."""

import asyncio
import time

from duplex import effects as fx
from duplex import events as ev
from duplex.errors import Refusal
from duplex.timeline import RATE
from gateway.base.settings import MAX_MESSAGE_BYTES
from gateway.calls.call import Call
from gateway.dialects.base import Acknowledged, Dialect
from gateway.transports.websocket.journal import Journal

# These limits count seconds of the wall clock plus seconds of audio, so a fast replay stays within them.
EVENTS_PER_S = 1000
FRAMES_PER_S = 120
BURST_S = 10


class _TokenBucket:
    def __init__(self, per_s: int) -> None:
        self._per_s = per_s
        self._left = float(per_s * BURST_S)
        self._counted_at = 0.0
        self.warned = False

    def spend(self, clock_s: float) -> bool:
        self._left = min(self._per_s * BURST_S, self._left + self._per_s * (clock_s - self._counted_at))
        self._counted_at = clock_s
        allowed = self._left >= 1
        self._left -= allowed
        return allowed


class MessageReader:
    def __init__(self, call: Call, dialect: Dialect, journal: Journal | None = None) -> None:
        self._call = call
        self._dialect = dialect
        self._journal = journal
        self._events, self._frames = _TokenBucket(EVENTS_PER_S), _TokenBucket(FRAMES_PER_S)
        self._audio_s = 0.0
        dialect.microphone.missing_samples = call.missing_samples

    def absorb(self, text: bytes) -> bool:
        """Take the message if it is only sound that the session has no use for yet."""
        absorbed = self._dialect.absorb(text)
        if absorbed:
            self._call.stats.transferred("from_client", len(text))
        return absorbed

    async def take(self, text: str | bytes) -> None:
        call = self._call
        call.stats.transferred("from_client", len(text))
        if len(text) > MAX_MESSAGE_BYTES:
            call.notify(
                fx.Problem("event_too_large", f"a message may hold at most {MAX_MESSAGE_BYTES} bytes")
            )
            return
        while not self._within(self._events, f"Events beyond {EVENTS_PER_S} a second are read late."):
            await asyncio.sleep(0.05)
        for event, event_id in self._dialect.decode(text):
            await self.route(event, event_id)

    async def route(self, event: ev.ClientEvent | fx.ClientUpdate, event_id: str | None = None) -> None:
        if isinstance(event, Acknowledged):
            self._acknowledge(event.seq, event_id)
        elif isinstance(event, fx.ClientUpdate):
            self._call.notify(event)
        elif not isinstance(event, ev.Frame) or self._within(
            self._frames, f"Frames beyond {FRAMES_PER_S} a second are dropped."
        ):
            self._audio_s += len(event.pcm) / 2 / RATE if isinstance(event, ev.Audio) else 0
            await self._call.submit(event, event_id)

    def _within(self, bucket: _TokenBucket, warning: str) -> bool:
        if bucket.spend(time.monotonic() + self._audio_s):
            return True
        if not bucket.warned:
            bucket.warned = True
            self._call.notify(fx.Notice("rate_limit_exceeded", warning))
        return False

    def _acknowledge(self, seq: int, event_id: str | None) -> None:
        try:
            if self._journal:
                self._journal.acknowledge(seq)
        except Refusal as refusal:
            self._call.notify(fx.Problem(refusal.code, refusal.message, refusal.param, event_id))
