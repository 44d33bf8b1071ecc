"""Version 1 of the recording format. Stored files depend on every name here, so add, but never change."""

from typing import Any, Literal

from msgspec import Struct

VERSION = 1
# The name of the MCAP metadata record that holds the version and the call's id.
HEADER = "duplex-gateway"


class InputAudio(Struct, frozen=True):
    pcm: bytes  # PCM16 at 16 kHz


class InputFrame(Struct, frozen=True):
    at: int  # in microphone samples
    image: bytes
    composite: bytes | None = None


class Control(Struct, frozen=True):
    kind: Literal["configure", "commit", "clear", "item", "delete", "respond", "interrupt", "played", "close"]
    fields: dict[str, Any] = {}


class Cut(Struct, frozen=True):
    """A unit that did not simply close on its second. It follows the input that brought it about."""

    kind: Literal["padded", "short", "snapshot", "filler"]
    end: int


class OutputSpeech(Struct, frozen=True):
    reply: str
    pcm: bytes
    rate: int
    text: str
    at: int | None = (
        None  # In microphone samples: the input that it answers, plus the time that the model took.
    )


class Event(Struct, frozen=True):
    kind: str
    fields: dict[str, Any] = {}


class Timing(Struct, frozen=True):
    index: int
    start: int
    end: int
    frames: int
    shed_frames: int
    queue_s: float
    tile_s: float
    worker_s: float | None
    round_trip_s: float


Record = InputAudio | InputFrame | Control | Cut | OutputSpeech | Event | Timing

TOPICS: dict[type[Record], str] = {
    InputAudio: "/input/audio",
    InputFrame: "/input/frame",
    Control: "/input/control",
    Cut: "/input/cut",
    OutputSpeech: "/output/speech",
    Event: "/output/event",
    Timing: "/unit",
}
