"""Finds lost and repeated samples in one session's reply. All counts are in samples at 16 kHz."""

import re
from collections import Counter

from duplex.timeline import RATE

_ECHOED = re.compile(r"unit (\d+): (\d+) samples")
# What converting a reply's rate may add or take away.
ROUNDING = RATE // 250


class Audit:
    """Sample offsets show losses between gateway and client. Echo names each unit, and so shows any loss."""

    def __init__(self) -> None:
        self.sent = 0
        self._text = ""
        self._received = 0.0
        self._converted_replies: set[str | None] = set()
        self._next_offset: tuple[str | None, int] = None, 0
        self._has_offsets = False
        self._skipped = self._overlapped = 0.0
        self._echoed: Counter[tuple[int, int]] = Counter()
        self._reported: set[int] = set()
        self._reported_end = 0
        self._excused: set[int] = set()

    def audio(self, reply: str | None, samples: int, rate: int, offset: int | None) -> None:
        self._received += samples * RATE / rate
        if rate != RATE:
            self._converted_replies.add(reply)
        if offset is not None:
            expected = self._next_offset[1] if self._next_offset[0] == reply else 0
            self._skipped += max(0, offset - expected) * RATE / rate
            self._overlapped += min(samples, max(0, expected - offset)) * RATE / rate
            self._next_offset, self._has_offsets = (reply, max(expected, offset + samples)), True

    def text(self, text: str) -> None:
        """It may come a word at a time."""
        self._text += text
        self._echoed.update((int(index), int(samples)) for index, samples in _ECHOED.findall(self._text))
        self._text = _ECHOED.split(self._text)[-1][-100:]

    def unit(self, index: int, start: int, end: int) -> None:
        self._reported_end = end
        if end > start:
            self._reported.add(index)

    def interrupted(self, unanswered_samples: int) -> None:
        """Units under way are rightly dropped, and the next one is forced to listen."""
        first = max(self._reported | {index for index, _ in self._echoed}, default=-1)
        self._excused.update(range(first, first + 3 + unanswered_samples // RATE))

    def verdict(self, track_lost_s: float | None, finished: bool) -> tuple[int, int] | None:
        """`track_lost_s` is WebRTC's packet loss; there, audio comes on a track and is not counted here."""
        if not self._echoed:
            known = self._has_offsets or track_lost_s is not None
            return (
                (round(self._skipped + max(0, track_lost_s or 0) * RATE), round(self._overlapped))
                if known
                else None
            )
        answered = {index for index, _ in self._echoed}
        due = self._reported or set(range(-(-self.sent // RATE) if finished else max(answered)))
        lost = float(RATE * len(due - answered - self._excused))
        if finished and self._reported and track_lost_s is None and self.sent - self._reported_end > ROUNDING:
            lost += self.sent - self._reported_end
        repeated = sum(samples * (times - 1) for (_, samples), times in self._echoed.items())
        if track_lost_s is not None:
            return round(lost + max(0, track_lost_s) * RATE), repeated
        surplus = self._received - sum(samples * times for (_, samples), times in self._echoed.items())
        if abs(surplus) <= ROUNDING * len(self._converted_replies) or (surplus > 0 and not finished):
            surplus = 0
        lost += max(0, -surplus)
        return round(max(lost, self._skipped)), round(max(repeated + max(0, surplus), self._overlapped))
