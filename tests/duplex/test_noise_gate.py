"""The noise gate spares Silero a quiet room, and no speech."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex.config import VoiceDetection
from duplex.input.noise_gate import HOLD_WINDOWS, LEAD_WINDOWS, WINDOW_BYTES, NoiseGate
from duplex.input.turn_detector import VAD_WINDOW, TurnDetector
from gateway.models.silero import Silero, packaged_model
from tests.support.media import pieces, samples, silence, speech


def measured(levels, windows_at_a_time):
    """The windows that reach the meter, by their last sample, and the probabilities."""
    seen = []

    def meter(pcm):
        seen.extend(samples(pcm)[VAD_WINDOW - 1 :: VAD_WINDOW].tolist())
        return [1.0] * (len(pcm) // WINDOW_BYTES)

    gate, pcm = NoiseGate(meter, lambda: meter), np.repeat(levels, VAD_WINDOW).astype("<i2").tobytes()
    return seen, [each for piece in pieces(pcm, windows_at_a_time * WINDOW_BYTES) for each in gate(piece)]


def test_only_a_sound_and_its_surroundings_are_measured():
    seen, _ = measured([30] * 100 + [70] + [30] * 100, 3)
    assert seen[2 * HOLD_WINDOWS - 1 :] == [30] * LEAD_WINDOWS + [70] + [30] * (HOLD_WINDOWS - 1)


def test_a_loud_room_is_always_measured():
    assert measured([150] * 500, 3)[0] == [150] * 500


@given(
    st.lists(st.tuples(st.sampled_from([0, 30, 70, 5000]), st.integers(1, 40)), min_size=1),
    st.integers(2, 50),
)
def test_how_the_audio_is_cut_changes_nothing(runs, size):
    levels = [level for level, count in runs for _ in range(count)]
    assert measured(levels, size) == measured(levels, 1)


@pytest.mark.parametrize(("gain", "noise"), [(1, 0), (1, 33), (0.1, 8), (0.03, 33)])
def test_speech_after_a_long_quiet_is_heard_as_early_as_without_it(gain, noise):
    silero, lags = Silero(packaged_model()), []
    for name in ("colour", "see", "france", "story", "stop"):
        voice = samples(silence(8) + speech(name)) * gain
        pcm = (voice + np.random.default_rng(0).normal(0, noise, len(voice))).clip(-32768, 32767)
        plain, gated = (
            next(TurnDetector(VoiceDetection(), 0).feed(pcm.astype("<i2").tobytes(), meter, lambda *_: False))
            for meter in (silero.meter(), silero.gated_meter())
        )
        lags.append((gated.at - plain.at) // VAD_WINDOW)
    assert np.median(lags) <= 0 and max(lags) <= 1
