"""Speech to text with Whisper."""

import copy
import math
from typing import Any

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from duplex.input.turn_detector import VAD_WINDOW
from duplex.timeline import RATE
from duplex_codecs.pcm import to_floats
from gateway.models import hub
from gateway.models.cascade.hardware import Hardware
from gateway.models.cascade.stages import Recognition, fetching
from gateway.models.silero import Silero, packaged_model

# Whisper's cost is set by its window, not by the speech in it. Below 15 s it starts to repeat itself,
# and the tiny size does so even there.
SHORT_WINDOW_S = 15
FULL_WINDOW_S = 30
TINY_WIDTH = 384
SHORT_SPEECH_S = 8
TOKENS_PER_S = 8
MARGIN_WINDOWS = 10
# A word or two may sound like any language, so another must be this many times likelier to be taken.
SWITCHING_ODDS, SWITCHING_ODDS_WHEN_BRIEF, BRIEF_S = 4, 100, 1.5


class Whisper:
    def __init__(self, name: str, hardware: Hardware) -> None:
        with fetching(name, "stt"):
            source = hub.pretrained(name, "preprocessor_config.json")
            self._processor: Any = WhisperProcessor.from_pretrained(source)
            self._model: Any = WhisperForConditionalGeneration.from_pretrained(source, dtype=hardware.dtype)
        self._model.to(hardware.device)
        hardware.compress(self._model)
        self._hardware = hardware
        encoder = self._model.get_encoder()
        shorten = hardware.is_cpu and encoder.config.d_model > TINY_WIDTH
        self._encoders = {
            FULL_WINDOW_S: encoder,
            SHORT_WINDOW_S: _shortened(encoder) if shorten else None,
        }
        vad_model = packaged_model()
        assert vad_model
        self._vad = Silero(vad_model)
        tokens = getattr(self._model.generation_config, "lang_to_id", None) or {"<|en|>": 0}
        self._language_tokens = {name.strip("<|>"): token for name, token in tokens.items()}
        self.languages: frozenset[str] | None = frozenset(self._language_tokens)
        self.read(np.zeros(RATE, np.float32), None)  # The first run is several times slower.

    def transcribe(self, pcm: bytes, language: str | None, likely: str | None = None) -> Recognition:
        samples, texts = to_floats(self._voiced_part(pcm)), []
        for at in range(0, len(samples), FULL_WINDOW_S * RATE):
            text, language = self.read(samples[at : at + FULL_WINDOW_S * RATE], language, likely)
            texts.append(text)
        return Recognition(" ".join(texts).strip(), language or likely)

    @torch.inference_mode()
    def read(
        self, samples: np.ndarray[Any, Any], language: str | None, likely: str | None = None
    ) -> Recognition:
        seconds = len(samples) / RATE
        window_s = (
            SHORT_WINDOW_S if seconds <= SHORT_SPEECH_S and self._encoders[SHORT_WINDOW_S] else FULL_WINDOW_S
        )
        features = self._processor.feature_extractor(
            samples, sampling_rate=RATE, max_length=window_s * RATE, return_tensors="pt"
        ).input_features
        multilingual = getattr(self._model.generation_config, "is_multilingual", False)
        encoded = self._encoders[window_s](features.to(*self._hardware))
        language = language or (self._detect(encoded, likely or "en", seconds) if multilingual else "en")
        tokens = self._model.generate(
            encoder_outputs=encoded,
            max_new_tokens=8 + int(TOKENS_PER_S * seconds),
            language=language if multilingual else None,
        )
        text = str(self._processor.batch_decode(tokens, skip_special_tokens=True)[0]).strip()
        # Small language models answer worse to a lower-case start.
        return Recognition(text[:1].upper() + text[1:], language)

    def _detect(self, encoded: Any, likely: str, seconds: float) -> str:
        start = torch.tensor(
            [[self._model.generation_config.decoder_start_token_id]], device=self._hardware.device
        )
        logits = self._model(encoder_outputs=encoded, decoder_input_ids=start, use_cache=False).logits[0, -1]
        scores = dict(
            zip(self._language_tokens, logits[[*self._language_tokens.values()]].tolist(), strict=True)
        )
        scores[likely] += math.log(SWITCHING_ODDS_WHEN_BRIEF if seconds < BRIEF_S else SWITCHING_ODDS)
        return str(max(scores, key=scores.__getitem__))

    def _voiced_part(self, pcm: bytes) -> bytes:
        """Whisper hears words in silence and in noise, so it is given neither."""
        whole = pcm[: len(pcm) - len(pcm) % (2 * VAD_WINDOW)]
        voiced = np.flatnonzero(np.array(self._vad.meter()(whole) if whole else []) >= 0.5)
        if not len(voiced):
            return b""
        first, end = max(0, voiced[0] - MARGIN_WINDOWS), voiced[-1] + MARGIN_WINDOWS
        return pcm[2 * VAD_WINDOW * first : 2 * VAD_WINDOW * end]


def _shortened(encoder: Any) -> Any:
    """The same layers with fewer positions."""
    short = copy.deepcopy(encoder, memo={id(encoder.layers): encoder.layers})
    positions = encoder.config.max_source_positions * SHORT_WINDOW_S // FULL_WINDOW_S
    short.config.max_source_positions = positions
    short.embed_positions = torch.nn.Embedding(
        positions, encoder.config.d_model, _weight=encoder.embed_positions.weight[:positions]
    )
    return short
