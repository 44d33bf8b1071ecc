"""Requests on their way to a worker, kept until it has no more need of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from duplex.config import Limits, Profile
from duplex.contract import Cue, Prompt
from duplex.input.slicer import Slice
from duplex.timeline import RATE

# One second is in the model and one is being prepared. The rest wait here, where their frames can be shed.
IN_FLIGHT_S = 2
# A client that is ahead of the wall clock is not read while requests for this long wait.
READ_AHEAD_S = 4
MAX_WAITING_S = 2000
MAX_KEPT = 10_000


class Entry(Struct, tag=True, eq=False):
    """A unit, and when it would have been complete had the client sent it in real time."""

    unit: Slice
    closed_at: float
    due_at: float
    in_silence: bool = False  # The user has said nothing in it, or for some seconds before it.
    sent_at: float = 0.0
    shed_frames: int = 0
    shed_level: int = 0
    spoke: bool = False
    answered_before: bool = False  # It is being sent again, and the client already has its report.

    def shed(self, base_too: bool) -> None:
        lighter = replace(self.unit, base=None if base_too else self.unit.base, cells=(), composite=None)
        self.shed_frames += self.unit.frame_count - lighter.frame_count
        self.unit = lighter


@dataclass(eq=False)
class Backlog:
    waiting: list[Entry | Cue | Prompt] = field(default_factory=list)
    in_flight: list[Entry] = field(default_factory=list)
    # A turn-based model has acknowledged these, but another worker would need them to finish the turn.
    _kept: list[Entry | Cue] = field(default_factory=list)
    _due_at: float = -math.inf
    prompts: int = 0  # Among those that wait.

    def __post_init__(self) -> None:
        # A unit that is both kept and in flight is one object, but two once it has been saved and restored.
        same = {entry.unit.index: entry for entry in self.in_flight}
        self._kept = [
            same.get(each.unit.index, each) if isinstance(each, Entry) else each for each in self._kept
        ]

    def add(self, request: Slice | Cue | Prompt, now: float, in_silence: bool) -> None:
        if isinstance(request, Slice):
            # A client that was ahead of the clock is so only while the worker has yet to catch up with it.
            oldest = next(self._unanswered(), None)
            ahead_s = (request.start - oldest.unit.start) / RATE if oldest else 0.0
            self._due_at = max(now, min(now + ahead_s, self._due_at + (request.end - request.start) / RATE))
            self.waiting.append(Entry(request, now, self._due_at, in_silence))
        else:
            fresh = (e for e in self.waiting if not (isinstance(e, Cue) and e.is_outdated_by(request)))
            self._replace_waiting([*fresh, request])

    def remove(self, entries: list[Entry]) -> None:
        gone = set(map(id, entries))
        self.waiting = [each for each in self.waiting if id(each) not in gone]
        if not self.waiting:
            self._due_at = -math.inf

    def saturated(self, now: float, model: Profile) -> bool:
        return len(self.waiting) >= model.steps_in(READ_AHEAD_S if self._due_at > now + 1 else MAX_WAITING_S)

    def overflowed(self, model: Profile) -> bool:
        """Only WebRTC can overflow it, because a WebSocket is no longer read once it is saturated."""
        return len(self.waiting) > model.steps_in(2 * MAX_WAITING_S)

    def lag_s(self, now: float) -> float:
        oldest = next(self._unanswered(), None)
        return now - oldest.due_at if oldest else 0.0

    def shed(self, now: float, limits: Limits) -> int:
        """Drop frames of waiting units as far as the lag demands: 0 none, 1 composites, 2 all."""
        lag_s = self.lag_s(now)
        level = (lag_s > limits.shed_composites_s) + (lag_s > limits.shed_frames_s)
        for entry in reversed(self.waiting) if level else ():
            if isinstance(entry, Entry):
                if entry.shed_level >= level:  # So are all before it.
                    break
                entry.shed_level = level
                # A unit with no audio is a snapshot, which may be the only image of the user's question.
                if entry.unit.pcm and entry.unit.frame_count:
                    entry.shed(base_too=level == 2)
        return level

    def take(self, now: float, keep: bool) -> Entry | Cue | Prompt:
        request = self.waiting.pop(0)
        self.prompts -= isinstance(request, Prompt)
        if isinstance(request, Entry):
            request.sent_at = now
            self.in_flight.append(request)
        if keep and not isinstance(request, Prompt):
            self._kept.append(request)
            del self._kept[:-MAX_KEPT]
        return request

    def acknowledge(self, index: int) -> Iterator[Entry]:
        while self.in_flight and self.in_flight[0].unit.index <= index:
            yield self.in_flight.pop(0)

    def forget(self, before: int) -> None:
        """Let go of acknowledged audio before that sample, and of all images but the newest."""
        busy = self.in_flight[0] if self.in_flight else None
        while self._kept and self._kept[0] is not busy and _end(self._kept[0]) <= before:
            del self._kept[0]
        seen = [
            entry
            for entry in self._kept
            if isinstance(entry, Entry) and entry.answered_before and entry.unit.base
        ]
        for entry in seen[:-1]:
            entry.shed(base_too=True)

    @property
    def kept(self) -> list[Slice]:
        return [entry.unit for entry in self._kept if isinstance(entry, Entry)]

    @property
    def turn_start(self) -> int:
        """Where the newest turn begins, as far as the kept cues tell."""
        return max((cue.start for cue in self._kept if isinstance(cue, Cue)), default=0)

    def keep_from(self, index: int) -> None:
        self._kept = [entry for entry in self._kept if isinstance(entry, Cue) or entry.unit.index >= index]

    def drop_prompts(self) -> None:
        self._replace_waiting([request for request in self.waiting if not isinstance(request, Prompt)])

    def rewind(self, prompt: Prompt | None) -> None:
        """Queue again what a new worker needs: a turn-based model's open turn, or the unanswered units."""
        again = self._kept or [entry for entry in self.in_flight if not entry.spoke]
        self._replace_waiting([*again, *filter(None, [prompt]), *self.waiting])
        for entry in self._unanswered():
            entry.shed_level = 0
        self.in_flight.clear()
        self._kept.clear()

    def reset_lag(self, now: float) -> None:
        """Time without a worker is not the new worker's lag."""
        due_at = now
        for entry in self._unanswered():
            entry.due_at = due_at = max(entry.due_at, due_at)

    def _replace_waiting(self, waiting: list[Entry | Cue | Prompt]) -> None:
        self.waiting, self.prompts = waiting, sum(isinstance(request, Prompt) for request in waiting)

    def _unanswered(self) -> Iterator[Entry]:
        yield from self.in_flight
        yield from (entry for entry in self.waiting if isinstance(entry, Entry))


def _end(request: Entry | Cue) -> int:
    return request.unit.end if isinstance(request, Entry) else request.end
