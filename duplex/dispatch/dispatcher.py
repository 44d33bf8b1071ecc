"""Sends a call's requests to its worker in order, and again to the next worker if that one is lost.

When the model's context is nearly full, it is reopened with the recent transcript. That is a rollover.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from duplex.contract import CHARACTERS_PER_TOKEN, Cue, Done, Open, Prompt, Stop
from duplex.dispatch.backlog import IN_FLIGHT_S, Backlog, Entry
from duplex.dispatch.silence import SilenceTracker
from duplex.effects import Notice, Reconnect, WorkerBack
from duplex.history import clipped
from duplex.input.slicer import Slice
from duplex.part import Part

# From this share of its free context on, a model is reopened at the first quiet moment.
ROLLOVER_SHARE = 0.75
# The most of a free context that a turn-based model's open turn may take when it is sent again.
RESENT_SHARE = 0.5
# The most of a fresh context that the transcript may take.
TRANSCRIPT_SHARE = 0.2
MAX_LOSSES_IN_A_ROW = 3


@dataclass(eq=False)
class Dispatcher(Part):
    backlog: Backlog = field(default_factory=Backlog)
    connected: bool = False
    changed_at: float = 0.0  # When it last got or lost a worker.
    prompt: Prompt | None = None  # The one that the worker has and has not finished answering.
    context_tokens: int = 0
    busy_until: int | None = None  # The model is busy until it has answered this unit without saying so.
    _opened: bool = False
    _was_lost: bool = False
    _persona_changed: bool = False
    _force_listen: bool = False
    _fresh_tokens: int = 0
    _silence: SilenceTracker = field(default_factory=SilenceTracker)
    # False from a rollover until a new unit is answered, so that the same audio cannot cause another.
    _progressed_since_rollover: bool = True
    _answered_at: float = 0.0
    _losses: int = 0
    _suspect_index: int = -1  # The newest unit that a worker had when it was lost.

    @property
    def idle(self) -> bool:
        return not self.backlog.waiting and not self.backlog.in_flight

    @property
    def has_prompt(self) -> bool:
        return bool(self.prompt) or any(isinstance(request, Prompt) for request in self.backlog.waiting)

    @property
    def model_is_busy(self) -> bool:
        return self.busy_until is not None

    def add(self, request: Slice | Cue | Prompt) -> None:
        self.backlog.add(request, self._call.now)

    def connect(self) -> None:
        if self._was_lost:
            self._call.effects.append(WorkerBack())
        self.connected, self.changed_at = True, self._call.now
        self._opened = self._persona_changed = self._was_lost = False
        self.backlog.reset_lag(self._call.now)

    def open(self) -> None:
        """Open the model's session. This is done as late as possible, because it fixes the persona."""
        if self._opened or not self.connected:
            return
        call = self._call
        if call.playback.active:
            call.playback.remember(call.playback.active)
        persona, history = call.config.whole_persona, call.conversation.history()
        if limit := call.capabilities.context_tokens:
            history = tuple(clipped(history, int(limit * TRANSCRIPT_SHARE * CHARACTERS_PER_TOKEN)))
        characters = len(persona.instructions or "") + sum(len(turn.text) for turn in history)
        self.context_tokens = self._fresh_tokens = characters // CHARACTERS_PER_TOKEN
        self._opened = True
        call.effects.append(Open(persona, history))

    def persona_changed(self) -> None:
        self._persona_changed = self._opened

    def stop(self) -> None:
        self._force_listen, self.prompt = True, None
        self.backlog.drop_prompts()
        if self.connected and self._opened:
            self._call.effects.append(Stop(self._call.playback.epoch))

    def send_due(self) -> None:
        """Send what the worker has room for."""
        call, backlog = self._call, self.backlog
        if backlog.waiting or call.reports.shedding:
            caught_up = backlog.lag_s(call.now) < call.limits.shed_composites_s * 0.6
            call.reports.note_shedding(backlog.shed(call.now, call.limits), caught_up)
        while self.connected and backlog.waiting:
            request = backlog.waiting[0]
            if isinstance(request, Entry):
                if len(backlog.in_flight) >= call.profile.steps_in(IN_FLIGHT_S):
                    return
                if self._persona_changed or self._must_roll_over(request.unit):
                    if backlog.in_flight:
                        return
                    if not self.prompt:
                        self._reopen()
                        return
            self.open()
            call.effects.append(self._stamped(backlog.take(call.now, keep=call.profile.resends_turn)))

    def spoke(self, index: int | None) -> None:
        for entry in self.backlog.in_flight:
            entry.spoke |= index == entry.unit.index

    def done(self, done: Done) -> None:
        call = self._call
        self._answered_at = call.now
        # While a prompt is open, it may still be the request that crashed the last worker.
        if done.index >= self._suspect_index and not self.has_prompt:
            self._losses = 0
        if self.busy_until is not None and done.index >= self.busy_until:
            self.busy_until = None
        for entry in self.backlog.acknowledge(done.index):
            tokens = self._tokens(entry.unit)
            self.context_tokens = done.context_tokens or self.context_tokens + tokens
            if call.capabilities.sliding_window:
                self.context_tokens = min(
                    self.context_tokens, call.capabilities.context_tokens or self.context_tokens
                )
            if not entry.answered_before:
                self._progressed_since_rollover = True
                call.reports.add(entry, done, tokens)
            entry.answered_before = True
        self._release_input()

    def replied(self) -> None:
        if self.prompt:
            self.prompt, self._losses = None, 0
            self._release_input()

    @property
    def hung(self) -> bool:
        call, in_flight = self._call, self.backlog.in_flight
        return (
            bool(in_flight)
            and call.now - max(self._answered_at, in_flight[0].sent_at) > call.limits.worker_timeout_s
        )

    @property
    def overloaded(self) -> bool:
        now, limits, in_flight = self._call.now, self._call.limits, self.backlog.in_flight
        # A worker that has stopped altogether gets the time to be found hung, so that the call fails over.
        has_stopped = bool(in_flight) and now - in_flight[0].sent_at > limits.worker_timeout_s / 2
        allowed_s = limits.max_backlog_s + (limits.worker_timeout_s if has_stopped else 0)
        return self.backlog.overflowed(self._call.profile) or self.backlog.lag_s(now) > allowed_s

    def is_last_loss(self) -> bool:
        """Whether losing this worker too shows that the call's own input crashes every one."""
        return bool(self.backlog.in_flight or self.prompt) and self._losses + 1 >= MAX_LOSSES_IN_A_ROW

    def worker_lost(self, asks_again: bool) -> None:
        in_flight, prompt, self.prompt = self.backlog.in_flight, self.prompt, None
        if in_flight or prompt:
            self._losses += 1
            self._suspect_index = max(self._suspect_index, in_flight[-1].unit.index if in_flight else -1)
        for entry in in_flight if self._losses > 1 else ():
            entry.shed(base_too=True)
        self._was_lost |= self.connected
        self._disconnect(same_slot=False, prompt=prompt if asks_again else None)

    def leave(self, asks_again: bool) -> None:
        """As `worker_lost`, but through no fault of the worker's or the call's."""
        prompt, self.prompt = self.prompt, None
        self._disconnect(same_slot=True, prompt=prompt if asks_again else None)

    def _release_input(self) -> None:
        """Keep only what another worker would need, which includes the picture that came with a prompt."""
        if self._call.profile.resends_turn:
            self.backlog.forget(before=-1 if self.has_prompt else self._call.turn.needed_from)

    def _reopen(self) -> None:
        if not self._persona_changed:
            message = (
                "The model's context was nearly full. It goes on from the instructions and recent transcript."
            )
            self._call.effects.append(Notice("context_rollover", message))
            if excess := self._too_much_to_resend():
                self.backlog.keep_from(excess[-1].index + 1)
                if excess[-1].end > self.backlog.turn_start:
                    self._call.effects.append(
                        Notice("turn_too_long", "The start of the turn does not fit the context.")
                    )
            self._progressed_since_rollover = False
        self._disconnect(same_slot=True)

    def _disconnect(self, same_slot: bool, prompt: Prompt | None = None) -> None:
        if self.connected:
            self.connected, self.changed_at = False, self._call.now
        self.busy_until = None
        self.backlog.rewind(prompt)
        self._call.effects.append(Reconnect(same_slot))

    def _must_roll_over(self, unit: Slice) -> bool:
        limit = self._call.capabilities.context_tokens
        if limit is None or self._call.capabilities.sliding_window or not self._opened:
            return False
        used = self.context_tokens + sum(self._tokens(entry.unit) for entry in self.backlog.in_flight)
        if used == self._fresh_tokens:
            return False  # Reopening would gain nothing.
        share = (used - self._fresh_tokens) / max(1, limit - self._fresh_tokens)
        return used + self._tokens(unit) > limit or (
            share >= ROLLOVER_SHARE and self._call.floor.is_quiet and self._at_rest(unit)
        )

    def _at_rest(self, unit: Slice) -> bool:
        """Whether a reopening before `unit` would cost the model none of what the user is saying."""
        if self._call.profile.rolls_over_in_silence:
            return self._silence.is_quiet_through(unit.pcm)
        return self._progressed_since_rollover and not self._too_much_to_resend()

    def _too_much_to_resend(self) -> list[Slice]:
        """The open turn's oldest units, which a rollover leaves out so that the new context has room."""
        room = ((self._call.capabilities.context_tokens or 0) - self._fresh_tokens) * RESENT_SHARE
        excess = self.backlog.kept
        if not self._progressed_since_rollover:  # The worker counts more tokens than the estimate does.
            return excess[: len(excess) // 2 + 1]
        while excess and (room := room - self._tokens(excess[-1])) >= 0:
            excess.pop()
        return excess

    def _tokens(self, unit: Slice) -> int:
        return self._call.capabilities.tokens_for(unit.image_count)

    def _stamped(self, request: Entry | Cue | Prompt) -> Slice | Cue | Prompt:
        epoch = self._call.playback.epoch
        if isinstance(request, Prompt):
            request = self._call.playback.as_heard(request)
            self.prompt = request if self._call.profile.marks_replies else None
        if not isinstance(request, Entry):
            return replace(request, epoch=epoch)
        if self._call.profile.rolls_over_in_silence and self._call.capabilities.context_tokens:
            self._silence.add(request.unit.pcm)
        force_listen, self._force_listen = self._force_listen, False
        return replace(request.unit, epoch=epoch, force_listen=force_listen)
