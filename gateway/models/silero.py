"""Silero's voice detector on onnxruntime, without importing its package, which would import torch."""

import importlib.util
from pathlib import Path

import numpy as np

from duplex.input.turns import VAD_WINDOW, VoiceMeter
from duplex.timeline import RATE
from duplex_codecs.pcm import to_floats
from gateway.base.errors import UserError
from gateway.models.onnx import one_thread_session

CONTEXT = 64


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
        # The "sequence" export takes many windows in one run, at half the cost.
        self._takes_sequences = any(entry.name == "h" for entry in self._model.get_inputs())

    def meter(self) -> VoiceMeter:
        state = np.zeros((2, 1, 128), np.float32)
        context = np.zeros(CONTEXT, np.float32)

        def measure(pcm: bytes) -> list[float]:
            nonlocal state, context
            samples = np.concatenate([context, to_floats(pcm)])
            context = samples[-CONTEXT:].copy()
            windows = np.stack(
                [samples[at : at + CONTEXT + VAD_WINDOW] for at in range(0, len(pcm) // 2, VAD_WINDOW)]
            )
            # A muted microphone needs no model.
            audible = windows.any(axis=1)
            probabilities = np.zeros(len(windows))
            if audible.any() and self._takes_sequences:
                probabilities[audible], *halves = self._model.run(
                    None, {"input": windows[audible], "h": state[:1], "c": state[1:]}
                )
                state = np.concatenate(halves)
            else:
                for index in np.flatnonzero(audible):
                    inputs = {"input": windows[index, None], "state": state, "sr": np.array(RATE)}
                    ((probabilities[index],),), state = self._model.run(None, inputs)
            return list(probabilities)

        return measure
