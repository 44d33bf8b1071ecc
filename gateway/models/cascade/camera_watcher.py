"""One call's image work, on a thread of its own, so that a slow model makes only its reports late."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from duplex import Unit
from duplex.errors import CallError
from duplex.timeline import RATE
from duplex_codecs.change import WHOLE, Region, SuddenChanges, cropped, differs
from gateway.models.cascade.stages import Chat

log = logging.getLogger(__name__)

# The newest is searched first. Beyond this many, the oldest is skipped.
MAX_WAITING_FRAMES = 30
# A still scene is scanned again, after pauses that double between these.
FIRST_PAUSE, LONGEST_PAUSE = 2 * RATE, 30 * RATE


def _tiles(side: float, count: int) -> list[Region]:
    starts = [(1 - side) * step / (count - 1) for step in range(count)]
    return [(left, top, left + side, top + side) for top in starts for left in starts]


# Scans take turns, so that a second one is not the same look again.
SCANS = [WHOLE, *_tiles(0.65, 2)], [WHOLE, *_tiles(0.5, 3)]


class CameraWatcher:
    def __init__(self, chat: Chat, scans_parts: bool) -> None:
        self.evidence = b""  # The image in which the thing was last found.
        self._chat = chat
        self._plans = SCANS if scans_parts else ([WHOLE],)
        self._thread = ThreadPoolExecutor(1, "camera")
        self._lock = threading.Lock()
        self._is_working = self._is_closed = False
        self._pauses = 0
        self._to_prepare: Callable[[], None] | None = None
        self.watch(None)

    @property
    def is_busy(self) -> bool:
        """Whether something may still come of the images that it has been given."""
        return bool(self.watched and (self._is_working or self._found or self._changed or self._regions))

    def prepare(self, job: Callable[[], None] | None) -> None:
        """Work ahead on the next reply. `None` withdraws a job that still waits."""
        self._to_prepare = job
        self._wake()

    def watch(self, thing: str | None) -> None:
        with self._lock:
            self.watched, self._changes, self._scans = thing, SuddenChanges(), itertools.cycle(self._plans)
            self._found: str | None = None
            self._changed: deque[bytes] = deque(maxlen=MAX_WAITING_FRAMES)
            self._regions: list[Region] = []  # What is left of the scan, which always uses the newest frame.
            self._frame = self._scanned = b""
            self._scan_at, self._pause = 0, FIRST_PAUSE

    def take_found(self) -> str | None:
        """The thing that is watched for, once, when it has been found."""
        if found := self._found:
            self.watch(None)
        return found

    def look(self, unit: Unit) -> None:
        if not (self.watched and unit.base) or self._found:
            return
        # A small model misses in a whole composite what it sees in the changed part alone.
        changed = list(self._changes.feed(unit.base, unit.composite))
        is_new = not self._scanned or differs(unit.base, self._scanned)
        with self._lock:
            self._changed += changed
            self._frame = unit.base
            if not self._regions and (is_new or unit.start >= self._scan_at):
                self._pause = FIRST_PAUSE if is_new else min(2 * self._pause, LONGEST_PAUSE)
                self._regions, self._scanned = list(next(self._scans)), unit.base
                self._scan_at = unit.start + self._pause
        self._wake()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No work on an image is begun meanwhile, because the user is waiting for a reply."""
        with self._lock:
            self._pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
            self._wake()

    def close(self) -> None:
        self._to_prepare, self._is_closed = None, True
        self.watch(None)
        self._thread.shutdown()

    def _wake(self) -> None:
        with self._lock:
            if not (self._is_working or self._is_closed):
                self._is_working = True
                self._thread.submit(self._work)

    def _work(self) -> None:
        while job := self._next_job():
            try:
                job()
            except CallError as error:
                log.warning("an image was skipped: %s", error.message)
            except Exception:
                log.exception("the language model failed on an image")

    def _next_job(self) -> Callable[[], None] | None:
        with self._lock:
            job, thing = None, not self._pauses and not self._found and self.watched
            if not self._pauses and self._to_prepare:
                job, self._to_prepare = self._to_prepare, None
            elif thing and self._changed:
                job = partial(self._search, thing, self._changed.pop(), WHOLE)
            elif thing and self._regions:
                job = partial(self._search, thing, self._frame, self._regions.pop(0))
            self._is_working = job is not None
            return job

    def _search(self, thing: str, image: bytes, region: Region) -> None:
        if self._chat.sees(image := cropped(image, region), thing) and thing == self.watched:
            self.evidence, self._found = image, thing
