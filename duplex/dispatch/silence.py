"""Tells, by loudness alone, when the user has said nothing for a while."""

from collections import deque

from duplex.input.echo_guard import AUDIBLE, loudness

# A duplex model may still be about to answer until it has heard this many quiet units in a row.
QUIET_UNITS = 3
# The faintest of this many units is taken for the room's own noise.
REMEMBERED_UNITS = 30
ABOVE_NOISE = 1.5


class SilenceTracker:
    def __init__(self) -> None:
        self._levels: deque[float] = deque(maxlen=REMEMBERED_UNITS)

    def add(self, pcm: bytes) -> None:
        self._levels.append(loudness(pcm))

    def is_quiet_through(self, pcm: bytes) -> bool:
        """Whether the last few units were quiet, and this next one is too."""
        levels = [*self._levels, loudness(pcm)]
        return max(levels[-QUIET_UNITS - 1 :]) <= max(AUDIBLE, ABOVE_NOISE * min(levels))
