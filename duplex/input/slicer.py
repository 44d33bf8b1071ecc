"""Cuts a stream of samples and frames into units. It chooses frames and never decodes one."""

from bisect import bisect_right, insort
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from duplex.timeline import RATE

# Frames timed ahead of the audio wait for it. Past either bound, the furthest ahead is dropped.
MAX_HELD_FRAMES = 600
MAX_HELD_BYTES = 64 << 20


class Slice(Struct, frozen=True):
    """A unit whose images are chosen but not yet made. It covers the samples `start` to `end`."""

    index: int
    start: int
    end: int
    pcm: bytes
    base: Any = None
    cells: tuple[Any, ...] = ()
    composite: Any = None
    epoch: int = 0
    force_listen: bool = False
    filler: bool = False
    closes_second: bool = True  # False for the steps before the one that may have a second's images.

    @property
    def frame_count(self) -> int:
        return (self.base is not None) + len(self.cells) + (self.composite is not None)

    @property
    def image_count(self) -> int:
        return (self.base is not None) + (bool(self.cells) or self.composite is not None)


class _Held(NamedTuple):
    at: int
    picture: Any
    composite: Any
    byte_count: int


def _time(frame: _Held) -> int:
    return frame.at


@dataclass(eq=False, repr=False)
class Slicer:
    """Feed it PCM16 at 16 kHz and frames of any type. Any chunking gives the same units.

    A unit has `step` samples. Frames are chosen for each second, and go with the unit that completes it.
    """

    stack_frames: int = 5
    step: int = RATE
    next_index: int = field(default=0, init=False)
    _start: int = field(default=0, init=False)
    _second: int = field(default=0, init=False)  # Where the second begins whose frames are not yet chosen.
    _pcm: bytearray = field(default_factory=bytearray, init=False)
    _frames: list[_Held] = field(default_factory=list, init=False)
    _last_sent_at: int = field(default=-RATE, init=False)

    @property
    def position(self) -> int:
        """The samples received so far."""
        return self._start + len(self._pcm) // 2

    @property
    def missing(self) -> int:
        """The samples that the open unit still needs."""
        return self.step - len(self._pcm) // 2

    @property
    def has_only_a_frame(self) -> bool:
        return not self._pcm and self._newest() is not None

    def add_audio(self, pcm: bytes) -> list[Slice]:
        self._pcm += pcm
        return [self._cut_unit(self.step) for _ in range(len(self._pcm) // (2 * self.step))]

    def add_frame(
        self, picture: Any, at: int | None = None, composite: Any = None, byte_count: int = 0
    ) -> bool:
        """Add a frame timed `at` samples, by default now. False if one was lost for lack of room."""
        at = self.position if at is None else at
        if at >= self._last_sent_at:
            insort(self._frames, _Held(at, picture, composite, byte_count), key=_time)
            self._drop_superseded()
        fitted = True
        while len(self._frames) > MAX_HELD_FRAMES or sum(f.byte_count for f in self._frames) > MAX_HELD_BYTES:
            self._frames.pop()
            fitted = False
        return fitted

    def cut(self, pad: bool = True) -> list[Slice]:
        """Close the open unit now, if it has any audio. The next one starts here."""
        return [self._cut_unit(len(self._pcm) // 2, pad, is_early=True)] if self._pcm else []

    def snapshot(self) -> list[Slice]:
        """After a cut: a unit with no audio that carries the newest frame, if that is unsent."""
        newest = self._take_newest()
        return [Slice(self._take_index(), self._start, self._start, b"", newest.picture)] if newest else []

    def filler(self) -> Slice:
        """A silent unit that takes no time on the client's timeline.

        It carries the newest frame, if unsent.
        """
        newest, silence = self._take_newest(), bytes(2 * self.step)
        picture = newest.picture if newest else None
        return Slice(self._take_index(), self._start, self._start, silence, picture, filler=True)

    def fillers(self) -> list[Slice]:
        """Enough of them for a second."""
        start, silence = self._start, bytes(2 * self.step)
        steps = range((RATE - 1) // self.step)
        earlier = [
            Slice(self._take_index(), start, start, silence, filler=True, closes_second=False) for _ in steps
        ]
        return [*earlier, self.filler()]

    def clear(self) -> None:
        self._start = self._second = self.position
        self._pcm.clear()

    def _cut_unit(self, samples: int, pad: bool = False, is_early: bool = False) -> Slice:
        start, end, second = self._start, self._start + samples, self._second
        pcm = bytes(self._pcm[: 2 * samples]).ljust(2 * self.step if pad else 0, b"\0")
        del self._pcm[: 2 * samples]
        self._start = end
        if end < second + RATE and not is_early:
            return Slice(self._take_index(), start, end, pcm, closes_second=False)
        self._second = until = end if is_early else second + RATE
        self._frames = [frame for frame in self._frames if second - frame.at < RATE]
        # An image that is sent between the last audio and the commit belongs to that turn.
        places = self._choose(second, min(until, second + RATE)) or (
            self._choose(second, until + 1) if pad else []
        )
        chosen = [self._frames[place] for place in places]
        if not chosen:
            return Slice(self._take_index(), start, end, pcm)
        self._mark_sent(places[-1])
        base, cells = chosen[0], tuple(frame.picture for frame in chosen[1:])
        return Slice(self._take_index(), start, end, pcm, base.picture, cells, base.composite)

    def _choose(self, start: int, end: int) -> list[int]:
        """The base and the cells, as indexes in `_frames`: the last frame at each sampling time."""
        available = bisect_right(self._frames, end - 1, key=_time)
        ready_made = [place for place in range(available) if self._frames[place].composite is not None]
        if ready_made or not available:
            return ready_made[-1:]
        times = (start + step * RATE // self.stack_frames for step in range(self.stack_frames))
        # A sampling time with no frame at or before it takes the unit's first frame.
        return sorted({max(0, bisect_right(self._frames, at, key=_time) - 1) for at in times if at < end})

    def _newest(self) -> int | None:
        """The place of the newest frame that is due, unless it is stale."""
        # With no audio at all there is no timeline for a frame to be ahead of.
        due = bisect_right(self._frames, self.position, key=_time) if self.position else len(self._frames)
        return due - 1 if due and self._start - self._frames[due - 1].at < RATE else None

    def _take_newest(self) -> _Held | None:
        if (place := self._newest()) is None:
            return None
        newest = self._frames[place]
        self._mark_sent(place)
        return newest

    def _mark_sent(self, place: int) -> None:
        self._last_sent_at = self._frames[place].at
        del self._frames[: place + 1]

    def _drop_superseded(self) -> None:
        """Forget frames that no sampling time can choose any more, wherever the open unit is cut."""

        def sampling_step(frame: _Held) -> int:
            return max(0, -((self._second - frame.at) * self.stack_frames // RATE))

        for place in reversed(range(bisect_right(self._frames, self.position, key=_time) - 1)):
            frame, successor = self._frames[place : place + 2]
            may_be_base = place == 0 and sampling_step(frame) > 0
            outranks = frame.composite is not None and successor.composite is None
            if sampling_step(frame) == sampling_step(successor) and not may_be_base and not outranks:
                del self._frames[place]

    def _take_index(self) -> int:
        self.next_index += 1
        return self.next_index - 1
