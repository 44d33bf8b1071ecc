"""What an image file says about itself, read with a bound on the work.

The libraries' own readers walk any number of segments, and their decoders run any number of scans.
"""

import io
import struct
from typing import Literal, NamedTuple

from PIL import Image, PngImagePlugin, WebPImagePlugin

from duplex_codecs.errors import MediaError

MAX_JPEG_SEGMENTS = 500
MAX_JPEG_SCANS = 40
MAX_PNG_CHUNKS = 10_000
# Pillow unpacks up to a megabyte of each colour profile and compressed text.
MAX_PNG_PACKED_CHUNKS = 32
MAX_STRAY_BYTES = 4096
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_BASELINE_MARKERS = (0xC0, 0xC1)
_START_OF_SCAN, _APP1 = 0xDA, 0xE1
_WEBP_ANIMATION = 2


class Header(NamedTuple):
    format: Literal["JPEG", "PNG", "WebP"]
    size: tuple[int, int]
    exif: bytes = b""
    # A baseline JPEG is decoded row by row, at a fraction of its size. Any other image is held whole.
    is_baseline: bool = False
    is_cmyk: bool = False
    is_animated: bool = False


def read_header(data: bytes) -> Header:
    try:
        if data.startswith(b"\xff\xd8"):
            return _jpeg(data)
        if data.startswith(b"\x89P"):
            _count_chunks(data)
            return _described("PNG", PngImagePlugin.PngImageFile(io.BytesIO(data)), data)
        if data.startswith(b"RI"):
            return _described("WebP", WebPImagePlugin.WebPImageFile(io.BytesIO(data)), data)
    except MediaError:
        raise
    except Exception as error:  # Pillow's parsers fail with whatever they happen to hit.
        raise MediaError(f"the image's header is damaged: {error}") from error
    raise MediaError("the image is not a JPEG, PNG or WebP")


def _described(name: Literal["PNG", "WebP"], image: Image.Image, data: bytes) -> Header:
    is_animated = name == "WebP" and data.startswith(b"VP8X", 12) and bool(data[20] & _WEBP_ANIMATION)
    return Header(name, image.size, image.info.get("exif") or b"", is_animated=is_animated)


def _jpeg(data: bytes) -> Header:
    at, exif, frame = 2, b"", None
    for _ in range(MAX_JPEG_SEGMENTS):
        at = data.index(b"\xff", at, at + MAX_STRAY_BYTES)  # Browsers skip stray bytes too.
        marker, length = struct.unpack_from(">BH", data, at + 1)
        if marker in (0x00, 0x01, 0xFF) or 0xD0 <= marker <= 0xD8:  # These have no length.
            at += 1
            continue
        if marker == _APP1 and not exif and data.startswith(b"Exif\0", at + 4):
            exif = data[at + 4 : at + 2 + length]
        elif marker in _FRAME_MARKERS and not frame:
            frame = marker, *struct.unpack_from(">HHB", data, at + 5)
        elif marker == _START_OF_SCAN and frame:
            kind, height, width, components = frame
            is_baseline = kind in _BASELINE_MARKERS and data[at + 4] == components
            if not is_baseline and data.count(b"\xff\xda", at) > MAX_JPEG_SCANS:
                raise MediaError(f"the JPEG has over {MAX_JPEG_SCANS} scans")
            if data.rfind(b"\xff\xd9", at) < 0:
                raise MediaError("the JPEG is cut off")
            return Header("JPEG", (width, height), exif, is_baseline, components == 4)
        at += 2 + length
    raise MediaError(f"the JPEG's header has over {MAX_JPEG_SEGMENTS} segments")


def _count_chunks(data: bytes) -> None:
    at, packed = 8, 0
    for _ in range(MAX_PNG_CHUNKS):
        if at >= len(data) or data.startswith(b"IEND", at + 4):
            return
        if (packed := packed + _is_packed(data, at)) > MAX_PNG_PACKED_CHUNKS:
            raise MediaError(f"the PNG has over {MAX_PNG_PACKED_CHUNKS} chunks of compressed side data")
        at += 12 + int.from_bytes(data[at : at + 4])
    raise MediaError(f"the PNG has over {MAX_PNG_CHUNKS} chunks")


def _is_packed(data: bytes, at: int) -> bool:
    if not data.startswith(b"iTXt", at + 4):
        return data.startswith((b"iCCP", b"zTXt"), at + 4)
    # The flag for compression follows a keyword of at most 79 bytes.
    return not data[at + 8 : at + 89].partition(b"\0")[2].startswith(b"\0")
