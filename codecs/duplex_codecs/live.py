"""A live source that FFmpeg reads, such as an RTSP camera, as a call would deliver it."""

import time
from collections.abc import Iterator

import av

from duplex_codecs.errors import MediaError
from duplex_codecs.files import TimedAudio, TimedFrame, decoded, silence
from duplex_codecs.pictures import VideoPicture

TIMEOUT_S = 15
# When the audio is this far behind the clock, it has a hole, or the source has no audio at all.
LONGEST_LAG_S = 0.5


def read_live(url: str, rate: int) -> Iterator[TimedAudio | TimedFrame]:
    """Everything is timed by its arrival, because the clocks of a camera's two streams often disagree."""
    resampler, samples, started_at = av.AudioResampler("s16", "mono", rate), 0, None
    try:
        # UDP often never arrives, as in a container.
        options = {"rtsp_flags": "prefer_tcp"} if url.startswith("rtsp") else {}
        with av.open(url, options=options, timeout=TIMEOUT_S, metadata_errors="replace") as source:
            streams = [*source.streams.video[:1], *source.streams.audio[:1]]
            if not streams:
                raise MediaError("the source has neither audio nor video")
            for frame in decoded(source, *streams):
                started_at = started_at or time.monotonic()
                due = round(
                    rate * (time.monotonic() - started_at - LONGEST_LAG_S * bool(source.streams.audio))
                )
                yield from silence(samples, due, rate)
                samples = max(samples, due)
                if isinstance(frame, av.VideoFrame):
                    yield TimedFrame(samples / rate, VideoPicture(frame))
                elif isinstance(frame, av.AudioFrame):
                    frame.pts = None
                    for piece in resampler.resample(frame):
                        yield TimedAudio(samples / rate, piece.to_ndarray().tobytes())
                        samples += piece.samples
    except av.FFmpegError as error:
        cause = f"nothing came for {TIMEOUT_S} s" if isinstance(error, av.ExitError) else error.strerror
        raise MediaError(f"cannot read the source: {cause}") from error  # Its URL may hold a password.
