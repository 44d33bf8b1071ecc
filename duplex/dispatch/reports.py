"""What a client is told of its units: one report for each second or cut, and warnings of shedding."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from duplex.context import Context
from duplex.contract import Done
from duplex.dispatch.backlog import Backlog, Entry
from duplex.effects import Notice, UnitReport
from duplex.timeline import RATE

LATE_S = 1


@dataclass(eq=False)
class Reports:
    shedding: int = 0
    _count: int = 0
    _steps: list[UnitReport] = field(default_factory=list)  # Of the second that is not yet reported.

    def add(self, call: Context, entry: Entry, done: Done, tokens: int, is_replying: bool) -> None:
        unit = entry.unit
        step = UnitReport(
            index=unit.index,
            unit=unit.index,
            start=unit.start,
            end=unit.end,
            frames=unit.frame_count,
            shed_frames=entry.shed_frames,
            padded=len(unit.pcm) > 2 * (unit.end - unit.start),
            listened=not (entry.spoke or is_replying),
            queue_s=entry.sent_at - entry.closed_at + done.waited_s,
            round_trip_s=call.now - entry.closed_at,
            worker_s=done.worker_s,
            late=len(unit.pcm) == 2 * call.profile.step and call.now - entry.due_at > LATE_S,
            tokens=tokens,
        )
        self._steps.append(step)

    def flush(self, call: Context, used: int) -> None:
        """`used` is the tokens in the context. The times are those of the slowest step."""
        steps, self._steps = self._steps, []
        if not steps:
            return
        model, tokens = call.capabilities, sum(step.tokens for step in steps)
        limit = None if model.sliding_window else model.context_tokens
        seconds = len(steps) * call.profile.step / RATE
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
        call.emit(report)

    def note_shedding(self, call: Context, level: int, caught_up: bool, backlog: Backlog) -> None:
        # Only a rise or a full recovery is reported, so a lag that hovers at a threshold gives one warning.
        if level > self.shedding or (self.shedding and caught_up):
            self.shedding = level
            call.emit(_overload_notice(level, backlog))


def _overload_notice(level: int, backlog: Backlog) -> Notice:
    if not level:
        return Notice("overload_over", "The model has caught up; all frames reach it again.")
    behind, dropped = ("behind", "composites") if level == 1 else ("far behind", "all frames")
    has_shed = any(isinstance(entry, Entry) and entry.shed_frames for entry in backlog.waiting)
    outcome = f"{dropped} are being dropped" if has_shed else "its answers come late"
    return Notice("overload", f"The model is {behind}; {outcome}.")
