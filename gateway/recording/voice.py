"""One side of a call as it was played, with its silences. The audio is on disk, so a call can be long."""

import tempfile
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duplex_codecs.pcm import AudioFormat
from duplex_codecs.stream import AudioEncoder
from gateway.base.errors import UserError

AUDIO_RATE = 24_000
BLOCK_S = 10
MAX_WAV_BYTES = 2**32 - 44


class Caption(NamedTuple):
    """A turn of the user's, or a phrase of the model's. A reply's later phrases have `continues_turn`."""

    start_s: float
    end_s: float
    text: str
    continues_turn: bool = False


class Voice:
    def __init__(self) -> None:
        self.captions: list[Caption] = []
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._encoder = AudioEncoder(AudioFormat("pcm16", AUDIO_RATE))
        self._length = 0

    def close(self) -> None:
        self._file.close()

    @property
    def end_s(self) -> float:
        return self._length / AUDIO_RATE

    def samples(self, start_s: float = 0, end_s: float | None = None) -> NDArray[np.int16]:
        """At 24 kHz. Past the end of the audio they are silence."""
        start, end = (round(at * AUDIO_RATE) for at in (start_s, self.end_s if end_s is None else end_s))
        self._file.seek(2 * start)
        size = 2 * max(0, end - start)
        return np.frombuffer(self._file.read(size).ljust(size, b"\0"), "<i2")

    def play(self, pcm: bytes, rate: int) -> None:
        self._file.seek(2 * self._length)
        self._length += self._file.write(self._encoder.feed(pcm, rate)) // 2

    def wait_until(self, time_s: float) -> None:
        self._length = max(self._length, round(time_s * AUDIO_RATE))

    def cut(self, time_s: float) -> None:
        """What had been queued for later than this was never heard."""
        if time_s < self.end_s:
            self._length = round(time_s * AUDIO_RATE)
            self._file.truncate(2 * self._length)
            self._encoder.finish()
            while self.captions and self.captions[-1].start_s >= time_s:
                self.captions.pop()
            if self.captions and self.captions[-1].end_s > time_s:
                self.captions[-1] = self.captions[-1]._replace(end_s=time_s)


def write_wav(path: Path, channels: Sequence[Voice], duration_s: float) -> None:
    if 2 * len(channels) * AUDIO_RATE * duration_s > MAX_WAV_BYTES:
        raise UserError(
            f"cannot write {path}: {duration_s / 3600:.0f} hours are more than a WAV file can hold"
        )
    with path.open("wb") as file, wave.open(file, "wb") as wav:
        wav.setparams((len(channels), 2, AUDIO_RATE, round(duration_s * AUDIO_RATE), "NONE", ""))
        for start_s in range(0, int(duration_s) + 1, BLOCK_S):
            block = [voice.samples(start_s, min(start_s + BLOCK_S, duration_s)) for voice in channels]
            wav.writeframesraw(np.stack(block, axis=1).tobytes())
