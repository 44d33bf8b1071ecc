"""What every part of a session may read, and only the session itself writes."""

from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from duplex.abilities import abilities
from duplex.config import Limits, Profile, SessionConfig
from duplex.contract import Capabilities, Feature, Persona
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
    companion: frozenset[Feature] = frozenset()  # What the companion does in the model's place.

    def __post_init__(self) -> None:
        self._effects: list[Effect] = []

    @property
    def features(self) -> frozenset[Feature]:
        return self.capabilities.features | self.companion

    def for_model(self, persona: Persona) -> Persona:
        """Without what only the companion takes."""
        if "tools" in self.companion:
            is_shared = persona.instructions == self.config.whole_persona.instructions
            instructions = (self.config.persona if is_shared else persona).instructions  # Not the delegate's.
            persona = replace(persona, instructions=instructions, tools=None, tool_choice=None)
        if "transcription" in self.companion:
            persona = replace(persona, language=None)
        return (
            persona if "instructions" in self.capabilities.features else replace(persona, instructions=None)
        )

    def lacks(self, ability: str) -> str:
        """A message that names the remedy."""
        remedy = abilities(self.capabilities, self.companion)[ability].remedy
        return f"a call to the model {self.capabilities.name!r} has no {ability.replace('_', ' ')}: {remedy}"

    def emit(self, *effects: Effect) -> None:
        self._effects += effects

    def take_effects(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects
