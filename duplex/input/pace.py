"""Whether the client streams in real time, and when its audio has caught up after a stall of the network."""

import math
from dataclasses import dataclass

JITTER_S = 0.5
# A stream counts as live once it has kept its pace for this long.
STEADY_S = 1.5


@dataclass(eq=False)
class Pace:
    """It follows the offset between the clock and the audio, which stays the same in a live stream."""

    _offset_s: float = math.inf
    _steady_since: float = 0.0
    _last_at: float = 0.0
    _offset_before_gap_s: float | None = None
    _gap_s: float = 0.0

    def is_live(self, now: float) -> bool:
        return self._last_at - self._steady_since >= STEADY_S and now - self._last_at < 1 + JITTER_S

    def add(self, now: float, position_s: float) -> float:
        """Returns the length of a stall that has just been made up for, and otherwise 0."""
        offset_s, was_live = now - position_s, self._last_at - self._steady_since >= STEADY_S
        before, self._last_at = self._offset_before_gap_s, now
        if before is not None and abs(offset_s - before) < JITTER_S / 2:
            self._offset_s, self._steady_since, self._offset_before_gap_s = before, now - STEADY_S, None
            return self._gap_s
        if abs(offset_s - self._offset_s) > JITTER_S:
            if was_live:
                self._gap_s = offset_s - self._offset_s
                self._offset_before_gap_s = self._offset_s if self._gap_s > 0 else None
            self._offset_s, self._steady_since = offset_s, now
        elif was_live:
            self._offset_before_gap_s = None
        return 0.0
