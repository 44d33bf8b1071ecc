"""Live Opus in Ogg pages (RFC 3533 and 7845).

FFmpeg's muxer holds each page back until it has the next, and its demuxer blocks while it waits for input.
"""

import struct
import zlib
from collections.abc import Iterator

from duplex_codecs.errors import MediaError
from duplex_codecs.opus import CLOCK_RATE, OpusDecoder, OpusEncoder

_HEADER = struct.Struct("<4sBBqIIIB")
_FIRST_PAGE = 2
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
MAX_PACKET_BYTES = 64 << 10


class OggWriter:
    """Each piece of mono PCM16 becomes a page at once, so its length must be one that Opus allows."""

    def __init__(self, rate: int, is_wideband: bool = False) -> None:
        self._rate = rate
        self._encoder = OpusEncoder(rate, is_wideband=is_wideband)
        self._pages = self._position = 0

    def headers(self) -> bytes:
        head = struct.pack("<8sBBHIhB", b"OpusHead", 1, 1, 0, self._rate, 0, 0)
        return self._page(head) + self._page(b"OpusTags" + bytes(8))

    def feed(self, pcm: bytes) -> bytes:
        self._position += len(pcm) // 2 * CLOCK_RATE // self._rate
        return self._page(self._encoder.encode(pcm))

    def _page(self, packet: bytes) -> bytes:
        lengths = bytes([255] * (len(packet) // 255) + [len(packet) % 255])
        flags, self._pages = 0 if self._pages else _FIRST_PAGE, self._pages + 1
        page = (
            _HEADER.pack(b"OggS", 0, flags, self._position, 1, self._pages - 1, 0, len(lengths))
            + lengths
            + packet
        )
        # Ogg's checksum is zlib's with the bits of every byte in the other order, and with no inversion.
        checksum = ~zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) & 0xFFFFFFFF
        return page[:22] + checksum.to_bytes(4, "big").translate(_REVERSED_BITS) + page[26:]


class OggReader:
    """A stream in any pieces to mono PCM16. Servers' header rates and positions differ, and are ignored."""

    def __init__(self, rate: int) -> None:
        self._decoder = OpusDecoder(rate)
        self._unread = self._packet = b""

    def feed(self, data: bytes) -> bytes:
        self._unread += data
        packets = (packet for packet in self._packets() if not packet.startswith((b"OpusHead", b"OpusTags")))
        return b"".join(map(self._decoder.decode, packets))

    def _packets(self) -> Iterator[bytes]:
        while len(page := self._unread) >= _HEADER.size:
            if not page.startswith(b"OggS") or len(self._packet) > MAX_PACKET_BYTES:
                raise MediaError("the audio is not Opus in Ogg")
            at = _HEADER.size + page[_HEADER.size - 1]
            lengths = page[_HEADER.size : at]
            if len(page) < at + sum(lengths):
                return
            self._unread = page[at + sum(lengths) :]
            for length in lengths:
                self._packet, at = self._packet + page[at : at + length], at + length
                if length < 255:
                    packet, self._packet = self._packet, b""
                    yield packet
