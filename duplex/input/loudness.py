"""How loud audio is, the noise floor below it, and how long it has been quiet."""

import math
from dataclasses import dataclass, field

import numpy as np

from duplex.timeline import RATE

AUDIBLE = 300  # -40 dBFS
WINDOW = RATE * 2 // 25
# Speech has a gap within this time, and a dropout in a noisy room is soon forgotten.
REMEMBERED_WINDOWS = 6 * RATE // WINDOW
ABOVE_NOISE = 2


def loudness(pcm: bytes) -> float:
    samples = np.frombuffer(pcm, "<i2").astype(np.float32)
    return float(np.sqrt(samples @ samples / max(1, len(samples))))


def window_levels(pcm: bytes, window: int) -> list[float]:
    """The loudness of each whole window."""
    samples = np.frombuffer(pcm, "<i2", len(pcm) // 2 // window * window).reshape(-1, window)
    floats = samples.astype(np.float32)
    return [math.sqrt(total / window) for total in np.einsum("ij,ij->i", floats, floats).tolist()]


@dataclass(eq=False)
class NoiseFloor:
    """The faintest of the last `size` levels."""

    size: int
    level: float = math.inf
    _levels: list[float] = field(default_factory=list)

    def add(self, level: float) -> None:
        self._levels.append(level)
        has_expired = len(self._levels) > self.size and self._levels.pop(0) == self.level < level
        self.level = min(self._levels) if has_expired else min(self.level, level)


@dataclass(eq=False)
class SilenceTracker:
    """For a duplex model, which usually runs without voice detection."""

    quiet_s: float = math.inf
    _floor: NoiseFloor = field(default_factory=lambda: NoiseFloor(REMEMBERED_WINDOWS))
    _spare: bytes = b""

    def add(self, pcm: bytes) -> None:
        pcm = self._spare + pcm
        for level in window_levels(pcm, WINDOW):
            self._floor.add(level)
            is_loud = level > max(AUDIBLE, ABOVE_NOISE * self._floor.level)
            self.quiet_s = 0.0 if is_loud else self.quiet_s + WINDOW / RATE
        self._spare = pcm[len(pcm) - len(pcm) % (2 * WINDOW) :]
