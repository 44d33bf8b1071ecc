"""A live VP8 or H.264 stream."""

import av

from duplex_codecs.pictures import VideoPicture

MAX_PIXELS = 4096 * 2304


class VideoDecoder:
    def __init__(self) -> None:
        self._codec: av.VideoCodecContext | None = None

    def decode(self, codec: str, frame: bytes) -> VideoPicture | None:
        """A damaged frame gives none, and so may all that follow it until a keyframe."""
        if self._codec is None or self._codec.name != codec:
            # FFmpeg's own VP8 decoder takes a quarter less time than libvpx.
            self._codec = av.VideoCodecContext.create(codec, "r")  # type: ignore[assignment]
            assert self._codec
            self._codec.thread_count, self._codec.options = 1, {"max_pixels": str(MAX_PIXELS)}
        try:
            pictures = self._codec.decode(av.Packet(frame)) if frame else []
        except av.FFmpegError:
            return None
        return VideoPicture(pictures[-1]) if pictures else None
