"""Whisper with the time of each word, which it takes from where its attention rests."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from duplex.timeline import RATE
from gateway.base.errors import UserError
from gateway.models import hub
from gateway.models.cascade.hardware import choose_hardware

TOKENS_PER_S = 10
# A word ends at a space, or at each character of a script that has none.
_NEW_WORD = re.compile(r"\s|[\u0e00-\u0eff\u3040-\u9fff]")


class TimedWhisper:
    def __init__(self, name: str) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self._hardware = hardware = choose_hardware("auto")
        try:
            source = hub.pretrained(name, "preprocessor_config.json")
            self._processor: Any = transformers.WhisperProcessor.from_pretrained(source)
            self._model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(
                source, dtype=hardware.dtype
            )
        except (OSError, ValueError) as error:
            raise UserError(f"--word-model {name} cannot be loaded: {str(error).splitlines()[0]}") from error
        if not getattr(self._model.generation_config, "alignment_heads", None):
            raise UserError(f"--word-model {name}: only a Whisper with alignment heads can time words")
        hardware.compress(self._model.to(hardware.device))

    @torch.inference_mode()
    def read(self, samples: NDArray[np.float32]) -> Iterator[tuple[str, float, float]]:
        """Each word of up to 30 s of speech, with its start and end."""
        given = self._processor.feature_extractor(
            samples, sampling_rate=RATE, return_attention_mask=True, return_tensors="pt"
        )
        # Left to `generate`, the encoder would run twice, and with the slow attention that timing needs.
        self._model.set_attn_implementation("sdpa")
        found = self._model.generate(
            encoder_outputs=self._model.get_encoder()(given.input_features.to(*self._hardware)),
            attention_mask=given.attention_mask.to(self._hardware.device),
            return_token_timestamps=True,
            max_new_tokens=8 + int(TOKENS_PER_S * len(samples) / RATE),
        )
        tokenizer, start_s, end_s, word = self._processor.tokenizer, 0.0, 0.0, ""
        unread: list[int] = []
        for token, time_s in zip(
            found["sequences"][0].tolist(), found["token_timestamps"][0].tolist(), strict=True
        ):
            unread.append(token)
            if "\ufffd" in (text := tokenizer.decode(unread, skip_special_tokens=True)):
                continue  # The rest of the character is in the next token.
            if _NEW_WORD.match(text):
                yield from _if_word(word, start_s, end_s)
                word, start_s = "", end_s
            word, unread, end_s = word + text, [], time_s if text or not word else end_s
        yield from _if_word(word, start_s, end_s)


def _if_word(text: str, start_s: float, end_s: float) -> Iterator[tuple[str, float, float]]:
    if any(map(str.isalnum, text)):
        yield text.strip(), start_s, end_s
