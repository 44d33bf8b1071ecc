"""A link to a server of MiniCPM-o's kind, which speaks a unit at a time and may not say which."""

import math
from abc import abstractmethod

from msgspec.structs import replace

from duplex.contract import Output, Request, Unit
from gateway.links.websocket.unit_tracker import SentUnit, UnitTracker
from gateway.links.websocket.upstream import Message, UpstreamEndpoint, UpstreamLink

# A unit's speech comes as several events in a row. It is reported done after the last, or after this long.
SETTLE_S = 0.1


class TrackedLink(UpstreamLink):
    """A `Stop` is not passed on, because a cancel would clear the context. The next unit is forced to listen.

    Speech carries the epoch of the unit that it answers, so the session drops what an interrupt outdated.
    """

    def __init__(self, endpoint: UpstreamEndpoint) -> None:
        super().__init__(endpoint)
        self.tracker = UnitTracker()
        self.context_tokens: int | None = None
        self._speaking_epoch: int | None = None
        self._heard_at = 0.0

    @abstractmethod
    def appends(self, unit: Unit) -> list[Message]: ...

    @abstractmethod
    def take_event(self, text: str | bytes, now: float) -> None:
        """Report a server's message through `tracker` and the methods below."""

    async def request(self, request: Request, now: float) -> None:
        if isinstance(request, Unit):
            self.tracker.sent(request, now)
            self.send_upstream(*self.appends(request))

    def on_message(self, message: str | bytes, now: float) -> None:
        self._heard_at = now
        self.take_event(message, now)

    @property
    def due_at(self) -> float:
        return self._heard_at + SETTLE_S if self.tracker.finished else self.tracker.due_at or math.inf

    def expire(self, now: float) -> None:
        self.tracker.expire(now)
        self.settle()

    def spoke(self, unit: SentUnit | None, pcm: bytes = b"", rate: int = 24_000, text: str = "") -> None:
        if unit and (pcm or text):
            self._speaking_epoch = unit.epoch
            self.answer(Output(unit.epoch, pcm, rate, text, unit=unit.index))

    def finished_speaking(self) -> None:
        if self._speaking_epoch is not None:
            self.answer(Output(self._speaking_epoch, end_of_turn=True))
            self._speaking_epoch = None

    def settle(self) -> None:
        """No more events are expected for the units that the server has finished."""
        self.answer(*(replace(done, context_tokens=self.context_tokens) for done in self.tracker.finished))
        self.tracker.finished.clear()
