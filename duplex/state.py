"""What the parts of a session share."""

from dataclasses import dataclass, field

from duplex.config import Limits, SessionConfig
from duplex.contract import Capabilities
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
