"""Text to speech with Piper."""

import json
from pathlib import Path

import onnxruntime
from piper import PiperConfig, PiperVoice, SynthesisConfig

from duplex import Persona
from gateway.models import hub
from gateway.models.cascade.stages import Speech, fetching

VOICES = "rhasspy/piper-voices"
# OpenAI's and Gemini's names. A language's first voice takes the first group, and its second the other.
HIGHER = frozenset({"alloy", "coral", "marin", "nova", "sage", "shimmer", "aoede", "kore", "leda", "zephyr"})
LOWER = frozenset(
    {"ash", "ballad", "cedar", "echo", "fable", "onyx", "verse", "charon", "fenrir", "orus", "puck"}
)


class Piper:
    def __init__(self, listed: str) -> None:
        """`listed` has voices with commas between them. NAME=VOICE gives one a name of its own."""
        entries = [entry.strip().rpartition("=") for entry in listed.split(",")]
        self._all = {source: Voice(source) for source in dict.fromkeys(source for _, _, source in entries)}
        self._named = {(name or Path(source).stem).lower(): self._all[source] for name, _, source in entries}
        self.voices: frozenset[str] | None = HIGHER | LOWER | frozenset(self._named)

    def for_call(self) -> "Piper":
        return self

    def speaks(self, language: str) -> bool:
        return any(voice.language == language for voice in self._all.values())

    def speak(self, text: str, persona: Persona, language: str | None) -> Speech:
        voice = self._choose((persona.voice or "").lower(), language)
        return Speech(voice.speak(text, persona.speed), voice.rate)

    def _choose(self, name: str, language: str | None) -> "Voice":
        every = list(self._all.values())
        fluent = [voice for voice in every if voice.language == language]
        named = self._named.get(name)
        if named and (named in fluent or not fluent):
            return named
        first, *others = fluent or [voice for voice in every if voice.language == every[0].language]
        return others[0] if others and name in LOWER else first


class Voice:
    def __init__(self, name: str) -> None:
        options = onnxruntime.SessionOptions()
        # Idle threads that spin would take the cores from the language model.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with fetching(name, "tts"):
            model = _find(name)
            described = json.loads(Path(f"{model}.json").read_bytes())
            config = PiperConfig.from_dict(described)
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._piper = PiperVoice(session=session, config=config)
        self.rate: int = config.sample_rate
        self.language: str = (
            described.get("language", {}).get("family") or config.espeak_voice.partition("-")[0]
        )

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
    model = hub.file(VOICES, file)
    hub.file(VOICES, f"{file}.json")
    return model
