"""G.711 as table look-ups. FFmpeg's codecs fill the tables, once."""

from functools import cache
from typing import Literal, cast

import av
import numpy as np
from numpy.typing import NDArray

Law = Literal["ulaw", "alaw"]
_CODECS = {"ulaw": "pcm_mulaw", "alaw": "pcm_alaw"}


def expand(data: bytes, law: Law) -> bytes:
    return _levels(law)[np.frombuffer(data, np.uint8)].tobytes()


def compress(pcm: bytes, law: Law) -> bytes:
    return _codes(law).take(np.frombuffer(pcm, "<u2")).tobytes()


@cache
def _levels(law: Law) -> NDArray[np.int16]:
    (frame,) = _codec(law, "r").decode(av.Packet(bytes(range(256))))
    return frame.to_ndarray().ravel().astype("<i2")


@cache
def _codes(law: Law) -> NDArray[np.uint8]:
    every_sample = np.arange(65536, dtype=np.uint16).view(np.int16)
    frame = av.AudioFrame.from_ndarray(every_sample[None], format="s16", layout="mono")
    frame.sample_rate = 8000
    return np.frombuffer(b"".join(map(bytes, _codec(law, "w").encode(frame))), np.uint8)


def _codec(law: Law, mode: Literal["r", "w"]) -> av.AudioCodecContext:
    codec = cast(av.AudioCodecContext, av.CodecContext.create(_CODECS[law], mode))
    codec.sample_rate, codec.layout, codec.format = 8000, "mono", "s16"
    return codec
