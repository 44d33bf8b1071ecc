"""What a client sends and when, made from a file."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from duplex import Slice, Slicer
from duplex.timeline import RATE
from duplex_codecs import fit
from duplex_codecs.files import TimedAudio, TimedFrame, read_media
from gateway.recording.reader import is_recording, read_recording
from gateway.recording.records import Control, InputAudio, InputFrame
from gateway.recording.timeline import PAUSE_S

FRAMES_PER_S = 5
LARGEST_FRAME = 1280 * 720


class AudioStep(NamedTuple):
    """PCM16 at 16 kHz, due when its last sample has been spoken."""

    due_s: float
    pcm: bytes


class FrameStep(NamedTuple):
    due_s: float
    image: bytes
    at: int
    composite: bytes | None = None


class ControlStep(NamedTuple):
    """A recording's control event."""

    due_s: float
    kind: str
    fields: dict[str, Any]


Step = AudioStep | FrameStep | ControlStep


def read_script(path: Path) -> Iterator[Step]:
    return recorded_script(path) if is_recording(path) else media_script(read_media(path, RATE))


def recorded_script(path: Path) -> Iterator[Step]:
    """The gateway gathers audio before it records it, so each piece is spread back over its own time.

    A burst, as after a wait in the queue, is spread forwards and delays all that follows.
    """
    due_s = spoken_s = delay_s = 0.0
    chunk_bytes, follows_result = 2 * RATE // 50, False
    for time_s, record in read_recording(path):
        if isinstance(record, InputAudio):
            start_s = time_s + delay_s - len(record.pcm) / 2 / RATE
            spoken_s = start_s if start_s > spoken_s + PAUSE_S else spoken_s
            for at in range(0, len(record.pcm), chunk_bytes):
                chunk = record.pcm[at : at + chunk_bytes]
                spoken_s += len(chunk) / 2 / RATE
                yield AudioStep(due_s := max(due_s, spoken_s, start_s + (at + len(chunk)) / 2 / RATE), chunk)
            delay_s = max(delay_s, spoken_s - time_s)
        elif isinstance(record, InputFrame):
            yield FrameStep(due_s := max(due_s, time_s + delay_s), record.image, record.at, record.composite)
        elif isinstance(record, Control):
            # A tool's result, and the request after it, are sent when this run's model has called the tool.
            is_result = record.kind == "item" and "tool_call" in record.fields
            if not (is_result or (follows_result and record.kind == "respond")):
                yield ControlStep(due_s := max(due_s, time_s + delay_s), record.kind, record.fields)
            follows_result = is_result or (
                follows_result and record.kind not in ("respond", "item", "commit")
            )


def with_instructions(steps: Iterable[Step], instructions: str | None) -> Iterator[Step]:
    """They replace a recording's own."""
    if instructions is None:
        yield from steps
        return
    told = {"instructions": instructions}
    yield ControlStep(0, "configure", told)
    for step in steps:
        if isinstance(step, ControlStep) and step.kind == "configure":
            yield step._replace(fields=step.fields | told)
        else:
            yield step


def media_script(
    media: Iterable[TimedAudio | TimedFrame], chunk_ms: int = 20, frames_per_s: float = FRAMES_PER_S
) -> Iterator[Step]:
    """Only frames that the slicer can choose are encoded: the last one before each sampling time."""
    chunk_bytes = 2 * RATE * chunk_ms // 1000
    pcm, sent, held = b"", 0, None

    def sampled_at_s(sight: TimedFrame) -> float:
        return math.ceil(round(sight.time_s * frames_per_s, 3)) / frames_per_s

    def see(sight: TimedFrame) -> FrameStep:
        return FrameStep(
            max(sent / RATE, sight.time_s), fit(sight.picture, LARGEST_FRAME), round(sight.time_s * RATE)
        )

    for piece in media:
        if isinstance(piece, TimedFrame):
            if held and sampled_at_s(held) < sampled_at_s(piece):
                yield see(held)
            held = piece
            continue
        pcm += piece.pcm
        while len(pcm) >= chunk_bytes:
            if held and sampled_at_s(held) * RATE < sent + chunk_bytes // 2:
                yield see(held)
                held = None
            sent += chunk_bytes // 2
            yield AudioStep(sent / RATE, pcm[:chunk_bytes])
            pcm = pcm[chunk_bytes:]
    if held:
        yield see(held)
    if pcm:
        yield AudioStep((sent + len(pcm) // 2) / RATE, pcm)


def media_slices(path: Path, stack_frames: int) -> Iterator[Slice]:
    """The units that a gateway would cut from the file."""
    slicer = Slicer(stack_frames)
    for piece in read_media(path, RATE):
        if isinstance(piece, TimedAudio):
            yield from slicer.add_audio(piece.pcm)
        else:
            slicer.add_frame(piece.picture, round(piece.time_s * RATE))
    yield from slicer.cut()
