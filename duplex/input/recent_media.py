"""What a turn-based model has heard and seen lately, to be looked up when a turn is committed."""

from collections import deque

from duplex import Unit
from duplex.input.turns import MAX_TURN_SAMPLES
from duplex.timeline import RATE

KEPT_SAMPLES = MAX_TURN_SAMPLES + 5 * RATE
# With no frame for this long, the camera is off.
FRESH_SAMPLES = 10 * RATE


class RecentMedia:
    def __init__(self) -> None:
        self._units: deque[Unit] = deque(maxlen=1000)

    def add(self, unit: Unit) -> None:
        self._units.append(unit)
        while unit.start - self._units[0].start > KEPT_SAMPLES:
            self._units.popleft()

    def audio(self, start: int, end: int) -> bytes:
        """By position, so that padding and cleared stretches do not shift anything."""
        pcm = bytearray(2 * (end - start))
        for unit in self._units:
            first, last = max(start, unit.start), min(end, unit.start + len(unit.pcm) // 2)
            if first < last:
                pcm[2 * (first - start) : 2 * (last - start)] = unit.pcm[
                    2 * (first - unit.start) : 2 * (last - unit.start)
                ]
        return bytes(pcm)

    def pictures(self, start: int, end: int) -> list[bytes]:
        """The base frames of a turn. A unit with no audio at `start` is the last turn's snapshot."""
        return [
            unit.base for unit in self._units if unit.base and start + (not unit.pcm) <= unit.start <= end
        ]

    def latest_picture(self) -> bytes | None:
        units = list(self._units)  # Replies read from another thread.
        fresh = (unit.base for unit in reversed(units) if units[-1].start - unit.start <= FRESH_SAMPLES)
        return next(filter(None, fresh), None)
