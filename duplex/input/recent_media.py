"""What a turn-based model has heard and seen lately, to be looked up when a turn is committed."""

from collections import deque

from duplex import Cue, Unit
from duplex.input.turn_detector import MAX_TURN_SAMPLES
from duplex.timeline import RATE

KEPT_SAMPLES = MAX_TURN_SAMPLES + 5 * RATE
# With no frame for this long before a turn, the camera is off.
FRESH_SAMPLES = 3 * RATE
STOPPED_SAMPLES = RATE * 3 // 5


class RecentMedia:
    def __init__(self) -> None:
        self._units: deque[Unit] = deque(maxlen=1000)

    def add(self, unit: Unit) -> None:
        self._units.append(unit)
        while unit.start - self._units[0].start > KEPT_SAMPLES:
            self._units.popleft()

    def audio(self, cue: Cue) -> bytes:
        edges = [cue.start, *(edge for span in cue.skipped for edge in span), cue.end]
        return b"".join(map(self._between, edges[::2], edges[1::2]))

    def _between(self, start: int, end: int) -> bytes:
        """By position, so that padding and cleared stretches do not shift anything."""
        pcm = bytearray(2 * (end - start))
        for unit in self._units:
            first, last = max(start, unit.start), min(end, unit.start + len(unit.pcm) // 2)
            if first < last:
                pcm[2 * (first - start) : 2 * (last - start)] = unit.pcm[
                    2 * (first - unit.start) : 2 * (last - unit.start)
                ]
        return bytes(pcm)

    @property
    def position(self) -> int:
        return self._units[-1].start + len(self._units[-1].pcm) // 2 if self._units else 0

    def seen(self, start: int | None = None) -> list[Unit]:
        """The units with an image since `start`, by default now, or else the last one if it is fresh."""
        start = self.position if start is None else start
        units = [unit for unit in list(self._units) if unit.base]  # A copy, for replies on another thread.
        during = [unit for unit in units if unit.start + len(unit.pcm) // 2 > start]
        if during or not units:
            return during
        # A camera that sent several frames a second is known to be off much sooner.
        last, is_fast = units[-1], any(unit.composite for unit in units[-3:])
        has_stopped = is_fast and self.position - last.start - len(last.pcm) // 2 >= STOPPED_SAMPLES
        return [] if has_stopped or start - last.start > FRESH_SAMPLES else [last]
