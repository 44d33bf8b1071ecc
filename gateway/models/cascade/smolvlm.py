"""A SmolVLM as the cascade's language model."""

import re
import threading
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer, DynamicCache

from duplex import Persona, Turn
from duplex.history import fitting
from duplex_codecs import EncodedPicture
from gateway.base.errors import UserError
from gateway.models import hub
from gateway.models.cascade.hardware import Hardware
from gateway.models.cascade.stages import fetching, question_about
from gateway.protocols.chat_completions import Piece

MAX_TOKENS = 200
MAX_PROMPT_CHARACTERS = 3000
MAX_IMAGES = 2
# 384 px takes under half the time of 512 px, and the model can still read a sign. At 256 px it cannot.
CPU_SIDE = 384
JUDGED_CHARACTERS = 120
# Cut-off sentences score under 0.005, and whole ones mostly over 0.02.
UNLIKELY_ENDING = 0.01
_ENDINGS = ("?", ".", "!", "\n", "<end_of_utterance>")
# The model is surer of what is absent (0.1 at most) than of what is in one small cell (from 0.5).
LIKELY_YES = 0.3
_ANSWERS = (" Yes", " yes"), (" No", " no")

# A token, or one position of an image.
Symbol = int | tuple[bytes, int]


class SmolVlm:
    max_sentences: int | None = 4
    is_large = takes_tools = False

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
        self.stop_tokens = {
            self.tokenizer.convert_tokens_to_ids("<end_of_utterance>"),
            self.tokenizer.eos_token_id,
        }

    def new_chat(self) -> "SmolVlmChat":
        return SmolVlmChat(self)

    def see(self, jpeg: bytes) -> torch.Tensor:
        pixels = np.array(EncodedPicture(jpeg).pixels((self._side, self._side)))
        values = (torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1).to(*self.hardware)
        features: torch.Tensor = self.model.get_image_features(values[None, None]).pooler_output[0]
        return features.reshape(-1, features.shape[-1])

    def tokens(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))


class SmolVlmChat:
    """Keeps the attention cache between prompts, and reads only what is new in each."""

    def __init__(self, language_model: SmolVlm) -> None:
        self._language_model = language_model
        self._busy = threading.Lock()
        self._cache = DynamicCache()
        self._cached: list[Symbol] = []
        self._features: dict[bytes, torch.Tensor] = {}

    @torch.inference_mode()
    def prepare(self, turns: Sequence[Turn]) -> None:
        # An interrupted reply frees the lock within a token. If a reply goes on, working ahead is skipped.
        if self._busy.acquire(timeout=1):
            try:
                self._read(self._prompt(turns))
            finally:
                self._busy.release()

    @torch.inference_mode()
    def reply(self, turns: Sequence[Turn], persona: Persona) -> Generator[Piece, None, None]:
        with self._busy:
            symbols = self._prompt(turns) + list(
                self._language_model.tokens("<end_of_utterance>\nAssistant:")
            )
            written: list[int] = []
            shown = ""
            for _ in range(persona.max_output_tokens or MAX_TOKENS):
                token = _pick(self._read([*symbols, *written]), persona.temperature)
                if token in self._language_model.stop_tokens:
                    return
                written.append(token)
                # A character may take several tokens.
                text = (
                    self._language_model.tokenizer.decode(written, skip_special_tokens=True)
                    .lstrip()
                    .rstrip("\ufffd")
                )
                yield Piece(
                    text[len(shown) :], usage={"input_tokens": len(symbols), "output_tokens": len(written)}
                )
                shown = text

    @torch.inference_mode()
    def sees(self, picture: bytes, thing: str) -> bool:
        """One pass, with a cache of its own, so that the conversation's stays as it is."""
        model, once = self._language_model, SmolVlmChat(self._language_model)
        asked = once._prompt([Turn("", "user", question_about(thing), (picture,))])
        logits = once._read([*asked, *model.tokens("<end_of_utterance>\nAssistant:")]).float()
        yes, no = (logits[[model.tokens(word)[0] for word in words]].logsumexp(0) for words in _ANSWERS)
        return bool((yes - no).sigmoid() > LIKELY_YES)

    @torch.inference_mode()
    def expects_more(self, text: str) -> bool:
        """Whether the model would be surprised if the user's sentence ended here."""
        model, once = self._language_model, SmolVlmChat(self._language_model)
        bare = re.sub(r"\W+$", "", text[-JUDGED_CHARACTERS:])
        chances = once._read(once._prompt([Turn("", "user", bare)])).float().softmax(0)
        return bool(chances[[model.tokens(mark)[0] for mark in _ENDINGS]].sum() < UNLIKELY_ENDING)

    def _prompt(self, turns: Sequence[Turn]) -> list[Symbol]:
        """SmolVLM's chat format, with the last turn left open."""
        told = [turn for turn in turns[:1] if turn.role == "system"]
        turns = told + fitting(
            turns[len(told) :], MAX_PROMPT_CHARACTERS - sum(len(turn.text) for turn in told)
        )
        images = [image for turn in turns for image in turn.images[-MAX_IMAGES:]]
        self._features = {image: self._seen(image) for image in images}
        symbols: list[Symbol] = []
        for index, turn in enumerate(turns):
            opening = "<end_of_utterance>\n" if index else "<|im_start|>"
            text = f"{opening}{turn.role.capitalize()}:"
            for image in turn.images[-MAX_IMAGES:]:
                symbols += self._language_model.tokens(f"{text}<fake_token_around_image><global-img>")
                symbols += [(image, position) for position in range(len(self._features[image]))]
                text = "<fake_token_around_image>"
            # What people write must not be read as the format's own markers.
            said = re.sub(r"<(?=[\w|])", "< ", turn.text[-MAX_PROMPT_CHARACTERS:])
            symbols += self._language_model.tokens(text + (said if turn.images or not said else f" {said}"))
        return symbols

    def _seen(self, image: bytes) -> torch.Tensor:
        return self._features[image] if image in self._features else self._language_model.see(image)

    def _read(self, symbols: list[Symbol]) -> torch.Tensor:
        """The logits of the token after `symbols`."""
        pairs = zip(symbols[:-1], self._cached, strict=False)
        known = next(
            (at for at, (new, old) in enumerate(pairs) if new != old),
            min(len(symbols) - 1, len(self._cached)),
        )
        if known < len(self._cached):
            self._cache.crop(known - len(self._cached))
        model = self._language_model.model
        table = model.get_input_embeddings().weight
        rows = [
            table[new] if isinstance(new, int) else self._features[new[0]][new[1]] for new in symbols[known:]
        ]
        state = model.model.text_model(
            inputs_embeds=torch.stack(rows)[None], cache=self._cache, use_cache=True
        )
        self._cached = symbols
        logits: torch.Tensor = model.lm_head(state.last_hidden_state[0, -1])
        return logits


def _pick(logits: torch.Tensor, temperature: float | None) -> int:
    if not temperature:
        return int(logits.argmax())
    best = logits.float().topk(20)
    return int(best.indices[torch.multinomial((best.values / max(temperature, 0.01)).softmax(0), 1)])
