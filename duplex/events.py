"""What can happen to a session, besides its worker's answers."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from duplex.config import AutoTools, McpChoice, Origin, TurnDetection, UnitReports
from duplex.contract import Answer, Capabilities, Feature, ListedTool, Turn
from duplex.effects import Speech, Unsupported
from duplex.errors import CallError

MAX_TOOLS_BYTES = 256 << 10


class _Tagged(Struct, frozen=True, tag=True):
    """A client's event may be saved with its call, so it carries its kind."""


class Audio(_Tagged, frozen=True):
    pcm: bytes  # whole PCM16 samples at 16 kHz


class AudioItem(_Tagged, frozen=True):
    """A ready-made spoken turn, whatever its pauses. The call decodes a client's audio to PCM16 at 16 kHz."""

    pcm: Any
    item_id: str | None = None
    origin: Origin = "caller"


class Frame(_Tagged, frozen=True):
    """A camera image, which the session never looks into. Without a time it is placed at "now"."""

    picture: Any
    at: int | None = None
    composite: Any = None  # when the client has tiled its own
    byte_count: int = 0


class _ChangesPersona(_Tagged, frozen=True):
    """What no model could take is refused when the event is made. The session refuses no settings."""

    persona: dict[str, Any] = {}

    def __post_init__(self) -> None:
        try:  # This is how they reach a worker, and another gateway.
            size = len(msgspec.msgpack.encode(self.persona.get("tools")))
        except OverflowError:
            message = "a whole number in a tool's schema must fit 64 bits; write a larger one as 1e20"
            raise CallError("invalid_value", message, "tools") from None
        if size > MAX_TOOLS_BYTES:
            raise CallError("invalid_value", f"the tools may take at most {MAX_TOOLS_BYTES} bytes", "tools")


class Configure(_ChangesPersona, frozen=True):
    turn_detection: TurnDetection | UnsetType = UNSET
    speaks: bool | UnsetType = UNSET
    unit_reports: UnitReports | UnsetType = UNSET
    max_ahead_ms: int | UnsetType | None = UNSET
    auto_tools: AutoTools | UnsetType | None = UNSET
    model: str | UnsetType = UNSET
    continuous: bool | UnsetType = UNSET
    delegate: dict[str, Any] | UnsetType = UNSET  # The fields that change.
    delegates_to_client: bool | UnsetType = UNSET
    mcp: tuple[McpChoice, ...] | UnsetType = UNSET
    mcp_events: bool | UnsetType = UNSET
    # A "patch" changes what it names, and a "replacement" also resets the rest. A "preset" comes from a
    # client secret: it gets no answer, and later replacements start from it.
    kind: Literal["patch", "replacement", "preset"] = "patch"
    keeps_tools: bool = False  # A replacement does not reset them.
    # What was left out on the way here. Strict clients want their answer first, so it is said after that.
    left_out: tuple[Unsupported, ...] = ()


class Commit(_Tagged, frozen=True):
    """With `answered`, the turn gets its reply as if voice detection had ended it."""

    answered: bool = False


class AudioEnded(_Tagged, frozen=True):
    """The microphone has been turned off, so speech that is under way is over."""


class Mute(_Tagged, frozen=True):
    """While muted, the model hears silence, so that its clock runs on."""

    muted: bool


class ClearInput(_Tagged, frozen=True):
    pass


# Whether the model speaks unasked about a tool's result or a system item. It cuts in only for a tool that
# did not block. With "greet", it speaks if nobody has yet.
AfterResult = Literal["wait", "speak", "cut_in", "greet"]


class AddItem(_Tagged, frozen=True):
    turn: Turn
    after: str | None = None
    then: AfterResult = "wait"
    is_history: bool = False  # It is from before the call, so even a model that takes no typing may get it.
    is_open: bool = False  # It is a tool call that the client is still running.
    origin: Origin = "caller"
    say: str = ""  # If the model cannot read the item, this is spoken in its place.


class Approve(_Tagged, frozen=True):
    request_id: str
    is_approved: bool
    reason: str = ""
    item_id: str = ""


