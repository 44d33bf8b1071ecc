"""A client's sound and pictures, as session events."""

from collections.abc import Callable, Iterator, Sequence

from duplex.effects import Problem
from duplex.errors import Refusal
from duplex.events import Audio, Frame
from duplex.timeline import RATE
from duplex_codecs import MediaError
from duplex_codecs.pcm import SAMPLE_BYTES, AudioFormat
from duplex_codecs.stream import AudioDecoder
from gateway.protocols.inline import inline_bytes

SMALLEST_ABSORBED_BYTES = 160


class Microphone:
    """Gathers a client's audio until the session has a use for it."""

    def __init__(self, source: AudioFormat) -> None:
        self.missing_samples: Callable[[], int] = lambda: 0
        self._decoder = AudioDecoder(source, RATE)

    @property
    def format(self) -> AudioFormat:
        return self._decoder.source

    def switch(self, source: AudioFormat) -> Iterator[Audio]:
        if source != self.format:
            yield from self.flush()
            self._decoder = AudioDecoder(source, RATE)

    def absorb(self, data: bytes) -> bool:
        """Buffer `data` if the session needs no audio yet. Tiny pieces are left to the rate limiter."""
        return len(data) >= SMALLEST_ABSORBED_BYTES and self._decoder.hold(data, self.missing_samples())

    def feed(self, data: bytes) -> Iterator[Audio]:
        """A second at a time, so that a long append neither blocks other calls nor escapes being slowed."""
        second = self.format.rate * SAMPLE_BYTES[self.format.encoding]
        for at in range(0, len(data), second):
            try:
                pcm = self._decoder.feed(data[at : at + second], self.missing_samples())
            except MediaError as error:
                raise Refusal("invalid_audio", str(error), "audio") from error
            if pcm:
                yield Audio(pcm)

    def flush(self) -> Iterator[Audio]:
        """Call this before any other event, so that the session has all the audio that came before it."""
        if pcm := self._decoder.flush():
            yield Audio(pcm)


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
