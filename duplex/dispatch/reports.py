"""What a client is told of its units: one report for each second or cut, and news of shedding."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from duplex.contract import Done
from duplex.dispatch.backlog import Entry
from duplex.effects import Notice, UnitReport
from duplex.part import Part
from duplex.timeline import RATE

LATE_S = 1


@dataclass(eq=False)
class Reports(Part):
    shedding: int = 0
    _count: int = 0
    _steps: list[UnitReport] = field(default_factory=list)  # Of the second that is not yet reported.

    def add(self, entry: Entry, done: Done, tokens: int) -> None:
        call, unit = self._call, entry.unit
        step = UnitReport(
            index=unit.index,
            unit=unit.index,
            start=unit.start,
            end=unit.end,
            frames=unit.frame_count,
            shed_frames=entry.shed_frames,
            padded=len(unit.pcm) > 2 * (unit.end - unit.start),
            listened=not (entry.spoke or call.playback.active),
            queue_s=entry.sent_at - entry.closed_at + done.waited_s,
            round_trip_s=call.now - entry.closed_at,
            worker_s=done.worker_s,
            late=len(unit.pcm) == 2 * call.profile.step and call.now - entry.due_at > LATE_S,
            tokens=tokens,
        )
        self._steps.append(step)
        if unit.closes_second:
            self.flush()

    def flush(self) -> None:
        """The times are those of the slowest step."""
        call, steps, self._steps = self._call, self._steps, []
        if not steps:
            return
        model, used, tokens = (
            call.capabilities,
            call.dispatcher.context_tokens,
            sum(step.tokens for step in steps),
        )
        limit, seconds = (
            None if model.sliding_window else model.context_tokens,
            len(steps) * call.profile.step / RATE,
        )
        report = replace(
            max(steps, key=lambda step: step.round_trip_s),
            index=steps[0].index if call.profile.step == RATE else self._count,
            unit=steps[-1].unit,
            start=steps[0].start,
            end=steps[-1].end,
            frames=sum(step.frames for step in steps),
            shed_frames=sum(step.shed_frames for step in steps),
            padded=steps[-1].padded,
            listened=all(step.listened for step in steps),
            late=any(step.late for step in steps),
            tokens=tokens,
            context_tokens=used,
            context_left_s=max(0, limit - used) / tokens * seconds if limit and tokens else None,
        )
        self._count += 1
        call.effects.append(report)

    def note_shedding(self, level: int, caught_up: bool) -> None:
        # Only a rise or a full recovery is reported, so a lag that hovers at a threshold gives one warning.
        if level > self.shedding or (self.shedding and caught_up):
            self.shedding = level
            self._call.effects.append(self._overload_notice(level))

    def _overload_notice(self, level: int) -> Notice:
        if not level:
            return Notice("overload_over", "The model has caught up; all frames reach it again.")
        behind, dropped = ("behind", "composites") if level == 1 else ("far behind", "all frames")
        waiting = self._call.dispatcher.backlog.waiting
        has_shed = any(isinstance(entry, Entry) and entry.shed_frames for entry in waiting)
        outcome = f"{dropped} are being dropped" if has_shed else "its answers come late"
        return Notice("overload", f"The model is {behind}; {outcome}.")
