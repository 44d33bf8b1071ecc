"""Tells, by loudness alone, when the user has said nothing for a while."""

from dataclasses import dataclass, field

from duplex.input.echo_guard import AUDIBLE, loudness
from duplex.timeline import RATE

# A duplex model may still be about to answer until it has heard this many quiet seconds in a row.
QUIET_S = 3
# The faintest of this many seconds is taken for the room's own noise.
REMEMBERED_S = 30
ABOVE_NOISE = 1.5


@dataclass(eq=False)
class SilenceTracker:
    _levels: list[float] = field(default_factory=list)
    _open_second: bytes = b""

    def add(self, pcm: bytes) -> None:
        self._open_second += pcm
        if len(self._open_second) >= 2 * RATE:
            self._levels, self._open_second = (
                [*self._levels[1 - REMEMBERED_S :], loudness(self._open_second)],
                b"",
            )

    def is_quiet_through(self, pcm: bytes) -> bool:
        """Whether the last few seconds were quiet, and this next unit is too."""
        levels = [*self._levels, loudness(self._open_second), loudness(pcm)]
        return max(levels[-QUIET_S - 2 :]) <= max(AUDIBLE, ABOVE_NOISE * min([*self._levels, levels[-1]]))
