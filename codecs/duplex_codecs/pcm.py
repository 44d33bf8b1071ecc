"""Sample encodings. The common form is mono little-endian PCM16."""

import io
import wave
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from duplex_codecs import g711
from duplex_codecs.errors import MediaError

Encoding = Literal["pcm16", "float32", "ulaw", "alaw"]
SAMPLE_BYTES: dict[Encoding, int] = {"pcm16": 2, "float32": 4, "ulaw": 1, "alaw": 1}


class AudioFormat(NamedTuple):
    encoding: Encoding
    rate: int


def to_floats(pcm: bytes) -> NDArray[np.float32]:
    return np.frombuffer(pcm, "<i2").astype(np.float32) / np.float32(32768)


def from_floats(samples: NDArray[np.float32]) -> bytes:
    if not np.isfinite(samples).all():
        raise MediaError("the audio holds NaN or infinite samples")
    scaled: NDArray[np.float32] = np.rint(samples.clip(-1, 32767 / 32768) * 32768)
    return scaled.astype("<i2").tobytes()


def decode(data: bytes, encoding: Encoding) -> bytes:
    """Whole samples in `encoding` as PCM16."""
    if encoding == "pcm16":
        return data
    if encoding == "float32":
        return from_floats(np.frombuffer(data, "<f4"))
    return g711.expand(data, encoding)


def encode(pcm: bytes, encoding: Encoding) -> bytes:
    if encoding == "pcm16":
        return pcm
    if encoding == "float32":
        return to_floats(pcm).tobytes()
    return g711.compress(pcm, encoding)


def to_wav(pcm: bytes, rate: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, rate, 0, "NONE", ""))
        wav.writeframes(pcm)
    return file.getvalue()
