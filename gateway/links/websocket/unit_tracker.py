"""Works out which unit each answer of a model server belongs to, and so how far behind the server is.

These servers work through their units in order, but most do not say which unit they answer, and some
units get no answer at all. So answers are counted, and a unit whose answer is overdue is assumed done.
How long to wait depends on whether the server would have told us. Time is an argument.
"""

from collections import deque
from dataclasses import dataclass
from statistics import median

from duplex.contract import Done, Unit

# An answer is due: wait this long, or three times as long as recent units took.
OVERDUE_S = 3.0
# After this many overdue answers in a row the server is hung, and the session's own deadline deals with it.
MAX_OVERDUE = 4
# A unit sent during a reply may have been answered already, under another unit's name. The wait is under a
# second, so that the count is right again before the next unit's answer comes.
AFTER_REPLY_S = 0.75
# The guess for a unit that is only listened to, until one has been timed.
FIRST_GUESS_S = 0.25
TIMED_UNITS = 5


@dataclass(slots=True)
class SentUnit:
    index: int
    epoch: int
    forced_to_listen: bool
    sent_at: float
    during_reply: bool = False


class UnitTracker:
    def __init__(self) -> None:
        # For the link to pass on.
        self.finished: list[Done] = []
        # vLLM-Omni reports no listen while a response is open, and a forced listen leaves the response open.
        self.listens_hidden = False
        self._pending: deque[SentUnit] = deque()
        self._last: SentUnit | None = None
        self._last_was_assumed = False
        self._interrupted = False  # forced to listen while listens are hidden, and silent since
        self._overdue = 0
        self._free_at = 0.0  # When the server could start on the oldest pending unit.
        self._answered_at = 0.0  # The same, going by real answers alone.
        self._listen_times: deque[float] = deque(maxlen=TIMED_UNITS)
        self._times: deque[float] = deque(maxlen=TIMED_UNITS)

    def sent(self, unit: Unit, now: float) -> None:
        if not self._pending and not self._overdue:
            self._answered_at = now
        self._pending.append(SentUnit(unit.index, unit.epoch, unit.force_listen, now))

    def named(self, index: int) -> SentUnit | None:
        """The unit that the server has named. It has finished with all before it."""
        while self._pending and self._pending[0].index < index:
            self._finish(self._free_at, assumed=True)
        return next((unit for unit in (self.oldest, self._last) if unit and unit.index == index), None)

    @property
    def oldest(self) -> SentUnit | None:
        return self._pending[0] if self._pending else None

    def speaker(self, now: float) -> SentUnit | None:
        """The unit that speech arriving now belongs to. `None` for what an interrupted reply left over."""
        last, speakers = self._last, [unit for unit in self._pending if not unit.forced_to_listen]
        if last and not last.forced_to_listen and (not speakers or self._is_nearer_to_last(now)):
            # A second piece for that unit, or the answer to one that was assumed to be a listen.
            if self._last_was_assumed and self._interrupted:
                self._free_at, self._last_was_assumed, self._interrupted = now, False, False
            return last
        if not speakers:
            return None
        self._interrupted = False
        return self.named(speakers[0].index)

    def answered(self, now: float, listened: bool, worker_s: float | None = None) -> None:
        """The oldest pending unit is done."""
        if not self._pending:
            return
        took_s = now - self._answered_at
        self._times.append(took_s)
        if listened:
            self._listen_times.append(took_s)
        self._overdue, self._answered_at = 0, now
        self._finish(now, assumed=False, worker_s=worker_s)

    def reply_ended(self) -> None:
        self.listens_hidden = self._interrupted = False
        for unit in self._pending:
            unit.during_reply = True

    @property
    def due_at(self) -> float | None:
        """When the oldest pending unit will be assumed done."""
        if (unit := self.oldest) is None:
            return None
        if self._is_unreported(unit):
            wait_s = self._listen_s
        elif unit.during_reply:
            wait_s = max(AFTER_REPLY_S, 1.5 * max(self._times, default=0))
        elif self._times and self._overdue < MAX_OVERDUE:
            wait_s = max(OVERDUE_S, 3 * max(self._times))
        else:
            return None
        return self._started_at(unit) + wait_s

    def expire(self, now: float) -> None:
        while (due_at := self.due_at) is not None and due_at <= now:
            unit = self._pending[0]
            if self._is_unreported(unit) or unit.during_reply:
                self._answered_at = due_at
            else:
                self._overdue += 1
            self._finish(due_at, assumed=True)

    @property
    def _listen_s(self) -> float:
        return median(self._listen_times or [FIRST_GUESS_S])

    def _is_unreported(self, unit: SentUnit) -> bool:
        return self.listens_hidden and (self._interrupted or unit.forced_to_listen)

    def _is_nearer_to_last(self, now: float) -> bool:
        """Whether the unit just assumed done was due nearer to now than the next one is."""
        if not (self._interrupted and self._last_was_assumed and self._pending):
            return False
        return now - self._free_at < self._started_at(self._pending[0]) + self._listen_s - now

    def _started_at(self, unit: SentUnit) -> float:
        return max(unit.sent_at, self._free_at)

    def _finish(self, at: float, assumed: bool, worker_s: float | None = None) -> None:
        unit = self._pending.popleft()
        started_at = self._started_at(unit)
        if worker_s is None and not assumed:
            worker_s = max(0.0, at - started_at)
        self.finished.append(Done(unit.index, worker_s, waited_s=started_at - unit.sent_at))
        self._interrupted |= self.listens_hidden and unit.forced_to_listen
        self._last, self._last_was_assumed, self._free_at = unit, assumed, at
