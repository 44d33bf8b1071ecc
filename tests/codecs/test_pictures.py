import math
import random
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from duplex_codecs import EncodedPicture, MediaError, composite, fit
from duplex_codecs.tiler import tile
from tests.support.media import encoded, near, opened, shape, solid
from tests.support.vllm_omni import vllm_omni

BUDGET = 448 * 448
RED, BLUE = (255, 0, 0), (0, 0, 255)


@pytest.mark.parametrize("count", range(1, 11))
def test_the_full_size_composite_is_pixel_identical_to_vllm_omnis(count):
    reference = vllm_omni("experimental.fullduplex.video_stacking")
    choose, pixels = random.Random(count), np.random.default_rng(count)
    families = [
        [(64, 48)],
        [(48, 64)],
        [(20, 70)],
        [(50, 50)],
        [(50, 20), (20, 50), (50, 50)],
        [(64, 48), (33, 71), (1, 1), (90, 31)],
    ]
    for family in families * 3:
        sizes = [choose.choice(family) for _ in range(count)]
        frames = [
            encoded(Image.fromarray(pixels.integers(0, 256, (h, w, 3), np.uint8)), "PNG") for w, h in sizes
        ]
        ours = tile([EncodedPicture(frame) for frame in frames], 0)
        assert np.array_equal(ours, np.asarray(reference.concat_frames(frames))), sizes


@given(
    st.lists(st.tuples(st.integers(1, 900), st.integers(1, 900)), min_size=1, max_size=6),
    st.integers(500, 300_000),
)
def test_budgets_hold_and_nothing_is_enlarged(sizes, budget):
    pictures = [EncodedPicture(solid("red", size)) for size in sizes]
    base, tiled = opened(fit(pictures[0], budget)).size, opened(composite(pictures, budget)).size
    assert math.prod(base) <= budget and math.prod(tiled) <= 2 * budget
    assert base[0] <= sizes[0][0] and base[1] <= sizes[0][1]
    full = tile(pictures, 0).shape
    assert tiled[0] <= full[1] and tiled[1] <= full[0]


@pytest.mark.parametrize("size", [(640, 480), (1280, 720), (1920, 1080), (1294, 964), (641, 361)])
def test_a_bounded_composite_is_no_smaller_than_the_model_sees_and_has_clean_edges(size):
    colours = [RED, BLUE, (0, 255, 0), (255, 255, 0)]
    canvas = tile([EncodedPicture(solid(colour, size)) for colour in colours], BUDGET)
    assert BUDGET <= canvas.shape[0] * canvas.shape[1] <= 2 * BUDGET
    assert all(map(near, [canvas[0, 0], canvas[0, -1], canvas[-1, 0], canvas[-1, -1]], colours))
    assert not canvas[canvas.shape[0] // 2].any()


def test_a_jpeg_that_needs_no_change_keeps_its_bytes():
    assert fit(EncodedPicture(solid("red")), BUDGET) == solid("red")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_pictures_are_turned_upright(format):
    sideways, exif = Image.new("RGB", (80, 40), BLUE), Image.Exif()
    sideways.paste(RED, (0, 0, 40, 40))
    exif[0x0112] = 6
    upright = opened(fit(EncodedPicture(encoded(sideways, format, exif=exif)), 0))
    assert upright.size == (40, 80)
    assert near(upright.getpixel((20, 10)), RED) and near(upright.getpixel((20, 70)), BLUE)


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("L", (33, 17), 90), "JPEG", (90, 90, 90)),
        (Image.new("CMYK", (33, 17), (0, 255, 255, 0)), "JPEG", RED),
        (Image.new("RGBA", (33, 17), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("I;16", (33, 17), 90 * 256), "PNG", (90, 90, 90)),
        (Image.new("RGB", (33, 17), RED).quantize(), "PNG", RED),
        (Image.new("RGB", (1, 1), RED), "JPEG", RED),
    ],
)
def test_every_colour_mode_comes_out_clean(image, format, colour):
    picture = EncodedPicture(encoded(image, format))
    for jpeg in (fit(picture, 100), composite([picture], 0)):
        assert near(np.asarray(opened(jpeg))[-1, -1], colour)


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT")
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a JPEG"),
        (solid("red", format="GIF"), "not a JPEG"),
        (shape("red")[:3000], "cut off"),
        (b"\xff\xd8 nonsense", "header is damaged"),
        (png_header(50_000, 50_000), "50000x50000"),
        (png_header(64, 64), "damaged"),
        (shape("red")[:3000] + b"\xff\xd9", "damaged"),
    ],
    ids=range(7),
)
def test_a_bad_picture_names_its_cause(data, cause):
    with pytest.raises(MediaError, match=cause):
        fit(EncodedPicture(data), 0)


@given(
    st.sampled_from(["JPEG", "PNG", "WEBP"]),
    st.lists(st.tuples(st.integers(2, 700), st.integers(0, 255)), max_size=4),
)
def test_a_corrupted_picture_is_decoded_or_refused(format, damage):
    data = bytearray(solid("red", format=format))
    for place, value in damage:
        data[place % len(data)] = value
    try:
        jpeg = fit(EncodedPicture(bytes(data)), 1000)
    except MediaError:
        return
    assert math.prod(opened(jpeg).size) <= 1000


def test_cut_off_exif_is_no_reason_to_lose_a_picture():
    png = encoded(Image.new("RGB", (8, 6)), "PNG", exif=b"II*\0")
    assert b"eXIf" in png and EncodedPicture(png).size == (8, 6)
