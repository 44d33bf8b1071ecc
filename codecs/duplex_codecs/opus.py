"""Mono Opus packets.

FFmpeg's wrapper has neither concealment nor error correction, so this calls the libopus that PyAV links.
"""

import ctypes
import weakref

import av.codec.codec

CLOCK_RATE = 48_000
BIT_RATE = 48_000
LONGEST_PACKET_MS = 120
MAX_PACKET_BYTES = 1500
# From opus_defines.h.
_VOIP, _LOW_DELAY = 2048, 2051
_SET_MAX_BANDWIDTH, _WIDEBAND, _FULLBAND = 4004, 1103, 1105
_SET_BITRATE, _SET_COMPLEXITY, _SET_INBAND_FEC, _SET_PACKET_LOSS = 4002, 4010, 4012, 4014

_opus = ctypes.CDLL(av.codec.codec.__file__)
_opus.opus_encoder_create.restype = _opus.opus_decoder_create.restype = ctypes.c_void_p


class OpusEncoder:
    def __init__(self, rate: int, loss_percent: int = 0, is_wideband: bool = False) -> None:
        """With an expected loss, each packet also carries a rough copy of the one before.

        Wideband audio has nothing above 8 kHz. The bits that this saves do more than a costly search would.
        """
        # The low-delay mode is the cheapest. `scripts/bench opus` checks that it costs no words.
        mode = _VOIP if loss_percent else _LOW_DELAY
        self._state = ctypes.c_void_p(_opus.opus_encoder_create(rate, 1, mode, None))
        weakref.finalize(self, _opus.opus_encoder_destroy, self._state)
        self._packet = ctypes.create_string_buffer(MAX_PACKET_BYTES)
        for setting, value in (
            (_SET_BITRATE, 32_000 if loss_percent else BIT_RATE),
            (_SET_COMPLEXITY, 0 if is_wideband else 5),
            (_SET_MAX_BANDWIDTH, _WIDEBAND if is_wideband else _FULLBAND),
            (_SET_INBAND_FEC, int(loss_percent > 0)),
            (_SET_PACKET_LOSS, loss_percent),
        ):
            _opus.opus_encoder_ctl(self._state, setting, value)

    def encode(self, pcm: bytes) -> bytes:
        """Exactly one packet's worth of PCM16."""
        length = _opus.opus_encode(self._state, pcm, len(pcm) // 2, self._packet, MAX_PACKET_BYTES)
        if length < 0:
            raise ValueError(f"Opus cannot encode {len(pcm) // 2} samples as a packet")
        return ctypes.string_at(self._packet, length)


class OpusDecoder:
    """Opus decodes straight to any of its rates, so nothing needs resampling."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._state = ctypes.c_void_p(_opus.opus_decoder_create(rate, 1, None))
        weakref.finalize(self, _opus.opus_decoder_destroy, self._state)
        self._most = rate * LONGEST_PACKET_MS // 1000
        self._pcm = ctypes.create_string_buffer(2 * self._most)

    def decode(self, payload: bytes) -> bytes:
        """A damaged packet gives no samples, like a lost one."""
        return self._decode(payload, self._most, from_copy=False) if payload else b""

    def conceal(self, samples: int, following: bytes) -> bytes:
        """The samples that were lost before `following`: from its copy if it has one, or else a guess."""
        step = self._rate // 400
        guessed = self._decode(following, min(samples, self._most) // step * step, from_copy=True)
        return guessed.rjust(2 * samples, b"\0")

    def _decode(self, payload: bytes, most: int, from_copy: bool) -> bytes:
        count = _opus.opus_decode(self._state, payload, len(payload), self._pcm, most, from_copy)
        return ctypes.string_at(self._pcm, 2 * max(0, count))


def duration_s(payload: bytes) -> float:
    """Read from the packet's first bytes, as RFC 6716 section 3.1 lays them out."""
    if not payload:
        return 0
    mode, frames = payload[0] >> 3, payload[0] & 3
    lengths_ms = (10, 20, 40, 60) if mode < 12 else (10, 20) if mode < 16 else (2.5, 5, 10, 20)
    count = (1, 2, 2, int.from_bytes(payload[1:2]) & 63)[frames]
    return count * lengths_ms[mode % len(lengths_ms)] / 1000
