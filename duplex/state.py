"""All that a session knows, as one value that can be saved. Times count from the call's start."""

from collections.abc import Callable
from dataclasses import dataclass, field

from duplex.config import Limits, Profile, SessionConfig
from duplex.contract import Capabilities
from duplex.conversation import Conversation
from duplex.deadlines import Deadlines
from duplex.dispatch.dispatcher import Dispatcher
from duplex.dispatch.reports import Reports
from duplex.effects import Effect
from duplex.floor import Floor
from duplex.input.turns import VoiceMeter
from duplex.input.user_input import UserInput
from duplex.input.user_turn import UserTurn
from duplex.part import Part
from duplex.replies.playback import Playback
from duplex.replies.speech_finder import SpeechFinder
from duplex.replies.stopwatch import Stopwatch
from duplex.tools import Tools

# Raise it when a saved state would be misread. A new field with a default does not need that.
VERSION = 1


@dataclass(eq=False)
class CallState:
    id: str
    limits: Limits
    version: int = VERSION
    now: float = 0.0  # The time of the event that is being handled.
    capabilities: Capabilities = field(default_factory=Capabilities)
    profile: Profile = field(default_factory=Profile)
    config: SessionConfig = field(default_factory=SessionConfig)
    defaults: SessionConfig | None = None  # What a replacement of the settings starts from.
    closing: tuple[str, float] | None = None  # The reason, and since when.
    hears_out: bool = False  # The closing call goes on until its last reply has been played.
    ended: bool = False
    model_warnings: list[str] = field(default_factory=list)  # Those that the client has been given.

    conversation: Conversation = field(default_factory=Conversation)
    user: UserInput = field(default_factory=UserInput)
    turn: UserTurn = field(default_factory=UserTurn)
    floor: Floor = field(default_factory=Floor)
    tools: Tools = field(default_factory=Tools)
    playback: Playback = field(default_factory=Playback)
    dispatcher: Dispatcher = field(default_factory=Dispatcher)
    reports: Reports = field(default_factory=Reports)
    finder: SpeechFinder = field(default_factory=SpeechFinder)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    deadlines: Deadlines = field(default_factory=Deadlines)

    def __post_init__(self) -> None:
        # Each part adds to this list, and the session returns it after every event.
        self.effects: list[Effect] = []
        self.make_meter: Callable[[], VoiceMeter] | None = None
        for part in vars(self).values():
            if isinstance(part, Part):
                part._call = self
