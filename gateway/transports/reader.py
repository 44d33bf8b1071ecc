"""A client's messages on their way to its call, whatever the transport."""

import asyncio
import time

from duplex import effects as fx
from duplex import events as ev
from duplex.config import Origin
from duplex.errors import CallError
from gateway.base.settings import MAX_MESSAGE_BYTES
from gateway.calls.call import Call
from gateway.dialects.base import Acknowledged, Dialect, Translated
from gateway.protocols.inline import AudioChunk
from gateway.transports.websocket.journal import Journal

# These limits count seconds of the wall clock plus seconds of audio, so a fast replay stays within them.
EVENTS_PER_S = 1000
FRAMES_PER_S = 120
BURST_S = 10
# JSON has to be parsed on the event loop, so a call gets only so much of that work. It is counted in bytes,
# for messages that are more than ordinary. Every value adds to it, and so does a session that is sent back.
WORK_BYTES_PER_S = 2 << 20
ORDINARY_BYTES = 1 << 20
VALUE_BYTES = 400
UPDATE_BYTES = 256 << 10
MAX_VALUES = 50_000


def count_values(text: str | bytes) -> int:
    """At least as many as the JSON has, found without parsing it."""
    if len(text) > MAX_MESSAGE_BYTES:
        return 0
    return min(text.count(",") if isinstance(text, str) else text.count(b","), MAX_VALUES + 1)


def check_size(text: str | bytes, values: int) -> None:
    if len(text) > MAX_MESSAGE_BYTES or values > MAX_VALUES:
        message = f"a message may hold at most {MAX_MESSAGE_BYTES} bytes and {MAX_VALUES} commas"
        raise CallError("event_too_large", message)


class _TokenBucket:
    """It may be overdrawn once, so that nothing is too large for it."""

    def __init__(self, per_s: int, warning: str) -> None:
        self.warning = warning
        self._per_s = per_s
        self._left = float(per_s * BURST_S)
        self._counted_at = 0.0
        self.warned = False

    def spend(self, clock_s: float, amount: int) -> bool:
        self._left = min(self._per_s * BURST_S, self._left + self._per_s * (clock_s - self._counted_at))
        self._counted_at = clock_s
        allowed = self._left >= 1
        self._left -= amount * allowed
        return allowed


class MessageReader:
    def __init__(self, call: Call, dialect: Dialect, journal: Journal | None = None) -> None:
        self._call = call
        self._dialect = dialect
        self._journal = journal
        self._events = _TokenBucket(EVENTS_PER_S, f"Events beyond {EVENTS_PER_S} a second are read late.")
        self._frames = _TokenBucket(FRAMES_PER_S, f"Frames beyond {FRAMES_PER_S} a second are dropped.")
        self._work = _TokenBucket(
            WORK_BYTES_PER_S, "Large messages and updates that come this often are read late."
        )
        self._audio_s = 0.0

    def absorb(self, text: bytes) -> bool:
        """Take the message if it is only audio that the session has no use for yet."""
        audio = self._dialect.only_audio(text)
        if not (audio and self._call.intake.absorb(audio)):
            return False
        self._audio_s += audio.duration_s
        self._call.stats.transferred("from_client", len(text))
        return True

    async def on_message(self, text: str | bytes) -> None:
        call = self._call
        call.stats.transferred("from_client", len(text))
        values = count_values(text)
        if (work := len(text) + VALUE_BYTES * values) > ORDINARY_BYTES:
            await self._wait_for(self._work, work)
        await self._wait_for(self._events)
        try:
            check_size(text, values)
        except CallError as refusal:
            call.notify(fx.Problem(refusal.code, refusal.message))
            return
        for event, event_id in self._dialect.decode(text):
            if isinstance(event, ev.Configure):
                await self._wait_for(self._work, UPDATE_BYTES)
            await self.route(event, event_id)

    async def route(self, event: Translated, event_id: str | None = None, origin: Origin = "caller") -> None:
        if isinstance(event, Acknowledged):
            self._acknowledge(event.seq, event_id)
        elif isinstance(event, fx.ClientUpdate):
            self._call.notify(event)
        elif not isinstance(event, ev.Frame) or self._within(self._frames):
            self._audio_s += event.duration_s if isinstance(event, AudioChunk) else 0
            await self._call.submit(event, event_id, origin)

    async def _wait_for(self, bucket: _TokenBucket, amount: int = 1) -> None:
        while not self._within(bucket, amount):
            await asyncio.sleep(0.05)

    def _within(self, bucket: _TokenBucket, amount: int = 1) -> bool:
        if bucket.spend(time.monotonic() + self._audio_s, amount):
            return True
        if not bucket.warned:
            bucket.warned = True
            self._call.notify(fx.Notice("rate_limit_exceeded", bucket.warning))
        return False

    def _acknowledge(self, seq: int, event_id: str | None) -> None:
        try:
            if self._journal:
                self._journal.acknowledge(seq)
        except CallError as refusal:
            self._call.notify(fx.Problem(refusal.code, refusal.message, refusal.param, event_id))
