"""Inputs that are costly to read, or that are odd and yet ordinary."""

import io
import json
import struct
import zlib

import av
import numpy as np
from PIL import Image

from duplex_codecs.pcm import to_wav
from tests.support.media import encoded, samples, tone


def quadrants():
    """Every turn and flip of it shows."""
    return Image.fromarray(np.uint8([[30, 90], [160, 230]]).repeat(120, 0).repeat(160, 1)).convert("RGB")


def clean_jpeg():
    return encoded(quadrants(), quality=90)


def many_scans(count, side=2048):
    data = encoded(Image.new("L", (side, side), 128), progressive=True)
    scan = bytearray(data[data.rindex(b"\xff\xda") : -2])
    scan[9] = 0  # As a first pass at full precision, the last scan may be repeated without a warning.
    return data[:-2] + bytes(scan) * count + data[-2:]


def many_comments():
    return b"\xff\xd8" + b"\xff\xfe\x00\x02" * 1_000_000 + clean_jpeg()[2:]


def many_chunks():
    data, empty = encoded(quadrants(), "PNG"), b"\0\0\0\0tEXt" + struct.pack(">I", zlib.crc32(b"tEXt"))
    return data[:33] + empty * 100_000 + data[33:]


def tiny_webp(side):
    """A lossless picture of one colour, in a few dozen bytes."""
    bits = 0x2F | side - 1 << 8 | side - 1 << 22 | 1 << 36
    for place, value in enumerate((128, 128, 128, 200, 0)):
        bits |= (0b101 | value << 3) << 43 + 11 * place
    return b"RIFF" + struct.pack("<I8sI", 26, b"WEBPVP8L", 14) + bits.to_bytes(14, "little")


def wav_at(rate):
    data = to_wav(tone(5), 16_000)
    return data[:24] + struct.pack("<II", rate, 2 * rate) + data[32:]


def sound_file(container, codec, channels, rate=48_000, greys=()):
    """With 25 frames a second of `greys`, if there are any."""
    layout = "stereo" if len(channels) == 2 else "mono"
    with av.open(buffer := io.BytesIO(), "w", container) as file:
        sound = file.add_stream(codec, rate, layout=layout)
        if greys:
            video = file.add_stream("mpeg2video", 25, width=320, height=240)
            frames = [av.VideoFrame.from_image(Image.new("RGB", (320, 240), (grey,) * 3)) for grey in greys]
            file.mux([packet for frame in [*frames, None] for packet in video.encode(frame)])
        block = av.AudioFrame.from_ndarray(np.stack(channels).astype("<i2"), "s16p", layout)
        block.rate, block.pts = rate, 0
        file.mux(sound.encode(block) + sound.encode())
    return buffer.getvalue()


def long_mp3():
    return sound_file("mp3", "libmp3lame", [samples(tone(59, 48_000))] * 2)


def update_with(settings):
    return json.dumps({"type": "session.update", "session": {f"k{i:08}": 1 for i in range(settings)}})


def packed_side_data(kind, count):
    """A PNG with chunks that each unpack to a megabyte."""
    head = {b"iCCP": b"name\0\0", b"zTXt": b"name\0\0", b"iTXt": b"name\0\1\0\0\0"}[kind]
    body, data = kind + head + zlib.compress(b"a" * 1_000_000), encoded(quadrants(), "PNG")
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    return data[:33] + chunk * count + data[33:]
