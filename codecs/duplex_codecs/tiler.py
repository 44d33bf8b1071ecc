"""The two images of a unit: a base frame and a composite, each within a budget of pixels.

The composite's grid, letterbox and seams are the ones MiniCPM-o was trained on.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duplex_codecs.pictures import Picture, Pixels, Size, VideoPicture, encode_jpeg

SEAM = 6
FULL_SIZE_QUALITY = 95
MAX_JPEG_SIDE = 65_500
MAX_CANVAS_PIXELS = 100_000_000


class Grid(NamedTuple):
    columns: int
    rows: int
    cell: Size
    seam: int = SEAM

    @property
    def size(self) -> Size:
        width, height = self.cell
        return self.columns * (width + self.seam) - self.seam, self.rows * (height + self.seam) - self.seam

    @property
    def area(self) -> int:
        return math.prod(self.size)

    def scaled(self, eighths: float) -> "Grid":
        # Whole eighths round up, as the JPEG decoder does, so that its output needs no resizing.
        rounded = math.ceil if eighths == int(eighths) else math.floor
        width, height = (max(1, rounded(side * eighths / 8)) for side in self.cell)
        return self._replace(cell=(width, height), seam=max(1, round(SEAM * eighths / 8)))


def fit(picture: Picture, budget: int) -> bytes:
    """`picture` as an upright JPEG of at most `budget` pixels, never enlarged. 0 keeps its size."""
    grid = Grid(1, 1, picture.size)
    return picture.jpeg(_shrunk(grid, most=budget, enough=budget * 4 // 5).cell if budget else picture.size)


def composite(pictures: Sequence[Picture], budget: int) -> bytes:
    """`pictures` tiled in order into one JPEG of at most twice `budget` pixels. 0 keeps their size."""
    canvas = tile(pictures, budget)
    if not budget:
        return encode_jpeg(canvas, FULL_SIZE_QUALITY)
    # In shrunken cells colour changes from pixel to pixel, and the more so the further they are shrunk.
    much_shrunk = sum(math.prod(picture.size) for picture in pictures) > 6 * math.prod(canvas.shape[:2])
    return encode_jpeg(canvas, chroma="444" if much_shrunk else "422")


def tile(pictures: Sequence[Picture], budget: int) -> Pixels:
    full = _arrange([picture.size for picture in pictures])
    # A JPEG decoder shrinks crudely, so it leaves the model pixels to spare. Video needs none.
    is_video = all(isinstance(picture, VideoPicture) for picture in pictures)
    most, enough = (budget * 5 // 4, budget * 9 // 10) if is_video else (2 * budget, budget)
    grid = _shrunk(full, most or MAX_CANVAS_PIXELS, enough or MAX_CANVAS_PIXELS)
    width, height = grid.cell
    canvas = np.zeros((grid.size[1], grid.size[0], 3), np.uint8)
    for index, picture in enumerate(pictures):
        row, column = divmod(index, grid.columns)
        top, left = row * (height + grid.seam), column * (width + grid.seam)
        _letterbox(picture, canvas[top : top + height, left : left + width], fills=picture.size == full.cell)
    return canvas


def _arrange(sizes: Sequence[Size]) -> Grid:
    count = len(sizes)
    cell = max(width for width, _ in sizes), max(height for _, height in sizes)
    row, column = Grid(count, 1, cell), Grid(1, count, cell)
    if count == 4:
        return Grid(2, 2, cell)
    if count > 4:
        return row
    row_skew, column_skew = (abs(grid.size[0] / grid.size[1] - 1) for grid in (row, column))
    if count == 2 and row_skew == column_skew:
        return row if sum(width / height for width, height in sizes) >= count else column
    return row if row_skew <= column_skew else column


def _shrunk(grid: Grid, most: int, enough: int) -> Grid:
    """`grid` within `most` pixels, at a scale that JPEG decodes to directly if that leaves `enough`."""

    def fits(candidate: Grid) -> bool:
        return candidate.area <= most and max(candidate.size) <= MAX_JPEG_SIDE

    if fits(grid):
        return grid
    for whole_eighths in range(7, 0, -1):
        if fits(scaled := grid.scaled(whole_eighths)) and scaled.area >= enough:
            return scaled
    eighths = 8 * min(math.sqrt(most / grid.area), MAX_JPEG_SIDE / max(grid.size))
    # Seams and the sides of very thin images cannot shrink below a pixel.
    while not fits(scaled := grid.scaled(eighths)) and scaled.cell != (1, 1):
        eighths *= 0.99
    return scaled


def _letterbox(picture: Picture, cell: Pixels, fills: bool) -> None:
    cell_height, cell_width = cell.shape[:2]
    if fills:
        cell[:] = picture.pixels((cell_width, cell_height))
        return
    scale = min(cell_width / picture.size[0], cell_height / picture.size[1])
    width, height = (max(1, round(side * scale)) for side in picture.size)
    top, left = (cell_height - height) // 2, (cell_width - width) // 2
    cell[:] = 255
    cell[top : top + height, left : left + width] = picture.pixels((width, height))
