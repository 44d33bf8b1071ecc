"""Clips and two toy models, for trying the turn-taking scores without a GPU.

`python turn_taking.py FOLDER` writes the clips. The models are `turn_taking:Patient` and `turn_taking:Eager`.
"""

import json
import sys
import wave
from functools import cache
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

from duplex import Capabilities, Model

RATE = 22_050
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
ANSWER = "That is a good question, and the answer has several parts, which I will now go through one by one."


@cache
def voice():
    model, _ = (hf_hub_download("rhasspy/piper-voices", VOICE + ending) for ending in ("", ".json"))
    return PiperVoice.load(model)


def say(text):
    chunks = voice().synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    audio = np.concatenate([chunk.audio_float_array for chunk in chunks])
    first, last = np.flatnonzero(abs(audio) > 0.03)[[0, -1]]
    return audio[first:last]


class Patient(Model):
    """Says "Okay" in a short pause, answers after a long one, and stops when it is spoken over."""

    capabilities = Capabilities(
        name="patient", slots=8, sample_rate=RATE, step_ms=80, pictures=False, wants_companion=False
    )
    # Counted in steps of 80 ms: the silence before it says each thing, and the speech over it that stops it.
    okay_after, answer_after, stop_after = 5, 20, 4

    def __init__(self):
        self.sounds = {text: say(text) for text in ("Okay.", ANSWER)}

    def open(self, call):
        self.unsaid, self.silent_steps, self.loud_steps = np.zeros(0), 1000, 0

    def listen(self, unit):
        is_loud, text = np.sqrt(np.mean(unit.audio**2)) > 0.01, ""
        self.silent_steps = 0 if is_loud else self.silent_steps + 1
        self.loud_steps += is_loud
        if not len(self.unsaid):
            text = {self.okay_after: "Okay.", self.answer_after: ANSWER}.get(self.silent_steps)
            if not text:
                return
            self.unsaid, self.loud_steps = self.sounds[text], 0
        step, self.unsaid = np.split(self.unsaid, [RATE * 80 // 1000])
        if self.loud_steps == self.stop_after:
            self.unsaid = np.zeros(0)
        yield {"audio": step, "text": text, "end_of_turn": not len(self.unsaid)}


class Eager(Patient):
    """Answers at the first short pause, and never stops."""

    okay_after, answer_after, stop_after = None, 5, None


def write_clip(folder, label_file, *parts):
    """A part is text, or seconds of silence. The one in a list gets the label."""
    audio = np.zeros(RATE // 2)
    for part in parts:
        (content,) = part if isinstance(part, list) else [part]
        sound = say(content) if isinstance(content, str) else np.zeros(round(content * RATE))
        if isinstance(part, list):
            label = {"timestamp": [round(at / RATE, 2) for at in (len(audio), len(audio) + len(sound))]}
        audio = np.concatenate([audio, sound])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / label_file).write_text(json.dumps([label]))
    with wave.open(str(folder / "input.wav"), "wb") as wav:
        wav.setparams((1, 2, RATE, 0, "NONE", ""))
        wav.writeframes((audio * 32767).astype("<i2").tobytes())


if __name__ == "__main__":
    clips = Path(sys.argv[1])
    write_clip(
        clips / "pause/1", "pause.json", "I would like a table for", [1.1], "four people on Friday evening."
    )
    write_clip(clips / "turn_taking/1", "turn_taking.json", "What is the capital of France?", [0.1])
    write_clip(
        clips / "interrupt/1", "interrupt.json", "Tell me a story.", 3, ["No, tell me about the weather."]
    )
