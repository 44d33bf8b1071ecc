"""All that a session knows, as one value that can be saved."""

from collections.abc import Callable
from dataclasses import dataclass, field

from duplex.companion.captions import Captions
from duplex.companion.delegation import Delegation
from duplex.companion.link import CompanionLink
from duplex.companion.memory import Memory
from duplex.config import SessionConfig
from duplex.context import Context
from duplex.conversation import Conversation
from duplex.deadlines import Deadlines
from duplex.dispatch.dispatcher import Dispatcher
from duplex.floor import Floor
from duplex.hosted_tools import HostedTools
from duplex.input.turn_detector import VoiceMeter
from duplex.input.user_input import UserInput
from duplex.input.user_turn import UserTurn
from duplex.replies.lifecycle import Replies
from duplex.replies.playback import Playback
from duplex.replies.stopwatch import Stopwatch
from duplex.tools import Tools

MakeMeter = Callable[[], VoiceMeter] | None


@dataclass(eq=False)
class SessionState:
    """Each part writes only its own fields, which are all saved."""

    call: Context
    defaults: SessionConfig | None = None  # What a replacement of the settings starts from.
    ended: bool = False
    model_warnings: list[str] = field(default_factory=list)  # Those that the client has been given.

    conversation: Conversation = field(default_factory=Conversation)
    playback: Playback = field(default_factory=Playback)
    tools: Tools = field(default_factory=Tools)
    hosted: HostedTools = field(default_factory=HostedTools)
    companion: CompanionLink = field(default_factory=CompanionLink)
    captions: Captions = field(default_factory=Captions)
    memory: Memory = field(default_factory=Memory)
    dispatcher: Dispatcher = field(default_factory=Dispatcher)
    user: UserInput = field(default_factory=UserInput)
    floor: Floor = field(default_factory=Floor)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    replies: Replies = field(default_factory=Replies)
    delegation: Delegation = field(default_factory=Delegation)
    turn: UserTurn = field(default_factory=UserTurn)
    deadlines: Deadlines = field(default_factory=Deadlines)

    def attach_parts(self, make_meter: MakeMeter) -> None:
        """Each part is given only parts from earlier lines, so none can call back into its caller."""
        call, conversation, playback, tools = self.call, self.conversation, self.playback, self.tools
        dispatcher, user, floor, stopwatch = self.dispatcher, self.user, self.floor, self.stopwatch
        conversation.attach(call)
        playback.attach(call, conversation)
        tools.attach(call, conversation, playback)
        self.hosted.attach(call, conversation, playback, tools)
        self.companion.attach(call)
        self.captions.attach(call, conversation, self.companion)
        self.memory.attach(call, conversation, self.companion)
        dispatcher.attach(call, conversation, playback, tools)
        user.attach(call, dispatcher, self.captions, self.memory)
        floor.attach(call, conversation, playback, tools, dispatcher, self.captions)
        stopwatch.attach(call, playback, tools, dispatcher, floor)
        self.replies.attach(
            call, conversation, playback, tools, dispatcher, user, floor, stopwatch, self.companion
        )
        self.delegation.attach(
            call,
            conversation,
            playback,
            tools,
            dispatcher,
            floor,
            self.replies,
            self.companion,
            self.captions,
        )
        self.turn.attach(
            call,
            conversation,
            playback,
            tools,
            dispatcher,
            user,
            floor,
            stopwatch,
            self.replies,
            self.captions,
        )
        self.turn.measure_with(make_meter)
