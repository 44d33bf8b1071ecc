"""Sends a call's requests to its worker in order, and again to the next worker if that one is lost.

When the model's context is nearly full, it is reopened with the recent transcript. That is a rollover.
"""

from collections.abc import Callable

from msgspec.structs import replace

from duplex.config import Limits
from duplex.contract import CHARACTERS_PER_TOKEN, Capabilities, Cue, Done, Open, Prompt, Stop, Turn
from duplex.dispatch.backlog import MAX_IN_FLIGHT, Backlog, Entry
from duplex.dispatch.silence import SilenceTracker
from duplex.effects import Effect, Notice, Reconnect, UnitReport
from duplex.input.slicer import Slice
from duplex.timeline import RATE

# From this share of its free context on, a model is reopened at the first quiet moment.
ROLLOVER_SHARE = 0.75
# The most of a free context that a turn-based model's open turn may take when it is sent again.
RESENT_SHARE = 0.5
# The most of a fresh context that the transcript may take.
TRANSCRIPT_SHARE = 0.2
MAX_LOSSES_IN_A_ROW = 3


class Dispatcher:
    def __init__(self, limits: Limits, opening: Callable[[], Open], out: list[Effect]) -> None:
        self.backlog = Backlog(limits)
        self.capabilities = Capabilities()
        self.connected = False
        self.connected_at = self.disconnected_at = 0.0
        self.prompted = False  # The worker has a prompt that it has not finished answering.
        self._limits = limits
        self._opening = opening
        self._out = out
        self._opened = False
        self._persona_changed = False
        self._force_listen = False
        self._shedding = 0
        self._context_tokens = self._fresh_tokens = 0
        self._silence = SilenceTracker()
        # False from a rollover until a new unit is answered, so that the same audio cannot cause another.
        self._progressed_since_rollover = True
        self._answered_at = 0.0
        self._losses = 0
        self._suspect_index = -1  # The newest unit that a worker had when it was lost.

    @property
    def context_tokens(self) -> int:
        return self._context_tokens

    @property
    def idle(self) -> bool:
        return not self.backlog.waiting and not self.backlog.in_flight

    @property
    def has_prompt(self) -> bool:
        return self.prompted or any(isinstance(request, Prompt) for request in self.backlog.waiting)

    def add(self, request: Slice | Cue | Prompt, now: float) -> None:
        self.backlog.add(request, now)

    def connect(self, capabilities: Capabilities, now: float) -> None:
        self.capabilities, self.connected, self.connected_at = capabilities, True, now
        self._opened = self._persona_changed = self.prompted = False
        self.backlog.reset_lag(now)

    def open(self) -> None:
        """Open the model's session. This is done as late as possible, because it fixes the persona."""
        if self._opened or not self.connected:
            return
        opening = self._opening()
        history = self._fitting(opening.history)
        characters = len(opening.persona.instructions or "") + sum(len(turn.text) for turn in history)
        self._context_tokens = self._fresh_tokens = characters // CHARACTERS_PER_TOKEN
        self._opened = True
        self._out.append(replace(opening, history=history))

    def persona_changed(self) -> None:
        self._persona_changed = self._opened

    def stop(self, epoch: int) -> None:
        self._force_listen, self.prompted = True, False
        self.backlog.drop_prompts()
        if self.connected and self._opened:
            self._out.append(Stop(epoch))

    def send_due(self, now: float, epoch: int, quiet: bool) -> None:
        """Send what the worker has room for. While it is `quiet`, a rollover cuts nobody off."""
        backlog = self.backlog
        if backlog.waiting or self._shedding:
            self._report_shedding(
                backlog.shed(now), caught_up=backlog.lag_s(now) < self._limits.shed_composites_s * 0.6
            )
        while self.connected and backlog.waiting:
            request = backlog.waiting[0]
            if isinstance(request, Entry):
                if len(backlog.in_flight) >= MAX_IN_FLIGHT:
                    return
                if self._persona_changed or self._must_roll_over(request.unit, quiet):
                    if backlog.in_flight:
                        return
                    if not self.prompted:
                        self._reopen(now)
                        return
            self.open()
            self._out.append(self._stamped(backlog.take(now, keep=not self.capabilities.duplex), epoch))

    def spoke(self, index: int | None) -> None:
        for entry in self.backlog.in_flight:
            entry.spoke |= index == entry.unit.index

    def done(self, done: Done, now: float, replying: bool) -> None:
        self._answered_at = now
        # While a prompt is open, it may still be the request that crashed the last worker.
        if done.index >= self._suspect_index and not self.has_prompt:
            self._losses = 0
        for entry in self.backlog.acknowledge(done.index):
            tokens = self._tokens(entry.unit)
            self._context_tokens = done.context_tokens or self._context_tokens + tokens
            if not entry.answered_before:
                self._progressed_since_rollover = True
                self._out.append(
                    self._report(entry, done, now, tokens, listened=not (entry.spoke or replying))
                )
            entry.answered_before = True

    def replied(self) -> None:
        if self.prompted:
            self.prompted, self._losses = False, 0

    def hung(self, now: float) -> bool:
        if not self.connected or not self.backlog.in_flight:
            return False
        return now - max(self._answered_at, self.backlog.in_flight[0].sent_at) > self._limits.worker_timeout_s

    def overloaded(self, now: float) -> bool:
        limits, in_flight = self._limits, self.backlog.in_flight
        # A worker that has stopped altogether gets the time to be found hung, so that the call fails over.
        has_stopped = bool(in_flight) and now - in_flight[0].sent_at > limits.worker_timeout_s / 2
        allowed_s = limits.max_backlog_s + (limits.worker_timeout_s if has_stopped else 0)
        return self.backlog.overflowed or self.backlog.lag_s(now) > allowed_s

    def worker_lost(self, now: float) -> bool:
        """The worker is gone. Returns False if this call's own input seems to crash every worker."""
        in_flight = self.backlog.in_flight
        was_prompted, self.prompted = self.prompted, False
        if in_flight or was_prompted:
            self._losses += 1
            self._suspect_index = max(self._suspect_index, in_flight[-1].unit.index if in_flight else -1)
        for entry in in_flight if self._losses > 1 else ():
            entry.shed(base_too=True)
        self._disconnect(now, same_slot=False)
        return self._losses < MAX_LOSSES_IN_A_ROW

    def _reopen(self, now: float) -> None:
        if not self._persona_changed:
            message = (
                "The model's context was nearly full. It goes on from the instructions and recent transcript."
            )
            self._out.append(Notice("context_rollover", message))
            if excess := self._too_much_to_resend():
                self.backlog.keep_from(excess[-1].index + 1)
                if excess[-1].end > self.backlog.turn_start:
                    self._out.append(
                        Notice("turn_too_long", "The start of the turn does not fit the context.")
                    )
            self._progressed_since_rollover = False
        self._disconnect(now, same_slot=True)

    def _disconnect(self, now: float, same_slot: bool) -> None:
        if self.connected:
            self.connected, self.disconnected_at = False, now
        self.backlog.rewind()
        self._out.append(Reconnect(same_slot))

    def _must_roll_over(self, unit: Slice, quiet: bool) -> bool:
        limit = self.capabilities.context_tokens
        if limit is None or self.capabilities.sliding_window or not self._opened:
            return False
        used = self._context_tokens + sum(self._tokens(entry.unit) for entry in self.backlog.in_flight)
        if used == self._fresh_tokens:
            return False  # Reopening would gain nothing.
        share = (used - self._fresh_tokens) / max(1, limit - self._fresh_tokens)
        return used + self._tokens(unit) > limit or (
            quiet and share >= ROLLOVER_SHARE and self._at_rest(unit)
        )

    def _at_rest(self, unit: Slice) -> bool:
        """Whether a reopening before `unit` would cost the model none of what the user is saying."""
        if self.capabilities.duplex:
            return self._silence.is_quiet_through(unit.pcm)
        return self._progressed_since_rollover and not self._too_much_to_resend()

    def _too_much_to_resend(self) -> list[Slice]:
        """The open turn's oldest units, which a rollover leaves out so that the new context has room."""
        room = ((self.capabilities.context_tokens or 0) - self._fresh_tokens) * RESENT_SHARE
        excess = self.backlog.kept
        if not self._progressed_since_rollover:  # The worker counts more tokens than the estimate does.
            return excess[: len(excess) // 2 + 1]
        while excess and (room := room - self._tokens(excess[-1])) >= 0:
            excess.pop()
        return excess

    def _fitting(self, history: tuple[Turn, ...]) -> tuple[Turn, ...]:
        if self.capabilities.context_tokens is None:
            return history
        room = int(self.capabilities.context_tokens * TRANSCRIPT_SHARE * CHARACTERS_PER_TOKEN)
        recent: list[Turn] = []
        for turn in reversed(history):
            if room > 0:
                recent.append(replace(turn, text=turn.text[-room:]))
                room -= len(turn.text)
        return tuple(reversed(recent))

    def _tokens(self, unit: Slice) -> int:
        return self.capabilities.tokens_for(unit.image_count)

    def _stamped(self, request: Entry | Cue | Prompt, epoch: int) -> Slice | Cue | Prompt:
        if not isinstance(request, Entry):
            self.prompted |= isinstance(request, Prompt)
            return replace(request, epoch=epoch)
        if self.capabilities.duplex and self.capabilities.context_tokens:
            self._silence.add(request.unit.pcm)
        force_listen, self._force_listen = self._force_listen, False
        return replace(request.unit, epoch=epoch, force_listen=force_listen)

    def _report_shedding(self, level: int, caught_up: bool) -> None:
        # Only a rise or a full recovery is reported, so a lag that hovers at a threshold gives one warning.
        if level > self._shedding or (self._shedding and caught_up):
            self._shedding = level
            self._out.append(self._overload_notice(level))

    def _overload_notice(self, level: int) -> Notice:
        if not level:
            return Notice("overload_over", "The model has caught up; all frames reach it again.")
        behind, dropped = ("behind", "composites") if level == 1 else ("far behind", "all frames")
        has_shed = any(isinstance(entry, Entry) and entry.shed_frames for entry in self.backlog.waiting)
        outcome = f"{dropped} are being dropped" if has_shed else "its answers come late"
        return Notice("overload", f"The model is {behind}; {outcome}.")

    def _report(self, entry: Entry, done: Done, now: float, tokens: int, listened: bool) -> UnitReport:
        unit, limit = entry.unit, self.capabilities.context_tokens
        if limit and self.capabilities.sliding_window:
            self._context_tokens, limit = min(self._context_tokens, limit), None
        left_s = None if limit is None or not tokens else max(0, limit - self._context_tokens) / tokens
        return UnitReport(
            index=unit.index,
            start=unit.start,
            end=unit.end,
            frames=unit.frame_count,
            shed_frames=entry.shed_frames,
            padded=len(unit.pcm) > 2 * (unit.end - unit.start),
            listened=listened,
            queue_s=entry.sent_at - entry.closed_at + done.waited_s,
            round_trip_s=now - entry.closed_at,
            worker_s=done.worker_s,
            late=len(unit.pcm) == 2 * RATE and now - entry.due_at > 1,
            tokens=tokens,
            context_tokens=self._context_tokens,
            context_left_s=left_s,
        )
