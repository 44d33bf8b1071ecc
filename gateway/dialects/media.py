"""A client's images, as session events."""

from collections.abc import Iterator, Sequence

from duplex.effects import Problem
from duplex.errors import CallError
from duplex.events import Frame
from gateway.protocols.inline import inline_bytes


def frame_of(picture: bytes, composite: bytes | None = None, at: int | None = None) -> Frame:
    """The call reads the files, off the event loop."""
    return Frame(picture, at, composite, len(picture) + len(composite or b""))


def attached_frames(texts: Sequence[str]) -> Iterator[Frame | Problem]:
    """The `video_frames` of an append: a frame, or a ready-made pair. A bad one does not cost the audio."""
    images = []
    for text in texts[:2]:
        try:
            images.append(inline_bytes(text, "video_frames"))
        except CallError as refusal:
            yield Problem(refusal.code, refusal.message, refusal.param)
            break
    if images:
        yield frame_of(images[0], images[1] if len(images) > 1 else None)
