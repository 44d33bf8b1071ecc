"""A client's pictures, as session events."""

from collections.abc import Iterator, Sequence

from duplex.effects import Problem
from duplex.errors import Refusal
from duplex.events import Frame
from gateway.protocols.inline import inline_bytes


def frame_of(picture: bytes, composite: bytes | None = None, at: int | None = None) -> Frame:
    """The call reads the files, off the event loop."""
    return Frame(picture, at, composite, len(picture) + len(composite or b""))


def attached_frames(texts: Sequence[str]) -> Iterator[Frame | Problem]:
    """The `video_frames` of an append: a frame, or a ready-made pair. A bad one does not cost the audio."""
    pictures = []
    for text in texts[:2]:
        try:
            pictures.append(inline_bytes(text, "video_frames"))
        except Refusal as refusal:
            yield Problem(refusal.code, refusal.message, refusal.param)
            break
    if pictures:
        yield frame_of(pictures[0], pictures[1] if len(pictures) > 1 else None)