class DeleteItem(_Tagged, frozen=True):
    item_id: str


class RetrieveItem(_Tagged, frozen=True):
    item_id: str


class Respond(_ChangesPersona, frozen=True):
    speaks: bool | None = None
    metadata: dict[str, str] | None = None
    # What the model gets in place of the conversation: turns, and ids of the conversation's items.
    input: tuple[Turn | str, ...] | None = None
    in_conversation: bool = True
    waits: bool = False  # If a reply is being written, it comes next instead of being refused.
    note: str = ""  # The model itself has asked for this reply.
    # It is ignored unless the client has written something since it last asked.
    only_for_new_input: bool = False
    origin: Origin = "caller"
    say: str = ""  # A set sentence: the reply is exactly this.
    audio: bytes = b""  # PCM16 at `rate`, which is played as the reply. `say` is then its transcript.
    rate: int = 24_000

    @property
    def is_scripted(self) -> bool:
        return bool(self.say or self.audio)


InterruptReason = Literal["client_cancelled", "turn_detected", "barge_in", "output_audio_buffer_clear"]


class Interrupt(_Tagged, frozen=True):
    reason: InterruptReason = "client_cancelled"
    reply_id: str | None = None


class Played(_Tagged, frozen=True):
    """How much of a reply the client has played. `truncate` says that it will play no more."""

    item_id: str | None
    ms: float
    truncate: bool = False


class Heartbeat(_Tagged, frozen=True):
    """The client is still there."""


class Rejoined(_Tagged, frozen=True):
    """The client is back, and may have missed some updates."""


class Close(_Tagged, frozen=True):
    reason: str = "client_closed"
    after_playback: bool = False


class End(Struct, frozen=True):
    """The call ends at once. With a `failure`, that is the gateway's fault, and the client is told of it."""

    reason: str
    failure: str | None = None


class Settle(Struct, frozen=True):
    """The call has ended, but the transcript of the user's last words is still wanted."""

    pcm: bytes  # Audio that had arrived, and that the session did not have yet.


class Sent(Struct, frozen=True):
    """The transport has taken this speech."""

    speech: Speech


class Wake(Struct, frozen=True):
    """The time that `Session.wake_at` asked for has come."""


class Tick(Struct, frozen=True):
    is_reading: bool = False  # A file of the client's is being read, and its settings may be behind that.


class TurnJudged(Struct, frozen=True):
    """The answer to `JudgeTurn`. There is no `probability` without a turn model."""

    end: int
    probability: float | None


class WorkerReady(Struct, frozen=True):
    capabilities: Capabilities
    companion_offer: frozenset[Feature] = frozenset()


class CompanionReady(Struct, frozen=True):
    offer: frozenset[Feature]


class FromCompanion(Struct, frozen=True):
    answer: Answer


class CompanionLost(Struct, frozen=True):
    cause: str


class ToolsListed(Struct, frozen=True):
    server: str
    tools: tuple[ListedTool, ...]
    failure: str = ""


class ToolRan(Struct, frozen=True):
    call_id: str
    output: str
    has_failed: bool = False


class Moving(Struct, frozen=True):
    """The call is about to be saved, and to go on in another process."""


class WorkerRetired(Struct, frozen=True):
    """The operator is draining the worker, and the next link will be to another."""


class WorkerLost(Struct, frozen=True):
    cause: str


ClientEvent = (
    Audio
    | AudioItem
    | Frame
    | Configure
    | Commit
    | AudioEnded
    | Mute
    | ClearInput
    | AddItem
    | Approve
    | DeleteItem
    | RetrieveItem
    | Respond
    | Interrupt
    | Played
    | Heartbeat
    | Rejoined
    | Close
)
CompanionEvent = CompanionReady | FromCompanion | CompanionLost
WorkerEvent = Answer | WorkerReady | WorkerLost | WorkerRetired | CompanionEvent
Event = (
    ClientEvent
    | WorkerEvent
    | End
    | Settle
    | Sent
    | Wake
    | Tick
    | TurnJudged
    | Moving
    | ToolsListed
    | ToolRan
)
