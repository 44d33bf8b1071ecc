"""The rules of one call: `handle(event, now)` returns effects, and nothing here waits.

The session hands each event to the part of its state that owns the facts which the event changes.
"""

from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.abilities import companion_share
from duplex.companion.coordinator import Coordinator
from duplex.companion.second_voice import SecondVoice
from duplex.config import Profile, SessionConfig
from duplex.context import Closing
from duplex.contract import Done, Failure, Feature, Output, Persona, Transcript, Turn
from duplex.errors import CallError
from duplex.new_items import add_item, add_items, delete_item
from duplex.preferences import configured
from duplex.state import MakeMeter, SessionState

# Model servers drop a connection that opens no session.
OPEN_WITHIN_S = 3
# A client plays speech about this much later than it is sent.
PLAYER_DELAY_S = 0.5
MAX_MODEL_WARNINGS = 100
# A closing call waits this long for the captions of its last turns.
LAST_CAPTION_S = 5


class Session:
    """The first event of a new session must be `WorkerReady`."""

    def __init__(self, state: SessionState, started_at: float, make_meter: MakeMeter = None) -> None:
        """`state` may have been saved elsewhere. `started_at` is the call's start on this machine's clock."""
        self.state, self.started_at, self._can_detect = state, started_at, make_meter is not None
        state.attach_parts(make_meter)
        self._call, self.conversation, self._playback = state.call, state.conversation, state.playback
        self._tools, self._dispatcher, self._user = state.tools, state.dispatcher, state.user
        self._floor, self._replies, self._turn = state.floor, state.replies, state.turn
        self._captions, self._hosted = state.captions, state.hosted
        self._voice = SecondVoice(state.call, state.playback, state.companion, state.replies)
        self._companion = Coordinator(
            state.call,
            state.conversation,
            state.playback,
            state.tools,
            state.dispatcher.news,
            state.floor,
            state.companion,
            state.captions,
            state.memory,
            self._voice,
            state.delegation,
            self._warn_once,
        )

    @property
    def config(self) -> SessionConfig:
        return self._call.config

    @property
    def is_closing(self) -> bool:
        return self._call.closing is not None

    @property
    def image_budget(self) -> int:
        budget = self._call.limits.image_budget
        return self._call.capabilities.image_budget if budget is None else budget

    @property
    def position(self) -> int:
        return self._user.position

    @property
    def is_quiet(self) -> bool:
        return self._floor.is_quiet(self._turn.is_speaking)

    @property
    def is_muted(self) -> bool:
        """The caller of `handle` silences the audio, so that nothing else can keep what was muted."""
        return self._user.is_muted

    @property
    def missing_samples(self) -> int:
        """Less audio than this has no effect yet, so the caller may gather it and save the work."""
        is_awaited = self._user.waits or self._floor.reply_is_owed or self._floor.is_waiting
        return 0 if is_awaited else self._turn.missing

    @property
    def wake_at(self) -> float:
        """When the session wants a `Wake`, besides its tick."""
        return self.started_at + self._playback.wake_at

    @property
    def is_settled(self) -> bool:
        """After `Settle`: no further transcript can be expected."""
        dispatcher = self._dispatcher
        is_done = not dispatcher.connected or (dispatcher.idle and not dispatcher.awaits_transcript)
        return is_done and not self._captions.are_coming

    def transcript(self, left_at: float | None) -> list[Turn]:
        """All that was said, and of the replies only what had been played by now, or when the client left."""
        heard = self._playback.heard_by(self._call.now if left_at is None else left_at)
        turns = (replace(turn, text=heard.get(turn.id, turn.text)) for turn in self.conversation.whole())
        return [turn for turn in turns if turn.text or turn.tool_call]

    def saturated(self, now: float) -> bool:
        """Stop reading the client: it is ahead of the clock and the worker, or it is not reading replies."""
        call = self._call
        return not self.state.ended and (
            self._dispatcher.backlog.saturated(now - self.started_at, call.profile)
            or self._playback.is_crowded
        )

    def introduction(self) -> list[fx.ClientUpdate]:
        """What an observer that joins now must be told first."""
        earlier = self.conversation.so_far(self._tools.open_items, self._tools.unfinished_items)
        return [self._opened(), *earlier, *self._playback.under_way]

    def handle(self, event: ev.Event, now: float, event_id: str | None = None) -> list[fx.Effect]:
        call = self._call
        if self.state.ended:
            return self._after_end(event)
        call.now = now - self.started_at
        try:
            if not isinstance(event, ev.ClientEvent):
                self._from_worker_or_clock(event)
            elif not call.closing:
                self.state.deadlines.client_acted(call.now)
                self._from_client(event)
        except CallError as refusal:
            call.emit(fx.Problem(refusal.code, refusal.message, refusal.param, event_id))
        if not self.state.ended:
            self._advance()
        effects = call.take_effects()
        if event_id:
            return [replace(e, event_id=event_id) if isinstance(e, fx.Receipt) else e for e in effects]
        return effects

    def _advance(self) -> None:
        """Do what the event, or the time that has passed, has made possible."""
        self._playback.release()
        self._playback.fill_with_silence()
        if self._hosted.is_used:
            is_coming = self._captions.are_coming or self._dispatcher.awaits_transcript
            add_items(self.state, self._hosted.advance(has_all_transcripts=not is_coming))
        self._replies.end_turn()
        self._floor.check_idle(self._turn.is_speaking, self.position)
        if self._call.companion or self._floor.is_turn_held:
            self.state.delegation.advance(self._turn.is_speaking)
        for reason in self._floor.due(self._turn.is_speaking):
            (self._voice if self._floor.is_for_second_voice(reason) else self._replies).start(reason)
        self._captions.send_due()
        if self.state.deadlines.has_client_acted:  # Before that, a strict client expects only its answer.
            self.state.companion.warn_of_failure()
        if self.conversation.is_full:
            replies = {reply.ref.item_id for reply in self._playback.audible}
            tools = self._tools.open_items | self._tools.unfinished_items
            self.conversation.forget_oldest(replies | tools | self._captions.awaited_items)
        self._dispatcher.send_due(self._may_reopen)
        self.state.stopwatch.lap()
        self._finish_closing()

    def _may_reopen(self) -> bool:
        """The new opening should have the last turn's text."""
        return self.is_quiet and not self._captions.are_coming

    def _from_client(self, event: ev.ClientEvent) -> None:
        call = self._call
        match event:
            case ev.Audio():
                self._turn.add_audio(event.pcm)
            case ev.Frame():
                self._user.add_frame(event)
            case ev.Configure():
                self._configure(event)
            case ev.Commit():
                # Voice detection may have committed the speech already, and left only silence.
                has_text = self._turn.is_detected or not call.config.turn_detection
                self._turn.commit()
                self._client_waits()
                if event.answered and has_text and not call.profile.speaks_by_itself:
                    self._floor.add("turn")
            case ev.AudioItem():
                self._turn.add_audio_item(event)
                self._client_waits()
            case ev.AudioEnded():
                self._turn.end_speech()
                if call.profile.speaks_by_itself:
                    self._user.flush()
                    self._client_waits()
            case ev.Mute():
                self._user.set_muted(event.muted)
            case ev.ClearInput():
                self._user.slicer.clear()
                self._turn.clear()
                self._floor.client_acted()
                call.emit(fx.InputCleared())
            case ev.AddItem():
                add_item(self.state, event)
            case ev.Approve():
                add_items(self.state, self._hosted.approve(event))
            case ev.DeleteItem():
                delete_item(self.state, event.item_id)
            case ev.RetrieveItem() if not self._hosted.retrieve(event.item_id):
                item = self.conversation.require(event.item_id, "retrieve")
                call.emit(fx.ItemRetrieved(item.turn, item.origin))
            case ev.Respond():
                for item_id in (each for each in event.input or () if isinstance(each, str)):
                    self.conversation.require(item_id, "reference")
                self._floor.request(event)
            case ev.Interrupt():
                self._cancel(event)
            case ev.Played():
                if (truncated := self._playback.played(event)) and truncated is self._playback.active:
                    self._replies.interrupt("client_cancelled")
            case ev.Rejoined():
                open_calls = tuple(each.call for each in self._tools.issued if not each.call.host)
                call.emit(fx.Recap(self._playback.heard_so_far(), open_calls, tuple(self._tools.cancelled)))
            case ev.Close():
                detection = call.config.turn_detection
                if self._turn.is_only_for_captions or (detection and detection.eagerness):
                    self._turn.end_speech()  # It may be waiting out a pause.
                self._user.flush()
                call.closing = Closing(event.reason, call.now, event.after_playback)

    def _from_worker_or_clock(self, event: ev.Event) -> None:
        call = self._call
        match event:
            case Output():
                self._output(event)
            case ev.Sent():
                self._playback.sent(event.speech)
                if call.profile.speaks_by_itself:
                    self.state.stopwatch.start_unasked(event.speech, self._user.last_heard_at)
                self.state.stopwatch.audio_left(event.speech)
                call.closing = call.closing and replace(call.closing, since=call.now)
            case Done():
                self._dispatcher.done(event)
                self._dispatcher.release_input(self._turn.needed_from)
            case ev.FromCompanion() | ev.CompanionLost():
                self._companion.handle(event)
            case ev.CompanionReady():
                self._share_with_companion(event.offer)
                self._companion.handle(event)
            case Transcript(item_id="") if self._captions.is_on:
                self._warn_once(
                    'The model does not declare "transcription", so the companion\'s transcripts are used.'
                )
            case Transcript(partial_to=None):
                self._turn.add_transcript(event)
                self._companion.transcribed(event)
            case Transcript():
                self._turn.add_partial_transcript(event)
            case ev.TurnJudged():
                self._turn.add_judgement(event.end, event.probability)
            case Failure(epoch=None):
                self._end(event.code, event.message)
            case Failure() if event.epoch == self._playback.epoch:
                self._fail_reply(event.code, event.message)
            case ev.WorkerReady():
                self._worker_ready(event)
            case ev.WorkerLost():
                self._worker_lost(event.cause)
            case ev.WorkerRetired():
                self._dispatcher.change_worker()
            case ev.ToolsListed():
                old = call.for_model(self.config.whole_persona)
                self._hosted.listed(event)
                call.config = replace(call.config, hosted_tools=self._hosted.offered())
                self._persona_changed(old)
            case ev.ToolRan():
                add_items(self.state, self._hosted.ran(event))
            case ev.Moving():
                add_items(self.state, self._hosted.leave())
                self._companion.leave()
                self._dispatcher.leave(asks_again=not self._replies.break_off("model_reopened"))
            case ev.Tick():
                self._tick(event)
            case ev.End():
                self._end(event.reason, event.failure)

    # The client's requests.

    def _client_waits(self) -> None:
        self._floor.client_acted()
        self._user.start_waiting()

    def _configure(self, change: ev.Configure) -> None:
        call, language = self._call, self.config.persona.language
        old = call.for_model(self.config.whole_persona)
        left_out = [*change.left_out, *self._apply(change)]
        if self.config.persona.language != language:
            self._companion.language_changed()
        if change.kind != "preset":
            # An update may wait long in the outbox, and no dialect shows the voice.
            call.emit(
                fx.Updated(replace(self.config, persona=replace(self.config.persona, reference_audio=None)))
            )
        call.emit(*left_out)
        call.config = replace(call.config, hosted_tools=self._hosted.offered())
        self._hosted.list_due(named=change.mcp or ())
        if change.kind != "preset":
            self._persona_changed(old)
            self._dispatcher.open()

    def _persona_changed(self, old: Persona) -> None:
        call = self._call
        new = call.for_model(self.config.whole_persona)
        if new != old and call.profile.speaks_by_itself:
            self._dispatcher.add_news("its new settings")
        # A prompt brings the persona to a turn-based model, and reopening would cost that its images.
        elif new != old and (new.language != old.language or not self._tools.paired_history()):
            self._dispatcher.reopen_now()

    def _apply(self, change: ev.Configure) -> list[fx.Unsupported]:
        call = self._call
        base = self.state.defaults if change.kind == "replacement" and self.state.defaults else call.config
        if change.keeps_tools:
            now = call.config.persona
            base = replace(base, persona=replace(base.persona, tools=now.tools, tool_choice=now.tool_choice))
            base = replace(base, mcp=call.config.mcp)
        call.config, left_out = configured(base, change, call, self._can_detect)
        if change.kind == "preset":
            self.state.defaults = call.config
        self._turn.fit_detector()
        return left_out

    def _cancel(self, event: ev.Interrupt) -> None:
        audible = [reply.ref.id for reply in self._playback.audible]
        missed = event.reply_id not in audible if event.reply_id else not audible
        if (active := self._playback.active) and active.ref.is_background and active.ref.id == event.reply_id:
            self._replies.abandon("cancelled", event.reason)
        elif not (missed and event.reply_id):
            self._replies.interrupt(event.reason)
            self._floor.client_acted()
        if missed and event.reason == "client_cancelled":
            raise CallError("response_cancel_not_active", "Cancellation failed: no active response found")

    def _finish_closing(self) -> None:
        call = self._call
        if not call.closing:
            return
        reason, since = call.closing.reason, call.closing.since
        dispatcher, reply = self._dispatcher, self._playback.active
        is_owed = self._floor.owes_client or dispatcher.awaits_transcript or self._playback.holds_speech
        is_owed |= self._captions.are_coming and call.now < since + LAST_CAPTION_S
        is_owed |= bool(reply and reply.ref.is_second_voice)
        if call.closing.after_playback:
            is_owed |= bool(self._playback.audible) or call.now < self._playback.ends_at + PLAYER_DELAY_S
            since = max(since, self._playback.ends_at)
        allowed_s = call.limits.busy_timeout_s if dispatcher.model_is_busy else call.limits.close_timeout_s
        if dispatcher.idle and not (dispatcher.prompt or dispatcher.model_is_busy or is_owed):
            dispatcher.flush_reports()
            self._replies.end("completed")
            self._end(reason)
        elif call.now > max(since, reply.progressed_at if reply else since) + allowed_s:
            call.emit(fx.Notice("close_timeout", "The model had not finished when the call was closed."))
            self._end(reason)

    # The worker.

    def _opened(self) -> fx.Opened:
        call, stack_frames = self._call, self._user.slicer.stack_frames
        return fx.Opened(
            call.capabilities,
            call.config,
            call.limits.max_duration_s,
            stack_frames,
            self.image_budget,
            call.companion,
            call.limits.is_recorded,
        )

    def _share_with_companion(self, offer: frozenset[Feature]) -> None:
        self._call.companion = companion_share(self._call.capabilities, offer, self._can_detect)
        self._companion.share_changed()
        self._turn.fit_detector()

    def _worker_ready(self, ready: ev.WorkerReady) -> None:
        call = self._call
        call.capabilities, call.profile = ready.capabilities, Profile.of(ready.capabilities)
        self._share_with_companion(ready.companion_offer)
        self._user.fit_to_model()
        self._dispatcher.connect()
        if self.state.defaults is None:
            self._apply(ev.Configure(turn_detection="auto", kind="preset"))
            call.emit(self._opened())
            self._hosted.list_due()
        else:
            self._replies.model_reopened()

    def _output(self, output: Output) -> None:
        call = self._call
        self._warn_once(output.warning)
        if output.speak_up and call.profile.speaks_by_itself:
            self._warn_once("A duplex model speaks from listen, so its speak_up was left out.")
        elif output.speak_up:
            self._floor.add("report", ev.Respond(note=output.speak_up))
        if output.memo is not None:
            self._dispatcher.keep_memo(output.memo)
        if output.busy:
            self._dispatcher.note_busy(self._user.slicer.next_index)
        try:
            self._replies.on_output(output)
        except CallError as refusal:
            self._fail_reply(refusal.code, refusal.message)
        if output.end_of_turn:
            self._dispatcher.release_input(self._turn.needed_from)
        if self._playback.overflowed:
            self._end("slow_client", "the client is not reading what it is sent")

    def _warn_once(self, warning: str) -> None:
        given = self.state.model_warnings
        if warning and warning not in given and len(given) < MAX_MODEL_WARNINGS:
            given.append(warning)
            self._call.emit(fx.Notice("model_warning", warning))

    def _fail_reply(self, code: str, message: str) -> None:
        self._call.emit(fx.Problem(code, message, ours=True))
        self._replies.abandon("failed", code)

    def _worker_lost(self, cause: str) -> None:
        call = self._call
        if self._dispatcher.is_last_loss():
            self._end("worker_failed", f"the call lost one worker after another ({cause})")
            return
        if self._dispatcher.connected:
            message = (
                f"The model's worker was lost ({cause}). The call moves on with its instructions, voice, "
                "transcript and unanswered audio, but not the model's memory of earlier audio and images."
            )
            call.emit(fx.Notice("worker_lost", message))
        self._dispatcher.worker_lost(asks_again=not self._replies.break_off("worker_lost"))

    # Deadlines, and the end.

    def _tick(self, tick: ev.Tick) -> None:
        call = self._call
        now, limits, dispatcher, reply = call.now, call.limits, self._dispatcher, self._playback.active
        self._turn.check_deadlines()
        dispatcher.present.tick()
        is_turn_open = self._turn.is_speaking or self._captions.are_coming or self._floor.is_turn_held
        self._replies.check_held(is_turn_open)
        if limits.mcp_servers and self.state.deadlines.has_client_acted:
            self._hosted.list_due()
            self._hosted.warn()
        if self.state.companion.state != "unused":
            self._companion.tick()
        if self._tools.cancel_overdue():
            self._floor.add("result")
        if limit := self.state.deadlines.expired(call):
            self._end(limit)
        elif not dispatcher.connected:
            if now - dispatcher.changed_at > limits.failover_timeout_s:
                self._end("worker_unavailable", f"no worker came back within {limits.failover_timeout_s:g} s")
        elif dispatcher.hung_s:
            self._worker_lost(f"no answer for {dispatcher.hung_s:.0f} s")
        elif dispatcher.overloaded:
            self._end(
                "worker_overloaded", f"the model is more than {limits.max_backlog_s:g} s behind the call"
            )
        elif dispatcher.prompt and reply and now - reply.progressed_at > 2 * limits.worker_timeout_s:
            self._worker_lost(f"its reply stalled for {2 * limits.worker_timeout_s:g} s")
        else:
            # While the worker is behind, it may be we who have stopped reading.
            if self._user.microphone_is_off and dispatcher.idle:
                self._turn.end_speech()
                if dispatcher.model_is_busy:  # A model can speak up only when it is given a unit.
                    self._user.flush()
                    self._user.send_filler()
                if not (call.closing or self._user.waits) and self._may_reopen():
                    dispatcher.give_news_if_idle()
            self._replies.keep_duplex_model_going(self._turn.is_speaking)
            if now - dispatcher.changed_at > OPEN_WITHIN_S and not tick.is_reading:
                dispatcher.open()

    def _end(self, reason: str, failure: str | None = None) -> None:
        call = self._call
        self._dispatcher.present.report_skipped()
        if failure:
            call.emit(fx.Problem(reason, failure, ours=True))
        self._playback.drop_held_speech(reason)
        self._replies.end("failed" if failure else "incomplete", reason)
        self.state.ended = True
        call.emit(fx.Ended(reason, bool(failure)))

    def _after_end(self, event: ev.Event) -> list[fx.Effect]:
        match event:
            case ev.Settle():
                if event.pcm and not self.is_muted:
                    self._turn.add_audio(event.pcm)
                self._replies.abandon("incomplete", "ended")
                self._turn.end_speech()
                if self._call.profile.speaks_by_itself:
                    self._user.flush()
            case Done():
                self._dispatcher.done(event)
            case Transcript(partial_to=None):
                self._turn.add_transcript(event)
            case ev.WorkerLost():
                self._dispatcher.worker_lost(asks_again=False)
            case ev.FromCompanion() | ev.CompanionReady() | ev.CompanionLost():
                self._companion.handle(event)
            case _:
                return []
        self._captions.send_due()
        self._dispatcher.send_due(lambda: False)
        return [
            effect
            for effect in self._call.take_effects()
            if isinstance(effect, fx.WorkerRequest | fx.ToCompanion)
        ]
