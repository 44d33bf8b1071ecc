"""What the parts of a session share."""

from dataclasses import dataclass, field

from duplex.config import Limits, SessionConfig
from duplex.contract import Capabilities, Turn
from duplex.conversation import Conversation
from duplex.effects import Effect


@dataclass(slots=True)
class CallState:
    limits: Limits
    conversation: Conversation
    now: float  # The time of the event that is being handled.
    config: SessionConfig = field(default_factory=SessionConfig)
    capabilities: Capabilities = field(default_factory=Capabilities)
    # Each part adds to this list, and the session returns it after every event.
    effects: list[Effect] = field(default_factory=list)

    def history(self, turns: tuple[Turn, ...] | None = None) -> tuple[Turn, ...]:
        """The conversation, or those turns, as far as this model can read them."""
        turns = self.conversation.history() if turns is None else turns
        return tuple(turn for turn in turns if not turn.tool_call or "tools" in self.capabilities.features)
