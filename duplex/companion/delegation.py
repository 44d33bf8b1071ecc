"""Tools for a model that has none: the companion reads each of the user's turns, and may call some.

Meanwhile the reason to answer that turn waits in the floor's queue. A duplex model does not wait, so if a
tool is called, whatever it has begun to say is cut off.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from duplex import effects as fx
from duplex.companion.captions import Captions
from duplex.companion.link import CompanionLink
from duplex.context import Context
from duplex.contract import Output, Persona, Prompt, ToolCall
from duplex.conversation import Conversation
from duplex.dispatch.dispatcher import Dispatcher
from duplex.errors import CallError
from duplex.events import Respond
from duplex.floor import Floor, Reason
from duplex.preferences import changed_persona
from duplex.replies.lifecycle import Replies
from duplex.replies.playback import Playback
from duplex.tools import Tools

MAX_PIECES = 20_000  # A piece is about a token.


@dataclass(eq=False)
class Delegation:
    _has_unread_turn: bool = False
    _pieces: list[ToolCall] = field(default_factory=list)
    _is_decided: bool = False
    _held_since: float | None = None

    def attach(
        self,
        call: Context,
        conversation: Conversation,
        playback: Playback,
        tools: Tools,
        dispatcher: Dispatcher,
        floor: Floor,
        replies: Replies,
        link: CompanionLink,
        captions: Captions,
    ) -> None:
        self._call, self._conversation, self._playback, self._tools = call, conversation, playback, tools
        self._dispatcher, self._floor, self._replies = dispatcher, floor, replies
        self._link, self._captions = link, captions

    @property
    def is_reading(self) -> bool:
        return bool(self._link.prompt and self._link.prompt.task == "choose_tools")

    def turn_added(self, has_text: bool, is_spoken: bool) -> None:
        call, detection = self._call, self._call.config.turn_detection
        if "tools" not in call.companion:
            return
        if has_text:
            self._forget_reading()
            self._has_unread_turn = True
        is_unprompted = is_spoken and call.profile.speaks_by_itself and (not detection or detection.responds)
        if self._has_unread_turn and is_unprompted and self._persona(Respond()):
            self._floor.add("turn")

    def on_output(self, output: Output) -> None:
        self._pieces += output.tool_calls
        self._is_decided = output.end_of_turn
        if len(self._pieces) > MAX_PIECES:
            self.give_up("its tool calls are too long")

    def give_up(self, why: str) -> None:
        self._call.emit(fx.Notice("companion_failed", f"The turn could not be read for tools: {why}."))
        self._forget_reading()
        self._is_decided = True

    def advance(self, user_speaks: bool) -> None:
        call = self._call
        reason = self._floor.turn_to_answer if "tools" in call.companion else None
        persona = reason and self._persona(reason.request)
        is_coming = self._captions.are_coming or self._dispatcher.awaits_transcript
        if not (reason and persona and (self._has_unread_turn or is_coming)):
            self._forget_reading()
            self._hold(False)
            return
        self._hold(True)
        if user_speaks:  # The request may go on, or change.
            self._held_since = call.now
            return
        if not self._is_decided and self._link.is_unavailable:
            self.give_up("the companion is not available")
        elif call.now - (self._held_since or call.now) > 2 * call.limits.worker_timeout_s:
            self.give_up("the companion is too slow")
        elif is_coming:
            return
        if not self._is_decided:
            if not self._link.prompt:
                self._read(persona)
        elif not self._pieces:
            self._finish()
            self._floor.release_turn(reason)
        else:
            self._call_tools(reason)

    def _persona(self, request: Respond) -> Persona | None:
        """None if no tool may be called."""
        persona, _ = changed_persona(self._call.config.whole_persona, request.persona, self._call)
        return persona if persona.tools and persona.tool_choice != "none" else None

    def _read(self, persona: Persona) -> None:
        history = list(self._tools.paired_history(for_companion=True))
        while history and history[-1].role == "assistant" and not history[-1].tool_call:
            history.pop()  # The duplex model's guess.
        self._pieces = []
        self._link.ask(Prompt(tuple(history), persona, speaks=False, task="choose_tools"))

    def _call_tools(self, reason: Reason) -> None:
        calls = tuple(self._pieces)
        self._finish()
        request = self._floor.hand_to_tools(reason)
        self._dispatcher.answered({item.turn.id for item in self._conversation.items})
        self._replies.overrule_model()
        reply, _ = self._replies.begin(replace(request, speaks=None), "choose_tools", is_second_voice=True)
        assert reply
        try:
            self._replies.write(reply, Output(0, tool_calls=calls, end_of_turn=True))
        except CallError as refusal:
            self._call.emit(fx.Notice("companion_failed", f"The reply has failed: {refusal.message}."))
            self._replies.end("failed", refusal.code)

    def _hold(self, is_held: bool) -> None:
        self._held_since = (self._held_since or self._call.now) if is_held else None
        self._floor.hold_turn(is_held)

    def _finish(self) -> None:
        self._has_unread_turn = False
        self._forget_reading()
        self._hold(False)

    def _forget_reading(self) -> None:
        if self.is_reading:
            self._link.stop()
        self._pieces, self._is_decided = [], False
