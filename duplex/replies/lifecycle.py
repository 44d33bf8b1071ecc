"""A reply's life, from its prompt or first output to its end.

A turn-based model is prompted, and its reply is over when it says so. A duplex model can be prompted only
with text. To answer speech, its clock must keep running while the client waits, so it is given silent units,
called fillers, until it has spoken.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from duplex import effects as fx
from duplex.context import Context
from duplex.contract import CHARACTERS_PER_TOKEN, Output, Persona, Prompt
from duplex.conversation import Conversation
from duplex.dispatch.dispatcher import Dispatcher
from duplex.events import Respond
from duplex.floor import Floor, Reason
from duplex.input.user_input import UserInput
from duplex.preferences import changed_persona, lacks
from duplex.replies.playback import Playback
from duplex.replies.reply import Reply
from duplex.replies.speech_finder import SpeechFinder
from duplex.replies.stopwatch import Stopwatch
from duplex.tools import Tools

# The most seconds of fillers that a duplex model gets to start speaking, and to finish.
FILL_TO_START_S = 8
FILL_TO_FINISH_S = 64


@dataclass(eq=False)
class Replies:
    _finder: SpeechFinder = field(default_factory=SpeechFinder)

    def attach(
        self,
        call: Context,
        conversation: Conversation,
        playback: Playback,
        tools: Tools,
        dispatcher: Dispatcher,
        user: UserInput,
        floor: Floor,
        stopwatch: Stopwatch,
    ) -> None:
        self._call, self._conversation, self._playback, self._tools = call, conversation, playback, tools
        self._dispatcher, self._user, self._floor, self._stopwatch = dispatcher, user, floor, stopwatch

    def start(self, reason: Reason) -> None:
        call, request = self._call, reason.request
        if not call.profile.speaks_by_itself:
            if reason.why not in ("turn", "report"):
                self._user.show_camera()
            self._prompt(request)
            return
        takes_prompts = not call.capabilities.features.isdisjoint({"text_input", "tools"})
        if request.input is not None and not takes_prompts:
            call.emit(fx.Unsupported("input", lacks(call.capabilities, "text_input")))
        is_prompted = takes_prompts and (reason.has_new_input or request.input is not None)
        self._floor.expect_reply(is_prompted)
        if is_prompted:
            self._prompt(request)

    def keep_duplex_model_going(self) -> None:
        """Call this at every tick."""
        user, is_owed, is_speaking = self._user, self._floor.reply_is_owed, self._playback.active is not None
        if not ((user.waits or is_owed) and self._dispatcher.idle and user.microphone_is_off):
            return
        if user.filled_s < (FILL_TO_FINISH_S if is_speaking else FILL_TO_START_S):
            user.send_filler()
            return
        if is_owed and not is_speaking:
            self._call.emit(
                fx.Notice("model_kept_listening", "This model decides when to speak, and did not.")
            )
            self._begin_unasked()
        self.end("completed")

    def model_reopened(self) -> None:
        self._finder = SpeechFinder()
        if (reply := self._playback.active) and self._dispatcher.has_prompt and not reply.has_content:
            self._playback.restart_timeout(reply)
        elif reply:
            self.end("incomplete", "model_reopened")  # The model has forgotten what it was saying.

    def on_output(self, output: Output) -> None:
        if not self._call.profile.marks_replies:
            for found in self._finder.feed(output):
                self._write(found)
        elif output.epoch == self._playback.epoch:
            self._write(output)

    def interrupt(self, reason: str) -> None:
        """Where an interrupt takes effect: the epoch rises, playback is cut, and the worker is stopped."""
        playback = self._playback
        if stops_model := not (playback.active and playback.active.ref.is_background):
            playback.raise_epoch()
        self._stopwatch.stop("interrupted")
        playback.silence(reason)
        self._finder.mute()
        if stops_model:
            self.end("cancelled", reason)
            self._dispatcher.stop()
        if self._call.config.auto_tools:
            self._tools.cancel([each for each in self._tools.issued if each.blocks])
        self._floor.interrupted()
        self.end_turn(interrupted=True)

    def abandon(self, status: fx.ReplyStatus, reason: str) -> None:
        """Stop the model's work on the reply. What it has written plays on."""
        self._playback.raise_epoch()
        self._finder.mute()
        self.end(status, reason)
        self._dispatcher.stop()

    def break_off(self, reason: str) -> bool:
        """A reply that has begun ends with its worker. A prompt with no answer at all is sent again."""
        if has_begun := bool((reply := self._playback.active) and reply.has_content):
            self.end("incomplete", reason)
        return has_begun

    def end(self, status: fx.ReplyStatus, reason: str | None = None) -> None:
        if reply := self._playback.active:
            asked = self._dispatcher.prompt
            self._tools.reply_ended(reply, complete=status == "completed")
            self._playback.end(reply, status, reason)
            self._floor.reply_ended(was_completed_unasked=status == "completed" and not asked)
            if asked and reply.ref.in_conversation and status != "cancelled":
                self._dispatcher.answered({turn.id for turn in asked.history})
        else:
            self._floor.give_up_reply()
        self._user.stop_waiting()

    def end_turn(self, interrupted: bool = False) -> None:
        """With `auto_tools`, the model's turn stays open while a tool runs."""
        if not (self._call.config.auto_tools and (self._tools.are_awaited or self._floor.has_result)):
            self._playback.end_turn(interrupted)

    def _prompt(self, request: Respond) -> None:
        call = self._call
        persona, unsupported = changed_persona(call.config.whole_persona, request.persona, call.capabilities)
        call.emit(*unsupported)
        given = None
        if request.input is not None:  # An item that was deleted while the request waited is left out.
            stored = {item.turn.id: item.turn for item in self._conversation.items}
            found = (stored.get(each) if isinstance(each, str) else each for each in request.input)
            given = list(filter(None, found))
        history, reply = self._tools.paired_history(given), self._playback.active
        if request.in_conversation:
            self._stopwatch.start_request()
        if call.profile.marks_replies and not reply:
            characters = len(persona.instructions or "") + sum(len(turn.text) for turn in history)
            reply = self._begin(request, persona, -(-characters // CHARACTERS_PER_TOKEN))
        item_id = reply.ref.item_id if reply else ""
        self._dispatcher.add(
            Prompt(history, persona, self._speaks(request), note=request.note, item_id=item_id)
        )

    def _begin(self, request: Respond, persona: Persona, input_tokens: int) -> Reply:
        reply_id, epoch = self._conversation.new_id("resp"), self._playback.epoch
        ref = fx.ReplyRef(
            reply_id, epoch, self._speaks(request), request.metadata, request.in_conversation, request.origin
        )
        return self._playback.begin(ref, input_tokens, may_call_tools=bool(persona.tools))

    def _begin_unasked(self) -> Reply:
        return self._begin(Respond(), self._call.config.persona, self._dispatcher.context_tokens)

    def _write(self, output: Output) -> None:
        reply, dispatcher = self._playback.active, self._dispatcher
        if output.unit is not None and dispatcher.has_prompt and self._call.profile.marks_replies:
            output = replace(output, end_of_turn=False)  # What `listen` yields cannot end a prompted reply.
        if output.has_content:
            dispatcher.spoke(output.unit)
            reply = reply or self._begin_unasked()
        if reply:
            self._playback.write(reply, output)
            for piece in output.tool_calls:
                self._tools.write(reply, piece)
            if output.end_of_turn and reply.is_truncated:
                self.end("incomplete", "max_output_tokens")
            elif output.end_of_turn:
                self.end("completed")
        if output.end_of_turn:
            dispatcher.replied()

    def _speaks(self, request: Respond) -> bool:
        return self._call.config.speaks if request.speaks is None else request.speaks
