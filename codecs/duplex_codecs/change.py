"""Whether one picture shows something that another does not, judged by thumbnails."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from duplex_codecs.pictures import EncodedPicture, Pixels

SIDE = 16
# A picture has changed if this share of its thumbnail differs by this many levels, which noise does not.
CHANGED_SHARE, CHANGED_LEVELS = 0.03, 30
_GRIDS = [(2, 2), (1, 2), (1, 3), *((columns, 1) for columns in range(1, 30) if columns != 4)]


def differs(one: bytes, other: bytes) -> bool:
    if one is other:
        return False
    first, second = (EncodedPicture(each).pixels((SIDE, SIDE)) for each in (one, other))
    return _lies_outside(first, second, second)


def shows_more(composite: bytes, base: bytes) -> bool:
    """Whether any of the composite's cells differs from the base frame."""
    tiled, frame = EncodedPicture(composite), EncodedPicture(base)
    stretch = tiled.size[0] / tiled.size[1] * frame.size[1] / frame.size[0]
    # Seams shift the cells a little and darken their rims. So each inner pixel may match any near its place.
    near = sliding_window_view(frame.pixels((SIDE, SIDE)), (3, 3), axis=(0, 1))
    darkest, brightest = near.min(axis=(3, 4)), near.max(axis=(3, 4))
    # The grid is told by the composite's shape. One cell and four have the same, so both are tried.
    for columns, rows in (grid for grid in _GRIDS if abs(grid[0] / grid[1] / stretch - 1) < 0.1):
        canvas = tiled.pixels((SIDE * columns, SIDE * rows)).reshape(rows, SIDE, columns, SIDE, 3)
        cells = canvas.swapaxes(1, 2).reshape(-1, SIDE, SIDE, 3)[:, 1:-1, 1:-1]
        if not any(_lies_outside(cell, darkest, brightest) for cell in cells):
            return False
    return True


def _lies_outside(pixels: Pixels, darkest: Pixels, brightest: Pixels) -> bool:
    levels = pixels.astype(np.int16)
    beyond = np.maximum(darkest - levels, levels - brightest).max(axis=2)
    return bool((beyond > CHANGED_LEVELS).mean() > CHANGED_SHARE)
