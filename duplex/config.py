"""What a client may choose for its call, and what the operator fixes for all calls."""

from typing import Literal

from msgspec import Struct

from duplex.contract import Persona

Eagerness = Literal["low", "medium", "high"]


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


# "auto" leaves turns to a duplex model, and uses voice detection for any other.
TurnDetection = VoiceDetection | Literal["auto"] | None
UnitReports = Literal["none", "timings", "thumbnails", "pictures"]


class SessionConfig(Struct, frozen=True):
    persona: Persona = Persona()
    turn_detection: VoiceDetection | None = None
    speaks: bool = True
    unit_reports: UnitReports = "none"
    max_ahead_ms: int | None = None  # How far ahead of playback speech may be sent.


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
