"""What is costly is refused before the work, and what a browser or a player shows comes out right."""

import tracemalloc
from contextlib import suppress

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from duplex_codecs import EncodedPicture, MediaError, fit
from duplex_codecs.files import TimedAudio, TimedFrame, decode_audio, read_media
from duplex_codecs.headers import MAX_JPEG_SCANS
from duplex_codecs.opus import OpusDecoder, OpusEncoder
from duplex_codecs.work import may_go_on
from tests.support import awkward
from tests.support.media import encoded, near, opened, pieces, rms, samples, speech, tone

UNDO = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
UNDO |= {7: "TRANSVERSE", 8: "ROTATE_270"}


def read(path, kind):
    return [piece for piece in read_media(path, 16_000) if isinstance(piece, kind)]


def is_clean(picture):
    return (
        picture.size == (320, 240)
        and np.abs(picture.pixels((320, 240)) - np.asarray(awkward.quadrants(), int)).mean() < 3
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (awkward.many_scans(50_000), "scans"),
        (awkward.many_comments(), "segments"),
        (awkward.many_chunks(), "chunks"),
        (awkward.tiny_webp(8000), "8000x8000"),
        (encoded(Image.new("1", (6000, 6000)), "PNG"), "6000x6000"),
        *((awkward.packed_side_data(kind, 1000), "compressed") for kind in (b"iCCP", b"zTXt", b"iTXt")),
    ],
    ids=range(8),
)
def test_a_costly_picture_is_refused_from_its_header(data, cause):
    with pytest.raises(MediaError, match=cause):
        EncodedPicture(data)


@pytest.mark.parametrize(
    "data",
    [
        awkward.clean_jpeg().replace(b"\xff\xda", b"\0\0\0\xff\xda", 1),
        awkward.clean_jpeg().replace(b"JFIF\0\1", b"JFIF\0\2", 1),
        awkward.clean_jpeg() + b"\xff\xda a motion photo's video" * 100,
        encoded(awkward.quadrants(), progressive=True),
        awkward.packed_side_data(b"zTXt", 5),
    ],
    ids=["stray bytes", "revision", "trailer", "progressive", "compressed texts"],
)
def test_a_jpeg_that_browsers_show_is_read(data):
    assert is_clean(EncodedPicture(fit(EncodedPicture(data), 0)))


@pytest.mark.parametrize("orientation", UNDO)
def test_every_orientation_comes_out_upright_as_a_frame_and_as_a_file(orientation, tmp_path):
    (exif := Image.Exif())[0x0112] = orientation
    data = encoded(awkward.quadrants().transpose(Image.Transpose[UNDO[orientation]]), exif=exif)
    (tmp_path / "photo.jpg").write_bytes(data)
    assert is_clean(EncodedPicture(data)) and is_clean(read(tmp_path / "photo.jpg", TimedFrame)[0].picture)


