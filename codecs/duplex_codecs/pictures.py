"""Images that know their upright size and are decoded only when asked, at the size asked."""

import io
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import av
import numpy as np
import simplejpeg
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from numpy.typing import NDArray
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from duplex_codecs.errors import MediaError
from duplex_codecs.headers import read_header
from duplex_codecs.work import checkpoint

Size = tuple[int, int]
Pixels = NDArray[np.uint8]

MAX_PIXELS = 64_000_000
# These are held whole while they are decoded, WebP several times over.
MAX_WHOLE_PIXELS = {"JPEG": 25_000_000, "PNG": 25_000_000, "WebP": 13_000_000}
# Only Pillow reads an animated WebP, and it stops every other thread while it does.
MAX_ANIMATED_PIXELS = 2_100_000
MAX_SIDE = 16_384
JPEG_QUALITY = 90
FULL_HD = 1920 * 1088

_READERS: dict[str, Callable[[io.BytesIO], Image.Image]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
}
# Pillow's parsers fail with whatever they happen to hit.
_PILLOW_ERRORS = Exception
# libjpeg's warnings about a header, which cost no pixel.
_HARMLESS = re.compile("extraneous bytes|JFIF|Adobe|SOS parameters|ICC")
_HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


class Picture(ABC):
    size: Size
    byte_count: int
    is_heavy: bool  # It may take much more time or memory than a camera's frame.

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
        self._header = header = read_header(data)
        width, height = header.size
        most = MAX_PIXELS if header.is_baseline else MAX_WHOLE_PIXELS[header.format]
        most = MAX_ANIMATED_PIXELS if header.is_animated else most
        if not 0 < width * height <= most or max(width, height) > MAX_SIDE:
            raise MediaError(
                f"the image is {width}x{height}; its kind may have {most} pixels and {MAX_SIDE} a side"
            )
        self.is_heavy = len(data) > 1 << 20 or width * height > FULL_HD * (1 if header.is_baseline else 0.5)

    @cached_property
    def size(self) -> Size:  # type: ignore[override]
        return _turned(self._header.size, self._orientation)

    def pixels(self, size: Size) -> Pixels:
        checkpoint()
        stored = _turned(size, self._orientation)
        try:
            pixels = self._decode_jpeg(stored) if self._is_rgb_jpeg else self._decode_other(stored)
        except _PILLOW_ERRORS as error:
            raise MediaError(f"the image is damaged: {error}") from error
        return _upright(resize(pixels, stored), self._orientation)

    def jpeg(self, size: Size) -> bytes:
        if self._is_rgb_jpeg and self._orientation == 1 and size == self.size:
            self.pixels((-(-size[0] // 8), -(-size[1] // 8)))  # A damaged file must not reach a model.
            return self.data
        return super().jpeg(size)

    @property
    def _is_rgb_jpeg(self) -> bool:
        return self._header.format == "JPEG" and not self._header.is_cmyk

    @cached_property
    def _orientation(self) -> int:
        exif = Image.Exif()
        try:
            exif.load(self._header.exif)
            orientation = exif.get(ExifTags.Base.Orientation, 1)
        except _PILLOW_ERRORS:
            return 1
        return int(orientation) if orientation in range(1, 9) else 1

    def _decode_jpeg(self, size: Size) -> Pixels:
        """The decoder scales by eighths in the DCT domain, which skips most of its work."""
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(self.data, min_width=size[0], min_height=size[1])
        except ValueError as error:
            if not _HARMLESS.search(str(error)):
                raise
            return self._decode_other(size)
        return pixels

    def _decode_other(self, size: Size) -> Pixels:
        if self._header.format == "WebP" and not self._header.is_animated:
            image = _decode_webp(self.data, size)
        else:
            image = _READERS[self._header.format](io.BytesIO(self.data))
        image.draft("RGB", size)
        if image.mode == "I;16":
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        mode = "RGBA" if image.has_transparency_data else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        # Shrunk first, so that nothing more is done at full size.
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
        if mode == "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", size, "white"), image).convert("RGB")
        return np.asarray(image)


class VideoPicture(Picture):
    """A decoded video frame, still in its decoder's pixel format. `orientation` is as in EXIF."""

    def __init__(self, frame: av.VideoFrame, pixel_aspect: float = 1.0, orientation: int = 1) -> None:
        self._frame = frame
        self._orientation = orientation
        self.size = _turned((max(1, round(frame.width * pixel_aspect)), frame.height), orientation)
        self.byte_count = frame.width * frame.height * 3 // 2
        self.is_heavy = math.prod(self.size) > FULL_HD

    def pixels(self, size: Size) -> Pixels:
        checkpoint()
        width, height = _turned(size, self._orientation)
        is_hdr = self._frame.color_trc in _HDR_CURVES
        # The frame's own reformatter could be in use on another thread.
        rgb = VideoReformatter().reformat(
            self._frame,
            width,
            height,
            "rgb24",
            interpolation="AREA",
            threads=1,
            dst_color_trc=ColorTrc.IEC61966_2_1 if is_hdr else None,
            dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
        )
        return _upright(np.asarray(rgb.to_ndarray(), np.uint8), self._orientation)


def encode_jpeg(pixels: Pixels, quality: int = JPEG_QUALITY, chroma: str = "420") -> bytes:
    jpeg: bytes = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling=chroma)
    return jpeg


def blank_jpeg() -> bytes:
    return encode_jpeg(np.zeros((64, 64, 3), np.uint8))


def resize(pixels: Pixels, size: Size) -> Pixels:
    if (pixels.shape[1], pixels.shape[0]) == size:
        return pixels
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def _decode_webp(data: bytes, size: Size) -> Image.Image:
    """With FFmpeg, because Pillow's WebP decoder keeps the interpreter's lock."""
    codec = av.CodecContext.create("webp", "r")
    assert isinstance(codec, av.VideoCodecContext)
    codec.thread_count, codec.options = 1, {"max_pixels": str(2 * MAX_WHOLE_PIXELS["WebP"])}
    frame, *_ = codec.decode(av.Packet(data))
    return Image.fromarray(frame.reformat(*size, "rgba", interpolation="AREA", threads=1).to_ndarray())


def _turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= 5 else size


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    pixels = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
