"""Decodes, scales and tiles the frames that the slicer has chosen."""

from typing import Any

from duplex.contract import Unit
from duplex.input.slicer import Slice
from duplex_codecs import EncodedPicture, MediaError, composite, fit
from duplex_codecs.pictures import Picture, encode_jpeg

THUMBNAIL_SIDE, THUMBNAIL_QUALITY = 240, 70
LARGEST_SAVED = 1280 * 720


def saved(picture: Picture) -> bytes:
    """A frame for a saved session, in which `render` finds it again."""
    return picture.data if isinstance(picture, EncodedPicture) else fit(picture, LARGEST_SAVED)


def render(chosen: Slice, budget: int) -> tuple[Unit, list[MediaError]]:
    """The unit, and an error for each frame that was left out because it is damaged."""
    errors: list[MediaError] = []

    def fitted(picture: Any, most: int) -> bytes | None:
        try:
            return fit(EncodedPicture(picture) if isinstance(picture, bytes) else picture, most)
        except MediaError as error:
            errors.append(error)
            return None

    frames = [] if chosen.base is None else [chosen.base, *chosen.cells]
    base = tiled = None
    while frames and base is None:
        base = fitted(frames.pop(0), budget)
    if chosen.composite is not None:
        tiled = fitted(chosen.composite, 2 * budget)
    elif frames:
        cells: list[Picture] = [EncodedPicture(cell) if isinstance(cell, bytes) else cell for cell in frames]
        try:
            tiled = composite(cells, budget)
        except MediaError:
            intact = [cell for cell in cells if fitted(cell, 64)]
            tiled = composite(intact, budget) if intact else None
    unit = Unit(
        chosen.index, chosen.start, chosen.pcm, base, tiled, chosen.epoch, chosen.force_listen, chosen.filler
    )
    return unit, errors


def thumbnail(jpeg: bytes) -> bytes:
    """At a scale that the JPEG decodes to directly."""
    picture = EncodedPicture(jpeg)
    width, height = picture.size
    eighths = min(8, -(-8 * THUMBNAIL_SIDE // max(width, height)))
    return encode_jpeg(
        picture.pixels((-(-width * eighths // 8), -(-height * eighths // 8))), THUMBNAIL_QUALITY
    )
