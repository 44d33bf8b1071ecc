"""Media files as a live call would deliver them: audio and images in time order."""

import heapq
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
import av.container
import av.format
import av.stream
import numpy as np

from duplex_codecs.errors import MediaError
from duplex_codecs.pictures import Picture, VideoPicture
from duplex_codecs.work import checkpoint

# Timestamps in real files wobble; only a larger jump is a hole in the audio.
SMALLEST_GAP_S = 0.1
LONGEST_GAP_S = 3600
# A step back by the first, or in MPEG-TS a step ahead by the second, is the seam of two files.
RESTART_S, JUMP_S = 0.5, 10
LOWEST_RATE, HIGHEST_RATE = 1000, 768_000
# Stereo is out of phase if the channels' sum has less than this share of the power of their difference.
OUT_OF_PHASE = 0.1


class TimedAudio(NamedTuple):
    time_s: float
    pcm: bytes


class TimedFrame(NamedTuple):
    time_s: float
    picture: Picture


def read_media(path: Path, rate: int) -> Iterator[TimedAudio | TimedFrame]:
    """Each image, and unbroken mono PCM16 at `rate` that lasts at least as long as the images.

    An image always comes before the audio that it falls in.
    """
    with _opened(path) as for_audio, _opened(path) as for_video:
        video = _camera_stream(for_video)
        if video is None and not for_audio.streams.audio:
            raise MediaError(f"{path} holds neither audio nor video")
        frames: Iterator[TimedAudio | TimedFrame] = _timed_frames(for_video, video) if video else iter(())
        clips = _clips(for_audio, rate)

        def moment(piece: TimedAudio | TimedFrame) -> float:
            return piece.time_s + (len(piece.pcm) / 2 / rate if isinstance(piece, TimedAudio) else 0)

        samples = last_frame_end = 0
        for piece in heapq.merge(frames, clips, key=moment):
            start = round(piece.time_s * rate)
            if start - samples > LONGEST_GAP_S * rate:
                raise MediaError(f"{path} has broken timestamps: it jumps to {piece.time_s:.0f} s")
            # An image far past the audio means a hole in it, or no audio at all.
            filled_to = start if isinstance(piece, TimedAudio) else start - rate
            yield from silence(samples, filled_to, rate)
            samples = max(samples, filled_to)
            if isinstance(piece, TimedAudio):
                samples += len(piece.pcm) // 2
            else:
                last_frame_end = start + 1
            yield piece
        if not samples and not last_frame_end:
            raise MediaError(f"{path} holds no samples and no frames")
        yield from silence(samples, last_frame_end, rate)


def decode_audio(data: bytes, rate: int, longest_s: int) -> bytes:
    """A whole WAV, FLAC, MP3 or Ogg file, given as bytes, as mono PCM16 at `rate`."""
    # Other formats include playlists, which would make FFmpeg open whatever they name.
    options = {"format_whitelist": "wav,flac,mp3,ogg", "protocol_whitelist": "none"}
    pcm = bytearray()
    try:
        with av.open(io.BytesIO(data), "r", container_options=options) as container:
            for audio in _clips(container, rate):
                pcm += audio.pcm
                if len(pcm) > 2 * rate * longest_s:
                    raise MediaError(f"the audio is longer than {longest_s} s")
    except av.FFmpegError as error:
        raise MediaError("the audio is not a readable WAV, FLAC, MP3 or Ogg file") from error
    return bytes(pcm)


@contextmanager
def _opened(path: Path) -> Iterator[av.container.InputContainer]:
    try:
        # An absolute path keeps FFmpeg from reading "take:2.mp4" as a protocol.
        with av.open(str(path.absolute()), metadata_errors="replace") as container:
            yield container
    except av.FFmpegError as error:
        unknown = isinstance(error, av.InvalidDataError | av.EOFError)
        cause = "it is damaged, cut off or not a media file" if unknown else error.strerror
        raise MediaError(f"cannot read {path}: {cause}") from error


def _camera_stream(container: av.container.InputContainer) -> av.VideoStream | None:
    cover_art = av.stream.Disposition.attached_pic
    return next((stream for stream in container.streams.video if not stream.disposition & cover_art), None)


