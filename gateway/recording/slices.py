"""The units of a recorded call, cut again where the call cut them."""

from collections.abc import Iterator
from pathlib import Path

from duplex import Slice, Slicer
from duplex.timeline import to_samples
from duplex_codecs import EncodedPicture
from gateway.recording.reader import opening_details, read_recording
from gateway.recording.records import Control, Cut, Event, InputAudio, InputFrame


def recorded_slicing(path: Path) -> tuple[int, int]:
    """The call's frames per unit and image budget."""
    details = opening_details(path)
    return details.get("stack_frames", 1), details.get("image_budget", 0)


def recorded_slices(path: Path, stack_frames: int) -> Iterator[Slice]:
    slicer, held = Slicer(stack_frames), b""  # Audio is held back, because a cut may fall inside it.
    for _, record in read_recording(path):
        if isinstance(record, Cut):
            before = 2 * (record.end - slicer.position)
            yield from slicer.add_audio(held[:before])
            held = held[before:]
            if record.kind == "filler":
                yield from slicer.fillers()
            else:
                yield from (
                    slicer.snapshot() if record.kind == "snapshot" else slicer.cut(record.kind == "padded")
                )
        elif isinstance(record, Event) and record.kind == "opened":
            slicer.step = to_samples(record.fields.get("step_ms", 1000))
        elif isinstance(record, InputAudio | InputFrame | Control):
            yield from slicer.add_audio(held)
            held = record.pcm if isinstance(record, InputAudio) else b""
            if isinstance(record, InputFrame):
                composite = record.composite and EncodedPicture(record.composite)
                slicer.add_frame(EncodedPicture(record.image), record.at, composite, len(record.image))
            elif isinstance(record, Control) and record.kind == "clear":
                slicer.clear()
    yield from slicer.add_audio(held)
    yield from slicer.cut()
