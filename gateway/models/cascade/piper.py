"""Text to speech with Piper."""

import json
from pathlib import Path

import onnxruntime
from huggingface_hub import hf_hub_download
from piper import PiperConfig, PiperVoice, SynthesisConfig

from gateway.models.cascade.hardware import fetching

VOICES = "rhasspy/piper-voices"


class Voice:
    def __init__(self, name: str) -> None:
        options = onnxruntime.SessionOptions()
        # Idle threads that spin would take the cores from the language model.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with fetching(name, "tts"):
            model = _find(name)
            config = PiperConfig.from_dict(json.loads(Path(f"{model}.json").read_bytes()))
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._piper = PiperVoice(session=session, config=config)
        self.rate: int = config.sample_rate

    def speak(self, text: str, speed: float | None) -> bytes:
        # Piper's random variation slurs a word now and then: "blue" becomes "below".
        config = SynthesisConfig(
            length_scale=self._piper.config.length_scale / (speed or 1),
            noise_scale=0,
            noise_w_scale=0,
            volume=0.8,
        )
        return b"".join(chunk.audio_int16_bytes for chunk in self._piper.synthesize(text, config))


def _find(name: str) -> Path:
    """`name` is an .onnx file, a folder that holds one, or a voice such as en_US-ljspeech-medium."""
    path = Path(name)
    if path.suffix == ".onnx" or path.is_dir():
        return next(path.glob("*.onnx"), path) if path.is_dir() else path
    locale, speaker, quality = name.split("-")
    file = f"{locale.partition('_')[0]}/{locale}/{speaker}/{quality}/{name}.onnx"
    hf_hub_download(VOICES, f"{file}.json")
    return Path(hf_hub_download(VOICES, file))
