"""Mono Opus packets."""

import av

CLOCK_RATE = 48_000
BIT_RATE = 48_000


class OpusEncoder:
    def __init__(self, rate: int, packet_ms: int) -> None:
        self._codec = av.CodecContext.create("libopus", "w")
        self._codec.sample_rate, self._codec.layout, self._codec.format = rate, "mono", "s16"
        self._codec.bit_rate = BIT_RATE
        # The low-delay mode is the cheapest. `scripts/bench opus` checks that it costs no words.
        self._codec.options = {
            "application": "lowdelay",
            "compression_level": "5",
            "frame_duration": str(packet_ms),
        }
        self._samples = 0

    def encode(self, pcm: bytes) -> bytes:
        """Exactly one packet's worth of PCM16."""
        frame = av.AudioFrame("s16", "mono", len(pcm) // 2)
        frame.sample_rate, frame.pts = self._codec.sample_rate, self._samples
        frame.planes[0].update(pcm)
        self._samples += frame.samples
        (packet,) = self._codec.encode(frame)
        return bytes(packet)


class OpusDecoder:
    def __init__(self) -> None:
        self._codec = av.CodecContext.create("libopus", "r")
        self._codec.sample_rate, self._codec.layout, self._codec.format = CLOCK_RATE, "mono", "s16"

    def decode(self, payload: bytes) -> bytes:
        """PCM16 at 48 kHz. A damaged packet gives none, like a lost one."""
        try:
            frames = (
                self._codec.decode(av.Packet(payload)) if payload else []
            )  # An empty one would end the stream.
        except av.FFmpegError:
            return b""
        return b"".join(memoryview(frame.planes[0])[: 2 * frame.samples] for frame in frames)


def duration_s(payload: bytes) -> float:
    """Read from the packet's first bytes, as RFC 6716 section 3.1 lays them out."""
    if not payload:
        return 0
    mode, frames = payload[0] >> 3, payload[0] & 3
    lengths_ms = (10, 20, 40, 60) if mode < 12 else (10, 20) if mode < 16 else (2.5, 5, 10, 20)
    count = (1, 2, 2, int.from_bytes(payload[1:2]) & 63)[frames]
    return count * lengths_ms[mode % len(lengths_ms)] / 1000
