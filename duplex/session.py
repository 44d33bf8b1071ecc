"""The rules of one call: `handle(event, now)` returns effects, and nothing here waits.

The session hands each event to one of its parts: `UserInput` cuts units and finds turns, `Dispatcher` sends
them to the worker, a `ReplyPolicy` starts and ends replies, and `Playback` tracks what the user has heard.
"""

from collections.abc import Callable

from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.config import Limits, SessionConfig, VoiceDetection
from duplex.contract import Capabilities, Cue, Done, Failure, Open, Output, Transcript
from duplex.conversation import Conversation
from duplex.deadlines import Deadlines
from duplex.dispatch.dispatcher import Dispatcher
from duplex.errors import Refusal
from duplex.input.echo_guard import EchoGuard
from duplex.input.slicer import Slice
from duplex.input.turns import VoiceMeter
from duplex.input.user_input import UserInput
from duplex.preferences import configured, lacks
from duplex.replies.duplex import DuplexPolicy
from duplex.replies.idle import IdleTimer
from duplex.replies.playback import Playback
from duplex.replies.policy import ReplyPolicy
from duplex.replies.turn_based import TurnBasedPolicy
from duplex.state import CallState
from duplex.timeline import RATE

# Model servers drop a connection that opens no session.
OPEN_WITHIN_S = 3


