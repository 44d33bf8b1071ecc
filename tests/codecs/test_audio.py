import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_codecs import MediaError, pcm
from duplex_codecs.pcm import AudioFormat
from duplex_codecs.resample import resample
from duplex_codecs.stream import AudioDecoder, AudioEncoder
from tests.support.media import noise, rms, samples, tone

RATES = [8000, 11_025, 16_000, 22_050, 24_000, 44_100, 48_000, 96_000, 192_000]
sizes = st.lists(st.integers(1, 8000), min_size=1, max_size=8).filter(lambda sizes: sum(sizes) > 100)


def in_pieces(data, sizes):
    for size in itertools.cycle(sizes):
        if not data:
            return
        yield data[:size]
        data = data[size:]


@given(
    sizes,
    st.sampled_from(RATES),
    st.sampled_from(["pcm16", "float32", "ulaw", "alaw"]),
    st.integers(0, 16_000),
)
def test_any_chunking_decodes_to_the_same_samples(sizes, rate, encoding, at_least):
    data, source = pcm.encode(tone(0.3, rate), encoding), AudioFormat(encoding, rate)
    decoder = AudioDecoder(source, 16_000)
    chunked = b"".join(decoder.feed(piece, at_least) for piece in in_pieces(data, sizes)) + decoder.flush()
    assert chunked == AudioDecoder(source, 16_000).feed(data)


@pytest.mark.parametrize("rate", RATES)
def test_each_second_in_gives_a_whole_second_out_at_once(rate):
    decoder = AudioDecoder(AudioFormat("pcm16", rate), 16_000)
    assert [len(decoder.feed(noise(1, rate), at_least=16_000)) for _ in range(3)] == [32_000] * 3


@given(sizes, st.sampled_from(RATES), st.sampled_from(RATES))
def test_a_reply_keeps_its_length(sizes, model_rate, client_rate):
    reply, encoder = tone(0.101, model_rate), AudioEncoder(AudioFormat("pcm16", client_rate))
    sent = b"".join(
        encoder.feed(piece, model_rate) for piece in in_pieces(reply, [2 * size for size in sizes])
    )
    assert len(sent + encoder.finish()) // 2 == len(reply) // 2 * client_rate // model_rate


def test_resampling_keeps_the_tone_and_rejects_aliases():
    error = samples(resample(tone(1, 44_100), 44_100, 16_000)) - samples(tone(1))
    assert np.abs(error[100:-100]).max() <= 3
    assert rms(resample(tone(1, 48_000, hz=11_000), 48_000, 16_000)[400:-400]) < 10


@pytest.mark.parametrize(
    ("law", "known"), [("ulaw", {0xFF: 0, 0x00: -32124, 0x80: 32124}), ("alaw", {0xD5: 8, 0x2A: -32256})]
)
def test_g711_has_the_standard_levels_and_survives_a_round_trip(law, known):
    assert list(samples(pcm.decode(bytes(known), law))) == list(known.values())
    error = samples(pcm.decode(pcm.encode(tone(0.1), law), law)) - samples(tone(0.1))
    assert np.sqrt(np.mean(error**2)) < rms(tone(0.1)) / 50


def test_float32_is_exact_and_clips():
    assert pcm.decode(pcm.encode(noise(0.1), "float32"), "float32") == noise(0.1)
    assert list(samples(pcm.decode(np.float32([3e38, -2]).tobytes(), "float32"))) == [32767, -32768]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_sample_costs_only_its_piece(bad):
    decoder = AudioDecoder(AudioFormat("float32", 16_000), 16_000)
    assert decoder.feed(np.float32([0.5]).tobytes(), at_least=100) == b""
    with pytest.raises(MediaError, match="NaN"):
        decoder.feed(np.float32([0, bad]).tobytes())
    assert list(samples(decoder.feed(np.float32([0.25]).tobytes()))) == [16384, 8192]
