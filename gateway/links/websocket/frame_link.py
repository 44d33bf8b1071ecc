"""A link to a model that gives a frame of audio for each that it hears, so that samples can be counted."""

import math
from abc import abstractmethod

from duplex.contract import Output, Request, Unit
from duplex.timeline import RATE
from duplex_codecs.resample import LiveResampler
from gateway.links.websocket.pending_units import PendingUnits
from gateway.links.websocket.upstream import Message, UpstreamEndpoint, UpstreamLink

# A model's audio trails what it has heard by a few frames. That shows when its audio stops with its input.
LONGEST_TRAIL_S = 0.33
STOPPED_S = 0.5


class StreamingLink(UpstreamLink):
    """The model cannot be interrupted, so the session finds its replies and silences them."""

    input_rate = 24_000

    def __init__(self, endpoint: UpstreamEndpoint) -> None:
        super().__init__(endpoint)
        self._resampler = LiveResampler(RATE, self.input_rate)
        self._spare = b""
        self._pending = PendingUnits()
        self._sent_s = self._heard_s = self._trail_s = self._heard_at = 0.0

    @abstractmethod
    def frame(self, pcm: bytes) -> Message | bytes:
        """The message for one step of audio at `input_rate`."""

    async def request(self, request: Request, now: float) -> None:
        if not isinstance(request, Unit):
            return
        pcm, size = (
            self._spare + self._resampler.feed(request.pcm),
            2 * self.input_rate * self.capabilities.step_ms // 1000,
        )
        whole = len(pcm) - len(pcm) % size
        self.send_upstream(*(self.frame(pcm[at : at + size]) for at in range(0, whole, size)))
        self._spare, self._sent_s = pcm[whole:], self._sent_s + whole / 2 / self.input_rate
        self._pending.add(request, self._sent_s, now)

    def spoke(self, now: float, pcm: bytes = b"", rate: int = 24_000, text: str = "") -> None:
        self.answer(Output(0, pcm, rate, text, unit=self._pending.oldest_index))
        self._heard_s, self._heard_at = min(self._sent_s, self._heard_s + len(pcm) / 2 / rate), now
        self._trail_s = min(self._trail_s, self._sent_s - self._heard_s)
        self.answer(*self._pending.done_up_to(self._heard_s + self._trail_s, now))

    @property
    def due_at(self) -> float:
        if not self._pending.units or self._sent_s - self._heard_s > LONGEST_TRAIL_S:
            return math.inf
        return max(self._heard_at, self._pending.units[-1].sent_at) + STOPPED_S

    def expire(self, now: float) -> None:
        self._trail_s = self._sent_s - self._heard_s
        self.answer(*self._pending.done_up_to(self._sent_s, now, is_timed=False))