def decoded(container: av.container.InputContainer, *streams: av.stream.Stream) -> Iterator[object]:
    for packet in container.demux(*streams):
        checkpoint()
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            continue  # As in a player, a damaged packet costs only itself.


class _StreamClock:
    """Where files have been joined, their timestamps start again. This clock runs on."""

    def __init__(self, container: av.container.InputContainer) -> None:
        self._may_jump = av.format.Flags.ts_discont in av.format.Flags(container.format.flags)
        self._offset_s = -(container.start_time or 0) / av.time_base
        self._end_s: float | None = None

    def time_of(self, stamp_s: float, duration_s: float) -> float:
        if self._end_s is not None:
            gap_s = stamp_s + self._offset_s - self._end_s
            if gap_s < -RESTART_S or (self._may_jump and gap_s > JUMP_S):
                self._offset_s -= gap_s
        self._end_s = stamp_s + self._offset_s + duration_s
        return stamp_s + self._offset_s


def _timed_frames(container: av.container.InputContainer, stream: av.VideoStream) -> Iterator[TimedFrame]:
    pixel_aspect, clock = float(stream.sample_aspect_ratio or 1), _StreamClock(container)
    duration_s = 1 / float(stream.guessed_rate or 25)
    for index, frame in enumerate(decoded(container, stream)):
        assert isinstance(frame, av.VideoFrame)
        time_s = (
            index * duration_s if frame.pts is None else clock.time_of(frame.time, min(duration_s, RESTART_S))
        )
        yield TimedFrame(max(0.0, time_s), VideoPicture(frame, pixel_aspect, _orientation(frame)))


def _orientation(frame: av.VideoFrame) -> int:
    """`frame.rotation` knows nothing of mirroring, so this goes by the signs of the display matrix."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
    if abs(a) >= abs(b):
        return ((1, 4), (2, 3))[a < 0][d < 0]
    return ((5, 6), (8, 7))[b < 0][c < 0]


def _clips(container: av.container.InputContainer, rate: int) -> Iterator[TimedAudio]:
    stream = container.streams.best("audio")
    if stream is None:
        return
    samples, agreement, clock = 0, 0.0, _StreamClock(container)
    shape, resampler = None, av.AudioResampler("s16", "mono", rate)

    def timed(frames: list[av.AudioFrame]) -> Iterator[TimedAudio]:
        nonlocal samples, agreement
        for frame in frames:
            channels = frame.to_ndarray().reshape(frame.samples, -1).astype(np.float32)
            left, right = channels[:, 0], channels[:, -1]
            # A miswired channel is the other's negative, and a plain mix of the two would be silence.
            agreement += float(((left + right) ** 2).sum() - OUT_OF_PHASE * ((left - right) ** 2).sum())
            mono = (left + right if agreement >= 0 else left - right) / 2
            yield TimedAudio(samples / rate, mono.round().clip(-32768, 32767).astype("<i2").tobytes())
            samples += frame.samples

    for frame in decoded(container, stream):
        assert isinstance(frame, av.AudioFrame)
        if shape != (shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
            if not LOWEST_RATE <= frame.sample_rate <= HIGHEST_RATE:
                raise MediaError(
                    f"its rate is {frame.sample_rate} Hz; the limits are {LOWEST_RATE} and {HIGHEST_RATE}"
                )
            yield from timed(resampler.resample(None))
            resampler = av.AudioResampler("s16", "stereo" if frame.layout.nb_channels == 2 else "mono", rate)
        if frame.time is not None:
            time_s = clock.time_of(frame.time, frame.samples / frame.sample_rate)
            samples = round(time_s * rate) if time_s > samples / rate + SMALLEST_GAP_S else samples
        frame.pts = None
        yield from timed(resampler.resample(frame))
    yield from timed(resampler.resample(None))


def silence(start: int, end: int, rate: int) -> Iterator[TimedAudio]:
    for at in range(start, end, rate):
        yield TimedAudio(at / rate, bytes(2 * min(rate, end - at)))
