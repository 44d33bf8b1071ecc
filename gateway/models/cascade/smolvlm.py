"""A SmolVLM, which answers questions about the camera and looks for what is being watched for."""

import threading
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from duplex import Persona, Turn
from duplex.history import fitting
from duplex_codecs import EncodedPicture
from gateway.base.errors import UserError
from gateway.models import hub
from gateway.models.cascade.decoder import Decoder, Symbol, as_plain_text
from gateway.models.cascade.hardware import Hardware
from gateway.models.cascade.stages import fetching, question_about
from gateway.protocols.chat_completions import Piece

MAX_PROMPT_CHARACTERS = 3000
MAX_IMAGES = 2
# 384 px takes under half the time of 512 px, and the model can still read a sign. At 256 px it cannot.
CPU_SIDE = 384
_END = "<end_of_utterance>"
_ANSWER = f"{_END}\nAssistant:"
_ANSWERS = (" Yes", " yes"), (" No", " no")


class SmolVlm:
    def __init__(self, name: str, hardware: Hardware) -> None:
        with fetching(name, "vlm"):
            source = hub.pretrained(name)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(source)
            self.model: Any = AutoModelForImageTextToText.from_pretrained(source, dtype=hardware.dtype)
        if self.model.config.model_type not in ("idefics3", "smolvlm"):
            raise UserError(f"{name} is not a SmolVLM; serve it elsewhere and give --llm-url")
        self.model.to(hardware.device)
        self.hardware = hardware
        # With 8 bits in the language layers, answers get visibly worse.
        hardware.compress(self.model.model.vision_model)
        side = self.model.config.vision_config.image_size
        self._side = CPU_SIDE if hardware.is_cpu and side == 512 else side
        stop_tokens: set[Any] = {self.tokenizer.convert_tokens_to_ids(_END), self.tokenizer.eos_token_id}
        self.decoder = Decoder(self.model.model.text_model, self.model.lm_head, self.tokenizer, stop_tokens)

    def likelihood(self, image: bytes, thing: str) -> float:
        """That the thing is in the image."""
        once, asked = SmolVlmChat(self), [Turn("", "user", question_about(thing), (image,))]
        logits = once.decoder.read(*once.prompt(asked, _ANSWER))
        yes, no = (once.decoder.weight(logits, *words) for words in _ANSWERS)
        return yes / (yes + no)

    @torch.inference_mode()
    def see(self, jpeg: bytes) -> torch.Tensor:
        pixels = np.array(EncodedPicture(jpeg).pixels((self._side, self._side)))
        values = (torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1).to(*self.hardware)
        features: torch.Tensor = self.model.get_image_features(values[None, None]).pooler_output[0]
        return features.reshape(-1, features.shape[-1])


class SmolVlmChat:
    def __init__(self, model: SmolVlm) -> None:
        self._model, self.decoder = model, model.decoder.fork()
        self._features: dict[bytes, torch.Tensor] = {}
        self._encoding = threading.Lock()  # A reply waits for an image that is being prepared.

    def prepare(self, turns: Sequence[Turn]) -> None:
        self.decoder.read(*self.prompt(turns))

    def reply(self, turns: Sequence[Turn], persona: Persona) -> Generator[Piece, None, None]:
        symbols, features = self.prompt(turns, _ANSWER)
        return self.decoder.write(symbols, persona, features)

    def prompt(self, turns: Sequence[Turn], end: str = "") -> tuple[list[Symbol], dict[bytes, torch.Tensor]]:
        """SmolVLM's chat format, with the last turn left open, and the features of its images."""
        told, tokens = [turn for turn in turns[:1] if turn.role == "system"], self.decoder.tokens
        turns = told + fitting(
            turns[len(told) :], MAX_PROMPT_CHARACTERS - sum(len(turn.text) for turn in told)
        )
        images = [image for turn in turns for image in turn.images[-MAX_IMAGES:]]
        with self._encoding:
            known = self._features
            self._features = features = {
                image: known[image] if image in known else self._model.see(image) for image in images
            }
        symbols: list[Symbol] = []
        for index, turn in enumerate(turns):
            text = (f"{_END}\n" if index else "<|im_start|>") + f"{turn.role.capitalize()}:"
            for image in turn.images[-MAX_IMAGES:]:
                symbols += tokens(f"{text}<fake_token_around_image><global-img>")
                symbols += [(image, position) for position in range(len(features[image]))]
                text = "<fake_token_around_image>"
            said = as_plain_text(turn.text[-MAX_PROMPT_CHARACTERS:])
            symbols += tokens(text + (said if turn.images or not said else f" {said}"))
        return symbols + tokens(end), features
