import io
from contextlib import suppress

import av
from hypothesis import given
from hypothesis import strategies as st

from duplex_codecs import MediaError
from duplex_codecs.ogg import OggReader, OggWriter
from tests.support.media import noise, pieces, rms, tone


def written(sound):
    writer = OggWriter(24_000)
    return writer.headers() + b"".join(map(writer.feed, pieces(sound, 3840)))


STREAM = written(noise(0.8, 24_000))


def test_ffmpeg_reads_our_pages_and_we_read_its_own():
    with (
        av.open(io.BytesIO(written(tone(0.8, 24_000)))) as ours,
        av.open(file := io.BytesIO(), "w", "ogg") as theirs,
    ):
        frames, stream = list(ours.decode()), theirs.add_stream("libopus", 48_000, layout="mono")
        for frame in (*frames, None):
            theirs.mux(stream.encode(frame))
    heard = OggReader(24_000).feed(file.getvalue())
    assert sum(frame.samples for frame in frames) == 38_400
    assert 38_400 <= len(heard) < 40_000 and abs(rms(heard) / rms(tone(1)) - 1) < 0.1


@given(st.integers(1, 2000))
def test_any_chunking_gives_the_same_sound(size):
    assert b"".join(map(OggReader(24_000).feed, pieces(STREAM, size))) == OggReader(24_000).feed(STREAM)


@given(st.integers(0, len(STREAM)), st.binary(max_size=300))
def test_damage_is_a_media_error_or_whole_samples(at, junk):
    with suppress(MediaError):
        assert len(OggReader(24_000).feed(STREAM[:at] + junk + STREAM[at + len(junk) :])) % 2 == 0
