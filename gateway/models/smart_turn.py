"""Smart Turn, which hears whether a speaker has finished, on onnxruntime."""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from duplex.timeline import RATE
from duplex_codecs.pcm import to_floats
from gateway.models.onnx import one_thread_session

HUB_FILE = "smart-turn-v3.2-cpu.onnx"
SAMPLES = 8 * RATE
FFT, HOP, BANDS = 400, 160, 80


class SmartTurn:
    def __init__(self, name: str) -> None:
        """`name` is an ONNX file, a hub name, or a hub name and a file in it."""
        path = Path(name)
        if not path.exists():
            from gateway.models import hub

            owner, repository, *file = name.split("/")
            path = hub.file(f"{owner}/{repository}", "/".join(file) or HUB_FILE)
        self._model = one_thread_session(path)
        self.probability(bytes(2))  # Another kind of model fails here, and not in a call.

    def probability(self, pcm: bytes) -> float:
        """That the turn is over at the end of `pcm`."""
        samples = to_floats(pcm)[-SAMPLES:]
        features = log_mel(np.pad(samples, (SAMPLES - len(samples), 0)))
        return float(self._model.run(None, {"input_features": features[None]})[0].item())


def log_mel(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """Whisper's features. The library that has them would bring torch into the gateway."""
    padded = np.pad((samples - samples.mean()) / np.sqrt(samples.var() + 1e-7), FFT // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FFT)[::HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(FFT + 1)[:-1].astype(np.float32))) ** 2
    # A band covers few bins. A plain product would also wake BLAS's threads, which then spin on every core.
    bands = [np.einsum("f,tf->t", weights, power[:, bins]) for bins, weights in _mel_filters()]
    logs = np.log10(np.maximum(bands, 1e-10))
    return np.asarray((np.maximum(logs, logs.max() - 8) + 4) / 4, np.float32)


@cache
def _mel_filters() -> list[tuple[NDArray[np.intp], NDArray[np.float32]]]:
    """Each band's bins and their weights.

    They are triangles on Slaney's scale, which is linear up to 1 kHz (15 mel) and logarithmic above.
    """
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    bins = np.linspace(0, RATE / 2, FFT // 2 + 1)
    corners = (edges[band : band + 3] for band in range(BANDS))
    triangles = (np.interp(bins, hz, [0, 2 / (hz[2] - hz[0]), 0]).astype(np.float32) for hz in corners)
    return [(np.flatnonzero(weights), weights[weights > 0]) for weights in triangles]
