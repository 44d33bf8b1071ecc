"""What a session wants done: updates for its client, and requests for its worker."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from duplex.config import Origin, SessionConfig, UnitReports
from duplex.contract import Capabilities, Cue, Feature, ListedTool, Open, Prompt, Stop, ToolCall, Turn
from duplex.input.slicer import Slice


class ClientUpdate(Struct, frozen=True, tag=True):
    """Anything that a dialect may tell the client."""


class DialectNote(ClientUpdate, frozen=True):
    """What a dialect puts in the outbox for itself, to keep its place among the session's updates."""


class Queued(ClientUpdate, frozen=True):
    position: int
    length: int
    wait_s: float | None
    slots: int | None = None  # Of healthy workers. With none, the wait is for a worker and not for a turn.


class Opened(ClientUpdate, frozen=True):
    capabilities: Capabilities
    config: SessionConfig
    max_duration_s: float | None = None
    stack_frames: int = 1
    image_budget: int = 0
    companion: frozenset[Feature] = frozenset()
    is_recorded: bool = False


class WorkerBack(ClientUpdate, frozen=True):
    """A worker has taken the place of the one that was lost."""


class Receipt(ClientUpdate, frozen=True, kw_only=True):
    """It may answer a client's event, and then has that event's id."""

    event_id: str | None = None


class Updated(Receipt, frozen=True):
    config: SessionConfig


class Muted(Receipt, frozen=True):
    muted: bool


class Heard(ClientUpdate, frozen=True):
    """The microphone's audio from before any mute, for a backend that listens in."""

    pcm: bytes


class SpeechStarted(ClientUpdate, frozen=True):
    item_id: str
    at: int


class SpeechStopped(ClientUpdate, frozen=True):
    item_id: str
    at: int


class IdleTimeout(ClientUpdate, frozen=True):
    item_id: str
    start: int
    end: int


class InputCleared(ClientUpdate, frozen=True):
    pass


class ItemAdded(Receipt, frozen=True):
    turn: Turn
    previous_id: str | None
    origin: Origin = "caller"


class ItemTaken(Receipt, frozen=True):
    """The item does not join the conversation, because a set sentence stands in for it."""

    turn: Turn


class ItemDeleted(ClientUpdate, frozen=True):
    item_id: str
    origin: Origin = "caller"


class ItemRetrieved(ClientUpdate, frozen=True):
    turn: Turn
    origin: Origin = "caller"


class TranscriptGrew(ClientUpdate, frozen=True):
    """More of the transcript of a turn that is not over. `Transcribed` may yet correct it."""

    item_id: str
    text: str


class Transcribed(ClientUpdate, frozen=True):
    item_id: str
    text: str
    samples: int
    start: int = 0
    failure: str = ""


class ReplyRef(Struct, frozen=True):
    id: str
    epoch: int = 0
    speaks: bool = True
    metadata: dict[str, str] | None = None
    in_conversation: bool = True
    origin: Origin = "caller"
    is_second_voice: bool = False  # It comes from the companion or the backend, and not from the model.

    @property
    def is_background(self) -> bool:
        """Work for the client's program, which the user neither hears nor can interrupt."""
        return not (self.in_conversation or self.speaks)

    @property
    def item_id(self) -> str:
        return f"item_{self.id}"


class PlaybackNoted(ClientUpdate, frozen=True):
    reply: ReplyRef
    ms: int
    truncated: bool


class ReplyStarted(ClientUpdate, frozen=True):
    reply: ReplyRef


class MessageStarted(ClientUpdate, frozen=True):
    """The reply's message begins. One that only calls tools has none."""

    reply: ReplyRef
    previous_id: str | None


class ToolCallStarted(ClientUpdate, frozen=True):
    reply: ReplyRef
    item: Turn
    previous_id: str | None


class ToolArguments(ClientUpdate, frozen=True):
    item_id: str
    text: str


class ToolCallEnded(ClientUpdate, frozen=True):
    """The client runs the call only if it is `complete`."""

    item_id: str
    call: ToolCall
    complete: bool


class ToolsIssued(ClientUpdate, frozen=True):
    """The conversation now waits for the results of these calls."""

    calls: tuple[ToolCall, ...]
    heard: tuple[Turn, ...] = ()  # The conversation that led to them.


class ToolsCancelled(ClientUpdate, frozen=True):
    call_ids: tuple[str, ...]


