"""Files inside JSON, and the reference voice. Only inline data is taken: never a URL or a path."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pybase64
from msgspec import Struct

from duplex.errors import CallError
from duplex.timeline import RATE
from duplex_codecs import MediaError, pcm
from duplex_codecs.files import decode_audio
from duplex_codecs.stream import AudioDecoder

MAX_REFERENCE_S = 60


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{pybase64.b64encode_as_string(data)}"


def inline_bytes(text: str, param: str) -> bytes:
    """Bare base64 or a data URL."""
    if text.startswith("data:"):
        text = text.partition(",")[2]
    elif ":" in text[:16]:
        raise CallError(
            "invalid_value", f"{param} must be base64 or a data URL; the gateway opens no URLs", param
        )
    try:
        # Line breaks, as the base64 command writes them, are the only thing let through.
        return pybase64.b64decode("".join(text.split()) if "\n" in text else text, validate=True)
    except ValueError as error:
        raise CallError("invalid_base64", f"{param} is not valid base64", param) from error


class AudioChunk(Struct, frozen=True, gc=False):
    """A client's bare samples, not yet decoded."""

    data: bytes
    format: pcm.AudioFormat

    @property
    def duration_s(self) -> float:
        return len(self.data) / pcm.SAMPLE_BYTES[self.format.encoding] / self.format.rate


def decode_chunks(clips: Iterable[AudioChunk]) -> bytes:
    """Ready-made clips, one after another, as PCM16 at 16 kHz."""
    try:
        return b"".join(AudioDecoder(audio.format, RATE).feed(audio.data) for audio in clips)
    except MediaError as error:
        raise CallError("invalid_audio", str(error), "item.content") from error


class AudioFile(NamedTuple):
    """A client's reference voice, not yet decoded."""

    data: bytes
    is_bare_float32: bool = False


def decode_reference(file: AudioFile) -> bytes:
    try:
        if not file.is_bare_float32:
            return decode_audio(file.data, RATE, MAX_REFERENCE_S)
        if len(file.data) % 4 or len(file.data) > 4 * RATE * MAX_REFERENCE_S:
            raise MediaError(f"it must be a WAV, or float32 at 16 kHz, of at most {MAX_REFERENCE_S} s")
        return pcm.decode(file.data, "float32")
    except MediaError as error:
        raise CallError("invalid_audio", f"reference audio: {error}", "reference_audio") from error


def read_reference(file: Path | None) -> bytes | None:
    try:
        return decode_audio(file.read_bytes(), RATE, MAX_REFERENCE_S) if file else None
    except MediaError as error:
        raise MediaError(f"--reference-audio {file}: {error}") from error
