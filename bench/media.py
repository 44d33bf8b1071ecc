"""Speech, and camera frames made by panning across a photograph from scikit-image's data."""

from functools import cache
from pathlib import Path

from PIL import Image

from tests.support.media import encoded, speech

PEERS = Path(__file__).parents[1] / ".venv-peers"
SIZES = {"480p": (640, 480), "720p": (1280, 720), "1080p": (1920, 1080)}
LOOP_S = 4


def talk():
    """At 16 kHz, with no long pause in which a server could rest."""
    return (speech("story") + speech("france") + speech("colour"))[: LOOP_S * 32_000]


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
    return encoded(frame(name, phase), quality=70)
