"""What each plugin's model does here. A script's `step` gives what the stages put out for one submission.

Every answer n (from 0) is a tone of 400 + 200 (n % 10) Hz with the words "a<n>w0 a<n>w1 ...".
"""

import importlib
import json
import sys
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

MODELS = "vllm_omni.model_executor.models"
LOUD_RMS = 0.02
LISTEN_TOKEN = 1
FRAME_S, QUIET_FRAMES = 0.08, 5
NOISE_RMS = 0.002  # A neural codec's silence is not exact zeros.


class Stage(NamedTuple):
    number: int
    output: dict = {}  # noqa: RUF012
    tokens: tuple = ()
    text: str = ""
    finished: bool = False


def tone(answer, start, end, rate):
    return (0.3 * np.sin(2 * np.pi * (400 + 200 * (answer % 10)) * np.arange(start, end) / rate)).astype(
        np.float32
    )


def plugin_class(package, name):
    return getattr(importlib.import_module(f"{MODELS}.{package}.duplex.plugin"), name)


class MiniCpm:
    """The first quiet unit after a loud one starts an answer, a second a unit.

    As in the real model, `force_listen` drops the rest of an answer without ending its turn.
    """

    model, stage_count, max_model_len, rate = "openbmb/MiniCPM-o-4_5", 3, 40_960, 24_000

    @staticmethod
    def plugin(encoder):
        return plugin_class("minicpmo_4_5", "MiniCPMO45DuplexPlugin")(encoder)

    def __init__(self, options, config, session):
        self.options, self.length = options, round(options.reply * self.rate)
        self.asked, self.answer, self.turn = False, -1, 0
        self.said = self.length

    def step(self, unit, audio, fence):
        self.turn = max(self.turn, fence.turn_id)
        sound, word, ends = (self.echo if self.options.echo else self.answer_questions)(unit, audio)
        if sound is None:
            return [Stage(0, {"meta.listen_token_id": LISTEN_TOKEN}, (LISTEN_TOKEN,))]
        speech = {
            "audio": [sound.astype(np.float32)],
            "sr": self.rate,
            "meta.llm_output_text": word,
            "meta.duplex_epoch": fence.epoch,
            "meta.duplex_turn_id": self.turn,
            "meta.tts_is_last_chunk": True,
            "meta.turn_end": ends,
        }
        self.turn += ends
        return [Stage(2, speech)]

    def answer_questions(self, unit, _):
        loud = unit["rms"] > LOUD_RMS
        if unit["force_listen"] and self.options.stubborn:
            return None, "", False
        if unit["force_listen"]:
            self.said = self.length
        elif self.said == self.length and self.asked and not loud:
            self.asked, self.answer, self.said = False, self.answer + 1, 0
        if self.said == self.length:
            self.asked |= loud
            return None, "", False
        start, self.said = self.said, min(self.length, self.said + self.rate)
        unit.update(answer=self.answer, spoken=self.said - start)
        word = f"a{self.answer}w{start // self.rate} "
        return tone(self.answer, start, self.said, self.rate), word, self.said == self.length

    def echo(self, unit, audio):
        if unit["force_listen"]:
            return None, "", False
        self.said += 1
        return audio[np.arange(self.rate) * len(audio) // self.rate], f"w{self.said} ", False


class Frames:
    """80 ms out for every 80 ms in. It answers after 0.4 s of quiet, and stops when the caller is loud."""

    def __init__(self, options, config, session):
        self.length, self.config = round(options.reply / FRAME_S), config
        self.quiet, self.answer, self.said = None, -1, self.length
        self.random = np.random.default_rng(0)

    def frame(self, unit):
        """This frame's sound, and its word: empty between an answer's words, and None outside an answer."""
        size = round(FRAME_S * self.rate)
        noise = self.random.normal(0, NOISE_RMS, size).astype(np.float32)
        if unit["rms"] > LOUD_RMS:
            self.quiet, self.said = 0, self.length
        elif self.quiet is not None:
            self.quiet += 1
            if self.quiet == QUIET_FRAMES:
                self.quiet, self.answer, self.said = None, self.answer + 1, 0
        if self.said == self.length:
            return noise, None
        at, self.said = self.said, self.said + 1
        unit.update(answer=self.answer, spoken=size)
        word = "" if at % 5 else f"a{self.answer}w{at // 5} "
        return noise + tone(self.answer, at * size, self.said * size, self.rate), word


class PersonaPlex(Frames):
    model, stage_count, max_model_len, rate = "nvidia/personaplex-7b-v1", 2, 3000, 24_000
    sound, text = np.zeros(0, np.float32), ""

    @staticmethod
    def plugin(encoder):
        # This module would read the voice files.
        sys.modules[f"{MODELS}.personaplex.duplex.stage0"] = SimpleNamespace(
            personaplex_prefill_slots=lambda *_: 100
        )
        return plugin_class("personaplex", "PersonaPlexDuplexPlugin")(encoder)

    def step(self, unit, audio, fence):
        """The plugin expects all the sound and text so far, each time."""
        sound, word = self.frame(unit)
        self.sound, self.text = np.concatenate([self.sound, sound]), self.text + (word or "")
        return [Stage(1, {"audio": self.sound, "sr": self.rate, "text": self.text})]


class Vocabulary(list):
    """Stands in for a tokenizer: a whole text is one token, numbered when first seen."""

    def convert_tokens_to_ids(self, text):
        if text not in self:
            self.append(text)
        return self.index(text)

    def encode(self, text, **_):
        return [self.convert_tokens_to_ids(text)]

    def __call__(self, text):
        return {"input_ids": [self.encode(each) for each in text]}

    def decode(self, tokens, **_):
        return "".join(self[token] for token in tokens)


class Nemotron(Frames):
    """If it is offered tools, it calls the first in place of an answer, and answers once it has a result."""

    model, stage_count, max_model_len, rate = "nvidia/NVIDIA-NemotronLabs-VoiceChat-11B", 3, 8192, 22_050
    vocabulary, speaking, calling, results = Vocabulary(), False, (), 0

    @classmethod
    def plugin(cls, encoder):
        importlib.import_module("transformers").AutoTokenizer.from_pretrained = lambda *_, **__: (
            cls.vocabulary
        )
        return plugin_class("nemotron_voicechat", "NemotronVoiceChatDuplexPlugin")(encoder)

    def step(self, unit, audio, fence):
        """One token of text, one of a tool call, and a frame of sound."""
        if (results := self.config.get("nvc_function_response_generation", 0)) > self.results:
            self.results, self.said = results, 0
        sound, word = self.frame(unit)
        pad, number = "<SPECIAL_12>", self.vocabulary.convert_tokens_to_ids
        text, self.speaking = "</s>" if self.speaking and word is None else word or pad, word is not None
        if self.quiet == QUIET_FRAMES - 1 and (tools := json.loads(self.config["nvc_tools_signature"])):
            self.quiet = None
            self.calling = (
                "<SPECIAL_20>",
                json.dumps([{"name": tools[0]["name"], "arguments": {}}]),
                "<SPECIAL_21>",
            )
        call, *self.calling = self.calling or [pad]
        thought = Stage(0, {"nvc_function_token": [number(call)]}, (number(text),))
        return [thought, Stage(2, {"audio": sound, "sr": self.rate})]


class Processor:
    """Stands in for a checkpoint's processor. Its prompt is the messages as JSON."""

    tokenizer = Vocabulary()
    image_processor = SimpleNamespace(merge_size=2, get_number_of_image_patches=lambda *_: 256)

    def apply_chat_template(self, messages, **options):
        return json.dumps({"messages": messages, "tools": options.get("tools")}, default=lambda _: "media")


class Turns:
    """A model that gets a whole turn as a new request."""

    max_model_len, rate = 32_768, 24_000

    def __init__(self, options, config, session):
        self.options, self.session = options, session

    def speech(self, unit):
        answer = sum(each["answer"] is not None for each in self.session["units"])
        unit.update(answer=answer, spoken=round(self.options.reply * self.rate))
        return f"a{answer}w0", {"audio": tone(answer, 0, unit["spoken"], self.rate), "sr": self.rate}

    @staticmethod
    def use_processor():
        importlib.import_module("transformers").AutoProcessor.from_pretrained = lambda *_, **__: Processor()
        loader = importlib.import_module("vllm.transformers_utils.processor")
        loader.cached_processor_from_config = lambda _: Processor()


class Qwen(Turns):
    """If it is offered tools, it calls the first, and answers once it has the result."""

    model, stage_count = "Qwen/Qwen3-Omni-30B-A3B-Instruct", 3

    @classmethod
    def plugin(cls, encoder):
        cls.use_processor()
        return plugin_class("qwen3_omni", "Qwen3OmniDuplexPlugin")(encoder)

    def step(self, unit, audio, fence):
        prompt = json.loads(unit["prompt"])
        if prompt["tools"] and prompt["messages"][-1]["role"] != "tool":
            tool = prompt["tools"][0]
            call = json.dumps({"name": tool.get("function", tool)["name"], "arguments": {}})
            return [Stage(0, text=f"<tool_call>{call}</tool_call>"), Stage(2, finished=True)]
        text, sound = self.speech(unit)
        return [Stage(0, text=text), Stage(2, sound, finished=True)]


class Watcher(Turns):
    """It answers speech and typed questions, and otherwise stays silent unless its newest picture is blue."""

    stage_count = 4

    def step(self, unit, audio, fence):
        is_loud, frames = unit["rms"] > LOUD_RMS, unit["frames"]
        heard = [Stage(0, text="A question?" * is_loud, finished=True)] if len(audio) else []
        questions = unit["prompt"].count("Typed?") + unit["prompt"].count("The call begins.")
        typed = questions > self.session.setdefault("typed", 0)
        sees_blue = bool(frames) and frames[-1]["colour"][2] > 200 > frames[-1]["colour"][0]
        if not (is_loud or typed or sees_blue):
            return [*heard, Stage(1, text=self.silence, finished=True)]
        self.session["typed"] = questions or self.session["typed"]
        text, sound = self.speech(unit)
        return [*heard, Stage(1, text=self.opening + text, finished=True), Stage(3, sound, finished=True)]


class JoyAI(Watcher):
    model, silence, opening = "jdopensource/JoyAI-VL-Interaction-Preview", "</silence>", "</response> "

    @classmethod
    def plugin(cls, encoder):
        cls.use_processor()
        plugin = plugin_class("joyai_vl_interaction", "JoyAIDuplexPlugin")(encoder)
        names = ("asr", "joyvl", "talker", "code2wav")
        stages = [SimpleNamespace(model_stage=name, stage_id=place) for place, name in enumerate(names)]
        plugin.configure_pipeline(SimpleNamespace(stages=stages))
        return plugin


class Aura(Watcher):
    model, silence, opening = "aurateam/AURA", "<|silent|>", ""

    @staticmethod
    def plugin(encoder):
        return plugin_class("aura_omni", "AuraDuplexPlugin")(encoder)


SCRIPTS = {
    "minicpm": MiniCpm,
    "personaplex": PersonaPlex,
    "nemotron": Nemotron,
    "qwen": Qwen,
    "joyai": JoyAI,
    "aura": Aura,
}
