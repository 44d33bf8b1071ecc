"""What every part of a session may read, and only the session itself writes."""

from dataclasses import dataclass, field

from msgspec import Struct

from duplex.config import Limits, Profile, SessionConfig
from duplex.contract import Capabilities
from duplex.effects import Effect


class Closing(Struct, frozen=True):
    reason: str
    since: float  # The last sign of progress.
    after_playback: bool  # The call goes on until its last reply has been played.


@dataclass(eq=False)
class Context:
    id: str
    limits: Limits
    now: float = 0.0  # The time of the event that is being handled, counted from the call's start.
    capabilities: Capabilities = field(default_factory=Capabilities)
    profile: Profile = field(default_factory=Profile)
    config: SessionConfig = field(default_factory=SessionConfig)
    closing: Closing | None = None

    def __post_init__(self) -> None:
        self._effects: list[Effect] = []

    def emit(self, *effects: Effect) -> None:
        self._effects += effects

    def take_effects(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects
