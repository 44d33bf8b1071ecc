"""Against a stand-in for the checkpoint, which needs a GPU."""

import wave
from pathlib import Path

import numpy as np

from duplex_codecs.pcm import to_wav
from gateway.models import minicpm_o
from tests.support.clients import b64, client
from tests.support.media import DATA, level, silence, solid
from tests.support.servers import gateway_for, until


class Checkpoint:
    force_listen_count, current_turn_ended, turn_eos_token_id = 0, True, 7

    def __init__(self):
        self.model = self.decoder = self
        self.total_ids, self.steps = [], []

    def eval(self):
        return self

    def as_duplex(self, **options):
        self.options = options
        return self

    def reset_session(self):
        self.steps.append("reset")

    def embed_token(self, token):
        return f"token {token}"

    def feed(self, embedding):
        self.steps.append(embedding)

    def _reset_token2wav_for_new_turn(self):
        self.steps.append("new vocoder cache")

    def to(self, device):
        return self

    def prepare(self, prefix_system_prompt, ref_audio, prompt_wav_path):
        with wave.open(prompt_wav_path) as wav:
            assert (wav.getframerate(), wav.getnframes()) == (16_000, len(ref_audio))
        self.steps.append("prepare")
        self.prompt, self.voice, self.path, self.generated, self.fed = (
            prefix_system_prompt,
            ref_audio,
            prompt_wav_path,
            0,
            [],
        )

    def streaming_prefill(self, audio_waveform, frame_list, max_slice_nums):
        assert audio_waveform.dtype == np.float32 and all(frame.mode == "RGB" for frame in frame_list)
        self.fed.append((audio_waveform.any(), len(frame_list)))
        return {"success": len(audio_waveform) == 16_000}

    def streaming_generate(self, prompt_wav_path, temperature=0.7, top_k=20):
        listens = self.generated < self.force_listen_count or not self.fed[-1][0]
        self.generated, self.top_k = self.generated + 1, top_k
        self.current_turn_ended &= listens
        audio = np.full(24_000, 0 if listens else 0.25, np.float32)
        return {
            "is_listen": listens,
            "text": "" if listens else "word ",
            "audio_waveform": audio,
            "end_of_turn": False,
        }


async def test_voice_forced_listening_and_dropped_listen_results(monkeypatch):
    checkpoint = Checkpoint()
    monkeypatch.setattr(minicpm_o.AutoModel, "from_pretrained", lambda name, **options: checkpoint)
    async with (
        gateway_for(minicpm_o.MiniCpmO(voice=str(DATA / "q_see.wav"))) as server,
        client(server) as call,
    ):
        options = {"reference_audio": b64(to_wav(level(8192), 16_000)), "sampling": {"top_k": 3}}
        await call.configure(instructions="Be kind.", gateway=options)
        await call.frame(solid("red"))
        await call.append(silence(1) + level(5))
        await call.next("response.output_audio_transcript.delta")
        await call.send("response.cancel")
        await call.append(level(5, 2) + silence(1))
        await call.finish()
        await until(lambda: not Path(checkpoint.path).exists())
    assert (checkpoint.prompt, set(checkpoint.voice), checkpoint.top_k) == ("Be kind.", {0.25}, 3)
    assert checkpoint.steps == ["reset", "prepare", "token 7", "new vocoder cache"]
    assert checkpoint.options["sliding_window_mode"] == "basic"
    assert checkpoint.fed == [(False, 1), (True, 0), (True, 0), (True, 0), (False, 0)]
    assert (
        call.text() == "word word "
        and len(call.audio(call.all("response.done")[1]["response"]["id"])) == 32_000
    )
