"""MiniCPM-o 4.5, in this process."""

import io
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from transformers import AutoModel

from duplex import Capabilities, Model, Open, Unit
from duplex.errors import CallError
from duplex.model import Envelope
from duplex.timeline import RATE
from duplex_codecs.files import decode_audio
from duplex_codecs.pcm import to_floats, to_wav
from gateway.base.errors import UserError
from gateway.prompts.minicpm import (
    MINICPM_CONTEXT_TOKENS,
    MINICPM_FEATURES,
    MINICPM_INSTRUCTIONS,
    MINICPM_WINDOW_TOKENS,
    SAMPLING_KEYS,
    sampling_config,
    sliding_window,
)
from gateway.prompts.record import system_prompt

DEFAULT_VOICE = "assets/HT_ref_audio.wav"


class MiniCpmO(Model):
    """The model object holds one session, so there is one slot whatever `--slots` says."""

    def __init__(
        self,
        checkpoint: str = "openbmb/MiniCPM-o-4_5",
        voice: str | None = None,
        device: str = "cuda",
        window: int = MINICPM_WINDOW_TOKENS,
    ) -> None:
        self.capabilities = Capabilities(
            name="minicpm-o",
            context_tokens=window or MINICPM_CONTEXT_TOKENS,
            sliding_window=bool(window),
            features=MINICPM_FEATURES,
            sampling_keys=SAMPLING_KEYS - {"length_penalty", "force_listen_count"},
        )
        try:
            if voice is None:
                local = Path(checkpoint, DEFAULT_VOICE)
                voice = str(local) if local.exists() else hf_hub_download(checkpoint, DEFAULT_VOICE)
            self._default_voice = decode_audio(Path(voice).read_bytes(), RATE, longest_s=60)
            model = AutoModel.from_pretrained(
                checkpoint, trust_remote_code=True, attn_implementation="sdpa", torch_dtype=torch.bfloat16
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"cannot load {checkpoint} or its voice ({type(error).__name__}): check the connection to "
                "huggingface.co, or give the options checkpoint=FOLDER and voice=FILE"
            ) from error
        self._model: Any = model.eval().to(device).as_duplex(**sliding_window(window))
        self._callers: list[object] = []
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def open(self, call: Open) -> None:
        if self._callers:
            raise CallError("worker_busy", "MiniCPM-o serves one call per worker")
        self._sampling = sampling_config(call.persona)
        self._callers.append(self)
        voice = call.persona.reference_audio or self._default_voice
        # The model takes its voice only as a path. This one is ours, never a client's.
        self._folder = tempfile.TemporaryDirectory()
        self._voice_path = Path(self._folder.name, "voice.wav")
        self._voice_path.write_bytes(to_wav(voice, RATE))
        # `prepare` alone would leave the last caller's audio in the audio encoder's cache.
        self._model.model.reset_session()
        self._model.prepare(
            prefix_system_prompt=system_prompt(call, MINICPM_INSTRUCTIONS),
            ref_audio=to_floats(voice),
            prompt_wav_path=str(self._voice_path),
        )

    def listen(self, unit: Unit) -> Iterator[Envelope]:
        frames = [Image.open(io.BytesIO(image)).convert("RGB") for image in unit.images]
        fed = self._model.streaming_prefill(audio_waveform=unit.audio, frame_list=frames, max_slice_nums=1)
        if not fed["success"]:
            raise CallError("model_error", f"MiniCPM-o could not take unit {unit.index}: {fed.get('reason')}")
        result = self._generate(unit.force_listen)
        if result["is_listen"]:
            yield {"end_of_turn": True}  # Its waveform is a second of zeros.
        else:
            yield {
                "audio": result["audio_waveform"],
                "text": result["text"],
                "end_of_turn": result["end_of_turn"],
            }

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()
            self._callers.clear()

    def _generate(self, force_listen: bool) -> dict[str, Any]:
        # The checkpoint can force only its opening units to listen, so for one unit the opening never ends.
        # Its break event would silence it too, but would also throw away the unit's audio.
        opening_units = self._model.force_listen_count
        if force_listen:
            self._model.force_listen_count = sys.maxsize
            self._end_turn()
        try:
            return dict(
                self._model.streaming_generate(prompt_wav_path=str(self._voice_path), **self._sampling)
            )
        finally:
            self._model.force_listen_count = opening_units

    @torch.no_grad()
    def _end_turn(self) -> None:
        """Close a reply as the model itself would have, so that none of it runs on into the next."""
        model = self._model
        if model.current_turn_ended:
            return
        model.total_ids.append(model.turn_eos_token_id)
        model.decoder.feed(model.decoder.embed_token(model.turn_eos_token_id))
        model.current_turn_ended = True
        model.tts_text_start_pos, model.tts_past_key_values, model.tts_current_turn_start_time = 0, None, None
        model._reset_token2wav_for_new_turn()
