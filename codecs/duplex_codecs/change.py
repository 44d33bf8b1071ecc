"""Whether and where one image shows something that another does not, judged by thumbnails."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from duplex_codecs.pictures import EncodedPicture, Pixels, Size, encode_jpeg

SIDE = 16
THUMBNAIL = (SIDE, SIDE)
# An image has changed if this share of its thumbnail differs by this many levels, which noise does not.
CHANGED_SHARE, CHANGED_LEVELS = 0.03, 30
# Between two frames of one second a camera drifts little, so a fainter and smaller change stands out.
SUDDEN_SHARE, SUDDEN_LEVELS = 0.015, 15
MARGIN = 3  # Thumbnail pixels that are kept around a change.
_GRIDS = [(2, 2), (1, 2), (1, 3), *((columns, 1) for columns in range(1, 30) if columns != 4)]

Grid = tuple[int, int]
# Left, top, right and bottom, as shares of an image.
Region = tuple[float, float, float, float]
WHOLE: Region = (0, 0, 1, 1)


def differs(one: bytes, other: bytes) -> bool:
    if one is other:
        return False
    first, second = (EncodedPicture(each).pixels(THUMBNAIL).astype(np.int16) for each in (one, other))
    return bool((np.abs(first - second).max(axis=2) > CHANGED_LEVELS).mean() > CHANGED_SHARE)


def cropped(image: bytes, region: Region) -> bytes:
    if region == WHOLE:
        return image
    picture = EncodedPicture(image)
    left, top, right, bottom = (share * side for share, side in zip(region, 2 * picture.size, strict=True))
    part = picture.pixels(picture.size)[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
    return encode_jpeg(np.ascontiguousarray(part))


def shows_more(composite: bytes, base: bytes) -> bool:
    """Whether any of the composite's cells differs from the base frame."""
    tiled, frame = EncodedPicture(composite), EncodedPicture(base)
    thumbnail = frame.pixels(THUMBNAIL)
    return all(
        any(
            _changed(cell, thumbnail, CHANGED_LEVELS).mean() > CHANGED_SHARE
            for cell in _cells(tiled, grid, THUMBNAIL)
        )
        for grid in _grids(tiled, frame)
    )


class SuddenChanges:
    """Follows a camera from frame to frame, through each unit's base frame and the cells of its composite."""

    def __init__(self) -> None:
        self._last: Pixels | None = None

    def feed(self, base: bytes, composite: bytes | None) -> Iterator[bytes]:
        """For each frame that has changed by more than a camera drifts, the changed part as a JPEG."""
        frame = EncodedPicture(base)
        if (changed := self._step(first := frame.pixels(THUMBNAIL))) is not None:
            yield _part(frame.pixels(frame.size), changed)
        if not (composite and (grids := _grids(tiled := EncodedPicture(composite), frame))):
            return

        def unlikeness(grid: Grid) -> float:
            cells = _cells(tiled, grid, THUMBNAIL)
            return min(float(_changed(cell, first, SUDDEN_LEVELS).mean()) for cell in cells)

        grid = min(grids, key=unlikeness)
        for place, thumbnail in enumerate(_cells(tiled, grid, THUMBNAIL)):
            if (changed := self._step(thumbnail)) is not None:
                size = tiled.size[0] // grid[0], tiled.size[1] // grid[1]
                yield _part(_cells(tiled, grid, size)[place], changed)

    def _step(self, thumbnail: Pixels) -> NDArray[np.bool_] | None:
        last, self._last = self._last, thumbnail
        changed = None if last is None else _changed(thumbnail, last, SUDDEN_LEVELS)
        return changed if changed is not None and changed.mean() > SUDDEN_SHARE else None


def _grids(tiled: EncodedPicture, frame: EncodedPicture) -> list[Grid]:
    """The grid is told by the composite's shape. One cell and four have the same, so both are given."""
    stretch = tiled.size[0] / tiled.size[1] * frame.size[1] / frame.size[0]
    return [grid for grid in _GRIDS if abs(grid[0] / grid[1] / stretch - 1) < 0.1]


def _cells(tiled: EncodedPicture, grid: Grid, size: Size) -> Pixels:
    (columns, rows), (width, height) = grid, size
    canvas = tiled.pixels((width * columns, height * rows)).reshape(rows, height, columns, width, 3)
    return canvas.swapaxes(1, 2).reshape(-1, height, width, 3)


def _changed(thumbnail: Pixels, other: Pixels, levels: int) -> NDArray[np.bool_]:
    """Seams shift the cells and darken their rims, so each inner pixel may match any near its place."""
    near, inner = sliding_window_view(other, (3, 3), axis=(0, 1)), thumbnail[1:-1, 1:-1].astype(np.int16)
    beyond = np.maximum(near.min(axis=(3, 4)) - inner, inner - near.max(axis=(3, 4))).max(axis=2)
    return np.asarray(beyond > levels)


def _part(pixels: Pixels, changed: NDArray[np.bool_]) -> bytes:
    spans = []
    for axis in (0, 1):
        # Rows and columns with only a stray change are a moving camera's edges, and not the new thing.
        counts = changed.sum(axis=1 - axis)
        places = np.flatnonzero(counts >= counts.max() / 3)
        first, last = max(0, places.min() + 1 - MARGIN), min(SIDE, places.max() + 2 + MARGIN)
        spans.append(slice(first * pixels.shape[axis] // SIDE, -(-last * pixels.shape[axis] // SIDE)))
    return encode_jpeg(np.ascontiguousarray(pixels[spans[0], spans[1]]))
