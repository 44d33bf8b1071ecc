"""What a client may choose for its call, and what the operator fixes for all calls."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from duplex.contract import Capabilities, Persona, Tool
from duplex.timeline import RATE, to_samples

Eagerness = Literal["low", "medium", "high"]
# Who wrote an item or asked for a reply. A backend speaks through a side channel or a client secret.
Origin = Literal["caller", "backend", "model"]


class VoiceDetection(Struct, frozen=True):
    threshold: float = 0.5
    prefix_ms: int = 300
    silence_ms: int = 500
    min_speech_ms: int = 96
    responds: bool = True
    interrupts: bool = True
    idle_ms: int | None = None  # After this much silence on both sides, the model is prompted.
    # If set, what was said decides how long a silence ends the turn, and `silence_ms` is not used.
    eagerness: Eagerness | None = None


# "auto" leaves turns to a duplex model, and uses voice detection for any other. So does a bare eagerness.
TurnDetection = VoiceDetection | Literal["auto"] | Eagerness | None
UnitReports = Literal["none", "timings", "thumbnails", "pictures"]


class AutoTools(Struct, frozen=True):
    """The session runs the tool loop: a reply's calls are issued together, and an interrupt cancels them."""

    non_blocking: frozenset[str] = frozenset()  # The conversation goes on while these tools run.


class Delegate(Struct, frozen=True):
    """A second model that a client describes for its tools. The call's own model plays that part too."""

    model: str = ""
    instructions: str | None = None


class ToolFilter(Struct, frozen=True):
    names: frozenset[str] | None = None
    read_only: bool | None = None

    def matches(self, name: str, is_read_only: bool) -> bool:
        return (self.names is None or name in self.names) and self.read_only in (None, is_read_only)


class McpChoice(Struct, frozen=True):
    """An MCP server that the client has named. The client sees its calls, and asks for their replies."""

    label: str
    server: str = ""  # The operator's name for it.
    allowed: ToolFilter = ToolFilter()
    # Tools that need approval, besides those for which the operator requires it.
    always_ask: ToolFilter | None = None
    never_ask: ToolFilter | None = None
    # The call takes these two out before its session sees them.
    url: str | None = None
    token: str | None = None


class SessionConfig(Struct, frozen=True):
    persona: Persona = Persona()
    turn_detection: VoiceDetection | None = None
    speaks: bool = True
    unit_reports: UnitReports = "none"
    max_ahead_ms: int | None = None  # How far ahead of playback speech may be sent.
    auto_tools: AutoTools | None = None
    model: str | None = None  # The client's name for it.
    # Audio leaves at the speed of playback, with silence between replies, and is never taken back.
    continuous: bool = False
    delegate: Delegate | None = None
    delegates_to_client: bool = False  # The model may hand a request over to the client.
    mcp: tuple[McpChoice, ...] = ()
    mcp_events: bool = False  # The client sees the calls of servers that it has not named, and can approve.
    hosted_tools: tuple[Tool, ...] = ()  # Those that the gateway runs.

    def shows_calls_to(self, host: str) -> bool:
        """Few clients know MCP's items, so only those that have asked get them."""
        return not host or self.mcp_events or any(choice.label == host for choice in self.mcp)

    @property
    def whole_persona(self) -> Persona:
        """With the delegate's instructions and the gateway's tools."""
        persona = self.persona
        if self.delegate and self.delegate.instructions:
            both = f"{persona.instructions or ''}\n\n{self.delegate.instructions}"
            persona = replace(persona, instructions=both.lstrip())
        return (
            replace(persona, tools=(*(persona.tools or ()), *self.hosted_tools))
            if self.hosted_tools
            else persona
        )


class Profile(Struct, frozen=True):
    """How the session treats a model. It is worked out once, when the worker is ready."""

    step: int = RATE  # In samples.
    speaks_by_itself: bool = True  # Otherwise every reply is prompted.
    marks_replies: bool = True  # Otherwise they are found in its audio, and a prompt only tells it something.
    pads_units: bool = True
    cuts_at_turn_end: bool = False
    resends_turn: bool = False  # A new worker gets the whole unanswered turn, and not just the last units.
    rolls_over_in_silence: bool = True
    is_live: bool = False  # It runs at the pace of speech.

    def steps_in(self, seconds: float) -> int:
        return -(-round(seconds * RATE) // self.step)

    @classmethod
    def of(cls, model: Capabilities) -> "Profile":
        return cls(
            step=to_samples(model.step_ms),
            speaks_by_itself=model.duplex,
            marks_replies=not (model.duplex and model.endless_speech),
            pads_units=not model.short_units,
            # A duplex model counts units as time, so it gets no padded unit in the middle of a call.
            cuts_at_turn_end=model.short_units or not model.duplex,
            resends_turn=not model.duplex,
            rolls_over_in_silence=model.duplex,
            is_live=model.duplex and model.step_ms < 1000,
        )


class Limits(Struct, frozen=True, kw_only=True):
    stack_frames: int = 5
    image_budget: int | None = None
    # How far behind the wall clock a worker may fall before each step is taken.
    shed_composites_s: float = 2.5
    shed_frames_s: float = 5
    max_backlog_s: float = 30
    worker_timeout_s: float = 30
    failover_timeout_s: float = 90
    idle_timeout_s: float = 300
    max_duration_s: float | None = None
    close_timeout_s: float = 15
    busy_timeout_s: float = 90  # For a closing call whose model says that it is still busy.
    tool_timeout_s: float = 120
    mcp_servers: tuple[str, ...] = ()  # The names of those that this call may use.
    is_recorded: bool = False  # Decided once, so that a call which moves is never recorded unannounced.
    transport_plays: bool = False  # It plays the speech out itself, and so can soften and pause it.
