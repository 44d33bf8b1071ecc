"""The rules of one call: `handle(event, now)` returns effects, and nothing here waits."""

from collections.abc import Callable

from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.config import Limits, SessionConfig, VoiceDetection
from duplex.contract import Capabilities, Cue, Done, Failure, Open, Output, Prompt, Transcript
from duplex.conversation import Conversation
from duplex.deadlines import Deadlines
from duplex.dispatch.dispatcher import Dispatcher
from duplex.errors import Refusal
from duplex.input.echo_guard import EchoGuard
from duplex.input.slicer import Slice
from duplex.input.turns import VoiceMeter
from duplex.input.user_input import UserInput
from duplex.preferences import changed_persona, configured, lacks
from duplex.replies.playback import Playback
from duplex.replies.unanswered import Unanswered
from duplex.timeline import RATE

# Silent units given to a duplex model whose client has committed and stopped sending:
# this many to start speaking, and this many to finish.
FILLERS_TO_START = 8
FILLERS_TO_FINISH = 64
MICROPHONE_OFF_S = 1.2
# Model servers drop a connection that opens no session.
OPEN_WITHIN_S = 3


class Session:
    """The first event must be `WorkerReady`."""

    def __init__(
        self, call_id: str, limits: Limits, now: float, make_meter: Callable[[], VoiceMeter] | None = None
    ) -> None:
        self.config = SessionConfig()
        self.capabilities = Capabilities()
        self.ended = False
        self._limits = limits
        self._make_meter = make_meter
        self._now = self._heard_at = now
        self._out: list[fx.Effect] = []
        self._conversation = Conversation(call_id)
        self._user = UserInput(self, self._conversation, self._out, limits.stack_frames)
        self._playback = Playback(self._conversation, self._out)
        self._dispatcher = Dispatcher(limits, self._opening, self._out)
        self._deadlines = Deadlines(limits, now, self._out)
        self._announced = False
        self._unanswered = Unanswered()
        self._prompt: Prompt | None = None
        self._reply_owed = False
        self._typed = False
        self._fillers: int | None = None
        self._replied = False  # unasked, and since the client last said anything
        self._closing: tuple[str, float] | None = None

    @property
    def missing_samples(self) -> int:
        """Audio shorter than this has no effect yet, so the caller may gather it."""
        return self._user.missing if self._fillers is None else 0

    @property
    def _microphone_off(self) -> bool:
        return self._now - self._heard_at > MICROPHONE_OFF_S

    @property
    def _awaits_duplex_reply(self) -> bool:
        return self._fillers is not None or (self._reply_owed and self.capabilities.duplex)

    def saturated(self, now: float) -> bool:
        """The client is ahead of both the wall clock and the worker: stop reading it."""
        return not self.ended and self._dispatcher.backlog.saturated(now)

    def handle(self, event: ev.Event, now: float, event_id: str | None = None) -> list[fx.Effect]:
        if self.ended:
            return []
        self._now = now
        try:
            if not isinstance(event, ev.ClientEvent):
                self._from_elsewhere(event)
            elif not self._closing:
                self._deadlines.active_at = now
                self._from_client(event)
        except Refusal as refusal:
            self._out.append(fx.Problem(refusal.code, refusal.message, refusal.param, event_id))
        if not self.ended:
            busy = self._user.speaking or self._playback.active or self._unanswered.transcript_due
            self._dispatcher.pump(now, quiet=not busy)
            self._finish_closing()
        effects = self._out.copy()
        self._out.clear()
        return effects

    def _from_client(self, event: ev.ClientEvent) -> None:
        match event:
            case ev.Audio():
                self._fillers, self._replied, self._heard_at = None, False, self._now
                (self._user.hear_item if event.of_item else self._user.hear)(event.pcm)
            case ev.Frame():
                self._user.see(event)
            case ev.Configure():
                self._configure(event)
            case ev.Commit():
                self._commit(event)
            case ev.ClearInput():
                self._user.clear()
                self._out.append(fx.InputCleared())
            case ev.AddItem():
                self._add_item(event)
            case ev.DeleteItem():
                self._conversation.delete(event.item_id)
                self._out.append(fx.ItemDeleted(event.item_id))
            case ev.RetrieveItem():
                self._out.append(fx.ItemRetrieved(self._conversation.require(event.item_id)))
            case ev.Respond():
                self._respond(event)
            case ev.Interrupt():
                self._cancel(event)
            case ev.Played():
                truncated = self._playback.played(event, self._now)
                if truncated and truncated is self._playback.active:
                    self._interrupt("client_cancelled")
            case ev.Close():
                self._close(event.reason)

    def _from_elsewhere(self, event: ev.Event) -> None:
        match event:
            case Output() if event.epoch == self._playback.epoch:
                self._output(event)
            case Done():
                self._dispatcher.done(event, self._now, replying=self._playback.active is not None)
                self._forget_input()
            case Transcript():
                self._transcript(event)
            case Failure(epoch=None):
                self._fail(event.code, event.message)
            case Failure() if event.epoch == self._playback.epoch:
                self._fail_reply(event.code, event.message)
            case ev.WorkerReady():
                self._worker_ready(event.capabilities)
            case ev.WorkerLost():
                self._worker_lost(event.cause)
            case ev.Tick():
                self._tick()

    # The listener's `Floor`.

    def forward(self, *requests: Slice | Cue) -> None:
        for request in requests:
            if isinstance(request, Cue) and request.kind == "committed" and not self.capabilities.duplex:
                self._unanswered.add(request, "transcription" in self.capabilities.features)
            elif isinstance(request, Slice):
                if request.end - request.start != RATE:
                    self._out.append(_cut(request))
                if not self.capabilities.composites:
                    request = replace(request, cells=(), composite=None)
            self._dispatcher.backlog.add(request, self._now)

    def is_echo(self, window: bytes, samples_ago: int) -> bool:
        guard = self._playback.echo_guard
        return guard is not None and guard.is_echo(window, self._now - samples_ago / RATE)

    def user_started(self, options: VoiceDetection) -> None:
        if options.interrupts and self._playback.audible(self._now):
            self._interrupt("turn_detected")

    def user_finished(self, options: VoiceDetection) -> None:
        if options.responds and not self.capabilities.duplex:
            if self._playback.active:
                self._reply_owed = True
            else:
                self._ask(ev.Respond())

    # The client's requests.

    def _configure(self, change: ev.Configure) -> None:
        persona = self.config.persona
        self._out.extend(self._apply(change))
        self._out.append(fx.Updated(self.config))
        # A turn-based model gets the persona with each prompt, and would lose its pictures by reopening.
        keeps_going = (
            not self.capabilities.duplex
            and bool(self._conversation.history())
            and self.config.persona.language == persona.language
        )
        if self.config.persona != persona and not keeps_going:
            self._dispatcher.persona_changed()
        self._dispatcher.open()

    def _apply(self, change: ev.Configure) -> list[fx.Unsupported]:
        self.config, refused = configured(self.config, change, self.capabilities, bool(self._make_meter))
        detection = self.config.turn_detection
        self._user.detect_turns(detection, self._make_meter)
        self._playback.echo_guard = (self._playback.echo_guard or EchoGuard()) if detection else None
        return refused

    def _commit(self, event: ev.Commit) -> None:
        # Voice detection may have taken the speech already, and left only silence.
        has_words = self._user.speaking or not self.config.turn_detection
        self._user.commit(event.item_id)
        self._fillers = 0 if self.capabilities.duplex else None
        if event.answered and has_words:
            self.user_finished(VoiceDetection())

    def _add_item(self, event: ev.AddItem) -> None:
        turn, features = event.turn, self.capabilities.features
        if turn.text and "text_input" not in features:
            raise Refusal("unsupported_feature", lacks(self.capabilities, "text_input"), "item.content")
        turn = replace(turn, id=turn.id or self._conversation.new_id("item"))
        self._out.append(fx.ItemAdded(turn, self._conversation.add(turn, event.after)))
        self._typed |= bool(turn.text)
        self._replied = False
        # Clients with no video event send their camera as image items.
        for image in turn.images if "image_input" not in features else ():
            self._user.see(ev.Frame(image, byte_count=len(image)))

    def _respond(self, request: ev.Respond) -> None:
        reply, duplex = self._playback.active, self.capabilities.duplex
        if reply and (self._dispatcher.asking or not duplex):
            message = f"{reply.ref.id} is still being written; cancel it or wait for its end"
            raise Refusal("conversation_already_has_active_response", message)
        if not duplex:
            self._user.show_camera(self._microphone_off)
            self._ask(request)
        elif self._typed:
            self._ask(request)
        elif self._replied:
            self._replied = False  # The model was quicker than the request.
        else:
            self._reply_owed, self._fillers = True, self._fillers or 0

    def _ask(self, request: ev.Respond) -> None:
        persona, refused = changed_persona(self.config.persona, request.persona, self.capabilities)
        self._out.extend(refused)
        speaks = self.config.speaks if request.speaks is None else request.speaks
        self._prompt = Prompt(self._conversation.history(), persona, speaks)
        self._typed = self._reply_owed = False
        self._dispatcher.backlog.add(self._prompt, self._now)
        if not self._playback.active:
            self._playback.begin(speaks, self._now, request.metadata)

    def _cancel(self, event: ev.Interrupt) -> None:
        audible = [reply.ref.id for reply in self._playback.audible(self._now)]
        missed = event.reply_id not in audible if event.reply_id else not audible
        if not (missed and event.reply_id):
            self._interrupt(event.reason)
        if missed and event.reason == "client_cancelled":
            raise Refusal("response_cancel_not_active", "there is no such response to cancel")

    def _interrupt(self, reason: str) -> None:
        self._playback.interrupt(reason, self._now)
        self._dispatcher.stop(self._playback.epoch)
        self._prompt, self._reply_owed, self._fillers = None, False, None

    def _close(self, reason: str) -> None:
        self._user.flush()
        self._closing = reason, self._now

    def _finish_closing(self) -> None:
        if not self._closing:
            return
        reason, since = self._closing
        reply = self._playback.active
        deadline = max(since, reply.progressed_at if reply else since) + self._limits.close_timeout_s
        if self._dispatcher.idle and not (
            self._dispatcher.prompted or self._reply_owed or self._unanswered.transcript_due
        ):
            self._playback.end()
            self._end(reason)
        elif self._now > deadline:
            self._out.append(
                fx.Notice("close_timeout", "The model had not finished when the call was closed.")
            )
            self._end(reason)

    # The worker's answers.

    def _opening(self) -> Open:
        self._playback.note_progress()
        return Open(self.config.persona, self._conversation.history())

    def _worker_ready(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self._user.slicer.stack_frames = self._limits.stack_frames if capabilities.composites else 1
        self._dispatcher.connect(capabilities, self._now)
        if not self._announced:
            self._announced = True
            self._apply(ev.Configure(turn_detection="auto"))
            self._out.append(fx.Opened(capabilities, self.config, self._limits.max_duration_s))
        elif self._playback.active and self._prompt:
            self._playback.active.progressed_at = self._now
        else:
            self._playback.end("incomplete", "model_reopened")  # The new session knows nothing of it.

    def _output(self, output: Output) -> None:
        reply = self._playback.active
        if output.unit is not None and self._dispatcher.asking:  # Only `respond` ends the reply to a prompt.
            output = replace(output, end_of_turn=False)
        if output.pcm or output.text or output.attachments:
            self._dispatcher.spoke(output.unit)
            reply = reply or self._playback.begin(self.config.speaks, self._now)
            self._prompt = None
        if reply:
            self._playback.say(reply, output, self._now)
        if output.end_of_turn:
            asked = self._dispatcher.prompted or self._reply_owed
            self._dispatcher.replied()
            if reply:
                self._end_reply("completed")
                self._replied = not asked

    def _end_reply(self, status: fx.ReplyStatus, reason: str | None = None) -> None:
        self._playback.end(status, reason)
        self._prompt = self._fillers = None
        if self._reply_owed and not self.capabilities.duplex:
            self._ask(ev.Respond())
        else:
            self._reply_owed = False
            self._unanswered.answered()
            self._forget_input()

    def _forget_input(self) -> None:
        """Keep only what another worker would need, which includes the picture that came with a prompt."""
        needed_from = min([self._user.needed_from, *self._unanswered.starts])
        self._dispatcher.backlog.forget(before=-1 if self._prompt else needed_from)

    def _transcript(self, transcript: Transcript) -> None:
        samples = self._unanswered.transcribed(transcript.item_id)
        turn = self._conversation.get(transcript.item_id)
        if turn and not turn.text:
            self._conversation.set_text(turn.id, transcript.text)
            self._out.append(fx.Transcribed(turn.id, transcript.text, samples))

    def _fail_reply(self, code: str, message: str) -> None:
        self._out.append(fx.Problem(code, message, ours=True))
        self._playback.epoch += 1
        self._dispatcher.stop(self._playback.epoch)
        self._end_reply("failed", code)

    def _worker_lost(self, cause: str) -> None:
        was_connected, was_prompted = self._dispatcher.connected, self._dispatcher.prompted
        if not self._dispatcher.lose(self._now):
            self._fail("worker_failed", f"the call lost one worker after another ({cause})")
            return
        self._dispatcher.prompted = False
        if was_connected:
            message = (
                f"The model's worker was lost ({cause}). The call moves on with its instructions, voice, "
                "transcript and unanswered audio, but not the model's memory of earlier sound and pictures."
            )
            self._out.append(fx.Notice("worker_lost", message))
        if self._prompt is None:
            if self._playback.active:
                self._end_reply("incomplete", "worker_lost")
        elif was_prompted:
            self._dispatcher.backlog.add(self._prompt, self._now)  # Nothing of the reply was said yet.

    # Time.

    def _tick(self) -> None:
        now, limits, dispatcher, reply = self._now, self._limits, self._dispatcher, self._playback.active
        if limit := self._deadlines.expired(now):
            self._end(limit)
        elif not dispatcher.connected:
            if now - dispatcher.disconnected_at > limits.failover_timeout_s:
                self._fail(
                    "worker_unavailable", f"no worker came back within {limits.failover_timeout_s:g} s"
                )
        elif dispatcher.hung(now):
            self._worker_lost(f"no answer for {limits.worker_timeout_s:g} s")
        elif (
            dispatcher.backlog.overflowed
            or dispatcher.backlog.lag_s(now)
            > limits.max_backlog_s + limits.worker_timeout_s * self._stalled()
        ):
            self._fail(
                "worker_overloaded", f"the model is more than {limits.max_backlog_s:g} s behind the call"
            )
        elif dispatcher.prompted and reply and now - reply.progressed_at > 2 * limits.worker_timeout_s:
            self._worker_lost(f"its reply stalled for {2 * limits.worker_timeout_s:g} s")
        elif self._awaits_duplex_reply and dispatcher.idle and self._microphone_off:
            self._fill(self._fillers or 0)
        elif now - dispatcher.connected_at > OPEN_WITHIN_S:
            dispatcher.open()

    def _stalled(self) -> bool:
        """A worker that has stopped altogether is a case for failover, not for overload."""
        in_flight = self._dispatcher.backlog.in_flight
        return bool(in_flight) and self._now - in_flight[0].sent_at > self._limits.worker_timeout_s / 2

    def _fill(self, given: int) -> None:
        if given < (FILLERS_TO_FINISH if self._playback.active else FILLERS_TO_START):
            self._fillers = given + 1
            self.forward(self._user.slicer.filler())
            return
        if self._reply_owed and not self._playback.active:
            self._out.append(
                fx.Notice("model_kept_listening", "This model decides when to speak, and did not.")
            )
            self._playback.begin(self.config.speaks, self._now)
        self._replied = bool(self._playback.active) and not self._reply_owed
        self._end_reply("completed")

    def _fail(self, code: str, message: str) -> None:
        self._out.append(fx.Problem(code, message, ours=True))
        self._playback.end("failed", code)
        self._end(code, failed=True)

    def _end(self, reason: str, failed: bool = False) -> None:
        self._playback.end("incomplete", reason)
        self.ended = True
        self._out.append(fx.Ended(reason, failed))


def _cut(unit: Slice) -> fx.Cut:
    if unit.start == unit.end:
        return fx.Cut("filler" if unit.filler else "snapshot", unit.end)
    return fx.Cut("padded" if len(unit.pcm) == 2 * RATE else "short", unit.end)
