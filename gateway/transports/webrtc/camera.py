"""A peer's video. Every frame must be decoded, but only those that the slicer chooses are ever converted."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from aiortc import RTCRtpReceiver

from duplex.rtp.timeline import RtpClock
from duplex_codecs.pictures import VideoPicture
from duplex_codecs.video import VideoDecoder
from gateway.calls.media_work import MediaWork
from gateway.calls.stats import CallStats
from gateway.rtc import hooks

CLOCK_RATE = 90_000
# Frames that come faster than this are decoded together, which is much the cheaper.
BATCH_S = 0.09
# Beyond this, frames are dropped and the image returns with the next keyframe.
MAX_UNDECODED = 30


class _Encoded(NamedTuple):
    codec: str
    data: bytes
    captured_at: float


class Camera:
    """Make it before the connection is up."""

    def __init__(self, receiver: RTCRtpReceiver, stats: CallStats, media: MediaWork) -> None:
        self._media = media
        self._is_heavy = False
        self._clock = RtpClock(CLOCK_RATE)
        self._decoder = VideoDecoder()
        self._waiting: list[_Encoded] = []
        self._arrived = asyncio.Event()
        self._feedback = hooks.take_frames(receiver, self._add, partial(stats.transferred, "from_client"))
        hooks.leave_room_for_motion(receiver)

    async def watch(self, see: Callable[[VideoPicture, float], None]) -> None:
        rest_until = 0.0
        while True:
            await self._arrived.wait()
            if (rest_s := rest_until - time.monotonic()) > 0:
                await asyncio.sleep(rest_s)
            self._arrived.clear()
            batch, self._waiting, rest_until = self._waiting, [], time.monotonic() + BATCH_S
            pictures = await self._media.run(partial(self._decode, batch), self._is_heavy)
            for frame, picture in zip(batch, pictures, strict=True):
                self._feedback(picture is not None)
                if picture:
                    self._is_heavy = picture.is_heavy
                    see(picture, frame.captured_at)

    def _add(self, codec: str, data: bytes, timestamp: int) -> None:
        if len(self._waiting) < MAX_UNDECODED:
            self._waiting.append(_Encoded(codec, data, self._clock.captured_at(timestamp, time.monotonic())))
            self._arrived.set()
        else:
            self._feedback(False)

    def _decode(self, batch: list[_Encoded]) -> list[VideoPicture | None]:
        return [self._decoder.decode(frame.codec, frame.data) for frame in batch]
