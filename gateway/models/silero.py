"""Silero's voice detector on onnxruntime, without importing its package, which would import torch."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duplex.input.noise_gate import NoiseGate
from duplex.input.turn_detector import VAD_WINDOW, VoiceMeter
from duplex.timeline import RATE
from duplex_codecs.pcm import to_floats
from gateway.base.errors import UserError
from gateway.models.onnx import one_thread_session

CONTEXT = 64
RESTING_NOISE, RESTING_WINDOWS = 10, 300


def packaged_model() -> Path | None:
    package = importlib.util.find_spec("silero_vad")
    return (
        Path(package.origin).parent / "data/silero_vad_16k_sequence.onnx"
        if package and package.origin
        else None
    )


class Silero:
    """The loaded model, shared by all calls. Any of Silero's 16 kHz ONNX files will do."""

    def __init__(self, path: Path) -> None:
        try:
            self._model = one_thread_session(path)
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise UserError(
                f"cannot load the voice detection model {path}; give Silero's ONNX file"
            ) from error
        # Silero is the more alert the longer it has heard only noise. Skipping noise must not lose that.
        noise = np.random.default_rng(0).normal(0, RESTING_NOISE, RESTING_WINDOWS * VAD_WINDOW)
        resting = _Meter(self._model, np.zeros((2, 1, 128), np.float32))
        resting(noise.astype("<i2").tobytes())
        self._rested_state = resting.state

    def meter(self) -> VoiceMeter:
        return _Meter(self._model, np.zeros_like(self._rested_state))

    def gated_meter(self) -> VoiceMeter:
        return NoiseGate(self.meter(), lambda: _Meter(self._model, self._rested_state))


class _Meter:
    def __init__(self, model: Any, state: NDArray[np.float32]) -> None:
        self.state = state
        self._model = model
        self._context = bytes(2 * CONTEXT)
        # The "sequence" export takes many windows in one run, at half the cost.
        self._takes_sequences = any(entry.name == "h" for entry in model.get_inputs())

    def __call__(self, pcm: bytes) -> list[float]:
        pcm = self._context + pcm
        self._context = pcm[-2 * CONTEXT :]
        starts = range(2 * CONTEXT, len(pcm), 2 * VAD_WINDOW)
        overlapping = b"".join(pcm[at - 2 * CONTEXT : at + 2 * VAD_WINDOW] for at in starts)
        windows = to_floats(overlapping).reshape(len(starts), -1)
        if self._takes_sequences:
            inputs = {"input": windows, "h": self.state[:1], "c": self.state[1:]}
            probabilities, *halves = self._model.run(None, inputs)
            self.state = np.concatenate(halves)
            return list(probabilities.tolist())
        return [self._measure_one(window) for window in windows]

    def _measure_one(self, window: NDArray[np.float32]) -> float:
        inputs = {"input": window[None], "state": self.state, "sr": np.array(RATE)}
        probability, self.state = self._model.run(None, inputs)
        return float(probability.item())
