"""Tells, by loudness alone, when the user has said nothing for a while."""

from dataclasses import dataclass, field

from duplex.input.echo_guard import AUDIBLE, loudness

# A duplex model may still be about to answer until it has heard this many quiet units in a row.
QUIET_UNITS = 3
# The faintest of this many units is taken for the room's own noise.
REMEMBERED_UNITS = 30
ABOVE_NOISE = 1.5


@dataclass(eq=False)
class SilenceTracker:
    _levels: list[float] = field(default_factory=list)

    def add(self, pcm: bytes) -> None:
        self._levels = [*self._levels[1 - REMEMBERED_UNITS :], loudness(pcm)]

    def is_quiet_through(self, pcm: bytes) -> bool:
        """Whether the last few units were quiet, and this next one is too."""
        levels = [*self._levels, loudness(pcm)]
        return max(levels[-QUIET_UNITS - 1 :]) <= max(AUDIBLE, ABOVE_NOISE * min(levels))
