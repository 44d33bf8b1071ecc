"""Finding speech in the output of Moshi's real codec."""

import numpy as np
import pytest
import torch
from transformers import MimiModel

from duplex.contract import Output
from duplex.input.loudness import loudness
from duplex.replies.speech_finder import SpeechFinder
from duplex_codecs.pcm import to_floats
from duplex_codecs.resample import resample
from tests.support.media import pieces, silence, speech


@pytest.mark.timeout(600)
def test_each_sentence_is_one_reply_and_loses_none_of_its_speech():
    mimi = MimiModel.from_pretrained("kyutai/mimi")
    said = to_floats(
        resample(silence(2) + speech("france") + silence(1.5) + speech("stop") + silence(2), 16_000, 24_000)
    )
    noisy = said + np.random.default_rng(0).normal(0, 150 / 32_768, len(said)).astype(np.float32)
    with torch.inference_mode():
        decoded = mimi(torch.from_numpy(noisy)[None, None], num_quantizers=8).audio_values[0, 0].numpy()
    # The last frame is the codec's padding, which a live stream does not have.
    frames, finder = pieces((decoded.clip(-1, 1) * 32_767).astype("<i2").tobytes(), 3840)[:-1], SpeechFinder()
    found = [each for frame in frames for each in finder.feed(Output(0, frame))]
    heard = b"".join(each.pcm for each in found)
    assert sum(each.end_of_turn for each in found) == 2 and found[-1].end_of_turn
    assert all(frame in heard for frame in frames if loudness(frame) > 500)
