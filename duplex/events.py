"""What can happen to a session, besides its worker's answers."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from duplex.config import TurnDetection, UnitReports
from duplex.contract import Answer, Capabilities, Turn


class Audio(Struct, frozen=True):
    pcm: bytes  # whole PCM16 samples at 16 kHz
    of_item: bool = False  # part of a ready-made turn, which a `Commit` follows


class Frame(Struct, frozen=True):
    """A camera picture, which the session never looks into. Without a time it is placed at "now"."""

    picture: Any
    at: int | None = None
    composite: Any = None  # when the client has tiled its own
    byte_count: int = 0


class Configure(Struct, frozen=True):
    persona: dict[str, Any] = {}
    turn_detection: TurnDetection | UnsetType = UNSET
    speaks: bool | UnsetType = UNSET
    unit_reports: UnitReports | UnsetType = UNSET
    max_ahead_ms: int | UnsetType | None = UNSET
    is_preset: bool = False  # The client has not sent it, so it gets no answer.


class Commit(Struct, frozen=True):
    """With `answered`, the turn gets its reply as if voice detection had ended it."""

    item_id: str | None = None
    answered: bool = False


class AudioEnded(Struct, frozen=True):
    """The microphone has been turned off, so speech that is under way is over."""


class ClearInput(Struct, frozen=True):
    pass


class AddItem(Struct, frozen=True):
    turn: Turn
    after: str | None = None


class DeleteItem(Struct, frozen=True):
    item_id: str


class RetrieveItem(Struct, frozen=True):
    item_id: str


class Respond(Struct, frozen=True):
    persona: dict[str, Any] = {}
    speaks: bool | None = None
    metadata: dict[str, str] | None = None
    # What the model gets in place of the conversation: turns, and ids of the conversation's items.
    input: tuple[Turn | str, ...] | None = None
    in_conversation: bool = True
    waits: bool = False  # If a reply is being written, it comes next instead of being refused.
    note: str = ""  # The model itself has asked for this reply.


InterruptReason = Literal["client_cancelled", "turn_detected", "barge_in", "output_audio_buffer_clear"]


class Interrupt(Struct, frozen=True):
    reason: InterruptReason = "client_cancelled"
    reply_id: str | None = None


class Played(Struct, frozen=True):
    """How much of a reply the client has played. `truncate` says that it will play no more."""

    item_id: str | None
    ms: float
    truncate: bool = False


class Heartbeat(Struct, frozen=True):
    """The client is still there."""


class Close(Struct, frozen=True):
    reason: str = "client_closed"


class Tick(Struct, frozen=True):
    is_reading: bool = False  # A file of the client's is being read, and its settings may be behind that.


class TurnJudged(Struct, frozen=True):
    """The answer to `JudgeTurn`. There is no `probability` without a turn model."""

    end: int
    probability: float | None


class WorkerReady(Struct, frozen=True):
    capabilities: Capabilities


class WorkerLost(Struct, frozen=True):
    cause: str


ClientEvent = (
    Audio
    | Frame
    | Configure
    | Commit
    | AudioEnded
    | ClearInput
    | AddItem
    | DeleteItem
    | RetrieveItem
    | Respond
    | Interrupt
    | Played
    | Heartbeat
    | Close
)
Event = ClientEvent | Answer | Tick | TurnJudged | WorkerReady | WorkerLost
