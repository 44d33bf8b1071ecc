"""The units that a server has been sent and has not finished, for servers that say how far they have got."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from duplex.contract import Done, Unit


@dataclass(slots=True)
class PendingUnit:
    index: int
    epoch: int
    end_s: float  # On the server's own timeline.
    sent_at: float


class PendingUnits:
    def __init__(self) -> None:
        self.units: deque[PendingUnit] = deque()
        self._done_at = 0.0

    @property
    def oldest_index(self) -> int | None:
        return self.units[0].index if self.units else None

    def add(self, unit: Unit, end_s: float, now: float) -> None:
        self.units.append(PendingUnit(unit.index, unit.epoch, end_s, now))

    def done_up_to(self, position_s: float, now: float, is_timed: bool = True) -> Iterator[Done]:
        while self.units and self.units[0].end_s <= position_s + 0.01:  # Codecs round.
            unit = self.units.popleft()
            started_at, self._done_at = max(unit.sent_at, self._done_at), now
            yield Done(unit.index, now - started_at if is_timed else None, waited_s=started_at - unit.sent_at)
