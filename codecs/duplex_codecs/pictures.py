"""Pictures that know their upright size and are decoded only when asked, at the size asked."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable

import av
import numpy as np
import simplejpeg
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from duplex_codecs.errors import MediaError

Size = tuple[int, int]
Pixels = NDArray[np.uint8]

MAX_PIXELS = 64_000_000
MAX_SIDE = 16_384
JPEG_QUALITY = 90

_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"\x89P": PngImagePlugin.PngImageFile,
    b"RI": WebPImagePlugin.WebPImageFile,
}
# Pillow's parsers fail with whatever they happen to hit.
_PILLOW_ERRORS = Exception


class Picture(ABC):
    size: Size
    byte_count: int

    @abstractmethod
    def pixels(self, size: Size) -> Pixels:
        """Upright RGB at exactly `size`."""

    def jpeg(self, size: Size) -> bytes:
        return encode_jpeg(self.pixels(size))


class EncodedPicture(Picture):
    """A JPEG, PNG or WebP file. Making one reads only the header."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.byte_count = len(data)
        header = self._open()
        width, height = header.size
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            raise MediaError(
                f"the picture is {width}x{height}; the limit is {MAX_PIXELS} pixels and {MAX_SIDE} a side"
            )
        if header.format == "JPEG" and data.rfind(b"\xff\xd9") < 0:
            raise MediaError("the JPEG is cut off")
        orientation = _orientation(header)
        self.size = (height, width) if orientation >= 5 else (width, height)
        self._plain_jpeg = header.format == "JPEG" and header.mode in ("RGB", "L") and orientation == 1

    def pixels(self, size: Size) -> Pixels:
        try:
            if self._plain_jpeg:
                # The decoder scales by eighths in the DCT domain, which skips most of its work.
                return resize(simplejpeg.decode_jpeg(self.data, min_width=size[0], min_height=size[1]), size)
            image = self._open()
            image.draft("RGB", (max(size), max(size)))
            return resize(_on_white(ImageOps.exif_transpose(image)), size)
        except _PILLOW_ERRORS as error:
            raise MediaError(f"the picture is damaged: {error}") from error

    def jpeg(self, size: Size) -> bytes:
        if self._plain_jpeg and size == self.size:
            self.pixels((-(-size[0] // 8), -(-size[1] // 8)))  # A damaged file must not reach a model.
            return self.data
        return super().jpeg(size)

    def _open(self) -> Image.Image:
        reader = _READERS.get(self.data[:2])
        if reader is None:
            raise MediaError("the picture is not a JPEG, PNG or WebP")
        try:
            return reader(io.BytesIO(self.data))
        except _PILLOW_ERRORS as error:
            raise MediaError(f"the picture's header is damaged: {error}") from error


class VideoPicture(Picture):
    """A decoded video frame, still in its decoder's pixel format."""

    def __init__(self, frame: av.VideoFrame, pixel_aspect: float = 1.0) -> None:
        self._frame = frame
        self._quarter_turns = round(frame.rotation / 90) % 4
        self.size = self._turned((max(1, round(frame.width * pixel_aspect)), frame.height))
        self.byte_count = frame.width * frame.height * 3 // 2

    def pixels(self, size: Size) -> Pixels:
        width, height = self._turned(size)
        # The frame's own reformatter could be in use on another thread.
        rgb = VideoReformatter().reformat(
            self._frame, width, height, "rgb24", interpolation="AREA", threads=1
        )
        return np.rot90(np.asarray(rgb.to_ndarray(), np.uint8), self._quarter_turns)

    def _turned(self, size: Size) -> Size:
        return (size[1], size[0]) if self._quarter_turns % 2 else size


def encode_jpeg(pixels: Pixels, quality: int = JPEG_QUALITY, chroma: str = "420") -> bytes:
    jpeg: bytes = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling=chroma)
    return jpeg


def resize(pixels: Pixels, size: Size) -> Pixels:
    if (pixels.shape[1], pixels.shape[0]) == size:
        return pixels
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def _orientation(header: Image.Image) -> int:
    # Asking a PNG for EXIF that is not in its header would decode the whole picture.
    if "exif" not in header.info:
        return 1
    try:
        orientation = header.getexif().get(ExifTags.Base.Orientation, 1)
    except _PILLOW_ERRORS:
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _on_white(image: Image.Image) -> Pixels:
    if image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))
