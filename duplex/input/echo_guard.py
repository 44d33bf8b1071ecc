"""Keeps the model's own voice, leaking from a loudspeaker into the microphone, from interrupting it.

While speech plays, the microphone must be louder than the leak to count. The leak is measured as the call
goes on, so with headphones or good echo cancellation even a quiet voice gets through.
"""

from dataclasses import dataclass, field

import numpy as np

from duplex.input.loudness import AUDIBLE, loudness

LOUDEST_LEAK = 0.16  # -16 dB; a louder echo needs cancelling in the client
LONGEST_DELAY_S = 0.7
STEP_S = 0.032
MARGIN = 3
# Leaks are measured per window of voice detection. The newest may be the start of the user's own speech, so
# they say nothing about the leak.
UNTRUSTED_WINDOWS = 10
FEWEST_WINDOWS, MOST_WINDOWS = 30, 100
MAX_LEVELS = int(300 / STEP_S)


@dataclass(eq=False)
class EchoGuard:
    _levels: list[tuple[float, float]] = field(default_factory=list)
    _leaks: list[float] = field(default_factory=list)

    def will_play(self, pcm: bytes, rate: int, starts_at: float) -> None:
        samples = np.frombuffer(pcm, "<i2").astype(np.float32)
        step = max(1, round(STEP_S * rate))
        levels = np.sqrt(np.add.reduceat(samples**2, np.arange(0, len(samples), step)) / step)
        self._levels.extend(
            (starts_at + index * step / rate, level) for index, level in enumerate(levels.tolist())
        )
        del self._levels[:-MAX_LEVELS]

    def silence(self, now: float) -> None:
        while self._levels and self._levels[-1][0] > now:
            self._levels.pop()

    def is_echo(self, window: bytes, heard_at: float) -> bool:
        while self._levels and self._levels[0][0] < heard_at - LONGEST_DELAY_S:
            del self._levels[0]
        played = 0.0
        for at, level in self._levels:
            if at > heard_at:
                break
            played = max(played, level)
        if played < AUDIBLE:
            return False
        leak = loudness(window) / played
        self._leaks = [*self._leaks[1 - MOST_WINDOWS :], leak]
        trusted = self._leaks[:-UNTRUSTED_WINDOWS]
        expected = MARGIN * max(trusted) if len(trusted) >= FEWEST_WINDOWS else LOUDEST_LEAK
        return leak < min(expected, LOUDEST_LEAK)
