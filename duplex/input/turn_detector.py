"""Finds where the user's turns start, pause and end, from a voice meter's probabilities."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from duplex.config import VoiceDetection
from duplex.input.semantic import LONGEST_WAIT_MS, SHORTEST_WAIT_MS
from duplex.timeline import RATE, to_samples

VAD_WINDOW = 512  # Samples that the voice meter judges at a time.
MAX_TURN_SAMPLES = 120 * RATE
# A model may start transcribing after this much silence, long before the turn is known to be over.
PAUSE_SAMPLES = 3 * VAD_WINDOW
# Inside speech the bar is lower, so that a soft syllable does not count as silence.
HYSTERESIS = 0.7

# Takes whole windows of PCM16, in stream order, and gives each one's probability of being speech.
VoiceMeter = Callable[[bytes], Sequence[float]]


class Edge(NamedTuple):
    """A change in the user's speech, detected at sample `at`. The speech so far spans `start` to `end`.

    With `semantic_vad`, a pause is "in_doubt" once it has lasted long enough that it could end the turn.
    """

    kind: Literal["started", "paused", "in_doubt", "resumed", "stopped"]
    at: int
    start: int
    end: int


@dataclass(eq=False)
class TurnDetector:
    options: VoiceDetection
    _position: int
    _spare: bytes = b""
    _earliest: int = 0
    _start: int | None = None
    _voiced: int = 0
    _silent: int = 0
    _wait_ms: float | None = None

    def reset(self, position: int) -> None:
        self._earliest = position
        self._start = self._wait_ms = None
        self._voiced = self._silent = 0

    @property
    def silent_samples(self) -> int:
        return self._silent

    @property
    def pause_end(self) -> int | None:
        """Where the speech ends, if it has paused."""
        is_paused = self._start is not None and self._silent >= PAUSE_SAMPLES
        return self._position - self._silent + PAUSE_SAMPLES if is_paused else None

    @property
    def _wait_samples(self) -> int:
        eagerness = self.options.eagerness
        return to_samples(
            self._wait_ms or LONGEST_WAIT_MS[eagerness] if eagerness else self.options.silence_ms
        )

    @property
    def _to_doubt(self) -> int:
        """The further silence after which the pause is in doubt. It is 0 or less if that is not to come."""
        eagerness = self.options.eagerness
        return to_samples(SHORTEST_WAIT_MS[eagerness]) - self._silent if eagerness else 0

    def wait(self, ms: float | None, position: int) -> Edge | None:
        """Set how long the present pause may last, and end the turn if it already has."""
        self._wait_ms = ms
        return self.stop(position) if self._silent >= self._wait_samples else None

    def skip(self, samples: int) -> None:
        """Audio that is not the microphone's has taken this much of the timeline."""
        self._position += len(self._spare) // 2 + samples
        self._spare = b""
        if self._start is None:
            self.reset(self._position)

    @property
    def missing(self) -> int:
        """The fewest further samples that could bring an edge."""
        if self._start is None:
            needed = to_samples(self.options.min_speech_ms) - self._voiced
        else:
            ahead = (samples for samples in (PAUSE_SAMPLES - self._silent, self._to_doubt) if samples > 0)
            needed = min(PAUSE_SAMPLES, self._wait_samples - self._silent, *ahead)
        return max(VAD_WINDOW, needed) - len(self._spare) // 2

    def feed(self, pcm: bytes, meter: VoiceMeter, is_echo: Callable[[bytes, int], bool]) -> Iterator[Edge]:
        """`is_echo` is asked about each window, with the number of samples that follow it."""
        pcm = self._spare + pcm
        whole = len(pcm) - len(pcm) % (2 * VAD_WINDOW)
        self._spare = pcm[whole:]
        for index, probability in enumerate(meter(pcm[:whole]) if whole else ()):
            self._position += VAD_WINDOW
            end = 2 * VAD_WINDOW * (index + 1)
            if self._start is not None:
                edge = self._in_speech(self._start, probability >= self.options.threshold * HYSTERESIS)
            else:
                echo = is_echo(pcm[end - 2 * VAD_WINDOW : end], (len(pcm) - end) // 2)
                edge = self._in_silence(probability >= self.options.threshold and not echo)
            if edge:
                yield edge

    def stop(self, position: int) -> Edge | None:
        """End the turn that is under way, without waiting for silence."""
        if (start := self._start) is None:
            return None
        end = self.pause_end or position
        self.reset(end)
        return Edge("stopped", position, start, end)

    def _in_silence(self, voiced: bool) -> Edge | None:
        self._voiced = self._voiced + VAD_WINDOW if voiced else 0
        if not voiced or self._voiced < to_samples(self.options.min_speech_ms):
            return None
        self._start = max(self._earliest, self._position - self._voiced - to_samples(self.options.prefix_ms))
        return Edge("started", self._position, self._start, self._position)

    def _in_speech(self, start: int, voiced: bool) -> Edge | None:
        has_resumed = voiced and self._silent >= PAUSE_SAMPLES
        comes_into_doubt = not voiced and 0 < self._to_doubt <= VAD_WINDOW
        self._silent, self._wait_ms = (0, None) if voiced else (self._silent + VAD_WINDOW, self._wait_ms)
        end = self._position - max(0, self._silent - PAUSE_SAMPLES)
        silence_over = not voiced and self._silent >= self._wait_samples
        if silence_over or self._position - start >= MAX_TURN_SAMPLES - VAD_WINDOW:
            self.reset(end)
            return Edge("stopped", self._position, start, end)
        if has_resumed:
            return Edge("resumed", self._position, start, end)
        if comes_into_doubt:
            return Edge("in_doubt", self._position, start, end)
        return Edge("paused", self._position, start, end) if self._silent == PAUSE_SAMPLES else None
