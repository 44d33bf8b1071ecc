"""What a client may choose for its call, and what the operator fixes for all calls."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from duplex.contract import Capabilities, Persona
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

    @property
    def whole_persona(self) -> Persona:
        """What the model is given."""
        if not (self.delegate and self.delegate.instructions):
            return self.persona
        both = f"{self.persona.instructions or ''}\n\n{self.delegate.instructions}"
        return replace(self.persona, instructions=both.lstrip())


class Profile(Struct, frozen=True):
    """How the session treats a model. It is worked out once, when the worker is ready."""

    step: int = RATE  # In samples.
    speaks_by_itself: bool = True  # Otherwise every reply is prompted.
    marks_replies: bool = True  # Otherwise they are found in its audio, and a prompt only tells it something.
    pads_units: bool = True
    cuts_at_turn_end: bool = False
    resends_turn: bool = False  # A new worker gets the whole unanswered turn, and not just the last units.
    rolls_over_in_silence: bool = True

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
    transport_plays: bool = False  # It plays the speech out itself, and so can soften and pause it.
