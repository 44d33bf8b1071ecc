"""Speech, and camera frames made by panning across a photograph from scikit-image's data."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.media import encoded, samples, speech

PEERS = Path(__file__).parents[1] / ".venv-peers"
# The first three are what the page makes of a 480p camera for a model that reads 448 x 448 pixels.
SIZES = {
    "cell": (258, 193),
    "base": (517, 387),
    "video": (512, 384),
    "480p": (640, 480),
    "720p": (1280, 720),
    "1080p": (1920, 1080),
}
LOOP_S = 4
ROOM_NOISE = 33  # -60 dBFS


def talk():
    """At 16 kHz, with no long pause in which a server could rest."""
    return (speech("story") + speech("france") + speech("colour"))[: LOOP_S * 32_000]


def conversation():
    """One side of it: the caller speaks for a third of the time, in a room that is never silent."""
    voice = samples(talk() + bytes(2 * len(talk())))
    noise = np.random.default_rng(0).normal(0, ROOM_NOISE, len(voice))
    return (voice + noise).clip(-32768, 32767).astype("<i2").tobytes()


def muted():
    return bytes(len(talk()))


def photograph(name):
    return next(PEERS.glob(f"lib/*/site-packages/skimage/data/{name}"))


@cache
def frame(name, phase):
    """`phase` runs from 0 to 1."""
    photo = Image.open(photograph("motorcycle_left.png"))
    width = 620
    left, height = (photo.width - width) * abs(1 - 2 * phase), width * SIZES[name][1] / SIZES[name][0]
    return photo.resize(SIZES[name], Image.Resampling.LANCZOS, (left, 0, left + width, height))


@cache
def jpeg(name, phase):
    return encoded(frame(name, phase), quality=80 if name in ("base", "cell") else 70)