def test_joined_transport_streams_keep_all_their_pictures(tmp_path):
    sound = [samples(tone(2, 48_000))]
    parts = [awkward.sound_file("mpegts", "mp2", sound, greys=[grey] * 50) for grey in (60, 200)]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    sights = read(tmp_path / "joined.ts", TimedFrame)
    assert np.diff([sight.time_s for sight in sights]) == pytest.approx(0.04, abs=0.001) and len(sights) > 97
    assert near(sights[-1].picture.pixels((1, 1))[0, 0], (200,) * 3)
    assert sum(len(sound.pcm) for sound in read(tmp_path / "joined.ts", TimedAudio)) == pytest.approx(
        128_000, rel=0.03
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_stereo_is_as_loud_in_and_out_of_phase(sign):
    left = samples(tone(1, 48_000))
    pcm = decode_audio(awkward.sound_file("wav", "pcm_s16le", [left, sign * left]), 16_000, 60)
    assert rms(pcm) == pytest.approx(rms(tone(1)), rel=0.01)


@pytest.mark.parametrize(
    ("curve", "signal"), [(18, (0.6, 0.33, 0.22)), (16, (0.5, 0.38, 0.31))], ids=["HLG", "PQ"]
)
def test_hdr_video_keeps_its_colour(curve, signal, tmp_path):
    """A strong orange-red, which is a dull brown if its signal is read as ordinary video."""
    with av.open(str(tmp_path / "hdr.mkv"), "w") as file:
        stream = file.add_stream("ffv1", 25, width=64, height=64, pix_fmt="yuv420p10le")
        stream.color_trc, stream.color_primaries, stream.colorspace = curve, 9, 9
        rgb = np.full((64, 64, 3), np.multiply(signal, 65_535), np.uint16)
        frame = av.VideoFrame.from_ndarray(rgb, "rgb48le").reformat(format="yuv420p10le", dst_colorspace=9)
        frame.color_trc, frame.color_primaries = curve, 9
        file.mux(stream.encode(frame) + stream.encode())
    red, green, blue = read(tmp_path / "hdr.mkv", TimedFrame)[0].picture.pixels((8, 8))[4, 4].tolist()
    assert red > green > blue and red - blue > 1.25 * 255 * (signal[0] - signal[2])


def test_an_absurd_sample_rate_is_refused():
    with pytest.raises(MediaError, match="50000001 Hz"):
        decode_audio(awkward.wav_at(50_000_001), 16_000, 60)


def test_decoding_stops_at_the_next_step_once_it_is_not_wanted():
    steps = iter([True] * 3)
    token = may_go_on.set(lambda: next(steps, False))
    try:
        with pytest.raises(MediaError, match="too long"):
            decode_audio(awkward.wav_at(16_000), 16_000, 60)
    finally:
        may_go_on.reset(token)


SEEDS = [
    awkward.clean_jpeg(),
    awkward.many_scans(3, 64),
    encoded(awkward.quadrants(), "PNG"),
    awkward.tiny_webp(64),
]


@given(
    st.sampled_from(SEEDS),
    st.integers(2, 700),
    st.integers(1, 60),
    st.integers(0, 20_000),
    st.binary(max_size=2),
)
def test_no_repeated_or_damaged_stretch_makes_a_picture_costly(seed, start, length, times, damage):
    data = seed[:start] + (damage + seed[start : start + length]) * times + seed[start:]
    tracemalloc.start()
    try:
        with suppress(MediaError):
            picture = EncodedPicture(data)
            assert (
                picture._header.is_baseline
                or data.count(b"\xff\xda") <= MAX_JPEG_SCANS
                or data[:2] != b"\xff\xd8"
            )
            assert np.prod(opened(fit(picture, 1000)).size) <= 1000
        assert tracemalloc.get_traced_memory()[1] < 4 * len(data) + 8_000_000
    finally:
        tracemalloc.stop()


@given(st.lists(st.tuples(st.integers(4, 43), st.integers(0, 255)), max_size=4))
def test_no_damaged_wav_header_gives_more_than_the_limit(damage):
    data = bytearray(awkward.wav_at(16_000)[:4000])
    for place, value in damage:
        data[place] = value
    with suppress(MediaError):
        assert len(decode_audio(bytes(data), 16_000, 1)) <= 32_000


def test_a_lost_opus_packet_is_restored_from_the_next_or_else_guessed():
    errors = []
    for loss_percent in (0, 10):
        encoder, whole, lossy = OpusEncoder(16_000, loss_percent), OpusDecoder(16_000), OpusDecoder(16_000)
        packets, wanted, got = (
            [encoder.encode(piece) for piece in pieces(speech("story")[:51_200], 640)],
            b"",
            b"",
        )
        for number, packet in enumerate(packets):
            heard = whole.decode(packet)
            if number % 10 == 5:
                wanted, got = wanted + heard, got + lossy.conceal(320, packets[number + 1])
            else:
                lossy.decode(packet)
        assert rms(got) > rms(wanted) / 3
        errors.append(np.std(samples(got) - samples(wanted)) / rms(wanted))
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize("kind", ["lossy", "lossless", "animated"])
def test_every_kind_of_webp_shows_its_colour_on_white(kind):
    image = Image.new("RGBA", (320, 240), (200, 30, 90, 255))
    image.paste((0, 0, 0, 0), (160, 0, 320, 240))
    options = {
        "lossless": kind == "lossless",
        "save_all": kind == "animated",
        "append_images": [image.rotate(20)],
    }
    pixels = EncodedPicture(encoded(image, "WEBP", **options)).pixels((80, 60))
    assert near(pixels[30, 10].tolist(), (200, 30, 90), 5) and near(pixels[30, 70].tolist(), (255,) * 3, 1)
