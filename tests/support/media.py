"""Sounds and pictures for tests."""

import io
import wave
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

DATA = Path(__file__).parent.parent / "data"
RATE = 16_000


def tone(seconds, rate=RATE, hz=440, level=0.3):
    return (
        (np.sin(np.arange(round(seconds * rate)) * 2 * np.pi * hz / rate) * level * 32767)
        .astype("<i2")
        .tobytes()
    )


def silence(seconds, rate=RATE):
    return bytes(2 * round(seconds * rate))


def noise(seconds, rate=RATE, seed=0):
    return np.random.default_rng(seed).integers(-9000, 9000, round(seconds * rate), dtype="<i2").tobytes()


def level(value, seconds=1):
    """Constant samples: a counter that survives resampling."""
    return np.full(round(seconds * RATE), value, "<i2").tobytes()


def samples(pcm):
    return np.frombuffer(pcm, "<i2").astype(int)


def rms(pcm):
    return float(np.sqrt(np.mean(samples(pcm) ** 2.0))) if pcm else 0.0


def speech(name):
    with wave.open(str(DATA / f"q_{name}.wav")) as wav:
        return wav.readframes(wav.getnframes())


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def solid(colour, size=(64, 48), format="JPEG"):
    return encoded(Image.new("RGB", size, colour), format)


def shape_image(colour, size=(640, 480)):
    image = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 4
    ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return image


def shape(colour, size=(640, 480)):
    return encoded(shape_image(colour, size))


def with_stop_sign(image):
    """Over the middle of a 640x480 picture."""
    pen = ImageDraw.Draw(image := image.copy())
    pen.rectangle((308, 380, 332, 480), "grey")
    for radius, colour in ((205, "white"), (190, "#c8102e")):
        pen.regular_polygon((320, 215, radius), 8, fill=colour)
    pen.text((320, 215), "STOP", "white", ImageFont.load_default(125), "mm", stroke_width=3)
    return image


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def near(pixel, colour, tolerance=12):
    return np.abs(np.array(pixel, int) - np.array(colour)).max() <= tolerance


def write_media(
    path,
    pcm=None,
    frames=(),
    *,
    audio="aac",
    video="libx264",
    rate=RATE,
    layout="mono",
    rotation=0,
    **options,
):
    """`frames` are (time in seconds, PIL image). `pcm` is mono at `rate`."""
    with av.open(str(path), "w", container_options=options) as container:
        sound = (
            container.add_stream(audio, rate=48_000 if audio == "libopus" else rate, layout=layout)
            if pcm
            else None
        )
        if frames:
            sight = container.add_stream(video, rate=30)
            sight.width, sight.height = frames[0][1].size
            sight.codec_context.time_base = Fraction(1, 1000)
            if rotation:
                sight.set_display_rotation(rotation)
            for time_s, image in frames:
                frame = av.VideoFrame.from_image(image)
                frame.pts, frame.time_base = round(time_s * 1000), Fraction(1, 1000)
                container.mux(sight.encode(frame))
            container.mux(sight.encode())
        if sound:
            frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], "s16", "mono")
            frame.sample_rate, frame.pts = rate, 0
            container.mux(sound.encode(frame))
            container.mux(sound.encode())
    return path
