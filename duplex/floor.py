"""Who speaks next: one queue of the model's reasons to speak, and one test of whether the call is quiet."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from duplex import effects as fx
from duplex.companion.captions import Captions
from duplex.context import Context
from duplex.contract import Turn
from duplex.conversation import Conversation
from duplex.dispatch.dispatcher import Dispatcher
from duplex.errors import CallError
from duplex.events import Respond
from duplex.replies.playback import Playback
from duplex.timeline import RATE
from duplex.tools import MAX_OPEN, Tools

MAX_REASONS = 16
# A client asks for a reply just after it has added an item or committed. Nothing unasked starts in between.
ASKING_S = 1.0
# A report that is interrupted before this much of it has been played is given again, up to so many times.
HEARD_S, REPORT_TRIES = 1.0, 3
# A second voice waits this long for the model or the user to finish, and then cuts in.
SECOND_VOICE_WAITS_S = 15
SILENCE_NOTE = "(The user has said nothing for a while.)"

# A "late_result" is that of a tool for which the conversation did not wait. A "remark" is a system item that
# is to be spoken of, even while a tool runs. A "greeting" is a request with nothing to answer.
Why = Literal["turn", "request", "greeting", "result", "late_result", "remark", "report", "idle"]
_NEW_INPUT = ("result", "late_result", "remark")


class Reason(Struct):
    why: Why
    request: Respond = Respond()
    has_new_input: bool = False  # The client has written something since it last asked.
    # A report stays in the queue until it has been heard.
    reply_id: str | None = None
    tries: int = 0
    since: float = 0.0
    results: list[str] | None = None  # It is for the companion to report the results of these tool calls.


@dataclass(eq=False)
class Floor:
    # A duplex model cannot be told to answer speech. Its next reply counts as the answer, or else its last.
    owed: Respond | None = None
    is_turn_held: bool = False  # The companion is reading the user's turn for tools.
    is_model_silenced: bool = False  # It has called some, and the user has not spoken since.
    _results: list[str] = field(default_factory=list)  # Of its calls, those that nobody has asked to hear of.
    _answered_early: bool = False
    _reasons: list[Reason] = field(default_factory=list)
    _has_new_input: bool = False
    _client_acted_at: float = -ASKING_S
    _quiet_since: float = 0.0

    def attach(
        self,
        call: Context,
        conversation: Conversation,
        playback: Playback,
        tools: Tools,
        dispatcher: Dispatcher,
        captions: Captions,
    ) -> None:
        self._call, self._conversation, self._playback, self._tools = call, conversation, playback, tools
        self._dispatcher, self._captions = dispatcher, captions

    @property
    def reply_is_owed(self) -> bool:
        return self.owed is not None

    @property
    def owes_client(self) -> bool:
        return self.reply_is_owed or any(
            each.why in ("turn", "request", "greeting") for each in self._reasons
        )

    @property
    def has_result(self) -> bool:
        return any(reason.why == "result" for reason in self._reasons)

    @property
    def is_waiting(self) -> bool:
        return bool(self._reasons)

    def is_quiet(self, user_speaks: bool) -> bool:
        return not (user_speaks or self._playback.audible or self._tools.are_awaited or self.owes_client)

    def new_input(self) -> None:
        """What the model has said so far does not answer it."""
        self._answered_early = False

    def expect_reply(self, request: Respond, is_prompted: bool) -> None:
        """From a duplex model."""
        if is_prompted:
            self.owed = None if self._call.profile.marks_replies else request
        elif not self._answered_early:
            self.owed = request
        self._answered_early = False

    def reply_ended(self, was_completed_unasked: bool) -> None:
        self._answered_early = was_completed_unasked and not self.reply_is_owed
        self.owed = None

    def take_owed(self) -> Respond | None:
        owed, self.owed = self.owed, None
        return owed

    # Tools that the companion calls.

    @property
    def turn_to_answer(self) -> Reason | None:
        """A client's request goes before voice detection's, because it may have settings of its own."""
        found = [each for each in self._reasons if _answers_turn(each) and not self.is_for_second_voice(each)]
        return max(found, key=lambda each: each.why == "request", default=None)

    def hold_turn(self, is_held: bool) -> None:
        self.is_turn_held = is_held

    def release_turn(self, reason: Reason) -> None:
        """No tool is needed. A duplex model may have answered in the meantime."""
        last = self._conversation.last_said
        if (
            self._call.profile.speaks_by_itself
            and last
            and last.role == "assistant"
            and not self._playback.active
        ):
            self._reasons.remove(reason)

    def hand_to_tools(self, reason: Reason) -> Respond:
        self._reasons = [each for each in self._reasons if each is not reason and each.why != "turn"]
        self.is_model_silenced, owed = True, self.take_owed()
        return owed if owed and reason.why == "turn" else reason.request

    def add_result(self, call_id: str) -> None:
        if "tools" in self._call.companion:
            self._results = [*self._results[1 - MAX_OPEN :], call_id]

    def user_began(self) -> None:
        self.is_model_silenced = False

    def user_said_something(self) -> None:
        """The client's next request is about that, and not about earlier results."""
        self._results = []

    def is_for_second_voice(self, reason: Reason) -> bool:
        call, request, last = self._call, reason.request, self._conversation.last_said
        if request.is_scripted:
            return bool(request.audio) or "set_sentences" not in call.capabilities.features
        if reason.results is not None:
            return True
        if "text_input" not in call.companion or reason.why == "turn":
            return False
        if (last.role == "user" and not last.spoken) if last else not call.profile.speaks_by_itself:
            return True  # It is typed text, or a greeting from a model that answers only speech.
        return call.profile.speaks_by_itself and (
            reason.why in ("greeting", "remark")
            or request.input is not None
            or not request.in_conversation
            or bool(request.persona.get("instructions"))
        )

    def client_acted(self, has_written: bool = False) -> None:
        self._client_acted_at = self._call.now
        self._has_new_input |= has_written

    def request(self, request: Respond) -> None:
        call, reply = self._call, self._playback.active
        speaks = call.config.speaks if request.speaks is None else request.speaks
        if request.say and speaks and not request.audio and "set_sentences" not in call.features:
            raise CallError("unsupported_feature", call.lacks("set_sentences"), "response.gateway.say")
        reason = Reason("request", request, self._has_new_input, since=call.now)
        if (
            not request.in_conversation
            and call.profile.speaks_by_itself
            and not (speaks and self.is_for_second_voice(reason))
        ):
            message = "a duplex model has one stream of speech, so it cannot respond outside the conversation"
            raise CallError("unsupported_feature", message, "response.conversation")
        waits = request.waits or request.is_scripted or (reply and reply.ref.is_second_voice)
        collides = reply and reply.ref.in_conversation and request.in_conversation and not waits
        if reply and collides and self._model_is_busy:
            message = f"Conversation already has an active response in progress: {reply.ref.id}"
            raise CallError("conversation_already_has_active_response", message)
        if len(self._reasons) >= MAX_REASONS and (reply or self.is_for_second_voice(reason)):
            raise CallError(
                "conversation_already_has_active_response", f"{MAX_REASONS} responses are waiting already"
            )
        if self._has_new_input or not request.only_for_new_input:
            if (
                self._results
                and request.in_conversation
                and request.input is None
                and not request.is_scripted
            ):
                reason.results, self._results = self._results, []
            self._reasons.append(reason)
            self._has_new_input &= request.is_scripted or not request.in_conversation

    def add(self, why: Why, request: Respond | None = None) -> None:
        """It replaces an earlier reason of its kind, unless their texts differ. A turn goes first."""
        request = request or Respond()
        text, results = request.note or request.say, None
        if why in ("result", "late_result") and "tools" in self._call.companion:
            earlier = [each for r in self._reasons if r.why == why for each in r.results or ()]
            results, self._results = [*earlier, *self._results][-MAX_OPEN:], []
        self._reasons = [r for r in self._reasons if (r.why, r.request.note or r.request.say) != (why, text)]
        if text and sum(reason.why == why for reason in self._reasons) == MAX_REASONS:
            self._call.emit(
                fx.Notice("report_dropped", f"The model has {MAX_REASONS} things to say already.")
            )
            return
        reason = Reason(
            why,
            request,
            has_new_input=why in (*_NEW_INPUT, "greeting"),
            since=self._call.now,
            results=results,
        )
        self._reasons.insert(0 if why == "turn" else len(self._reasons), reason)

    def interrupted(self) -> None:
        """What the user has cut in on is no longer wanted. A request that needs an answer still gets one."""
        self.owed = None
        self._reasons = [
            reason
            for reason in self._reasons
            if reason.request.is_scripted
            or reason.results is not None  # The companion will see whether they are still wanted.
            or not (
                reason.why in ("turn", "result")
                or (reason.request.waits and reason.request.origin == "caller")
            )
        ]

    def due(self, user_speaks: bool) -> Iterator[Reason]:
        """The reasons that may be served now. The caller starts a reply for each before it takes the next."""
        self._reasons = [reason for reason in self._reasons if not self._is_done(reason)]
        if self.is_model_silenced and not (self._tools.issued or self._results or self._reasons):
            self.is_model_silenced = False
        while (
            self._reasons
            and not self._model_is_busy
            and (reason := next((each for each in self._reasons if self._may_start(each, user_speaks)), None))
        ):
            if reason.why != "report":
                self._reasons.remove(reason)
            if reason.why == "turn" and self._call.profile.speaks_by_itself:
                continue  # It was there only for the companion to read.
            request = reason.request
            if (
                request.in_conversation
                and request.input is None
                and not (request.note or request.is_scripted)
            ):
                # This reply has the whole conversation before it, so it answers these too.
                self._reasons = [
                    r
                    for r in self._reasons
                    if r.why not in ("turn", *_NEW_INPUT) or r.request.is_scripted or r.results is not None
                ]
                self._has_new_input &= reason.why == "request"
            yield reason
            if active := self._playback.active:
                reason.reply_id, reason.tries = active.ref.id, reason.tries + 1

    @property
    def _model_is_busy(self) -> bool:
        reply = self._playback.active
        return self._dispatcher.has_prompt or bool(
            reply and (reply.ref.is_second_voice or not self._call.profile.speaks_by_itself)
        )

    def _may_start(self, reason: Reason, user_speaks: bool) -> bool:
        call = self._call
        if reason.request.is_scripted or self.is_for_second_voice(reason):
            is_early = call.now < reason.since + SECOND_VOICE_WAITS_S and not call.closing
            if reason.results is not None:
                # What the user has said since may withdraw the request.
                user_speaks |= self._captions.are_coming or self.is_turn_held
                if reason.why != "request" and self._tools.are_awaited:
                    return False
            return not (is_early and (user_speaks or self._playback.active))
        if self.is_turn_held and _answers_turn(reason):
            return False
        if call.profile.speaks_by_itself and self._playback.has_second_voice:
            return False  # The model's answer would not be heard.
        if reason.why in ("turn", "request", "greeting", "idle"):
            return True
        if reason.why == "remark":
            return not (user_speaks or self._playback.audible)
        if reason.reply_id or self._tools.are_awaited:
            return False
        # A closing call has no user to wait for.
        is_free = bool(call.closing) or (
            self.is_quiet(user_speaks) and (reason.why != "report" or not self._client_is_asking)
        )
        return is_free or reason.why == "result"

    @property
    def _client_is_asking(self) -> bool:
        return self._call.now < self._client_acted_at + ASKING_S

    def _is_done(self, reason: Reason) -> bool:
        reply = self._playback.find(reason.reply_id) if reason.reply_id else None
        if reply is None:
            return reason.reply_id is not None
        if reply.played_s(self._call.now) >= HEARD_S:
            return True
        if reply.is_cut:
            reason.reply_id = None
            if is_given_up := reason.tries == REPORT_TRIES:
                message = f"A report was interrupted {REPORT_TRIES} times, and is not given again."
                self._call.emit(fx.Notice("report_dropped", message))
            return is_given_up
        return reply not in self._playback.audible

    def check_idle(self, user_speaks: bool, position: int) -> None:
        call, detection = self._call, self._call.config.turn_detection
        if (
            not (detection and detection.idle_ms and self.is_quiet(user_speaks))
            or self._reasons
            or call.closing
        ):
            self._quiet_since = call.now
            return
        quiet_s = call.now - max(self._quiet_since, self._client_acted_at, self._playback.ends_at)
        if 1000 * quiet_s >= detection.idle_ms:
            conversation, self._quiet_since = self._conversation, call.now
            history, item = (
                self._tools.paired_history(),
                Turn(conversation.new_id("item"), "user", spoken=True),
            )
            call.emit(fx.IdleTimeout(item.id, max(0, position - round(quiet_s * RATE)), position))
            conversation.add(item)
            # The item is silence, to which a model would have nothing to say.
            self.add("idle", Respond(input=(*history, Turn(item.id, "user", SILENCE_NOTE))))


def _answers_turn(reason: Reason) -> bool:
    return (
        reason.why in ("turn", "request") and reason.request.in_conversation and reason.request.input is None
    )
