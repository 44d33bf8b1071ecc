"""Keeps a model that runs at the pace of speech in the present. It could never work off a backlog."""

from dataclasses import dataclass

from duplex.context import Context
from duplex.dispatch.backlog import Backlog, Entry
from duplex.effects import Notice
from duplex.timeline import RATE

# What a live model has been sent cannot be skipped any more, so it is sent little, and less while it starts
# or catches up.
IN_FLIGHT_S, STARTING_S, CATCHING_UP_S = 0.8, 0.3, 0.15
# Once a unit has gone unanswered for the first of these times, those that wait for the second are skipped.
STALE_S, FRESH_S = 1.0, 0.1
# Such a model is hung after this share of the worker's timeout, counted in ticks, which a stall of our own
# process does not add up.
STALL_SHARE = 0.1


@dataclass(eq=False)
class Present:
    is_starting: bool = False  # It has been opened, and has answered nothing yet.
    _is_catching_up: bool = False
    _silent_ticks: int = 0
    _skipped_s: float = 0.0
    _has_warned: bool = False

    def attach(self, call: Context, backlog: Backlog) -> None:
        self._call, self._backlog = call, backlog

    @property
    def has_stalled(self) -> bool:
        return not self.is_starting and self._silent_ticks > STALL_SHARE * self._call.limits.worker_timeout_s

    @property
    def in_flight_s(self) -> float:
        return STARTING_S if self.is_starting else CATCHING_UP_S if self._is_catching_up else IN_FLIGHT_S

    def opened(self) -> None:
        self.is_starting, self._silent_ticks = self._call.profile.is_live, 0

    def answered(self) -> None:
        self.is_starting, self._silent_ticks = False, 0
        self._is_catching_up &= len(self._backlog.in_flight) >= self._call.profile.steps_in(CATCHING_UP_S)

    def tick(self) -> None:
        call = self._call
        self._silent_ticks += call.profile.is_live and bool(self._backlog.in_flight)
        if self.is_starting and self._silent_ticks == 2:
            call.emit(Notice("model_starting", "The model is starting, and does not hear the call yet."))
            self._has_warned = True
        if self._silent_ticks < 2 and not self.is_starting:
            self.report_skipped()

    def report_skipped(self) -> None:
        if self._skipped_s or self._has_warned:
            message = f"The model has skipped {self._skipped_s:.1f} s of audio to catch up."
            self._call.emit(Notice("audio_skipped", message, skipped_s=self._skipped_s))
            self._skipped_s, self._has_warned = 0.0, False

    def skip_stale(self) -> None:
        """For a client that streams in real time."""
        now, waiting = self._call.now, self._backlog.waiting
        first = waiting[0]
        self._is_catching_up |= self._backlog.lag_s(now) > STALE_S
        if self._is_catching_up:
            self._skip([each for each in waiting if isinstance(each, Entry) and now - each.due_at > FRESH_S])
        elif len(waiting) > self._call.profile.steps_in(1) and isinstance(first, Entry) and first.in_silence:
            self._skip(
                [first]
            )  # Audio that was sent ahead is all heard, but the silence after it need not be.

    def skip_all(self) -> None:
        self._is_catching_up = True
        self._skip([each for each in self._backlog.waiting if isinstance(each, Entry)])

    def _skip(self, entries: list[Entry]) -> None:
        if not entries:
            return
        self._skipped_s += sum(each.unit.end - each.unit.start for each in entries) / RATE
        self._backlog.remove(entries)