class Delegated(ClientUpdate, frozen=True):
    """The model has handed the user's request to the client."""

    id: str


class McpListing(ClientUpdate, frozen=True):
    item_id: str
    label: str
    state: Literal["in_progress", "completed", "failed"]
    tools: tuple[ListedTool, ...] = ()
    is_retrieved: bool = False  # The client has asked for the item.


class McpCall(ClientUpdate, frozen=True):
    """The state of a call to an MCP server. If it has failed, `output` says why."""

    item_id: str
    reply_id: str
    call: ToolCall
    state: Literal["awaits_approval", "in_progress", "completed", "failed"]
    output: str = ""
    approval_id: str | None = None
    is_retrieved: bool = False


class Approved(ClientUpdate, frozen=True):
    item_id: str
    request_id: str
    is_approved: bool


class Speech(ClientUpdate, frozen=True):
    reply: ReplyRef
    pcm: bytes
    rate: int
    text: str = ""
    metadata: dict[str, Any] = {}
    underrun: bool = False
    last: bool = False
    at_s: float = 0  # In continuous output, when it is played.

    @property
    def duration_s(self) -> float:
        return len(self.pcm) / 2 / self.rate

    def in_pieces(self, longest_s: float, spreads_text: bool = False) -> Iterator["Speech"]:
        """The first piece has the text, unless each word is to go with its share of the audio."""
        step = 2 * max(1, round(self.rate * longest_s))
        texts = defaultdict(str, {} if spreads_text else {0: self.text})
        for word in re.finditer(r"\s*\S+|\s+", self.text) if spreads_text else ():
            texts[word.start() * len(self.pcm) // len(self.text) // step * step] += word[0]
        for at in range(0, len(self.pcm) or 1, step):
            piece = Speech(self.reply, b"", self.rate) if at else self
            is_last = self.last and at + step >= len(self.pcm)
            yield replace(piece, pcm=self.pcm[at : at + step], text=texts[at], last=is_last)


class Silence(ClientUpdate, frozen=True):
    """What continuous output has between replies."""

    at_s: float
    duration_s: float


class Attached(ClientUpdate, frozen=True):
    reply: ReplyRef
    attachments: dict[str, Any]
    metadata: dict[str, Any]


ReplyStatus = Literal["completed", "cancelled", "incomplete", "failed"]


class ReplyEnded(ClientUpdate, frozen=True):
    reply: ReplyRef
    status: ReplyStatus
    reason: str | None
    text: str
    input_tokens: int = 0
    output_tokens: int = 0
    token_kinds: dict[str, int] = {}  # The parts of those two that the model has counted, by `TOKEN_KINDS`.


class TokensCounted(ClientUpdate, frozen=True):
    """For the account: a reply's true counts have come after its ending, and differ from it by this much."""

    input_tokens: int
    output_tokens: int
    token_kinds: dict[str, int]


class TurnOver(ClientUpdate, frozen=True):
    """All that the model has said has been played or cut off, and it is saying no more."""

    interrupted: bool
    heard: tuple[Turn, ...]


# "client" is the time until it asks for a reply.
Stage = Literal["detection", "transcription", "model", "tool", "speech", "client", "gateway"]
Outcome = Literal["answered", "interrupted", "silent"]


class TurnTimed(ClientUpdate, frozen=True):
    """For the backend and the operator. `item_id` is that of the spoken turn, if there was one."""

    reply_id: str
    item_id: str | None
    outcome: Outcome
    started_at: float
    stages_s: dict[Stage, float]

    @property
    def fields(self) -> dict[str, Any]:
        stages = {stage: round(1000 * self.stages_s.get(stage, 0), 1) for stage in get_args(Stage)}
        ids = {"response_id": self.reply_id, "item_id": self.item_id, "outcome": self.outcome}
        return ids | {"total_ms": round(1000 * sum(self.stages_s.values()), 1), "stages_ms": stages}


class Earlier(ClientUpdate, frozen=True):
    """An item from before this observer joined. `is_open` marks a tool call that awaits its result."""

    turn: Turn
    previous_id: str | None
    is_open: bool


class Recap(ClientUpdate, frozen=True):
    """Where the call stands, for a client that has come back to it."""

    heard: tuple[Turn, ...]
    open_calls: tuple[ToolCall, ...]
    cancelled_calls: tuple[str, ...]


class Ducked(ClientUpdate, frozen=True):
    """While it is not known whether the user means to interrupt, the reply is soft, and later `paused`."""

    soft: bool
    paused: bool = False


class Silenced(ClientUpdate, frozen=True):
    """Speech that is still queued anywhere must not be played."""

    reply_id: str | None
    epoch: int = 0  # The one that begins now.


class UnitReport(ClientUpdate, frozen=True, kw_only=True):
    index: int
    unit: int  # The last of the units that it covers, which has their images.
    start: int
    end: int
    frames: int
    shed_frames: int
    padded: bool
    listened: bool
    queue_s: float
    round_trip_s: float
    worker_s: float | None
    late: bool
    tokens: int
    context_tokens: int = 0
    context_left_s: float | None = None
    # The session cannot know these. The call's image work and a paced transport fill them in.
    playback_s: float | None = None
    underruns: int | None = None
    tile_s: float = 0
    base: bytes | None = None
    composite: bytes | None = None
    images: dict[UnitReports, dict[str, bytes]] = {}  # The base and composite for each kind that is wanted.

    def showing(self, kind: UnitReports | None) -> "UnitReport":
        return replace(self, images={}, **self.images.get(kind or "none", {})) if self.images else self


class Notice(ClientUpdate, frozen=True):
    """A warning: the call goes on."""

    code: str
    message: str
    ends_in_s: float | None = None  # If it announces the end of the call.
    skipped_s: float = 0  # Of the user's audio.


class Unsupported(ClientUpdate, frozen=True):
    """A setting that was left out. The rest of the update took effect."""

    feature: str
    message: str
    is_error: bool = False  # It was no mere preference, so the call will not do what the client expects.


class Problem(ClientUpdate, frozen=True):
    """An error. With `ours`, the fault is the server's and not the client's."""

    code: str
    message: str
    param: str | None = None
    event_id: str | None = None
    ours: bool = False


class Ended(ClientUpdate, frozen=True):
    reason: str
    failed: bool = False


class Cut(Struct, frozen=True):
    """A unit that did not simply close on its step. A recording needs these to give the same units."""

    kind: Literal["padded", "short", "snapshot", "filler"]
    end: int


class JudgeTurn(Struct, frozen=True):
    """Ask the turn model whether this speech, which pauses at the sample `end`, sounds finished."""

    pcm: bytes
    end: int


class DropVerdict(Struct, frozen=True):
    """The user has gone on, so the last `JudgeTurn` needs no answer."""


class Reconnect(Struct, frozen=True):
    """Drop the link and report `WorkerReady` again: on the same slot, or on any that works."""

    same_slot: bool


# These keep their order, so they may wait behind speech. Any other update overtakes them.
ReplyUpdate = (
    ReplyStarted
    | MessageStarted
    | Speech
    | Attached
    | ToolCallStarted
    | ToolArguments
    | ToolCallEnded
    | ToolsIssued
    | McpCall
    | ReplyEnded
)
WorkerRequest = Open | Slice | Cue | Prompt | Stop


class ListTools(Struct, frozen=True):
    server: str


class RunTool(Struct, frozen=True):
    """`ToolsCancelled` stops it."""

    call_id: str
    server: str
    name: str
    arguments: str


class ToCompanion(Struct, frozen=True):
    """With no `request`: drop any link to the companion, make a new one, and report `CompanionReady`."""

    request: WorkerRequest | None


Effect = (
    ClientUpdate
    | WorkerRequest
    | ToCompanion
    | ListTools
    | RunTool
    | Reconnect
    | Cut
    | JudgeTurn
    | DropVerdict
)


def size_of(update: ClientUpdate) -> int:
    """Roughly, in bytes, for the bounds of the queues that hold it."""
    match update:
        case Speech() | Heard():
            return 256 + len(update.pcm)
        case McpCall():
            return 256 + len(update.output) + len(update.call.arguments)
        case ToolArguments():
            return 256 + len(update.text)
        case ItemAdded() | ItemRetrieved() | Earlier():
            return 256 + len(update.turn.text)
        case UnitReport():
            return 256 + len(update.base or b"") + len(update.composite or b"")
        case Attached(attachments=found):
            return 256 + sum(map(len, [found.get("image", b""), *found.get("video", ())]))
    return 256
