"""Media files as a live call would deliver them: sound and pictures in time order."""

import heapq
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
import av.container
import av.stream

from duplex_codecs.errors import MediaError
from duplex_codecs.pictures import Picture, VideoPicture

# Timestamps in real files wobble; only a larger jump is a hole in the sound.
SMALLEST_GAP_S = 0.1
LONGEST_GAP_S = 3600


class Sound(NamedTuple):
    time_s: float
    pcm: bytes


class Sight(NamedTuple):
    time_s: float
    picture: Picture


def read_media(path: Path, rate: int) -> Iterator[Sound | Sight]:
    """Each picture, and unbroken mono PCM16 at `rate` that lasts at least as long as the pictures.

    A picture always comes before the sound that it falls in.
    """
    with _opened(path) as for_sound, _opened(path) as for_sight:
        video = _camera_stream(for_sight)
        if video is None and not for_sound.streams.audio:
            raise MediaError(f"{path} holds neither sound nor video")
        sights: Iterator[Sound | Sight] = _sights(for_sight, video) if video else iter(())
        sounds = _sounds(for_sound, rate)

        def moment(piece: Sound | Sight) -> float:
            return piece.time_s + (len(piece.pcm) / 2 / rate if isinstance(piece, Sound) else 0)

        samples = last_picture_end = 0
        for piece in heapq.merge(sights, sounds, key=moment):
            start = round(piece.time_s * rate)
            if start - samples > LONGEST_GAP_S * rate:
                raise MediaError(f"{path} has broken timestamps: it jumps to {piece.time_s:.0f} s")
            # A picture far past the sound means a hole in it, or no sound at all.
            filled_to = start if isinstance(piece, Sound) else start - rate
            yield from _silence(samples, filled_to, rate)
            samples = max(samples, filled_to)
            if isinstance(piece, Sound):
                samples += len(piece.pcm) // 2
            else:
                last_picture_end = start + 1
            yield piece
        if not samples and not last_picture_end:
            raise MediaError(f"{path} holds no samples and no frames")
        yield from _silence(samples, last_picture_end, rate)


def decode_sound(data: bytes, rate: int, longest_s: int) -> bytes:
    """A whole WAV, FLAC, MP3 or Ogg file, given as bytes, as mono PCM16 at `rate`."""
    # Other formats include playlists, which would make FFmpeg open whatever they name.
    options = {"format_whitelist": "wav,flac,mp3,ogg", "protocol_whitelist": "none"}
    pcm = bytearray()
    try:
        with av.open(io.BytesIO(data), "r", container_options=options) as container:
            for sound in _sounds(container, rate):
                pcm += sound.pcm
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


def _start_s(container: av.container.InputContainer) -> float:
    return (container.start_time or 0) / av.time_base


def _decoded(container: av.container.InputContainer, stream: av.stream.Stream) -> Iterator[object]:
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            continue  # As in a player, a damaged packet costs only itself.


def _sights(container: av.container.InputContainer, stream: av.VideoStream) -> Iterator[Sight]:
    pixel_aspect = float(stream.sample_aspect_ratio or 1)
    for index, frame in enumerate(_decoded(container, stream)):
        assert isinstance(frame, av.VideoFrame)
        untimed = frame.pts is None
        time_s = index / float(stream.guessed_rate or 25) if untimed else frame.time - _start_s(container)
        yield Sight(max(0.0, time_s), VideoPicture(frame, pixel_aspect))


def _sounds(container: av.container.InputContainer, rate: int) -> Iterator[Sound]:
    stream = container.streams.best("audio")
    if stream is None:
        return
    samples = 0
    shape, resampler = None, av.AudioResampler("s16", "mono", rate)

    def timed(frames: list[av.AudioFrame]) -> Iterator[Sound]:
        nonlocal samples
        for frame in frames:
            yield Sound(samples / rate, frame.to_ndarray().tobytes())
            samples += frame.samples

    for frame in _decoded(container, stream):
        assert isinstance(frame, av.AudioFrame)
        if shape != (shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
            yield from timed(resampler.resample(None))
            resampler = av.AudioResampler("s16", "mono", rate)
        if frame.time is not None and frame.time - _start_s(container) > samples / rate + SMALLEST_GAP_S:
            samples = round((frame.time - _start_s(container)) * rate)
        frame.pts = None
        yield from timed(resampler.resample(frame))
    yield from timed(resampler.resample(None))


def _silence(start: int, end: int, rate: int) -> Iterator[Sound]:
    for at in range(start, end, rate):
        yield Sound(at / rate, bytes(2 * min(rate, end - at)))
