"""Spares the voice meter the audio that holds nothing but a quiet room's noise."""

from collections.abc import Callable
from itertools import groupby

from duplex.input.loudness import NoiseFloor, window_levels
from duplex.input.turn_detector import VAD_WINDOW, VoiceMeter

WINDOW_BYTES = 2 * VAD_WINDOW
# Levels of PCM16. Speech can hide in noise that is louder than -50 dBFS, so that is always measured.
LOUDEST_SKIPPED, FAINTEST_FLOOR = 100, 3
ABOVE_FLOOR = 1.73  # 5 dB
FLOOR_WINDOWS = 64
# The meter also gets this many windows before a sound and after it, for the faint ends of words.
LEAD_WINDOWS, HOLD_WINDOWS = 4, 16


class NoiseGate:
    """A `VoiceMeter`. After each stretch that it has skipped, it takes a new one from `after_quiet`."""

    def __init__(self, first: VoiceMeter, after_quiet: Callable[[], VoiceMeter]) -> None:
        self._meter = first
        self._after_quiet = after_quiet
        self._floor = NoiseFloor(FLOOR_WINDOWS)
        self._hold = 2 * HOLD_WINDOWS  # Time to find the floor.
        self._lead = b""

    def __call__(self, pcm: bytes) -> list[float]:
        probabilities: list[float] = []
        for is_open, run in groupby(map(self._is_open, window_levels(pcm, VAD_WINDOW))):
            count = len(list(run))
            piece = self._lead + pcm[WINDOW_BYTES * len(probabilities) :][: WINDOW_BYTES * count]
            if is_open and self._lead:
                self._meter = self._after_quiet()
            probabilities += self._meter(piece)[-count:] if is_open else [0.0] * count
            self._lead = b"" if is_open else piece[-WINDOW_BYTES * LEAD_WINDOWS :]
        return probabilities

    def _is_open(self, level: float) -> bool:
        is_audio = level > min(LOUDEST_SKIPPED, ABOVE_FLOOR * max(FAINTEST_FLOOR, self._floor.level))
        self._floor.add(level)
        self._hold = max(self._hold - 1, HOLD_WINDOWS * is_audio)
        return self._hold > 0