class Session:
    """The first event must be `WorkerReady`."""

    def __init__(
        self, call_id: str, limits: Limits, now: float, make_meter: Callable[[], VoiceMeter] | None = None
    ) -> None:
        self.ended = False
        self._call = call = CallState(limits, Conversation(call_id), now)
        self._out = call.effects
        self._make_meter = make_meter
        self._user = UserInput(call, self, self._send_to_model)
        self._playback = Playback(call.conversation, self._out)
        self._dispatcher = Dispatcher(limits, self._opening, self._out)
        self._replies: ReplyPolicy = DuplexPolicy(call, self._user, self._playback, self._dispatcher)
        self._deadlines = Deadlines(limits, now, self._out)
        self._idle = IdleTimer(call)
        self._has_had_worker = self._has_lost_worker = False
        self._closing: tuple[str, float] | None = None  # The reason, and since when.

    @property
    def config(self) -> SessionConfig:
        return self._call.config

    @property
    def capabilities(self) -> Capabilities:
        return self._call.capabilities

    @property
    def missing_samples(self) -> int:
        """Less audio than this has no effect yet, so the caller may gather it and save the work."""
        return 0 if self._replies.sends_fillers else self._user.missing

    def saturated(self, now: float) -> bool:
        """The client is ahead of both the wall clock and the worker: stop reading it."""
        return not self.ended and self._dispatcher.backlog.saturated(now)

    def handle(self, event: ev.Event, now: float, event_id: str | None = None) -> list[fx.Effect]:
        if self.ended:
            return []
        self._call.now = now
        try:
            if not isinstance(event, ev.ClientEvent):
                self._from_worker_or_clock(event)
            elif not self._closing:
                self._deadlines.active_at = now
                self._from_client(event)
        except Refusal as refusal:
            self._out.append(fx.Problem(refusal.code, refusal.message, refusal.param, event_id))
        if not self.ended:
            self._replies.speak_up_if_quiet()
            busy = bool(self._user.speaking or self._playback.active or self._replies.owes_client)
            if request := self._idle.check(
                busy or bool(self._closing), self._playback.ends_at, self._user.position
            ):
                self._replies.respond(request)
            self._playback.check_played_out(now)
            self._dispatcher.send_due(now, self._playback.epoch, quiet=not busy)
            self._finish_closing()
        effects = self._out.copy()
        self._out.clear()
        return effects

    def _from_client(self, event: ev.ClientEvent) -> None:
        conversation = self._call.conversation
        match event:
            case ev.Audio():
                self._replies.audio_received()
                (self._user.add_item_audio if event.of_item else self._user.add_audio)(event.pcm)
            case ev.Frame():
                self._user.add_frame(event)
            case ev.Configure():
                self._configure(event)
            case ev.Commit():
                self._commit(event)
            case ev.AudioEnded():
                self._audio_ended()
            case ev.ClearInput():
                self._user.clear()
                self._out.append(fx.InputCleared())
            case ev.AddItem():
                self._add_item(event)
            case ev.DeleteItem():
                conversation.delete(conversation.require(event.item_id, "delete").id)
                self._out.append(fx.ItemDeleted(event.item_id))
            case ev.RetrieveItem():
                self._out.append(fx.ItemRetrieved(conversation.require(event.item_id, "retrieve")))
            case ev.Respond():
                for item in event.input or ():
                    if isinstance(item, str):
                        conversation.require(item, "reference")
                self._replies.respond(event)
            case ev.Interrupt():
                self._cancel(event)
            case ev.Played():
                truncated = self._playback.played(event, self._call.now)
                if truncated and truncated is self._playback.active:
                    self._replies.interrupt("client_cancelled")
            case ev.Close():
                if self.config.turn_detection and self.config.turn_detection.eagerness:
                    self._user.turns.end_speech()  # It may be waiting out a pause.
                self._user.flush()
                self._closing = event.reason, self._call.now

    def _from_worker_or_clock(self, event: ev.Event) -> None:
        match event:
            case Output():
                self._output(event)
            case Done():
                self._dispatcher.done(event, self._call.now, replying=self._playback.active is not None)
                self._replies.unit_done()
            case Transcript(partial_to=None):
                self._transcript(event)
            case Transcript():
                self._user.turns.add_words(event)
            case ev.TurnJudged():
                self._user.turns.add_judgement(event.end, event.probability)
            case Failure(epoch=None):
                self._fail(event.code, event.message)
            case Failure() if event.epoch == self._playback.epoch:
                self._fail_reply(event.code, event.message)
            case ev.WorkerReady():
                self._worker_ready(event.capabilities)
            case ev.WorkerLost():
                self._worker_lost(event.cause)
            case ev.Tick():
                self._tick(event)

    # What `UserInput` reports and asks.

    def _send_to_model(self, request: Slice | Cue) -> None:
        if isinstance(request, Cue) and request.kind == "committed":
            self._replies.turn_committed(request)
        self._dispatcher.add(request, self._call.now)

    def is_echo(self, window: bytes, samples_ago: int) -> bool:
        guard = self._playback.echo_guard
        return guard is not None and guard.is_echo(window, self._call.now - samples_ago / RATE)

    def is_being_heard(self) -> bool:
        return self._playback.is_being_heard(self._call.now)

    def user_started(self, options: VoiceDetection) -> None:
        if options.interrupts and self._playback.audible(self._call.now):
            self._replies.interrupt("turn_detected")

    def user_finished(self, options: VoiceDetection) -> None:
        if options.responds:
            self._replies.turn_wants_answer()

    # The client's requests.

    def _configure(self, change: ev.Configure) -> None:
        persona = self.config.persona
        self._out.extend(self._apply(change))
        if change.is_preset:
            return
        # An update may wait long in the outbox, and no dialect shows the voice.
        self._out.append(
            fx.Updated(replace(self.config, persona=replace(self.config.persona, reference_audio=None)))
        )
        if self.config.persona != persona and self._replies.must_reopen_for(persona):
            self._dispatcher.persona_changed()
        self._dispatcher.open()

    def _apply(self, change: ev.Configure) -> list[fx.Unsupported]:
        self._call.config, unsupported = configured(
            self.config, change, self.capabilities, bool(self._make_meter)
        )
        detection = self.config.turn_detection
        self._user.turns.detect(detection, self._make_meter)
        self._playback.echo_guard = (self._playback.echo_guard or EchoGuard()) if detection else None
        return unsupported

    def _commit(self, event: ev.Commit) -> None:
        # Voice detection may have committed the speech already, and left only silence.
        has_words = self._user.speaking or not self.config.turn_detection
        self._user.commit(event.item_id)
        self._replies.client_committed()
        if event.answered and has_words:
            self._replies.turn_wants_answer()

    def _audio_ended(self) -> None:
        self._user.turns.end_speech()
        if self.capabilities.duplex:
            self._user.flush()
            self._replies.client_committed()

    def _add_item(self, event: ev.AddItem) -> None:
        turn, features, conversation = event.turn, self.capabilities.features, self._call.conversation
        if turn.text and turn.role == "user" and "text_input" not in features:
            raise Refusal("unsupported_feature", lacks(self.capabilities, "text_input"), "item.content")
        turn = replace(turn, id=turn.id or conversation.new_id("item"))
        self._out.append(fx.ItemAdded(turn, conversation.add(turn, event.after)))
        self._replies.item_added(turn)
        # Clients with no video event send their camera as image items.
        for image in turn.images if "image_input" not in features else ():
            self._user.add_frame(ev.Frame(image, byte_count=len(image)))

    def _cancel(self, event: ev.Interrupt) -> None:
        audible = [reply.ref.id for reply in self._playback.audible(self._call.now)]
        missed = event.reply_id not in audible if event.reply_id else not audible
        if (active := self._playback.active) and active.ref.is_background and active.ref.id == event.reply_id:
            self._replies.abandon("cancelled", event.reason)
        elif not (missed and event.reply_id):
            self._replies.interrupt(event.reason)
        if missed and event.reason == "client_cancelled":
            raise Refusal("response_cancel_not_active", "Cancellation failed: no active response found")

    def _finish_closing(self) -> None:
        if not self._closing:
            return
        reason, since = self._closing
        reply = self._playback.active
        deadline = max(since, reply.progressed_at if reply else since) + self._call.limits.close_timeout_s
        if self._dispatcher.idle and not (self._dispatcher.prompted or self._replies.owes_client):
            self._playback.end()
            self._end(reason)
        elif self._call.now > deadline:
            self._out.append(
                fx.Notice("close_timeout", "The model had not finished when the call was closed.")
            )
            self._end(reason)

    # The worker.

    def _opening(self) -> Open:
        self._playback.save_partial_text()
        return Open(self.config.persona, self._call.history(), partial_transcripts=True)

    def _worker_ready(self, capabilities: Capabilities) -> None:
        call = self._call
        call.capabilities = capabilities
        policy = DuplexPolicy if capabilities.duplex else TurnBasedPolicy
        if not isinstance(self._replies, policy):
            prompt, self._replies = (
                self._replies.prompt,
                policy(call, self._user, self._playback, self._dispatcher),
            )
            self._replies.prompt = prompt
        self._user.slicer.stack_frames = call.limits.stack_frames if capabilities.composites else 1
        self._dispatcher.connect(capabilities, call.now)
        if self._has_had_worker:
            self._replies.model_reopened()
            if self._has_lost_worker:
                self._has_lost_worker = False
                self._out.append(fx.WorkerBack())
        else:
            self._has_had_worker = True
            self._apply(ev.Configure(turn_detection="auto"))
            limits, frames = call.limits, self._user.slicer.stack_frames
            budget = capabilities.image_budget if limits.image_budget is None else limits.image_budget
            self._out.append(fx.Opened(capabilities, self.config, limits.max_duration_s, frames, budget))

    def _output(self, output: Output) -> None:
        if output.warning:
            self._out.append(fx.Notice("model_warning", output.warning))
        if output.speak_up:
            self._replies.model_wants_to_speak(output.speak_up)
        try:
            if output.epoch == self._playback.epoch:
                self._replies.output(output)
        except Refusal as refusal:
            self._fail_reply(refusal.code, refusal.message)

    def _fail_reply(self, code: str, message: str) -> None:
        self._out.append(fx.Problem(code, message, ours=True))
        self._replies.abandon("failed", code)

    def _transcript(self, transcript: Transcript) -> None:
        samples = self._replies.transcribed(transcript.item_id)
        turn = self._call.conversation.get(transcript.item_id)
        if turn and not turn.text:
            self._call.conversation.update(turn.id, text=transcript.text)
            self._out.append(fx.Transcribed(turn.id, transcript.text, samples))

    def _worker_lost(self, cause: str) -> None:
        was_connected, had_the_prompt = self._dispatcher.connected, self._dispatcher.prompted
        if not self._dispatcher.worker_lost(self._call.now):
            self._fail("worker_failed", f"the call lost one worker after another ({cause})")
            return
        if was_connected:
            message = (
                f"The model's worker was lost ({cause}). The call moves on with its instructions, voice, "
                "transcript and unanswered audio, but not the model's memory of earlier sound and pictures."
            )
            self._out.append(fx.Notice("worker_lost", message))
            self._has_lost_worker = True
        self._replies.worker_lost(had_the_prompt)

    # Deadlines, and the end.

    def _tick(self, tick: ev.Tick) -> None:
        now, limits, dispatcher, reply = (
            self._call.now,
            self._call.limits,
            self._dispatcher,
            self._playback.active,
        )
        if limit := self._deadlines.expired(now):
            self._end(limit)
        elif not dispatcher.connected:
            if now - dispatcher.disconnected_at > limits.failover_timeout_s:
                self._fail(
                    "worker_unavailable", f"no worker came back within {limits.failover_timeout_s:g} s"
                )
        elif dispatcher.hung(now):
            self._worker_lost(f"no answer for {limits.worker_timeout_s:g} s")
        elif dispatcher.overloaded(now):
            self._fail(
                "worker_overloaded", f"the model is more than {limits.max_backlog_s:g} s behind the call"
            )
        elif dispatcher.prompted and reply and now - reply.progressed_at > 2 * limits.worker_timeout_s:
            self._worker_lost(f"its reply stalled for {2 * limits.worker_timeout_s:g} s")
        else:
            # While the worker is behind, it may be we who have stopped reading.
            if self._user.microphone_is_off and dispatcher.idle:
                self._user.turns.end_speech()
            self._replies.tick()
            if now - dispatcher.connected_at > OPEN_WITHIN_S and not tick.is_reading:
                dispatcher.open()

    def _fail(self, code: str, message: str) -> None:
        self._out.append(fx.Problem(code, message, ours=True))
        self._playback.end("failed", code)
        self._end(code, failed=True)

    def _end(self, reason: str, failed: bool = False) -> None:
        self._playback.end("incomplete", reason)
        self.ended = True
        self._out.append(fx.Ended(reason, failed))
