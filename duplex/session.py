"""The rules of one call: `handle(event, now)` returns effects, and nothing here waits.

The session hands each event to the part of its state that owns the facts which the event changes.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.config import Limits, Profile, SessionConfig
from duplex.contract import Capabilities, Done, Failure, Output, Transcript
from duplex.conversation import Conversation
from duplex.errors import Refusal
from duplex.input.echo_guard import EchoGuard
from duplex.input.turns import VoiceMeter
from duplex.preferences import configured, lacks
from duplex.replies import lifecycle, policies
from duplex.replies.speech_finder import SpeechFinder
from duplex.state import VERSION, CallState

# Model servers drop a connection that opens no session.
OPEN_WITHIN_S = 3
# A client plays speech about this much later than it is sent.
PLAYER_DELAY_S = 0.5
MAX_MODEL_WARNINGS = 100

MakeMeter = Callable[[], VoiceMeter] | None


class Session:
    """The first event must be `WorkerReady`."""

    def __init__(self, call_id: str, limits: Limits, now: float, make_meter: MakeMeter = None) -> None:
        self.started_at = now
        self._call = CallState(call_id, limits)
        self._call.make_meter = make_meter

    def save(self, encode_picture: Callable[[Any], bytes]) -> bytes:
        return msgspec.msgpack.encode(self._call, enc_hook=encode_picture)

    @staticmethod
    def restore(saved: bytes, started_at: float, make_meter: MakeMeter = None) -> "Session":
        """`started_at` is the call's start on the new clock. Raises `ValueError` for unreadable data."""
        call = msgspec.msgpack.decode(saved, type=CallState)
        if call.version != VERSION:
            raise ValueError(f"the state has version {call.version}, and this release reads {VERSION}")
        session = Session(call.id, call.limits, started_at)
        session._call, call.make_meter = call, make_meter
        return session

    @property
    def config(self) -> SessionConfig:
        return self._call.config

    @property
    def conversation(self) -> Conversation:
        return self._call.conversation

    @property
    def position(self) -> int:
        return self._call.user.position

    @property
    def is_quiet(self) -> bool:
        return self._call.floor.is_quiet

    @property
    def is_muted(self) -> bool:
        """The caller of `handle` silences the audio, so that nothing else can keep what was muted."""
        return self._call.user.is_muted

    @property
    def missing_samples(self) -> int:
        """Less audio than this has no effect yet, so the caller may gather it and save the work."""
        call = self._call
        return (
            0 if call.user.waits or call.floor.reply_is_owed or call.floor.is_waiting else call.user.missing
        )

    @property
    def wake_at(self) -> float:
        """When the session wants a `Wake`, besides its tick."""
        return self.started_at + self._call.playback.wake_at

    def saturated(self, now: float) -> bool:
        """Stop reading the client: it is ahead of the clock and the worker, or it is not reading replies."""
        call = self._call
        return not call.ended and (
            call.dispatcher.backlog.saturated(now - self.started_at, call.profile) or call.playback.is_crowded
        )

    def introduction(self) -> list[fx.ClientUpdate]:
        """What an observer that joins now must be told first."""
        return [self._opened(), *self.conversation.so_far(), *self._call.playback.under_way]

    def handle(self, event: ev.Event, now: float, event_id: str | None = None) -> list[fx.Effect]:
        call = self._call
        if call.ended:
            return []
        call.now = now - self.started_at
        try:
            if not isinstance(event, ev.ClientEvent):
                self._from_worker_or_clock(event)
            elif not call.closing:
                call.deadlines.active_at = call.now
                self._from_client(event)
        except Refusal as refusal:
            call.effects.append(fx.Problem(refusal.code, refusal.message, refusal.param, event_id))
        if not call.ended:
            call.playback.release()
            call.playback.fill_with_silence()
            call.playback.end_turn()
            call.floor.serve()
            call.dispatcher.send_due()
            call.stopwatch.lap()
            self._finish_closing()
        effects, call.effects = call.effects, []
        if event_id:
            return [replace(e, event_id=event_id) if isinstance(e, fx.Receipt) else e for e in effects]
        return effects

    def _from_client(self, event: ev.ClientEvent) -> None:
        call = self._call
        match event:
            case ev.Audio():
                call.user.add_audio(event.pcm)
            case ev.Frame():
                call.user.add_frame(event)
            case ev.Configure():
                self._configure(event)
            case ev.Commit():
                # Voice detection may have committed the speech already, and left only silence.
                has_words = call.turn.is_detected or not call.config.turn_detection
                call.turn.commit()
                self._client_waits()
                if event.answered and has_words and not call.profile.speaks_by_itself:
                    call.floor.add("turn")
            case ev.AudioItem():
                call.user.add_audio_item(event)
                self._client_waits()
            case ev.AudioEnded():
                call.turn.end_speech()
                if call.profile.speaks_by_itself:
                    call.user.flush()
                    self._client_waits()
            case ev.Mute():
                call.user.is_muted = event.muted
                call.effects.append(fx.Muted(event.muted))
            case ev.ClearInput():
                call.user.slicer.clear()
                call.turn.clear()
                call.floor.client_acted()
                call.effects.append(fx.InputCleared())
            case ev.AddItem():
                self._add_item(event)
            case ev.DeleteItem():
                call.conversation.items.remove(item := call.conversation.require(event.item_id, "delete"))
                call.effects.append(fx.ItemDeleted(event.item_id, item.origin))
                call.tools.cancel([each for each in call.tools.issued if each.item_id == event.item_id])
            case ev.RetrieveItem():
                item = call.conversation.require(event.item_id, "retrieve")
                call.effects.append(fx.ItemRetrieved(item.turn, item.origin))
            case ev.Respond():
                for item_id in (each for each in event.input or () if isinstance(each, str)):
                    call.conversation.require(item_id, "reference")
                call.floor.request(event)
            case ev.Interrupt():
                self._cancel(event)
            case ev.Played():
                if (truncated := call.playback.played(event)) and truncated is call.playback.active:
                    lifecycle.interrupt(call, "client_cancelled")
            case ev.Rejoined():
                open_calls = tuple(each.call for each in call.tools.issued)
                call.effects.append(fx.Recap(call.playback.heard_so_far(), open_calls, call.tools.cancelled))
            case ev.Close():
                if call.config.turn_detection and call.config.turn_detection.eagerness:
                    call.turn.end_speech()  # It may be waiting out a pause.
                call.user.flush()
                call.closing, call.hears_out = (event.reason, call.now), event.after_playback

    def _from_worker_or_clock(self, event: ev.Event) -> None:
        call = self._call
        match event:
            case Output():
                self._output(event)
            case ev.Sent():
                call.playback.sent(event.speech)
                call.stopwatch.sound_left(event.speech)
                call.closing = call.closing and (call.closing[0], call.now)
            case Done():
                call.dispatcher.done(event)
            case Transcript(partial_to=None):
                call.turn.add_transcript(event)
            case Transcript():
                call.turn.add_words(event)
            case ev.TurnJudged():
                call.turn.add_judgement(event.end, event.probability)
            case Failure(epoch=None):
                self._end(event.code, event.message)
            case Failure() if event.epoch == call.playback.epoch:
                self._fail_reply(event.code, event.message)
            case ev.WorkerReady():
                self._worker_ready(event.capabilities)
            case ev.WorkerLost():
                self._worker_lost(event.cause)
            case ev.Moving():
                call.dispatcher.leave(asks_again=not self._break_off("model_reopened"))
            case ev.Tick():
                self._tick(event)
            case ev.End():
                self._end(event.reason, event.failure)

    # The client's requests.

    def _client_waits(self) -> None:
        call = self._call
        call.floor.client_acted()
        call.user.waits, call.user.filled_s = call.profile.speaks_by_itself, 0

    def _configure(self, change: ev.Configure) -> None:
        call, old = self._call, self.config.whole_persona
        call.effects.extend(self._apply(change))
        if change.kind == "preset":
            return
        new = self.config.whole_persona
        # An update may wait long in the outbox, and no dialect shows the voice.
        shown = replace(self.config.persona, reference_audio=None)
        call.effects.append(fx.Updated(replace(self.config, persona=shown)))
        # A prompt brings the persona to a turn-based model, and reopening would cost that its pictures.
        if new != old and (
            call.profile.speaks_by_itself or new.language != old.language or not call.conversation.history()
        ):
            call.dispatcher.persona_changed()
        call.dispatcher.open()

    def _apply(self, change: ev.Configure) -> list[fx.Unsupported]:
        call = self._call
        base = call.defaults if change.kind == "replacement" and call.defaults else call.config
        call.config, left_out = configured(base, change, call.capabilities, bool(call.make_meter))
        if change.kind == "preset":
            call.defaults = call.config
        call.turn.detect(detection := call.config.turn_detection)
        call.playback.echo_guard = (call.playback.echo_guard or EchoGuard()) if detection else None
        return left_out

    def _add_item(self, event: ev.AddItem) -> None:
        call, turn, answered = self._call, event.turn, None
        reads = "text_input" in call.capabilities.features
        if turn.text and turn.role == "user" and not (reads or event.is_history):
            raise Refusal("unsupported_feature", lacks(call.capabilities, "text_input"), "item.content")
        if turn.role == "tool":
            turn, answered = call.tools.answer(turn)
        call.conversation.add(
            replace(turn, id=call.conversation.unused_id(turn.id)), event.origin, event.after
        )
        call.floor.answered_early = False
        if turn.text or turn.tool_call:
            call.floor.client_acted(has_written=True)
        if answered:
            call.tools.issued.remove(answered)
            if event.then == "cut_in" and not answered.blocks:
                lifecycle.interrupt(call, "barge_in")
            if event.then != "wait":
                call.floor.add("result" if answered.blocks or event.then == "cut_in" else "late_result")
        elif turn.role == "system" and event.then != "wait" and reads:
            call.floor.add("remark")
        # Clients with no video event send their camera as image items.
        for image in turn.images if "image_input" not in call.capabilities.features else ():
            call.user.add_frame(ev.Frame(image, byte_count=len(image)))

    def _cancel(self, event: ev.Interrupt) -> None:
        call = self._call
        audible = [reply.ref.id for reply in call.playback.audible]
        missed = event.reply_id not in audible if event.reply_id else not audible
        if (active := call.playback.active) and active.ref.is_background and active.ref.id == event.reply_id:
            lifecycle.abandon(call, "cancelled", event.reason)
        elif not (missed and event.reply_id):
            lifecycle.interrupt(call, event.reason)
            call.floor.client_acted()
        if missed and event.reason == "client_cancelled":
            raise Refusal("response_cancel_not_active", "Cancellation failed: no active response found")

    def _finish_closing(self) -> None:
        call = self._call
        if not call.closing:
            return
        (reason, since), dispatcher, reply = call.closing, call.dispatcher, call.playback.active
        is_owed = call.floor.owes_client or call.turn.awaits_transcript or call.playback.holds_speech
        if call.hears_out:
            is_owed |= bool(call.playback.audible) or call.now < call.playback.ends_at + PLAYER_DELAY_S
            since = max(since, call.playback.ends_at)
        allowed_s = call.limits.busy_timeout_s if dispatcher.model_is_busy else call.limits.close_timeout_s
        if dispatcher.idle and not (dispatcher.prompt or dispatcher.model_is_busy or is_owed):
            call.reports.flush()
            lifecycle.end(call, "completed")
            self._end(reason)
        elif call.now > max(since, reply.progressed_at if reply else since) + allowed_s:
            call.effects.append(
                fx.Notice("close_timeout", "The model had not finished when the call was closed.")
            )
            self._end(reason)

    # The worker.

    def _opened(self) -> fx.Opened:
        call = self._call
        limits, model = call.limits, call.capabilities
        budget = model.image_budget if limits.image_budget is None else limits.image_budget
        return fx.Opened(model, call.config, limits.max_duration_s, call.user.slicer.stack_frames, budget)

    def _worker_ready(self, capabilities: Capabilities) -> None:
        call = self._call
        call.capabilities, call.profile = capabilities, Profile.of(capabilities)
        call.finder, call.user.slicer.step = SpeechFinder(), call.profile.step
        call.user.slicer.stack_frames = call.limits.stack_frames if capabilities.composites else 1
        call.dispatcher.connect()
        if call.defaults is None:
            self._apply(ev.Configure(turn_detection="auto", kind="preset"))
            call.effects.append(self._opened())
        elif (reply := call.playback.active) and call.dispatcher.has_prompt and not reply.has_content:
            reply.progressed_at = call.now
        elif reply:
            lifecycle.end(call, "incomplete", "model_reopened")  # The model has forgotten what it was saying.

    def _output(self, output: Output) -> None:
        call = self._call
        is_news = output.warning and output.warning not in call.model_warnings
        if is_news and len(call.model_warnings) < MAX_MODEL_WARNINGS:
            call.model_warnings.append(output.warning)
            call.effects.append(fx.Notice("model_warning", output.warning))
        if output.speak_up and not call.profile.speaks_by_itself:
            call.floor.add("report", ev.Respond(note=output.speak_up))
        if output.busy:
            call.dispatcher.busy_until = call.user.slicer.next_index
        try:
            lifecycle.take_output(call, output)
        except Refusal as refusal:
            self._fail_reply(refusal.code, refusal.message)
        if call.playback.overflowed:
            self._end("slow_client", "the client is not reading what it is sent")

    def _fail_reply(self, code: str, message: str) -> None:
        self._call.effects.append(fx.Problem(code, message, ours=True))
        lifecycle.abandon(self._call, "failed", code)

    def _worker_lost(self, cause: str) -> None:
        call = self._call
        if call.dispatcher.is_last_loss():
            self._end("worker_failed", f"the call lost one worker after another ({cause})")
            return
        if call.dispatcher.connected:
            message = (
                f"The model's worker was lost ({cause}). The call moves on with its instructions, voice, "
                "transcript and unanswered audio, but not the model's memory of earlier sound and pictures."
            )
            call.effects.append(fx.Notice("worker_lost", message))
        call.dispatcher.worker_lost(asks_again=not self._break_off("worker_lost"))

    def _break_off(self, reason: str) -> bool:
        """A reply that has begun ends with its worker. A prompt with no answer at all is sent again."""
        if has_begun := bool((reply := self._call.playback.active) and reply.has_content):
            lifecycle.end(self._call, "incomplete", reason)
        return has_begun

    # Deadlines, and the end.

    def _tick(self, tick: ev.Tick) -> None:
        call = self._call
        now, limits, dispatcher, reply = call.now, call.limits, call.dispatcher, call.playback.active
        call.turn.check_hold()
        if call.tools.cancel_overdue():
            call.floor.add("result")
        if limit := call.deadlines.expired():
            self._end(limit)
        elif not dispatcher.connected:
            if now - dispatcher.changed_at > limits.failover_timeout_s:
                self._end("worker_unavailable", f"no worker came back within {limits.failover_timeout_s:g} s")
        elif dispatcher.hung:
            self._worker_lost(f"no answer for {limits.worker_timeout_s:g} s")
        elif dispatcher.overloaded:
            self._end(
                "worker_overloaded", f"the model is more than {limits.max_backlog_s:g} s behind the call"
            )
        elif dispatcher.prompt and reply and now - reply.progressed_at > 2 * limits.worker_timeout_s:
            self._worker_lost(f"its reply stalled for {2 * limits.worker_timeout_s:g} s")
        else:
            # While the worker is behind, it may be we who have stopped reading.
            if call.user.microphone_is_off and dispatcher.idle:
                call.turn.end_speech()
                if dispatcher.model_is_busy:  # A model can speak up only when it is given a unit.
                    call.user.flush()
                    call.user.send_filler()
            policies.keep_duplex_model_going(call)
            if now - dispatcher.changed_at > OPEN_WITHIN_S and not tick.is_reading:
                dispatcher.open()

    def _end(self, reason: str, failure: str | None = None) -> None:
        call = self._call
        if failure:
            call.effects.append(fx.Problem(reason, failure, ours=True))
        call.playback.drop_held_speech(reason)
        lifecycle.end(call, "failed" if failure else "incomplete", reason)
        call.ended = True
        call.effects.append(fx.Ended(reason, bool(failure)))
