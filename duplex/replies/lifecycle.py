"""A reply's life, from its prompt or first output to its end.

A turn-based model is prompted, and its reply is over when it says so. A duplex model can be prompted only
with text. To answer speech, its clock must keep running while the client waits, so it is given silent units,
called fillers, until it has spoken.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from duplex import effects as fx
from duplex.abilities import history_room
from duplex.companion.link import CompanionLink
from duplex.context import Context
from duplex.contract import CHARACTERS_PER_TOKEN, Output, Persona, Prompt, Task
from duplex.conversation import Conversation
from duplex.dispatch.dispatcher import Dispatcher
from duplex.events import Respond
from duplex.floor import Floor, Reason
from duplex.input.user_input import UserInput
from duplex.preferences import changed_persona, lacks
from duplex.replies.held_reply import HeldReply
from duplex.replies.playback import Playback
from duplex.replies.reply import Reply
from duplex.replies.speech_finder import SpeechFinder
from duplex.replies.stopwatch import Stopwatch
from duplex.tools import Tools

# The most seconds of silence that a duplex model gets to start speaking, and of fillers to finish.
FILL_TO_START_S = 8
# With nothing to answer, it gets only this long before something else greets the user.
GREET_WITHIN_S = 2
FILL_TO_FINISH_S = 64
USER_PAUSE_S = 0.15


@dataclass(eq=False)
class Replies:
    _finder: SpeechFinder = field(default_factory=SpeechFinder)
    _held: HeldReply = field(default_factory=HeldReply)
    _muted_at: float = 0.0
    _listened_s: int = 0  # With the microphone on, and a reply owed.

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
        companion: CompanionLink,
    ) -> None:
        self._call, self._conversation, self._playback, self._tools = call, conversation, playback, tools
        self._dispatcher, self._user, self._floor, self._stopwatch = dispatcher, user, floor, stopwatch
        self._companion = companion

    def start(self, reason: Reason) -> None:
        call, request = self._call, reason.request
        if request.is_scripted:
            self._prompt(request)
            return
        if not call.profile.speaks_by_itself:
            if reason.why not in ("turn", "report"):
                self._user.show_camera()
            self._prompt(request)
            if reason.why == "request" and not (
                self._conversation.last_said or "text_input" in call.features
            ):
                call.emit(fx.Unsupported("greeting", call.lacks("greeting")))
            return
        takes_prompts = not call.capabilities.features.isdisjoint({"text_input", "tools"})
        is_prompted = takes_prompts and (reason.has_new_input or request.input is not None)
        if request.input is not None and not takes_prompts:
            call.emit(fx.Unsupported("input", lacks(call.capabilities, "text_input")))
        elif request.persona.get("instructions") and not is_prompted:
            call.emit(fx.Unsupported("instructions", call.lacks("greeting")))
        self._floor.expect_reply(request, is_prompted)
        self._listened_s = 0
        self._release_held()
        if is_prompted:
            self._prompt(request)

    def user_began(self) -> None:
        call, detection = self._call, self._call.config.turn_detection
        self._floor.user_began()
        if self._held.take():  # It answered only a part of what the user has to say.
            self._stop_model()
        if (
            call.profile.speaks_by_itself
            and detection
            and not detection.responds
            and "transcription" in call.features
        ):
            self._held.begin()

    def user_paused(self) -> None:
        self._held.drop_finished()

    def check_held(self, is_turn_open: bool) -> None:
        if self._held.is_overdue(self._call.now, is_turn_open) or (
            self._held.is_holding and self._call.closing
        ):
            self._release_held()

    def overrule_model(self) -> None:
        """A second voice takes the floor. Unlike an interrupt, this leaves tools and other requests alone."""
        self._held.take()
        if self._playback.audible:
            self._playback.raise_epoch()
            self._playback.silence("turn_detected")
            self.end("cancelled", "turn_detected")
        self._stop_model()

    def keep_duplex_model_going(self, user_speaks: bool) -> None:
        """Call this at every tick, which is once a second."""
        user, is_owed, is_speaking = self._user, self._floor.reply_is_owed, self._playback.active is not None
        if not (user.waits or is_owed) or self._playback.has_second_voice:
            return
        if not user.microphone_is_off:
            is_behind = bool(self._dispatcher.backlog.waiting)
            self._listened_s = 0 if user_speaks or is_speaking else self._listened_s + (not is_behind)
        elif not self._dispatcher.idle:
            return
        waited_s = user.filled_s if user.microphone_is_off else self._listened_s
        if is_owed and not is_speaking and waited_s >= GREET_WITHIN_S and self._can_be_greeted:
            self._floor.add("greeting", self._floor.take_owed())
            return
        if waited_s < (FILL_TO_FINISH_S if is_speaking else FILL_TO_START_S):
            if user.microphone_is_off:
                user.send_filler()
            return
        if is_owed and not is_speaking:
            message = "This model decides when to speak, and did not."
            if not self._conversation.last_said and "text_input" not in self._call.features:
                message += f" Also, {self._call.lacks('greeting')}."
            self._call.emit(fx.Notice("model_kept_listening", message))
            self._begin_unasked()
            self.end("incomplete", "model_kept_listening")
        else:
            self.end("completed")

    def model_reopened(self) -> None:
        self._release_held()
        self._finder = SpeechFinder()
        if not (reply := self._playback.active) or reply.ref.is_second_voice:
            return
        if self._dispatcher.has_prompt and not reply.has_content:
            self._playback.restart_timeout(reply)
        else:
            self.end("incomplete", "model_reopened")  # The model has forgotten what it was saying.

    def on_output(self, output: Output) -> None:
        if not self._call.profile.marks_replies:
            # The user has spoken since the model was muted, and has stopped, so what follows is an answer.
            is_answer_due = (
                USER_PAUSE_S <= self._user.quiet_s < self._call.now - self._muted_at + USER_PAUSE_S
            )
            for found in self._finder.feed(output, is_answer_due):
                self._from_model(found)
        elif output.epoch == self._playback.epoch:
            self._from_model(output)
        elif output.metadata.get("usage"):
            self._playback.count_late(output)

    def write(self, reply: Reply, output: Output) -> None:
        self._playback.write(reply, output)
        for piece in output.tool_calls:
            self._tools.write(reply, piece)
        if output.end_of_turn and reply.is_truncated:
            self.end("incomplete", "max_output_tokens")
        elif output.end_of_turn:
            self.end("completed")

    def begin(self, request: Respond, task: Task, is_second_voice: bool) -> tuple[Reply | None, Prompt]:
        """The reply to a request, unless the model marks none, and the prompt that asks for it."""
        call = self._call
        persona, unsupported = changed_persona(call.config.whole_persona, request.persona, call)
        persona, given = persona if is_second_voice else call.for_model(persona), None
        if request.is_scripted:
            persona, given = replace(persona, instructions=None, tools=None), []
        elif request.input is not None:  # An item that was deleted while the request waited is left out.
            stored = {item.turn.id: item.turn for item in self._conversation.items}
            found = (stored.get(each) if isinstance(each, str) else each for each in request.input)
            given = list(filter(None, found))
        history, reply = self._tools.paired_history(given, is_second_voice), self._playback.active
        if request.in_conversation:
            self._stopwatch.start_request()
        if is_second_voice or (call.profile.marks_replies and not reply):
            characters = len(persona.instructions or "") + sum(len(turn.text) for turn in history)
            reply = self._begin(request, persona, -(-characters // CHARACTERS_PER_TOKEN), is_second_voice)
        call.emit(*unsupported)
        note, item_id = request.say or request.note, reply.ref.item_id if reply else ""
        return reply, Prompt(
            history,
            persona,
            self._speaks(request),
            note=note,
            item_id=item_id,
            task=task,
            in_conversation=request.in_conversation,
        )

    def interrupt(self, reason: str) -> None:
        """Where an interrupt takes effect: the epoch rises, playback is cut, and the worker is stopped."""
        playback = self._playback
        if stops_model := not (playback.active and playback.active.ref.is_background):
            playback.raise_epoch()
        self._stopwatch.stop("interrupted")
        self._held.drop()
        playback.silence(reason)
        self._finder.mute()
        self._muted_at = self._call.now
        if stops_model:
            self.end("cancelled", reason)
            self._dispatcher.stop()
        if self._call.config.auto_tools:
            self._tools.cancel([each for each in self._tools.issued if each.blocks])
        self._floor.interrupted()
        self.end_turn(interrupted=True)

    def abandon(self, status: fx.ReplyStatus, reason: str) -> None:
        """Stop the model's work on the reply. What it has written plays on."""
        self.end(status, reason)
        self._stop_model()

    def break_off(self, reason: str) -> bool:
        """A reply that has begun ends with its worker. A prompt with no answer at all is sent again."""
        reply = self._playback.active
        if has_begun := bool(reply and reply.has_content and not reply.ref.is_second_voice):
            self.end("incomplete", reason)
        return has_begun

    def end(self, status: fx.ReplyStatus, reason: str | None = None) -> None:
        if not (reply := self._playback.active):
            self._floor.take_owed()
            self._user.stop_waiting()
            return
        asked = self._dispatcher.prompt
        self._tools.reply_ended(reply, complete=status == "completed")
        self._playback.end(reply, status, reason)
        if reply.ref.is_second_voice:
            self._companion.stop()
            is_news = reply.ref.in_conversation and reply.text and history_room(self._call.capabilities)
            if is_news and self._call.profile.speaks_by_itself and not self._call.closing:
                self._dispatcher.add_news("what was said in its place")
            return
        self._floor.reply_ended(was_completed_unasked=status == "completed" and not asked)
        if asked and reply.ref.in_conversation and status != "cancelled":
            self._dispatcher.answered({turn.id for turn in asked.history})
        self._user.stop_waiting()

    def end_turn(self, interrupted: bool = False) -> None:
        """With `auto_tools`, the model's turn stays open while a tool runs."""
        if not (self._call.config.auto_tools and (self._tools.are_awaited or self._floor.has_result)):
            self._playback.end_turn(interrupted)

    @property
    def _can_be_greeted(self) -> bool:
        """Whether the reply that is owed answers nothing, and something can be prompted for it."""
        call, last = self._call, self._conversation.last_said
        if "text_input" in call.companion:
            return not last or last.role == "assistant"
        is_unheard = not (last or self._user.has_been_audible)
        return is_unheard and "text_input" in call.features and call.profile.marks_replies

    def _prompt(self, request: Respond) -> None:
        self._dispatcher.add(self.begin(request, "say" if request.say else "reply", is_second_voice=False)[1])

    def _begin(
        self, request: Respond, persona: Persona, input_tokens: int, is_second_voice: bool = False
    ) -> Reply:
        ref = fx.ReplyRef(
            self._conversation.new_id("resp"),
            self._playback.epoch,
            self._speaks(request),
            request.metadata,
            request.in_conversation,
            request.origin,
            is_second_voice,
        )
        return self._playback.begin(ref, input_tokens, may_call_tools=bool(persona.tools))

    def _begin_unasked(self) -> Reply:
        call = self._call
        request = self._floor.owed or Respond()
        return self._begin(request, call.for_model(call.config.persona), self._dispatcher.context_tokens)

    def _stop_model(self) -> None:
        self._playback.raise_epoch()
        self._finder.mute()
        self._muted_at = self._call.now
        self._dispatcher.stop()

    def _release_held(self) -> None:
        for output in self._held.take():
            self._from_model(output)

    def _from_model(self, output: Output) -> None:
        call, reply, dispatcher = self._call, self._playback.active, self._dispatcher
        is_silenced = self._floor.is_model_silenced or self._playback.has_second_voice
        is_overruled = reply.ref.is_second_voice if reply else call.profile.speaks_by_itself and is_silenced
        if is_overruled:
            if not output.tool_calls:
                if output.has_content:
                    self._stop_model()
                return
            output = Output(output.epoch, tool_calls=output.tool_calls, end_of_turn=not reply)
        elif self._held.is_holding and not reply:
            self._held.add(output)
            return
        if output.unit is not None and dispatcher.has_prompt and call.profile.marks_replies:
            output = replace(output, end_of_turn=False)  # What `listen` yields cannot end a prompted reply.
        if output.has_content:
            dispatcher.spoke(output.unit)
            reply = reply or self._begin_unasked()
        if reply:
            self.write(reply, output)
        if output.end_of_turn:
            dispatcher.replied()

    def _speaks(self, request: Respond) -> bool:
        return self._call.config.speaks if request.speaks is None else request.speaks
